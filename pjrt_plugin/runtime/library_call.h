#ifndef PJRT_PLUGIN_RUNTIME_LIBRARY_CALL_H_
#define PJRT_PLUGIN_RUNTIME_LIBRARY_CALL_H_

#include <memory>

#include "pjrt_plugin/cann/api.h"
#include "pjrt_plugin/runtime/program.h"

namespace npu {

// One aclnn operator of a program, on one device. Its first phase, which plans the call and is
// slow, runs once: the executor is kept and given new addresses. If the library refuses to let it
// be kept, every call is planned again.
class LibraryCall {
 public:
  // Throws unless CANN has the operator, and it takes that many arguments.
  static void CheckAvailable(const Operator& op);

  // Needs a device's context, but none of its memory.
  static size_t WorkspaceSize(const Operator& op);

  // The frame's workspace must have that size.
  void Run(const Operator& op, const Frame& frame, aclrtStream stream);

  bool has_run() const { return has_run_; }

  class Plan;

 private:
  std::shared_ptr<Plan> kept_;
  bool reuse_refused_ = false;
  bool has_run_ = false;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_LIBRARY_CALL_H_
