// Every array is row-major. Saying so is not optional: jaxlib crashes while serialising a sharded
// executable that reports no layouts.
#include "pjrt_plugin/pjrt/abi/layouts.h"

#include "pjrt_plugin/pjrt/handles.h"

namespace npu {
namespace {

// XLA's notation lists the axes from innermost to outermost, as in "{2,1,0}".
void Serialize(PJRT_Layouts_MemoryLayout_Serialize_Args& args) {
  std::string text = "{";
  for (size_t axis = args.layout->rank; axis-- > 0;)
    text += std::to_string(axis) + (axis ? "," : "");
  PJRT_Bytes::Hand(text + "}", args, args.serialized_layout, args.serialized_layout_deleter);
}

}  // namespace

void BindLayouts(Api& api) {
  static PJRT_Layouts_Extension extension{
      {},
      Guarded(+[](PJRT_Layouts_MemoryLayout_Destroy_Args& args) { delete args.layout; }),
      Guarded(Serialize),
      Guarded(+[](PJRT_Layouts_PJRT_Client_GetDefaultLayout_Args& args) {
        args.layout = new PJRT_Layouts_MemoryLayout{args.num_dims};
      }),
      Guarded(+[](PJRT_Layouts_PJRT_Buffer_MemoryLayout_Args& args) {
        args.layout = new PJRT_Layouts_MemoryLayout{args.buffer->buffer->type->shape.size()};
      }),
      Guarded(+[](PJRT_Layouts_PJRT_Topology_GetDefaultLayout_Args& args) {
        args.layout = new PJRT_Layouts_MemoryLayout{args.num_dims};
      }),
      Guarded(+[](PJRT_Layouts_PJRT_Executable_GetOutputLayouts_Args& args) {
        Expose(args.executable->result_layouts, args.layouts, args.num_outputs);
      }),
      Guarded(+[](PJRT_Layouts_PJRT_Executable_GetParameterLayouts_Args& args) {
        Expose(args.executable->argument_layouts, args.layouts, args.num_parameters);
      })};
  api.Extend(extension, kPjrtLayoutsExtension);
}

}  // namespace npu
