// How long device memory and its L2 cache take over one launch's traffic.

#ifndef ASCEND_SIMULATOR_CORE_MEMORY_MODEL_H_
#define ASCEND_SIMULATOR_CORE_MEMORY_MODEL_H_

#include "ascend_simulator/core/chip.h"

namespace ascend_simulator {

// Starting a burst, a contiguous run of device memory, takes as long as writing this many bytes.
// Fitted to the transposes in hicann/cann-bench.
inline constexpr double kBurstOverheadBytes = 192;
// How much of the rate of vector cores the cube cores reach. Fitted to the matmuls in cards.
inline constexpr double kCubeShareOfMemoryRate = 0.93;

struct Traffic {
  // Every byte read or written once, in long runs.
  static Traffic Streamed(double read, double written, double cached = 0) {
    return {read, written, 0, 0, cached};
  }

  double missed() const { return read - reread - cached; }

  double read = 0;
  double written = 0;
  // The parts of those two that meet what the launch itself has brought into L2.
  double reread = 0;
  double rewritten = 0;
  double cached = 0;  // The part of `read` that earlier launches left in L2.
  double bursts = 0;
};

// How many of `moved` bytes meet earlier ones in L2, when all are in an array of `size` bytes.
double RepeatedBytes(const Chip& chip, double moved, double size);

double MemorySeconds(const Chip& chip, const Traffic& traffic);

// The same at the memory's peak rate, with free bursts.
double LeastMemorySeconds(const Chip& chip, const Traffic& traffic);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_MEMORY_MODEL_H_
