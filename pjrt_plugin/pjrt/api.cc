#include "pjrt_plugin/pjrt/api.h"

#include <algorithm>
#include <iterator>

#include "pjrt_plugin/pjrt/abi/client.h"

namespace npu {
namespace {

PJRT_Error* Unimplemented(void*) {
  return ToPjrt(Error(Code::kUnimplemented, "The npu plugin does not implement this PJRT call"));
}

void DescribePlugin(PJRT_Plugin_Attributes_Args& args) {
  // The last version whose replica groups are always tables, never mesh axes.
  static constexpr int64_t kStablehloVersion[] = {1, 15, 0};
  static const PJRT_NamedValue version = [] {
    PJRT_NamedValue value = NamedValue("stablehlo_current_version", PJRT_NamedValue_kInt64List);
    value.int64_array_value = kStablehloVersion;
    value.value_size = std::size(kStablehloVersion);
    return value;
  }();
  args.attributes = &version;
  args.num_attributes = 1;
}

}  // namespace

Api::Api() : PJRT_Api{} {
  struct_size = sizeof(PJRT_Api);
  pjrt_api_version = {{sizeof pjrt_api_version, nullptr}, 0, kPjrtMinorVersion};
  std::fill(std::begin(slots), std::end(slots), reinterpret_cast<void*>(Unimplemented));
  std::fill(std::begin(later_slots_), std::end(later_slots_), slots[0]);
  Bind([](PJRT_Plugin_Initialize_Args&) {});
  Bind(DescribePlugin);
  BindError(*this);
  BindEvent(*this);
  BindClient(*this);
  BindDevice(*this);
  BindMemory(*this);
  BindBuffer(*this);
  BindExecutable(*this);
  BindLoadedExecutable(*this);
  BindLayouts(*this);
  BindProfiler(*this);
  BindTopology(*this);
}

PJRT_NamedValue NamedValue(std::string_view name, PJRT_NamedValue_Type type) {
  PJRT_NamedValue value{};
  value.struct_size = sizeof value;
  Expose(name, value.name, value.name_size);
  value.type = type;
  value.value_size = 1;
  return value;
}

}  // namespace npu

extern "C" __attribute__((visibility("default"))) const PJRT_Api* GetPjrtApi() {
  static const npu::Api api;
  return &api;
}
