// The published figures of each chip that can be simulated. They are from CANN's platform files,
// but for the memory's peak rate, which is from MindSpore AKG's roofline table.

#ifndef ASCEND_SIMULATOR_CORE_CHIP_H_
#define ASCEND_SIMULATOR_CORE_CHIP_H_

#include <cstddef>
#include <string_view>

namespace ascend_simulator {

// One vector core's on-chip buffer (UB), and the blocks that it is addressed in.
inline constexpr std::size_t kBufferBytes = 192 * 1024;
inline constexpr std::size_t kBlockBytes = 32;

// One cube core's memories: L1 holds operands, L0A and L0B the parts being multiplied, L0C results.
inline constexpr std::size_t kL1Bytes = 512 * 1024;
inline constexpr std::size_t kL0Bytes = 64 * 1024;
inline constexpr std::size_t kL0CBytes = 128 * 1024;
// The simulator lays a core's memories end to end.
inline constexpr std::size_t kOnChipBytes = kL1Bytes + 2 * kL0Bytes + kL0CBytes;

// The cores that may share a block. A block of a vector kernel has only the first.
enum CoreIndex { kFirstVectorCore, kSecondVectorCore, kCubeCore, kCoresInBlock };
inline constexpr const char* kCoreNames[] = {"vector core 0", "vector core 1", "the cube core"};

// The shortest kernels in cards, on all cores and on one. The line between them is assumed.
inline constexpr double kLaunchSeconds = 3e-6, kLoneLaunchSeconds = 1.5e-6;

struct Chip {
  double l2_bytes() const { return l2_mib * double{1 << 20}; }

  std::string_view soc;
  int cube_cores;
  int vector_cores;
  int memory_gib;
  int l2_mib;
  double clock_hz;
  double memory_bytes_per_second;
};

inline constexpr Chip kChips[] = {
    {"Ascend910B1", 24, 48, 64, 192, 1.85e9, 1.8e12},
    {"Ascend910B2", 24, 48, 64, 192, 1.80e9, 1.8e12},
    {"Ascend910B3", 20, 40, 64, 192, 1.80e9, 1.6e12},
    {"Ascend910B4", 20, 40, 32, 96, 1.50e9, 0.8e12},
};

// Null if `soc` is not in kChips.
constexpr const Chip* FindChip(std::string_view soc) {
  for (const Chip& chip : kChips) {
    if (chip.soc == soc) return &chip;
  }
  return nullptr;
}

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_CHIP_H_
