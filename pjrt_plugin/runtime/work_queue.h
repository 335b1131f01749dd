#ifndef PJRT_PLUGIN_RUNTIME_WORK_QUEUE_H_
#define PJRT_PLUGIN_RUNTIME_WORK_QUEUE_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

namespace npu {

// Runs one device's work in order, one item at a time, on a thread of its own. Each item leaves
// the stream idle, so a fault is charged to exactly the item that caused it.
//
// The thread starts with the first item and never ends, so a queue must never be destroyed.
class WorkQueue {
 public:
  // Items are numbered from 1 in the order in which they were pushed.
  using Ticket = uint64_t;

  // Queues an item, which must not throw and which holds `host_bytes` of host memory until it has
  // run. Must be followed by Start or RunHereIfAlone, which are best called with no lock held.
  void Push(std::function<void()> work, size_t host_bytes = 0);
  void Start();

  // Spares a brief item two thread switches, if nothing else is queued.
  void RunHereIfAlone();

  // Holds the caller back while the host is far ahead of the device.
  void WaitForRoom();

  bool WaitFor(Ticket ticket, std::chrono::milliseconds timeout);

  Ticket last_pushed() const { return pushed_; }
  bool HasFinished(Ticket ticket) const { return finished_ >= ticket; }

  // Throws if called from inside an item, that is from a host callback, which would deadlock.
  static void ThrowIfInsideWork();

 private:
  struct Item {
    std::function<void()> work;
    size_t host_bytes;
  };

  void Serve();
  void RunFront(std::unique_lock<std::mutex>& lock);
  bool HasRoom(size_t items) const;

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable room_made_;
  std::condition_variable item_finished_;
  std::deque<Item> items_;
  size_t host_bytes_ = 0;
  bool running_ = false;
  bool has_thread_ = false;
  std::atomic<Ticket> pushed_{0};
  std::atomic<Ticket> finished_{0};
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_WORK_QUEUE_H_
