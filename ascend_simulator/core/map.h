// Applies an elementwise loop to operands of any layout.

#ifndef ASCEND_SIMULATOR_CORE_MAP_H_
#define ASCEND_SIMULATOR_CORE_MAP_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "ascend_simulator/core/view.h"

namespace ascend_simulator {

inline constexpr int kMaxMapOperands = 4;  // The result, then up to three sources.

template <typename T>
using PerOperand = std::array<T, kMaxMapOperands>;

// Equally spaced rows of contiguous elements, in each operand.
struct Rows {
  std::int64_t count;
  std::int64_t length;
  PerOperand<std::int64_t> pitch;  // Bytes to the next row.
};

using Loop = void (*)(const Rows& rows, std::byte* const* data);

// One operation's loops. Bit i of the index is set if source i repeats one element along each row.
// Only the first is always there.
using Loops = std::array<Loop, 1 << (kMaxMapOperands - 1)>;

// How to walk one set of layouts: worked out once, where they are static.
class Map {
 public:
  // A source may have size 1 along any axis. Throws KernelFault if the sizes differ otherwise.
  Map(const Loops& loops, const Layout* const* layouts, int operand_count);

  void Run(const View* views) const;

  // The loop that does all the work in one pass over rows(), if there is one.
  Loop loop() const { return sizes_[0] == 1 ? loop_ : nullptr; }
  const Rows& rows() const { return rows_; }
  // From one element of a row to the next.
  std::int64_t ElementBits(int operand) const { return strides_[operand][kLast]; }

 private:
  void MergeAxes();
  void RunStaged(const View* views) const;

  const Loops* loops_;
  int operand_count_;
  Extents sizes_;
  PerOperand<Extents> strides_{};  // In bits.
  Rows rows_{};
  Loop loop_ = nullptr;  // Null if no loop takes these rows as they lie.
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_MAP_H_
