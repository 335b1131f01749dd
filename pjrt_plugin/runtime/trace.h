// Times steps on the device for jax.profiler.
#ifndef PJRT_PLUGIN_RUNTIME_TRACE_H_
#define PJRT_PLUGIN_RUNTIME_TRACE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "pjrt_plugin/runtime/context.h"
#include "pjrt_plugin/runtime/trace_subject.h"

namespace npu::trace {

struct Span {
  int device;
  std::shared_ptr<const Subject> subject;
  int64_t start_ns;  // Since the Unix epoch.
  int64_t duration_ns;
};

void Start();
std::vector<Span> Stop();
bool IsActive();

// Brackets the steps of one run with ACL events.
class Recorder {
 public:
  // The main stream must be idle, so that its first event marks a known time.
  Recorder(Context& context, std::shared_ptr<const Subject> program, aclrtStream main);
  Recorder(const Recorder&) = delete;
  ~Recorder();

  void BeginStep(std::shared_ptr<const Subject> step, aclrtStream stream);
  void EndStep(aclrtStream stream);
  void Finish();

 private:
  void Restart();
  void Record(aclrtStream stream);
  void Collect();

  Context& context_;
  const std::shared_ptr<const Subject> program_;
  const aclrtStream main_;
  int64_t program_start_ns_;
  int64_t origin_ns_ = 0;
  std::vector<aclrtEvent> events_;  // The origin, then a start and an end for each step.
  size_t recorded_ = 0;
  std::vector<std::shared_ptr<const Subject>> steps_;
};

}  // namespace npu::trace

#endif  // PJRT_PLUGIN_RUNTIME_TRACE_H_
