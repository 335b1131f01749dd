#include "pjrt_plugin/runtime/device.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

#include "pjrt_plugin/runtime/process.h"

namespace npu {
namespace {

Runtime* runtime = nullptr;

int64_t DeviceInfo(uint32_t ordinal, aclrtDevAttr attribute) {
  int64_t value = 0;
  CANN_CALL(aclrtGetDeviceInfo, ordinal, attribute, &value);
  return value;
}

}  // namespace

void Communicator::Disconnect() {
  if (handle != nullptr) cann.HcclCommDestroy(std::exchange(handle, nullptr));
}

aclrtFuncHandle Device::Function(const std::string& name, const std::string& binary) {
  const auto [entry, is_new] = functions_.try_emplace({name, binary}, nullptr);
  if (entry->second != nullptr) return entry->second;

  aclrtBinaryLoadOption settings[2] = {{ACL_RT_BINARY_LOAD_OPT_LAZY_LOAD, {}},
                                       {ACL_RT_BINARY_LOAD_OPT_MAGIC, {}}};
  settings[1].value.magic = kAclVectorCoreMagic;
  const aclrtBinaryLoadOptions options{settings, 2};
  const std::string& kept = entry->first.second;  // CANN may go on reading the bytes.
  aclrtBinHandle handle = nullptr;
  aclrtFuncHandle function = nullptr;
  CANN_CALL(aclrtBinaryLoadFromData, kept.data(), kept.size(), &options, &handle);
  CANN_CALL(aclrtBinaryGetFunction, handle, name.c_str(), &function);
  return entry->second = function;
}

void* Device::Workspace(size_t size) {
  if (size == 0) return nullptr;
  if (workspace_ == nullptr || workspace_->capacity < size) {
    context.Synchronize();
    workspace_ = nullptr;
    workspace_ = allocator.Allocate(size, Allocator::Use::kWorkspace);
  }
  return workspace_->data;
}

Runtime& Runtime::Open(const std::vector<std::string>& libraries,
                       std::optional<size_t> memory_limit) {
  if (runtime != nullptr) return *runtime;
  LoadCann(libraries);
  // Another library in this process, such as torch_npu, may have started ACL.
  if (const aclError status = cann.aclInit(nullptr); status != kAclRepeatedInitialization) {
    CheckCann(status, "aclInit");
  }
  uint32_t count = 0;
  CANN_CALL(aclrtGetDeviceCount, &count);
  const char* soc = count == 0 ? nullptr : cann.aclrtGetSocName();
  if (soc == nullptr) throw Error(Code::kFailedPrecondition, "CANN sees no device");

  auto opened = std::make_unique<Runtime>();
  opened->soc = soc;
  opened->vector_cores = DeviceInfo(0, ACL_DEV_ATTR_VECTOR_CORE_NUM);
  for (uint32_t ordinal = 0; ordinal < count; ++ordinal) {
    const size_t total = DeviceInfo(ordinal, ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE);
    opened->devices.push_back(
        std::make_unique<Device>(ordinal, std::min(total, memory_limit.value_or(total))));
  }
  pthread_atfork(nullptr, nullptr, [] { process::forked = true; });
  runtime = opened.release();
  return *runtime;
}

Runtime& Runtime::Get() {
  process::ThrowIfForked();
  if (runtime == nullptr) {
    throw Error(Code::kFailedPrecondition, "This plugin must be started by the jax_npu package");
  }
  return *runtime;
}

bool Runtime::Connect(Device& first, Device& second) {
  const int ordinals[2] = {first.context.ordinal(), second.context.ordinal()};
  if (&first == &second) return true;
  const std::pair<int, int> key = std::minmax(ordinals[0], ordinals[1]);
  std::lock_guard lock(peers_mutex_);
  if (const auto known = are_peers_.find(key); known != are_peers_.end()) return known->second;
  int32_t possible = 0;
  first.context.Activate();
  CANN_CALL(aclrtDeviceCanAccessPeer, &possible, ordinals[0], ordinals[1]);
  if (possible) {  // Each call opens one direction.
    second.context.Activate();
    CANN_CALL(aclrtDeviceEnablePeerAccess, ordinals[0], 0);
    first.context.Activate();
    CANN_CALL(aclrtDeviceEnablePeerAccess, ordinals[1], 0);
  }
  return are_peers_[key] = possible != 0;
}

void Runtime::Stop() {
  using std::chrono::steady_clock;
  if (runtime == nullptr || process::forked) return;
  for (const auto stage : {process::Abandon::kLocalWork, process::Abandon::kEverything}) {
    process::abandon = stage;
    const auto deadline = steady_clock::now() + std::chrono::seconds(5);
    for (const auto& device : runtime->devices) {
      device->queue.WaitFor(
          device->queue.last_pushed(),
          std::chrono::ceil<std::chrono::milliseconds>(deadline - steady_clock::now()));
    }
  }
}

}  // namespace npu
