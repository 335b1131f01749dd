// The 16-bit floats as element types, for loops that are written once for every type.

#ifndef ASCEND_SIMULATOR_NARROW_FLOATS_H_
#define ASCEND_SIMULATOR_NARROW_FLOATS_H_

#include <cstdint>

#include "ascend_simulator/core/float16.h"

namespace ascend_simulator {

template <float Widen(uint16_t), uint16_t Narrow(float)>
struct NarrowFloat {
  explicit NarrowFloat(float value) : bits(Narrow(value)) {}
  operator float() const { return Widen(bits); }
  uint16_t bits;
};

using Half = NarrowFloat<HalfToFloat, FloatToHalf>;
using BFloat16 = NarrowFloat<BFloat16ToFloat, FloatToBFloat16>;

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_NARROW_FLOATS_H_
