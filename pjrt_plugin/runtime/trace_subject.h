// What a trace says about a program or a step. It may outlive the program.
#ifndef PJRT_PLUGIN_RUNTIME_TRACE_SUBJECT_H_
#define PJRT_PLUGIN_RUNTIME_TRACE_SUBJECT_H_

#include <memory>
#include <string>

namespace npu::trace {

// The chip that a program was compiled for, with its peak rates for one second.
struct Chip {
  std::string name;
  double flop_rate = 0, memory_rate = 0;
};

struct Subject {
  std::string label;
  std::shared_ptr<const Chip> chip = {};  // Only a program has one.

  // Only a step has the rest. Its figures are the cost model's, for one run.
  std::shared_ptr<const Subject> program = {};
  std::string routine = {};  // The kernel or the library's operator.
  std::string kind = {}, scope = {}, source = {};
  double flops = 0, bytes = 0;
};

}  // namespace npu::trace

#endif  // PJRT_PLUGIN_RUNTIME_TRACE_SUBJECT_H_
