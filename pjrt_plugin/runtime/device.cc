#include "pjrt_plugin/runtime/device.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

#include "pjrt_plugin/runtime/process.h"

namespace npu {
namespace {

constexpr size_t kRunsInFlight = 8;

Runtime* runtime = nullptr;

int64_t DeviceInfo(uint32_t ordinal, aclrtDevAttr attribute) {
  int64_t value = 0;
  CANN_CALL(aclrtGetDeviceInfo, ordinal, attribute, &value);
  return value;
}

}  // namespace

void Communicator::Disconnect() {
  is_suspect = false;
  was_left = true;
  if (handle != nullptr) cann.HcclCommDestroy(std::exchange(handle, nullptr));
}

uint32_t Communicator::RankOf(int device_id) const {
  return std::find(device_ids.begin(), device_ids.end(), device_id) - device_ids.begin();
}

Device::Device(int ordinal, size_t memory_limit, bool is_deterministic)
    : context(ordinal, is_deterministic),
      allocator(context, queue, Place::kDevice, memory_limit),
      host_allocator(context, queue, Place::kHost, SIZE_MAX / 2) {
  while (flights_.size() < kRunsInFlight) flights_.emplace_back(context);
}

aclrtFuncHandle Device::Function(const std::string& name, const std::string& binary,
                                 bool uses_cube) {
  std::lock_guard lock(functions_mutex_);
  const auto [entry, is_new] = functions_.try_emplace({name, binary}, nullptr);
  if (entry->second != nullptr) return entry->second;

  aclrtBinaryLoadOption settings[2] = {{ACL_RT_BINARY_LOAD_OPT_LAZY_LOAD, {}},
                                       {ACL_RT_BINARY_LOAD_OPT_MAGIC, {}}};
  settings[1].value.magic = uses_cube ? kAclAiCoreMagic : kAclVectorCoreMagic;
  const aclrtBinaryLoadOptions options{settings, 2};
  const std::string& kept = entry->first.second;  // CANN may go on reading the bytes.
  aclrtBinHandle handle = nullptr;
  aclrtFuncHandle function = nullptr;
  const auto load = [&] {
    context.Activate();
    CANN_CALL(aclrtBinaryLoadFromData, kept.data(), kept.size(), &options, &handle);
    CANN_CALL(aclrtBinaryGetFunction, handle, name.c_str(), &function);
  };
  if (const Status failure = Try(load)) {
    if (failure->code() != Code::kResourceExhausted) throw *failure;
    allocator.EmptyCache();
    load();
  }
  return entry->second = function;
}

RunStreams& Device::BeginRun() {
  const Flight& previous = flights_[latest_flight_];
  const bool is_in_flight = !previous.streams.is_released() && !queue.HasFinished(previous.user);
  const size_t next = (latest_flight_ + is_in_flight) % kRunsInFlight;
  Flight& flight = flights_[next];
  if (is_in_flight) queue.WaitFor(flight.user);
  flight.streams.Begin(is_in_flight ? &previous.streams : nullptr);
  flight.user = queue.running_item();
  latest_flight_ = next;
  return flight.streams;
}

char* Device::Scratch() {
  if (scratch_ == nullptr)
    CANN_CALL(aclrtMalloc, &scratch_, kScratchBytes, ACL_MEM_MALLOC_HUGE_FIRST);
  return static_cast<char*>(scratch_);
}

Runtime& Runtime::Open(const std::vector<std::string>& libraries, const RuntimeOptions& options) {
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
  opened->options = options;
  opened->soc = soc;
  opened->vector_cores = DeviceInfo(0, ACL_DEV_ATTR_VECTOR_CORE_NUM);
  for (uint32_t ordinal = 0; ordinal < count; ++ordinal) {
    const size_t total = DeviceInfo(ordinal, ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE);
    const size_t share = static_cast<size_t>(options.memory_share * total);
    const size_t limit = std::min(share, options.memory_limit.value_or(total));
    opened->devices.push_back(std::make_unique<Device>(ordinal, limit, options.deterministic));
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

void Runtime::Separate(Device& first, Device& second) {
  std::lock_guard lock(peers_mutex_);
  are_peers_[std::minmax({first.context.ordinal(), second.context.ordinal()})] = false;
}

std::vector<WorkQueue::Ticket> Runtime::WorkSoFar() const {
  std::vector<WorkQueue::Ticket> tickets;
  for (const auto& device : devices) tickets.push_back(device->queue.last_pushed());
  return tickets;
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
  for (const auto& device : runtime->devices) {
    if (!device->queue.HasFinished(device->queue.last_pushed())) return;
  }
  for (const auto& device : runtime->devices) {
    for (auto& [name, communicator] : device->communicators) {
      if (communicator.handle != nullptr && !Try([&] { device->context.Activate(); }))
        communicator.Disconnect();
    }
  }
  process::has_finalized = true;
  // By reference, since another library in this process may still be using ACL.
  if (cann.aclFinalizeReference != nullptr) cann.aclFinalizeReference(nullptr);
}

}  // namespace npu
