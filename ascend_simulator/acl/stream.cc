#include "ascend_simulator/acl/stream.h"

#include <chrono>
#include <utility>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/core/kernel.h"

namespace ascend_simulator {
namespace {

constexpr int kStreamsPerDevice = 1984;
constexpr size_t kQueueDepth = 1024;

struct Event {
  static constexpr const char* kKind = "event";
  static constexpr int kBadHandle = ACL_ERROR_RT_INVALID_HANDLE;
  using Clock = std::chrono::steady_clock;

  Event(Device& device, bool timed) : device(device), timed(timed) {}

  Clock::time_point Timestamp() const {
    Require(timed, ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, "the event lacks ACL_EVENT_TIME_LINE");
    const Clock::time_point time = reached;
    Require(time != Clock::time_point{}, ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID,
            "the stream has not reached the event");
    return time;
  }

  Device& device;
  const bool timed;
  std::atomic<Clock::time_point> reached{};
};

}  // namespace

std::shared_ptr<Stream> Stream::InCurrentContext(aclrtStream handle) {
  const Device& current = CurrentDevice();
  std::shared_ptr<Stream> stream = Handles<Stream>::Get(handle);
  Require(&stream->device == &current, ACL_ERROR_RT_STREAM_CONTEXT, "the stream is of device ",
          stream->device.id(), " and the thread's context of device ", current.id());
  return stream;
}

void Stream::Submit(std::function<void()> task) {
  std::lock_guard lock(mutex_);
  pending_.push_back(std::move(task));
  RunUntil(machine.checking ? kQueueDepth : 0);
}

void Stream::Drain() {
  std::lock_guard lock(mutex_);
  RunUntil(0);
}

void Stream::Synchronize() {
  std::lock_guard lock(mutex_);
  RunUntil(0);
  if (auto fault = std::exchange(fault_, std::nullopt)) throw *fault;
}

void Stream::RunUntil(size_t tasks_left) {
  for (; pending_.size() > tasks_left; pending_.pop_front()) Run(pending_.front());
}

void Stream::Run(const std::function<void()>& task) {
  try {
    task();
  } catch (const KernelFault& fault) {
    if (!fault_) fault_.emplace(ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, fault.what());
  } catch (const std::exception& error) {
    if (!fault_) fault_.emplace(ACL_ERROR_RT_TS_ERROR, error.what());
  }
}

ASCEND_EXPORT aclError aclrtCreateStream(aclrtStream* stream) {
  return Enter(kAcl, __func__, [&] {
    Device& device = CurrentDevice();
    aclrtStream& created = Pointee(stream);
    Require(++device.streams <= kStreamsPerDevice, ACL_ERROR_RT_NO_STREAM_RESOURCE,
            "a device has only ", kStreamsPerDevice, " streams");
    created = Handles<Stream>::Add(std::make_shared<Stream>(device));
  });
}

ASCEND_EXPORT aclError aclrtSynchronizeStream(aclrtStream stream) {
  return Enter(kAcl, __func__, [&] { Stream::InCurrentContext(stream)->Synchronize(); });
}

ASCEND_EXPORT aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flags) {
  return Enter(kAcl, __func__, [&] {
    Device& device = CurrentDevice();
    aclrtEvent& created = Pointee(event);
    created = Handles<Event>::Add(std::make_shared<Event>(device, flags & ACL_EVENT_TIME_LINE));
  });
}

ASCEND_EXPORT aclError aclrtDestroyEvent(aclrtEvent event) {
  return Enter(kAcl, __func__, [&] { Handles<Event>::Remove(event); });
}

ASCEND_EXPORT aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream_handle) {
  return Enter(kAcl, __func__, [&] {
    const auto stream = Stream::InCurrentContext(stream_handle);
    const auto event = Handles<Event>::Get(handle);
    Require(&event->device == &stream->device, ACL_ERROR_RT_PARAM_INVALID,
            "the event and the stream are of different devices");
    event->reached = Event::Clock::time_point{};
    stream->Submit([event] { event->reached = Event::Clock::now(); });
  });
}

// The host's time for the simulation, not a model of the card's.
ASCEND_EXPORT aclError aclrtEventElapsedTime(float* ms, aclrtEvent start, aclrtEvent end) {
  return Enter(kAcl, __func__, [&] {
    const auto elapsed =
        Handles<Event>::Get(end)->Timestamp() - Handles<Event>::Get(start)->Timestamp();
    Pointee(ms) = std::chrono::duration<float, std::milli>(elapsed).count();
  });
}

}  // namespace ascend_simulator
