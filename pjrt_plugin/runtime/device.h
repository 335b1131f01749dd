#ifndef PJRT_PLUGIN_RUNTIME_DEVICE_H_
#define PJRT_PLUGIN_RUNTIME_DEVICE_H_

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pjrt_plugin/runtime/allocator.h"
#include "pjrt_plugin/runtime/context.h"
#include "pjrt_plugin/runtime/work_queue.h"

namespace npu {

// A device's membership of one group of devices.
struct Communicator {
  // Leaves the group, so that peers stop waiting for this device.
  void Disconnect();

  std::string name;
  uint32_t size = 0;
  uint32_t rank = 0;
  bool spans_processes = false;
  int connections = 0;
  HcclComm handle = nullptr;
};

// One device of this process.
class Device {
 public:
  Device(int ordinal, size_t memory_limit)
      : context(ordinal), allocator(context, queue, memory_limit) {}

  Context context;
  WorkQueue queue;
  Allocator allocator;

  // The rest is for the queue's running item only.

  // Loads a kernel once. Binaries are never unloaded: some CANN releases then run stale code.
  aclrtFuncHandle Function(const std::string& name, const std::string& binary);

  // Scratch memory for library calls. The stream runs them one at a time, so they all share it.
  void* Workspace(size_t size);

  std::map<std::string, Communicator> communicators;

 private:
  std::map<std::pair<std::string, std::string>, aclrtFuncHandle> functions_;
  Memory workspace_;
};

// ACL starts once in a process and cannot start again, so devices outlive every PJRT client.
struct Runtime {
  // Starts ACL, unless an earlier call has.
  static Runtime& Open(const std::vector<std::string>& libraries,
                       std::optional<size_t> memory_limit);
  static Runtime& Get();

  // Abandons unfinished work, and waits briefly so that none is running when the process ends.
  static void Stop();

  // Whether two devices can copy to each other directly, after enabling that if need be.
  bool Connect(Device& first, Device& second);

  std::string soc;
  int64_t vector_cores = 0;
  std::vector<std::unique_ptr<Device>> devices;

  // Held while work claims its inputs and is queued. All devices then see work in one order, so
  // collectives pair up, and no reader of an array is queued behind the work it was donated to.
  std::mutex submission;

 private:
  std::mutex peers_mutex_;
  std::map<std::pair<int, int>, bool> are_peers_;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_DEVICE_H_
