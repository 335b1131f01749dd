#include "pjrt_plugin/pjrt/abi/client.h"

#include <sys/utsname.h>

#include <mutex>
#include <numeric>
#include <shared_mutex>

#include "pjrt_plugin/pjrt/handles.h"

namespace npu {

// jax.distributed's key-value store, which the framework lends for as long as the client lives.
class FrameworkStore : public KeyValueStore {
 public:
  explicit FrameworkStore(const PJRT_Client_Create_Args& callbacks) : callbacks_(callbacks) {}

  void Put(const std::string& key, const std::string& value) override {
    PJRT_KeyValuePutCallback_Args args{};
    Expose(value, args.value, args.value_size);
    Call(callbacks_.kv_put_callback, callbacks_.kv_put_user_arg, key, args);
  }

  void Close() {
    std::unique_lock lock(mutex_);
    is_closed_ = true;
  }

 private:
  std::optional<std::string> WaitFor(const std::string& key, Seconds timeout) override {
    PJRT_KeyValueGetCallback_Args args{};
    args.timeout_in_ms = std::chrono::milliseconds(timeout).count();
    const Status failure =
        Try([&] { Call(callbacks_.kv_get_callback, callbacks_.kv_get_user_arg, key, args); });
    if (failure && failure->code() == Code::kDeadlineExceeded) return {};
    ThrowIfFailed(failure);
    std::string value(args.value, args.value_size);
    args.value_deleter_callback(args.value);
    return value;
  }

  template <typename Args>
  void Call(PJRT_Error* (*callback)(Args*), void* user_arg, const std::string& key, Args& args) {
    PJRT_CallbackError make_error = [](int code, const char* message, size_t size) {
      const bool is_late = code == static_cast<int>(Code::kDeadlineExceeded);
      return ToPjrt(
          Error(is_late ? Code::kDeadlineExceeded : Code::kUnavailable,
                "Could not reach the job's other processes: " + std::string(message, size)));
    };
    args.struct_size = sizeof args;
    Expose(key, args.key, args.key_size);
    args.callback_error = &make_error;
    args.user_arg = user_arg;
    std::shared_lock lock(mutex_);
    if (is_closed_) throw Error(Code::kCancelled, "The npu client has been shut down");
    if (const std::unique_ptr<PJRT_Error> failure{callback(&args)}) throw failure->error;
  }

  const PJRT_Client_Create_Args callbacks_;
  std::shared_mutex mutex_;
  bool is_closed_ = false;
};

namespace {

struct Options {
  explicit Options(const PJRT_Client_Create_Args& args) {
    for (size_t i = 0; i < args.num_options; ++i) {
      const PJRT_NamedValue& option = args.create_options[i];
      const std::string_view name(option.name, option.name_size);
      if (option.type == PJRT_NamedValue_kInt64) {
        if (name == "node_id") process = option.int64_value;
        if (name == "num_nodes") process_count = option.int64_value;
        if (name == "simulated") is_simulated = option.int64_value != 0;
      } else if (option.type == PJRT_NamedValue_kString && name == "version") {
        version.assign(option.string_value, option.value_size);
      }
    }
  }

  int process = 0;
  int process_count = 1;
  bool is_simulated = false;
  std::string version;
};

// In the simulator each process stands for a host.
std::string HostName(const Options& options) {
  if (options.is_simulated) return std::to_string(options.process);
  utsname system{};
  uname(&system);
  return system.nodename;
}

void CreateClient(PJRT_Client_Create_Args& args) {
  const Options options(args);
  auto client = std::make_unique<PJRT_Client>();
  std::shared_ptr<KeyValueStore> store = MakeLocalStore();
  if (options.process_count > 1) {
    if (args.kv_get_callback == nullptr) {
      throw Error(Code::kInvalidArgument, "Several processes need jax.distributed.initialize()");
    }
    store = client->framework_store = std::make_shared<FrameworkStore>(args);
  }
  client->cluster =
      std::make_shared<Cluster>(options.process, options.process_count, HostName(options), store);
  client->version = options.version;
  for (size_t id = 0; id < client->cluster->members().size(); ++id) {
    PJRT_Device* device =
        client->owned_devices.emplace_back(MakeDevice(*client->cluster, id, options.is_simulated))
            .get();
    client->devices.push_back(device);
    if (device->local == nullptr) continue;
    client->local_devices.push_back(device);
    for (PJRT_Memory* memory : device->memories) client->local_memories.push_back(memory);
  }
  args.client = client.release();
}

PJRT_Device* Lookup(const std::vector<PJRT_Device*>& devices, int index) {
  if (static_cast<size_t>(index) < devices.size()) return devices[index];
  throw Error(Code::kNotFound, "There is no npu device " + std::to_string(index));
}

}  // namespace

void BindClient(Api& api) {
  api.Bind(CreateClient);
  api.Bind([](PJRT_Client_UpdateGlobalProcessInfo_Args&) {});  // HCCL notices a dead peer itself.
  api.Bind([](PJRT_Client_Destroy_Args& args) {
    if (args.client && args.client->framework_store) args.client->framework_store->Close();
    delete args.client;
  });
  api.Bind([](PJRT_Client_PlatformName_Args& args) {
    Expose(std::string_view("npu"), args.platform_name, args.platform_name_size);
  });
  api.Bind([](PJRT_Client_PlatformVersion_Args& args) {
    Expose(args.client->version, args.platform_version, args.platform_version_size);
  });
  api.Bind([](PJRT_Client_ProcessIndex_Args& args) {
    args.process_index = args.client->cluster->process();
  });
  api.Bind([](PJRT_Client_Devices_Args& args) {
    Expose(args.client->devices, args.devices, args.num_devices);
  });
  api.Bind([](PJRT_Client_AddressableDevices_Args& args) {
    Expose(args.client->local_devices, args.addressable_devices, args.num_addressable_devices);
  });
  api.Bind([](PJRT_Client_AddressableMemories_Args& args) {
    Expose(args.client->local_memories, args.addressable_memories, args.num_addressable_memories);
  });
  api.Bind([](PJRT_Client_LookupDevice_Args& args) {
    args.device = Lookup(args.client->devices, args.id);
  });
  api.Bind([](PJRT_Client_LookupAddressableDevice_Args& args) {
    args.addressable_device = Lookup(args.client->local_devices, args.local_hardware_id);
  });
  api.Bind([](PJRT_Client_DefaultDeviceAssignment_Args& args) {
    const size_t count = static_cast<size_t>(args.num_replicas) * args.num_partitions;
    if (count > args.client->devices.size() || count > args.default_assignment_size) {
      throw Error(Code::kInvalidArgument,
                  "There are fewer than " + std::to_string(count) + " npu devices");
    }
    std::iota(args.default_assignment, args.default_assignment + count, 0);
  });
}

}  // namespace npu
