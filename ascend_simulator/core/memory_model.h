// How long device memory and its L2 cache take over one launch's traffic.

#ifndef ASCEND_SIMULATOR_CORE_MEMORY_MODEL_H_
#define ASCEND_SIMULATOR_CORE_MEMORY_MODEL_H_

#include "ascend_simulator/core/chip.h"

namespace ascend_simulator {

// Starting a burst, a contiguous run of device memory, takes as long as moving this many bytes.
// Fitted to the transposes in hicann/cann-bench.
inline constexpr double kBurstOverheadBytes = 192;

struct Traffic {
  // Every byte read or written once, in long runs.
  static Traffic Streamed(double read, double written) { return {read, written, read, 0}; }

  double read = 0;
  double written = 0;
  double missed = 0;  // The part of `read` that is not in L2.
  double bursts = 0;
  double rewritten = 0;  // The part of `written` that replaces what the launch left in L2.
};

// How many of `read` bytes miss L2, when they all come from an array of `size` bytes.
double MissedBytes(const Chip& chip, double read, double size);

// How many of `written` bytes land on earlier ones in L2, in an array of `size` bytes.
double RewrittenBytes(const Chip& chip, double written, double size);

// Bytes a second that memory delivers in practice.
double SustainedRate(const Chip& chip);

// For traffic that never leaves the cache.
double L2Seconds(const Chip& chip, const Traffic& traffic);

double MemorySeconds(const Chip& chip, const Traffic& traffic);

// The same at the memory's peak rate, with free bursts.
double LeastMemorySeconds(const Chip& chip, const Traffic& traffic);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_MEMORY_MODEL_H_
