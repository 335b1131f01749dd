#include "pjrt_plugin/runtime/trace.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

namespace npu::trace {
namespace {

// A device has only 65,536 events, and a loop can have more steps.
constexpr size_t kStepsPerBatch = 1024;
// Later spans are dropped, which bounds the memory of a trace that is left running.
constexpr size_t kMaxSpans = size_t{1} << 21;

std::atomic<bool> active{false};
std::mutex mutex;
auto& spans = *new std::vector<Span>;  // Device threads may outlive static destructors.

int64_t Now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

int64_t Between(aclrtEvent start, aclrtEvent end) {
  float milliseconds = 0;
  CANN_CALL(aclrtEventElapsedTime, &milliseconds, start, end);
  return static_cast<int64_t>(milliseconds * 1e6);
}

void Add(Span span) {
  std::lock_guard lock(mutex);
  if (active && spans.size() < kMaxSpans) spans.push_back(std::move(span));
}

}  // namespace

void Start() { active = true; }

std::vector<Span> Stop() {
  std::lock_guard lock(mutex);
  active = false;
  return std::exchange(spans, {});
}

bool IsActive() { return active; }

Recorder::Recorder(Context& context, std::shared_ptr<const Subject> program, aclrtStream main)
    : context_(context), program_(std::move(program)), main_(main), program_start_ns_(Now()) {
  Restart();
}

Recorder::~Recorder() {
  for (aclrtEvent event : events_) cann.aclrtDestroyEvent(event);
}

void Recorder::BeginStep(std::shared_ptr<const Subject> step, aclrtStream stream) {
  if (steps_.size() == kStepsPerBatch) {
    Collect();
    Restart();
  }
  steps_.push_back(std::move(step));
  Record(stream);
}

void Recorder::EndStep(aclrtStream stream) { Record(stream); }

void Recorder::Finish() {
  Collect();
  Add({context_.ordinal(), program_, program_start_ns_, Now() - program_start_ns_});
}

void Recorder::Restart() {
  recorded_ = 0;
  steps_.clear();
  origin_ns_ = Now();
  Record(main_);
}

void Recorder::Record(aclrtStream stream) {
  if (recorded_ == events_.size()) {
    aclrtEvent event = nullptr;
    CANN_CALL(aclrtCreateEventExWithFlag, &event, kAclEventTimeLine);
    events_.push_back(event);
  }
  CANN_CALL(aclrtRecordEvent, events_[recorded_++], stream);
}

void Recorder::Collect() {
  for (size_t i = 0; i < recorded_; ++i) CANN_CALL(aclrtSynchronizeEvent, events_[i]);
  for (size_t i = 0; i < steps_.size(); ++i) {
    aclrtEvent start = events_[2 * i + 1], end = events_[2 * i + 2];
    Add({context_.ordinal(), steps_[i], origin_ns_ + Between(events_[0], start),
         Between(start, end)});
  }
}

}  // namespace npu::trace
