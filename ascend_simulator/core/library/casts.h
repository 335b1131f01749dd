// Conversions between types, in each of the vector unit's rounding modes.

#ifndef ASCEND_SIMULATOR_CORE_LIBRARY_CASTS_H_
#define ASCEND_SIMULATOR_CORE_LIBRARY_CASTS_H_

#include "ascend_simulator/core/library/arithmetic.h"

namespace ascend_simulator {
namespace {

enum class Rounding { kNearest, kAway, kFloor, kCeil, kTruncate, kOdd };

// To a whole number, still as a float.
template <Rounding kMode>
struct Round {
  static Floats Apply(Floats x) {
    if constexpr (kMode == Rounding::kNearest) return RoundToEven(x);
    if constexpr (kMode == Rounding::kFloor) return RoundDown(x);
    if constexpr (kMode == Rounding::kCeil) return -RoundDown(-x);
    const Floats magnitude = Abs::Apply(x);
    Floats whole = RoundDown(magnitude);
    if constexpr (kMode == Rounding::kAway) whole = magnitude - whole >= 0.5f ? whole + 1 : whole;
    return Floats(Words(whole) | (Words(x) & 0x80000000));
  }
};

// Saturates, and turns NaN into zero.
template <typename To, Rounding kMode>
struct FloatToInteger {
  using Lanes = typename To::Lanes;
  using Limits = std::numeric_limits<typename To::Scalar>;
  static Lanes Apply(Floats x) {
    constexpr float kTooLarge = 2.0f * (Limits::max() / 2 + 1);
    x = Larger(Splat<Floats>(Limits::min()), Round<kMode>::Apply(x));
    const auto fitting = Convert<Lanes>(Floats(Ints(x) & (x < kTooLarge)));
    return fitting | (Convert<Lanes>(x >= kTooLarge) & Limits::max());
  }
};

template <typename To>
struct Saturate {
  template <typename V>
  static typename To::Lanes Apply(V x) {
    using Limits = std::numeric_limits<typename To::Scalar>;
    x = x < Limits::min() ? Limits::min() : x;
    return Convert<typename To::Lanes>(x > Limits::max() ? Limits::max() : x);
  }
};

// As C++ converts: integers wrap, and floats round to nearest even, at the latest when stored.
template <typename To>
struct Plain {
  template <typename V>
  static typename To::Lanes Apply(V x) {
    return Convert<typename To::Lanes>(x);
  }
};

template <typename To>
struct FromBit {
  static typename To::Lanes Apply(Ints mask) { return Convert<typename To::Lanes>(mask & 1); }
};

// The neighbour of `x` in a float type, in a mode other than nearest even.
[[gnu::noinline]] inline float Neighbour(long double x, Type type, Rounding mode) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int fraction_bits = type == Type::kF32 ? 23 : type == Type::kF16 ? 10 : 7;
  const int max_exponent = type == Type::kF16 ? 15 : 127;
  const int unit = std::max(std::ilogb(x), 1 - max_exponent) - fraction_bits;
  const long double units = std::ldexp(std::abs(x), -unit), whole = std::floor(units);
  const bool outward = mode == (x < 0 ? Rounding::kFloor : Rounding::kCeil);
  const bool up =
      mode == Rounding::kAway
          ? units - whole >= 0.5L
          : units > whole && (outward || (mode == Rounding::kOdd && std::fmod(whole, 2) == 0));
  const long double largest = std::ldexp(2 - std::ldexp(1.0L, -fraction_bits), max_exponent);
  long double magnitude = std::ldexp(whole + up, unit);
  if (magnitude > largest) magnitude = outward || mode == Rounding::kAway ? kInfinity : largest;
  return std::copysign(magnitude, x);
}

template <typename To, Rounding kMode>
struct ToFloat {
  template <typename V>
  static Floats Apply(V x) {
    if constexpr (kMode == Rounding::kNearest) return Convert<Floats>(x);
    Floats y;
    for (int i = 0; i < kLanes; ++i) y[i] = Neighbour(x[i], To::kType, kMode);
    return y;
  }
};

}  // namespace
}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_LIBRARY_CASTS_H_
