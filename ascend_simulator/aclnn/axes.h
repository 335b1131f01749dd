// Loop nests over strided arrays.

#ifndef ASCEND_SIMULATOR_ACLNN_AXES_H_
#define ASCEND_SIMULATOR_ACLNN_AXES_H_

#include <array>
#include <cstdint>
#include <vector>

#include "ascend_simulator/core/view.h"

namespace ascend_simulator {

// One loop, and how many elements it advances each of up to three arrays.
struct Axis {
  int64_t size;
  std::array<int64_t, 3> strides;
};

inline constexpr int kMaxRank = 8;

// At most kMaxRank loops, the outermost first.
using Axes = std::vector<Axis>;

int64_t Count(const Axes& axes);

// The same iterations in the same order, by as few loops as possible but at least one.
Axes Coalesce(const Axes& axes);

// Writes where in `array` the iterations `first` to `first + count - 1` of coalesced axes are.
void Offsets(const Axes& axes, int array, int64_t first, int64_t count, int64_t* offsets);

inline int64_t Offset(const Axes& axes, int array, int64_t iteration) {
  int64_t offset;
  Offsets(axes, array, iteration, 1, &offset);
  return offset;
}

inline int64_t RoundUp(int64_t a, int64_t b) { return CeilDivide(a, b) * b; }

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_AXES_H_
