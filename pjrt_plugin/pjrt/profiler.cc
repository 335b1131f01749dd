// Gives jax.profiler the devices' part of a trace.
#include "pjrt_plugin/pjrt/abi/profiler.h"

#include <string>
#include <string_view>

#include "pjrt_plugin/pjrt/api.h"
#include "pjrt_plugin/pjrt/xspace.h"
#include "pjrt_plugin/runtime/trace.h"

struct PLUGIN_Profiler {
  std::string space;
};

namespace npu {

void BindProfiler(Api& api) {
  static const PLUGIN_Profiler_Api profiler{
      sizeof profiler,
      nullptr,
      Guarded(+[](PLUGIN_Profiler_Error_Destroy_Args& args) { delete args.error; }),
      Guarded(+[](PLUGIN_Profiler_Error_Message_Args& args) {
        Expose(std::string_view(args.error->error.what()), args.message, args.message_size);
      }),
      Guarded(+[](PLUGIN_Profiler_Error_GetCode_Args& args) {
        args.code = static_cast<int>(args.error->error.code());
      }),
      Guarded(+[](PLUGIN_Profiler_Create_Args& args) { args.profiler = new PLUGIN_Profiler; }),
      Guarded(+[](PLUGIN_Profiler_Destroy_Args& args) { delete args.profiler; }),
      Guarded(+[](PLUGIN_Profiler_Start_Args&) { trace::Start(); }),
      Guarded(
          +[](PLUGIN_Profiler_Stop_Args& args) { args.profiler->space = XSpaceOf(trace::Stop()); }),
      Guarded(+[](PLUGIN_Profiler_CollectData_Args& args) {
        // A caller may read our bytes where they are, or call again with room of its own.
        std::string& space = args.profiler->space;
        args.buffer_size_in_bytes = space.size();
        if (args.buffer == nullptr) args.buffer = space.data();
        if (args.buffer != space.data()) space.copy(args.buffer, space.size());
      })};
  static PJRT_Profiler_Extension extension{{}, &profiler, 0};
  api.Extend(extension, kPjrtProfilerExtension);
}

}  // namespace npu
