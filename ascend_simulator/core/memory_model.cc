#include "ascend_simulator/core/memory_model.h"

#include <algorithm>

namespace ascend_simulator {
namespace {

// docs/simulator.md says what the names of the sources stand for.
// Fitted to bench, whose matrix-vector products reach 1.13 to 1.25 TB/s on a 910B2.
constexpr double kSustainedShareOfPeak = 2.0 / 3;
constexpr double kShareOfL2ForWrites = 1.0 / 3;  // Fitted to bench's elementwise kernels.
// For each cube core. The numbers are the platform files', and their unit is assumed.
constexpr double kL2ReadBytesPerCycle = 110;
constexpr double kL2WriteBytesPerCycle = 86;

double L2Bytes(const Chip& chip) { return chip.l2_mib * double{1 << 20}; }

// A launch's first writes stay in L2. The launch that reads them pays for the trip instead.
double BytesBeyondL2(const Chip& chip, const Traffic& traffic) {
  const double fresh = traffic.written - traffic.rewritten;
  return traffic.missed + std::max(0.0, fresh - kShareOfL2ForWrites * L2Bytes(chip));
}

}  // namespace

// Assumed: each byte's first read misses, and of later ones the share that L2 cannot hold.
double MissedBytes(const Chip& chip, double read, double size) {
  if (read <= size) return read;
  return size + (read - size) * std::max(0.0, 1 - L2Bytes(chip) / size);
}

// Assumed: writing a place again stays in L2, if the array fits the share for writes.
double RewrittenBytes(const Chip& chip, double written, double size) {
  return size <= kShareOfL2ForWrites * L2Bytes(chip) ? std::max(0.0, written - size) : 0;
}

double SustainedRate(const Chip& chip) {
  return kSustainedShareOfPeak * chip.memory_bytes_per_second;
}

double L2Seconds(const Chip& chip, const Traffic& traffic) {
  return (traffic.read / kL2ReadBytesPerCycle + traffic.written / kL2WriteBytesPerCycle) /
         (chip.cube_cores * chip.clock_hz);
}

double MemorySeconds(const Chip& chip, const Traffic& traffic) {
  const double bytes = BytesBeyondL2(chip, traffic) + kBurstOverheadBytes * traffic.bursts;
  return std::max(bytes / SustainedRate(chip), L2Seconds(chip, traffic));
}

double LeastMemorySeconds(const Chip& chip, const Traffic& traffic) {
  return std::max(BytesBeyondL2(chip, traffic) / chip.memory_bytes_per_second,
                  L2Seconds(chip, traffic));
}

}  // namespace ascend_simulator
