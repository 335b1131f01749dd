#include "pjrt_plugin/pjrt/abi/executable.h"
#include "pjrt_plugin/pjrt/handles.h"
#include "pjrt_plugin/runtime/executable.h"

struct PJRT_LoadedExecutable {
  std::shared_ptr<const npu::Compilation> compilation;
  std::shared_ptr<npu::Executable> executable;
  std::vector<PJRT_Device*> devices;  // One for each of the executable's shards.
  std::vector<PJRT_LogicalDeviceIds> logical_ids;
  std::atomic<bool> is_deleted{false};  // Its memory goes with the last handle.
};

namespace npu {
namespace {

PJRT_LoadedExecutable* Load(const PJRT_Client& client,
                            std::shared_ptr<const Compilation> compilation) {
  auto loaded = std::make_unique<PJRT_LoadedExecutable>();
  loaded->compilation = compilation;
  loaded->executable = std::make_shared<Executable>(compilation, client.cluster);
  for (const auto& shard : loaded->executable->shards()) {
    loaded->devices.push_back(client.devices[compilation->device_ids[shard.partition]]);
    loaded->logical_ids.push_back({0, static_cast<int>(shard.partition)});
  }
  return loaded.release();
}

std::string_view CodeOf(const PJRT_Program& program) {
  if (std::string_view(program.format, program.format_size) != "mlir") {
    throw Error(Code::kUnimplemented, "The npu compiles only StableHLO");
  }
  return {program.code, program.code_size};
}

void Compile(PJRT_Client_Compile_Args& args) {
  const std::string_view options(args.compile_options, args.compile_options_size);
  args.executable = Load(*args.client, Compiler::Installed().Compile(CodeOf(*args.program), options,
                                                                     *args.client->cluster));
}

void CompileForTopology(PJRT_Compile_Args& args) {
  const std::string_view options(args.compile_options, args.compile_options_size);
  args.executable = MakeExecutable(
      Compiler::Installed().CompileForTopology(CodeOf(*args.program), options, args.topology->name),
      /*loaded=*/nullptr);
}

void Deserialize(PJRT_Executable_DeserializeAndLoad_Args& args) {
  std::string_view options;
  if (args.overridden_serialized_compile_options != nullptr) {
    options = {args.overridden_serialized_compile_options,
               args.overridden_serialized_compile_options_size};
  }
  args.loaded_executable = Load(
      *args.client, Compiler::Installed().Deserialize(
                        {args.serialized_executable, args.serialized_executable_size}, options));
}

void Execute(PJRT_LoadedExecutable_Execute_Args& args) {
  const PJRT_LoadedExecutable& loaded = *args.executable;
  const Program& program = loaded.compilation->program;
  if (loaded.is_deleted) throw Error(Code::kInvalidArgument, program.name + " has been deleted");
  // A process may have none of the program's devices, and is then not told of any arguments.
  if (args.num_devices == 0 && loaded.devices.empty()) return;
  if (args.num_devices != loaded.devices.size() || args.num_args != program.arguments.size()) {
    throw Error(Code::kInvalidArgument,
                program.name + " takes " + std::to_string(program.arguments.size()) +
                    " arguments on each of " + std::to_string(loaded.devices.size()) + " devices");
  }
  if (args.execute_device != nullptr && loaded.devices != std::vector{args.execute_device}) {
    throw Error(Code::kInvalidArgument, program.name + " was compiled for another device");
  }
  std::vector<bool> kept(args.num_args);
  for (size_t i = 0; i < args.options->num_non_donatable_input_indices; ++i) {
    kept.at(args.options->non_donatable_input_indices[i]) = true;
  }
  std::vector<Executable::Call> calls(args.num_devices);
  for (size_t device = 0; device < calls.size(); ++device) {
    calls[device].arguments.reserve(args.num_args);
    for (size_t i = 0; i < args.num_args; ++i) {
      calls[device].arguments.push_back(args.argument_lists[device][i]->buffer.get());
    }
  }
  loaded.executable->Execute(calls, kept);
  for (size_t device = 0; device < calls.size(); ++device) {
    Executable::Call& call = calls[device];
    for (size_t i = 0; i < call.results.size(); ++i) {
      args.output_lists[device][i] =
          new PJRT_Buffer{std::move(call.results[i]), loaded.devices[device]};
    }
    if (args.device_complete_events)
      args.device_complete_events[device] = new PJRT_Event{call.done};
  }
}

}  // namespace

void BindLoadedExecutable(Api& api) {
  api.Bind(Compile);
  api.Bind(CompileForTopology);
  api.Bind(Deserialize);
  api.Bind(Execute);
  api.Bind([](PJRT_LoadedExecutable_Destroy_Args& args) { delete args.executable; });
  api.Bind([](PJRT_LoadedExecutable_Delete_Args& args) { args.executable->is_deleted = true; });
  api.Bind([](PJRT_LoadedExecutable_IsDeleted_Args& args) {
    args.is_deleted = args.executable->is_deleted;
  });
  api.Bind([](PJRT_LoadedExecutable_GetExecutable_Args& args) {
    args.executable =
        MakeExecutable(args.loaded_executable->compilation, args.loaded_executable->executable);
  });
  api.Bind([](PJRT_LoadedExecutable_AddressableDevices_Args& args) {
    Expose(args.executable->devices, args.addressable_devices, args.num_addressable_devices);
  });
  api.Bind([](PJRT_LoadedExecutable_AddressableDeviceLogicalIds_Args& args) {
    args.addressable_device_logical_ids = args.executable->logical_ids.data();
    args.num_addressable_device_logical_ids = args.executable->logical_ids.size();
  });
  api.Bind([](PJRT_LoadedExecutable_GetDeviceAssignment_Args& args) {
    PJRT_Bytes::Hand(args.executable->compilation->device_assignment, args,
                     args.serialized_device_assignment, args.serialized_device_assignment_deleter);
  });
}

}  // namespace npu
