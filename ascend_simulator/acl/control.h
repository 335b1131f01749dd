// What ascend_simulator/control.py sets: the machine that is simulated, and faults to inject.

#ifndef ASCEND_SIMULATOR_ACL_CONTROL_H_
#define ASCEND_SIMULATOR_ACL_CONTROL_H_

#include <atomic>
#include <string>

#include "ascend_simulator/core/kernel.h"

namespace ascend_simulator {

inline constexpr int kMaxDevices = 64;

struct Machine {
  std::atomic<const Chip*> chip{FindChip("Ascend910B4")};
  std::atomic<int> device_count{1};
  std::atomic<bool> deterministic{false};  // aclnn reads one value for the whole process.
  // Poisons fresh memory, looks for races, and holds work back until somebody waits for it.
  std::atomic<bool> checking{false};
  std::atomic<uint64_t> iteration_limit{Launch().iteration_limit};
};

inline Machine machine;

std::string BlasPath();

enum class InjectedFault {
  kOutOfMemory,
  kDeviceFault,
  kExecutorReuse,
  kLostWait,
  kCapture,
  kOperatorLoad,
  kPeerCopy,
  kAbort,
  kCount
};

// Counts one occasion for `fault`, and says whether it strikes now.
bool Strikes(InjectedFault fault);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACL_CONTROL_H_
