// Scalar arithmetic on registers, defined for every input: unused lanes may hold anything.

#ifndef ASCEND_SIMULATOR_CORE_SCALAR_H_
#define ASCEND_SIMULATOR_CORE_SCALAR_H_

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "ascend_simulator/core/float16.h"
#include "ascend_simulator/core/view.h"

namespace ascend_simulator::scalar {

using Signed = std::int64_t;
using Unsigned = std::uint64_t;

inline Signed Wrap(Unsigned x, int spare_bits) { return Signed(x << spare_bits) >> spare_bits; }
inline Signed FromBool(bool x) { return -Signed{x}; }
inline float ToFloat(Signed x) { return BitCast<float>(std::int32_t(x)); }
inline Signed FromFloat(float x) { return BitCast<std::int32_t>(x); }

// Division by zero gives all ones, and leaves the dividend as the remainder.
inline Signed Divide(Signed a, Signed b) { return b == 0 ? -1 : b == -1 ? -Unsigned(a) : a / b; }
inline Signed Remainder(Signed a, Signed b) { return b == 0 ? a : b == -1 ? 0 : a % b; }
inline Unsigned DivideUnsigned(Unsigned a, Unsigned b) { return b == 0 ? -1 : a / b; }
inline Unsigned RemainderUnsigned(Unsigned a, Unsigned b) { return b == 0 ? a : a % b; }

inline Signed FloorDivide(Signed a, Signed b) {
  const Signed quotient = Divide(a, b);
  return quotient - ((a ^ b) < 0 && Unsigned(quotient) * b != Unsigned(a));
}

inline float Max(float a, float b) {
  return a != a || a > b || (a == b && std::signbit(b)) ? a : b;
}
inline float Min(float a, float b) {
  return a != a || a < b || (a == b && std::signbit(a)) ? a : b;
}

// The bit for less, equal, greater or unordered.
inline int Outcome(float a, float b) { return 1 << (3 - 3 * (a < b) - 2 * (a == b) - (a > b)); }

// Both of these truncate and saturate, and turn NaN into zero.
inline Signed ToSigned(float x, int spare_bits) {
  const Signed max = INT64_MAX >> spare_bits;
  const float limit = Unsigned(max) + 1;
  return x >= limit ? max : x >= -limit ? Signed(x) : x < 0 ? ~max : 0;
}

inline Unsigned ToUnsigned(float x, int spare_bits) {
  const Unsigned max = UINT64_MAX >> spare_bits;
  return x >= 2.0f * (max / 2 + 1) ? max : x > 0 ? Unsigned(x) : 0;
}

// In memory, a lone bit takes a byte.
inline int BytesOf(int spare_bits) { return (64 - spare_bits + 7) >> 3; }

inline Signed Load(const std::byte* address, int spare_bits) {
  if (spare_bits == 32) return Read<std::int32_t>(address);
  if (spare_bits == 0) return Read<std::int64_t>(address);
  if (spare_bits == 48) return Read<std::int16_t>(address);
  return Wrap(Read<std::int8_t>(address), spare_bits);
}

inline void Store(std::byte* address, int spare_bits, Signed x) {
  if (spare_bits == 32) return Write<std::int32_t>(address, x);
  if (spare_bits == 0) return Write<std::int64_t>(address, x);
  if (spare_bits == 48) return Write<std::int16_t>(address, x);
  Write<std::int8_t>(address, spare_bits == 63 ? x & 1 : x);
}

}  // namespace ascend_simulator::scalar

#endif  // ASCEND_SIMULATOR_CORE_SCALAR_H_
