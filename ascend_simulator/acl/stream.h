// Streams. None has a thread: work runs on the thread that submits it or, in checking mode, as late
// as a card could run it, on the thread that waits for it. A missing wait then reads stale data
// every time, instead of once in a while.

#ifndef ASCEND_SIMULATOR_ACL_STREAM_H_
#define ASCEND_SIMULATOR_ACL_STREAM_H_

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "ascend_simulator/acl/device.h"
#include "ascend_simulator/acl/entry.h"

namespace ascend_simulator {

class Stream {
 public:
  static constexpr const char* kKind = "stream";
  static constexpr int kBadHandle = ACL_ERROR_RT_STREAM_CONTEXT;

  // The stream behind `handle`, which must belong to the calling thread's context.
  static std::shared_ptr<Stream> InCurrentContext(aclrtStream handle);

  explicit Stream(Device& device) : device(device) {}

  // What `task` throws is a device fault: the stream carries on, and the next wait reports it.
  void Submit(std::function<void()> task);

  // Finishes all that was submitted.
  void Drain();

  // Drains, then throws the first fault since the last call.
  void Synchronize();

  Device& device;

 private:
  void RunUntil(size_t tasks_left);
  void Run(const std::function<void()>& task);

  std::mutex mutex_;
  std::deque<std::function<void()>> pending_;
  std::optional<Refusal> fault_;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACL_STREAM_H_
