#include "ascend_simulator/core/memory_model.h"

#include <algorithm>

namespace ascend_simulator {
namespace {

// docs/simulator.md says what the names of the sources stand for.
// Fitted to the sums and the elementwise kernels in cards.
constexpr double kReadShareOfPeak = 0.88, kWriteShareOfPeak = 0.66;
// For each cube core. The numbers are the platform files', and their unit is assumed.
constexpr double kL2ReadBytesPerCycle = 110;
constexpr double kL2WriteBytesPerCycle = 86;

// Assumed: a launch may leave in L2 as much as it found there, and the rest pushes older writes
// out. In cards, writes are free only where the reads hit.
double WrittenBack(const Traffic& traffic) {
  return std::max(0.0, traffic.written - traffic.rewritten - traffic.cached);
}

double L2Seconds(const Chip& chip, const Traffic& traffic) {
  return (traffic.read / kL2ReadBytesPerCycle + traffic.written / kL2WriteBytesPerCycle) /
         (chip.cube_cores * chip.clock_hz);
}

}  // namespace

// Assumed: after each byte's first access, the share of the array that L2 can hold stays there.
double RepeatedBytes(const Chip& chip, double moved, double size) {
  return moved <= size ? 0 : (moved - size) * std::min(1.0, chip.l2_bytes() / size);
}

double MemorySeconds(const Chip& chip, const Traffic& traffic) {
  const double as_written = WrittenBack(traffic) + kBurstOverheadBytes * traffic.bursts;
  const double at_peak = traffic.missed() / kReadShareOfPeak + as_written / kWriteShareOfPeak;
  return std::max(at_peak / chip.memory_bytes_per_second, L2Seconds(chip, traffic));
}

double LeastMemorySeconds(const Chip& chip, const Traffic& traffic) {
  return std::max((traffic.missed() + WrittenBack(traffic)) / chip.memory_bytes_per_second,
                  L2Seconds(chip, traffic));
}

}  // namespace ascend_simulator
