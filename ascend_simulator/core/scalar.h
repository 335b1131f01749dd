// Scalar arithmetic on registers, as hivmc writes it in LLVM IR. What LLVM leaves undefined is a
// fault here, even if the result goes unused.

#ifndef ASCEND_SIMULATOR_CORE_SCALAR_H_
#define ASCEND_SIMULATOR_CORE_SCALAR_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

#include "ascend_simulator/core/float16.h"
#include "ascend_simulator/core/view.h"

namespace ascend_simulator::scalar {

using Signed = std::int64_t;
using Unsigned = std::uint64_t;

inline Signed Wrap(Unsigned x, int spare_bits) { return Signed(x << spare_bits) >> spare_bits; }
inline Signed FromBool(bool x) { return -Signed{x}; }
inline float ToFloat(Signed x) { return BitCast<float>(std::int32_t(x)); }
inline Signed FromFloat(float x) { return BitCast<std::int32_t>(x); }

[[noreturn, gnu::cold, gnu::noinline]] inline void FaultAsUndefined(const char* what) {
  Fault(std::string("scalar code ") + what + ", which is undefined");
}

inline Unsigned UnsignedDivisor(Unsigned b) {
  if (b == 0) FaultAsUndefined("divides by zero");
  return b;
}

inline Signed Divisor(Signed a, Signed b, int spare_bits) {
  if (b == -1 && a == INT64_MIN >> spare_bits) FaultAsUndefined("divides the lowest integer by -1");
  return UnsignedDivisor(b);
}

inline Signed FloorDivide(Signed a, Signed b) { return a / b - ((a ^ b) < 0 && a % b != 0); }

inline int ShiftCount(Unsigned count, int spare_bits) {
  if (count >= Unsigned(64 - spare_bits)) FaultAsUndefined("shifts by its type's width or more");
  return count;
}

// NaN wins. Of two zeros, these give the second, whatever their signs.
inline float Max(float a, float b) { return a != a || a > b ? a : b; }
inline float Min(float a, float b) { return a != a || a < b ? a : b; }

// The bit for less, equal, greater or unordered.
inline int Outcome(float a, float b) { return 1 << (3 - 3 * (a < b) - 2 * (a == b) - (a > b)); }

// Drops the fraction. The result must lie in [lowest, limit).
inline float Truncated(float x, float lowest, float limit) {
  const float whole = std::trunc(x);
  if (!(whole >= lowest && whole < limit)) FaultAsUndefined("converts a float that does not fit");
  return whole;
}

inline Signed ToSigned(float x, int spare_bits) {
  const float limit = Unsigned{1} << (63 - spare_bits);
  return Truncated(x, -limit, limit);
}

inline Unsigned ToUnsigned(float x, int spare_bits) {
  return Truncated(x, 0, 2.0f * (Unsigned{1} << (63 - spare_bits)));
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
