#include "ascend_simulator/aclnn/axes.h"

#include <algorithm>

namespace ascend_simulator {
namespace {

bool Continues(const Axis& outer, const Axis& inner) {
  return std::equal(outer.strides.begin(), outer.strides.end(), inner.strides.begin(),
                    [&](int64_t step, int64_t stride) { return step == stride * inner.size; });
}

}  // namespace

int64_t Count(const Axes& axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

Axes Coalesce(const Axes& axes) {
  if (const int64_t count = Count(axes); count <= 1) return {{count, {1, 1, 1}}};
  Axes merged;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (!merged.empty() && Continues(merged.back(), axis)) {
      merged.back() = {merged.back().size * axis.size, axis.strides};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

void Offsets(const Axes& axes, int array, int64_t first, int64_t count, int64_t* offsets) {
  const int last = static_cast<int>(axes.size()) - 1;
  int64_t index[kMaxRank];
  int64_t offset = 0;
  for (int axis = last; axis >= 0; --axis) {
    index[axis] = axis ? first % axes[axis].size : first;
    if (axis) first /= axes[axis].size;
    offset += index[axis] * axes[axis].strides[array];
  }
  const int64_t stride = axes[last].strides[array];
  while (count > 0) {
    const int64_t run = std::min(count, axes[last].size - index[last]);
    for (int64_t i = 0; i < run; ++i, offset += stride) *offsets++ = offset;
    count -= run;
    index[last] += run;
    for (int axis = last; axis > 0 && index[axis] == axes[axis].size; --axis) {
      offset += axes[axis - 1].strides[array] - index[axis] * axes[axis].strides[array];
      index[axis] = 0;
      ++index[axis - 1];
    }
  }
}

}  // namespace ascend_simulator
