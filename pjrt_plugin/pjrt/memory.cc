#include "pjrt_plugin/pjrt/abi/device.h"
#include "pjrt_plugin/pjrt/handles.h"

namespace {

void* GetUserData(PJRT_Memory* memory, const void* key) {
  std::lock_guard lock(memory->mutex);
  const auto found = memory->user_data.find(key);
  return found == memory->user_data.end() ? nullptr : found->second.get();
}

void SetUserData(PJRT_Memory* memory, const void* key, void* data, void (*destroy)(void*)) {
  std::lock_guard lock(memory->mutex);
  memory->user_data[key] = {data, destroy ? destroy : +[](void*) {}};
}

constexpr PJRT_Memory_FunctionTable kMemoryFunctions{{sizeof kMemoryFunctions, nullptr},
                                                     sizeof(PJRT_Memory::function_table),
                                                     GetUserData,
                                                     SetUserData};

}  // namespace

PJRT_Memory::PJRT_Memory(PJRT_Device* device, npu::Place place, std::string name)
    : function_table(&kMemoryFunctions), device(device), place(place), name(std::move(name)) {}

namespace npu {

void BindMemory(Api& api) {
  api.Bind([](PJRT_Memory_Id_Args& args) {
    const PJRT_Device& device = *args.memory->device;
    args.id = device.description.id * device.memories.size() + static_cast<int>(args.memory->place);
  });
  api.Bind([](PJRT_Memory_Kind_Args& args) {
    Expose(MemoryKind(args.memory->place), args.kind, args.kind_size);
  });
  api.Bind(
      [](PJRT_Memory_Kind_Id_Args& args) { args.kind_id = static_cast<int>(args.memory->place); });
  api.Bind([](PJRT_Memory_DebugString_Args& args) {
    Expose(args.memory->name, args.debug_string, args.debug_string_size);
  });
  api.Bind([](PJRT_Memory_ToString_Args& args) {
    Expose(args.memory->name, args.to_string, args.to_string_size);
  });
  api.Bind([](PJRT_Memory_AddressableByDevices_Args& args) {
    args.devices = &args.memory->device;
    args.num_devices = 1;
  });
}

}  // namespace npu
