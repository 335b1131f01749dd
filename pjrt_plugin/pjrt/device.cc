#include "pjrt_plugin/pjrt/abi/device.h"

#include "pjrt_plugin/pjrt/handles.h"

PJRT_DeviceDescription::PJRT_DeviceDescription(int id, int process, std::string kind)
    : id(id),
      process(process),
      kind(std::move(kind)),
      short_name("npu:" + std::to_string(id)),
      long_name("NpuDevice(id=" + std::to_string(id) + ")") {}

npu::Device& PJRT_Device::Local() const {
  if (local != nullptr) return *local;
  throw npu::Error(npu::Code::kInvalidArgument,
                   description.short_name + " belongs to another process");
}

namespace npu {
namespace {

void ReportMemory(PJRT_Device_MemoryStats_Args& args) {
  const MemoryStats stats = args.device->Local().allocator.stats();
  args.bytes_in_use = stats.in_use;
#define REPORT(field, value) args.field = value, args.field##_is_set = true
  REPORT(peak_bytes_in_use, stats.peak_in_use);
  REPORT(num_allocs, stats.allocations);
  REPORT(largest_alloc_size, stats.largest_allocation);
  REPORT(bytes_limit, stats.limit);
  REPORT(pool_bytes, stats.reserved);
  REPORT(peak_pool_bytes, stats.peak_reserved);
#undef REPORT
  // The framework leaves these uninitialised.
  args.bytes_reserved_is_set = args.peak_bytes_reserved_is_set = false;
  args.bytes_reservable_limit_is_set = args.largest_free_block_bytes_is_set = false;
  if (HasField(args, args.peak_allocated_bytes_is_set)) args.peak_allocated_bytes_is_set = false;
}

}  // namespace

std::unique_ptr<PJRT_Device> MakeDevice(const Cluster& cluster, int id, bool is_simulated) {
  const Cluster::Member& member = cluster.members()[id];
  const std::string number = std::to_string(id);
  auto device = std::make_unique<PJRT_Device>(PJRT_DeviceDescription(
      id, member.process, member.soc + (is_simulated ? " (simulated)" : "")));
  device->local = cluster.LocalDevice(id);
  for (const Place place : {Place::kDevice, Place::kHost}) {
    const std::string name =
        "NpuMemory(id=" + number + ", kind=" + std::string(MemoryKind(place)) + ")";
    device->memories.push_back(&device->owned_memories.emplace_back(device.get(), place, name));
  }
  return device;
}

void BindDevice(Api& api) {
  api.Bind([](PJRT_DeviceDescription_Id_Args& args) { args.id = args.device_description->id; });
  api.Bind([](PJRT_DeviceDescription_ProcessIndex_Args& args) {
    args.process_index = args.device_description->process;
  });
  api.Bind([](PJRT_DeviceDescription_Attributes_Args& args) {
    args.attributes = nullptr;
    args.num_attributes = 0;
  });
  api.Bind([](PJRT_DeviceDescription_Kind_Args& args) {
    Expose(args.device_description->kind, args.device_kind, args.device_kind_size);
  });
  api.Bind([](PJRT_DeviceDescription_DebugString_Args& args) {
    Expose(args.device_description->short_name, args.debug_string, args.debug_string_size);
  });
  api.Bind([](PJRT_DeviceDescription_ToString_Args& args) {
    Expose(args.device_description->long_name, args.to_string, args.to_string_size);
  });
  api.Bind([](PJRT_Device_GetDescription_Args& args) {
    args.device_description = &args.device->description;
  });
  api.Bind([](PJRT_Device_IsAddressable_Args& args) {
    args.is_addressable = args.device->local != nullptr;
  });
  api.Bind([](PJRT_Device_LocalHardwareId_Args& args) {
    args.local_hardware_id = args.device->local ? args.device->local->context.ordinal() : -1;
  });
  api.Bind([](PJRT_Device_AddressableMemories_Args& args) {
    args.memories = args.device->memories.data();
    args.num_memories = args.device->local ? args.device->memories.size() : 0;
  });
  api.Bind([](PJRT_Device_DefaultMemory_Args& args) {
    args.device->Local();  // The framework aborts on a memory that is not among this process's.
    args.memory = args.device->MemoryAt(Place::kDevice);
  });
  api.Bind([](PJRT_Device_GetAttributes_Args& args) {
    args.attributes = nullptr;
    args.num_attributes = 0;
    args.device_attributes = nullptr;
    args.attributes_deleter = [](void*) {};
  });
  api.Bind([](PJRT_Device_CreateAsyncTrackingEvent_Args& args) { args.event = nullptr; });
  api.Bind(ReportMemory);
}

}  // namespace npu
