#ifndef PJRT_PLUGIN_RUNTIME_STREAMS_H_
#define PJRT_PLUGIN_RUNTIME_STREAMS_H_

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include "pjrt_plugin/error.h"
#include "pjrt_plugin/runtime/context.h"
#include "pjrt_plugin/runtime/program.h"

namespace npu {

// A stream that is made when it is first needed, and never destroyed.
class LazyStream {
 public:
  // For one thread at a time, in the device's context.
  aclrtStream Get();
  // Null if it has not been made. For any thread.
  aclrtStream Peek() const { return stream_; }

 private:
  std::atomic<aclrtStream> stream_{nullptr};
};

// The streams of one run. CANN reports a fault only to the stream that it happened on, so runs
// that are in flight together each have their own, and a fault is charged to the right one.
class RunStreams {
 public:
  explicit RunStreams(Context& context) : context_(context) {}

  // Starts a run, behind the one on `previous` unless that is null.
  void Begin(const RunStreams* previous);
  aclrtStream main() { return main_.Get(); }

  // Returns the side stream, which now waits for all that is on the main one.
  aclrtStream Fork(Side which);
  // Makes `ticket` stand for all that is on the side stream.
  void Issue(size_t ticket, Side which);
  // These make the main stream wait.
  void Await(size_t ticket);
  void Join(Side which);

  // Joins both side streams, and marks the end of the run.
  void End();
  bool HasEnded();
  void WaitForEnd();

  // Waits for each stream that the run has used, and returns the first fault.
  Status TakeFault();

  // Drops the work that is left. For any thread, whose context it changes.
  void Abort() const;

  // Says that the run is done with these streams, so the next one may have them at once.
  void Release() { is_released_ = true; }
  bool is_released() const { return is_released_; }

 private:
  struct SideStream {
    LazyStream stream;
    aclrtEvent end = nullptr;
    bool is_used = false;
    std::optional<size_t> open_ticket;  // Its latest, until the main stream has waited for that.
  };

  struct Ticket {
    aclrtEvent event = nullptr;
    std::optional<Side> side;  // Set until the main stream has waited for it.
  };

  Context& context_;
  LazyStream main_;
  std::array<SideStream, kSideCount> sides_;
  std::vector<Ticket> tickets_;
  aclrtEvent fork_ = nullptr, end_ = nullptr;
  std::atomic<bool> end_was_seen_{false};  // By the host, so no later run need wait for it.
  std::atomic<bool> is_released_{false};
};

// Names the work that follows, for Huawei's profiling tools. It does nothing unless one is
// attached.
inline void Mark(const char* label, aclrtStream stream) {
  if (cann.mstxMarkA != nullptr) cann.mstxMarkA(label, stream);
}

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_STREAMS_H_
