// The elementwise operations, on lanes. Integers wrap; floats follow IEEE 754, subnormals included.

#ifndef ASCEND_SIMULATOR_CORE_LIBRARY_ARITHMETIC_H_
#define ASCEND_SIMULATOR_CORE_LIBRARY_ARITHMETIC_H_

#include "ascend_simulator/core/library/lanes.h"

namespace ascend_simulator {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// An operation that can reduce also has an identity.

struct Add {
  template <typename T>
  static constexpr T kIdentity = -T{0};
  static Floats Apply(Floats a, Floats b) { return a + b; }
  static Ints Apply(Ints a, Ints b) { return Ints(Words(a) + Words(b)); }
};

struct Subtract {
  static Floats Apply(Floats a, Floats b) { return a - b; }
  static Ints Apply(Ints a, Ints b) { return Ints(Words(a) - Words(b)); }
};

struct Multiply {
  template <typename T>
  static constexpr T kIdentity = 1;
  static Floats Apply(Floats a, Floats b) { return a * b; }
  static Ints Apply(Ints a, Ints b) { return Ints(Words(a) * Words(b)); }
};

struct Divide {
  static Floats Apply(Floats a, Floats b) { return a / b; }
};

// Both of these return NaN if either side is, as the vendor's scalar versions do.
struct Max {
  template <typename T>
  static constexpr T kIdentity =
      std::is_integral_v<T> ? std::numeric_limits<T>::min() : -std::numeric_limits<T>::infinity();
  static Floats Apply(Floats a, Floats b) { return a != a ? a : Larger(a, b); }
  static Ints Apply(Ints a, Ints b) { return a > b ? a : b; }
};

struct Min {
  template <typename T>
  static constexpr T kIdentity =
      std::is_integral_v<T> ? std::numeric_limits<T>::max() : std::numeric_limits<T>::infinity();
  static Floats Apply(Floats a, Floats b) { return a != a ? a : Smaller(a, b); }
  static Ints Apply(Ints a, Ints b) { return a < b ? a : b; }
};

struct And {
  template <typename T>
  static constexpr T kIdentity = -1;
  template <typename V>
  static V Apply(V a, V b) {
    return a & b;
  }
};

struct Or {
  template <typename T>
  static constexpr T kIdentity = 0;
  template <typename V>
  static V Apply(V a, V b) {
    return a | b;
  }
};

struct Xor {
  template <typename T>
  static constexpr T kIdentity = 0;
  template <typename V>
  static V Apply(V a, V b) {
    return a ^ b;
  }
};

struct Not {
  template <typename V>
  static V Apply(V x) {
    return ~x;
  }
};

struct Same {
  template <typename V>
  static V Apply(V x) {
    return x;
  }
};

struct Select {
  template <typename V>
  static V Apply(Ints condition, V a, V b) {
    return Convert<V>(condition) != 0 ? a : b;
  }
};

// A shift by the width or more leaves no bit of the value.
struct ShiftLeft {
  static Ints Apply(Ints x, Ints n) { return Ints(Words(x) << Words(n & 31)) & (Words(n) < 32); }
};

struct ShiftRight {
  static Ints Apply(Ints x, Ints n) { return x >> (Words(n) < 32 ? n : 31); }
};

template <typename Unsigned>
struct ShiftRightUnsigned {
  static Ints Apply(Ints x, Ints n) {
    const Words bits = Words(x) & std::numeric_limits<Unsigned>::max();
    return Ints(bits >> Words(n & 31)) & (Words(n) < 32);
  }
};

struct Equal {
  template <typename V>
  static Ints Apply(V a, V b) {
    return a == b;
  }
};

struct NotEqual {
  template <typename V>
  static Ints Apply(V a, V b) {
    return a != b;
  }
};

struct Less {
  static Ints Apply(Floats a, Floats b) { return a < b; }
};

struct LessEqual {
  static Ints Apply(Floats a, Floats b) { return a <= b; }
};

struct Greater {
  static Ints Apply(Floats a, Floats b) { return a > b; }
};

struct GreaterEqual {
  static Ints Apply(Floats a, Floats b) { return a >= b; }
};

struct Abs {
  static Floats Apply(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }
};

struct Relu {
  template <typename V>
  static V Apply(V x) {
    return Max::Apply(x, V{});
  }
};

struct Reciprocal {
  static Floats Apply(Floats x) { return 1.0f / x; }
};

struct Sqrt {
  static Floats Apply(Floats x) { return SquareRoot(x); }
};

struct Rsqrt {
  static Floats Apply(Floats x) { return 1.0f / SquareRoot(x); }
};

// Highest coefficient first.
template <typename... Rest>
Floats Polynomial(Floats x, float first, Rest... rest) {
  auto sum = Splat<Floats>(first);
  ((sum = MultiplyAdd(sum, x, Splat<Floats>(rest))), ...);
  return sum;
}

// ln 2 in two parts. The first is short, so its product with an exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1f;
constexpr float kLn2Low = 0x1.7f7d1cp-20f;

// 2^n e^r for |r| <= ln(2) / 2, with a minimax polynomial. About 1 ulp.
struct Exp {
  static Floats Apply(Floats x) {
    // Lanes that would underflow take no part, since processors are slow to underflow.
    const Ints vanishes = x < -104.0f;
    x = Floats(Ints(Smaller(Splat<Floats>(89.0f), x)) & ~vanishes);
    constexpr float kRounder = 0x1.8p23f;  // Added, it leaves an integer in the low bits.
    const Floats shifted = MultiplyAdd(x, Splat<Floats>(1.44269504f), Splat<Floats>(kRounder));
    const Floats n = shifted - kRounder;
    const Floats r =
        MultiplyAdd(n, Splat<Floats>(-kLn2Low), MultiplyAdd(n, Splat<Floats>(-kLn2High), x));
    const Floats y = Polynomial(r, 0.00138145604f, 0.0083687352f, 0.041668389f, 0.166665211f,
                                0.49999994f, 1.0f, 1.0f);
    // 2^n may be no normal float, so it is applied in halves.
    const Words half = Words(shifted) >> 1 << 23, whole = Words(shifted) << 23;
    const Floats scale = Floats((whole - half + (127 << 23)) & ~Words(vanishes));
    return y * Floats(half + (127 << 23)) * scale;
  }
};

// n ln 2 + ln(1 + f) for 1 + f within a factor sqrt(2) of 1, with a minimax polynomial. About 1
// ulp.
struct Log {
  static Floats Apply(Floats x) {
    // A subnormal's bits, read as an integer, are its value times 2^149.
    const Ints subnormal = Ints(x) < 0x800000;
    const auto bits = Words(subnormal ? Convert<Floats>(Ints(x)) : x);
    constexpr std::uint32_t kSqrtHalf = 0x3F3504F3;
    const Ints exponent = Ints(bits - kSqrtHalf) >> 23;
    const Floats f = Floats(bits - (Words(exponent) << 23)) - 1.0f;
    const auto n = Convert<Floats>(exponent - (subnormal & 149));
    const Floats curve =
        Polynomial(f, -0.0763449967f, 0.127615824f, -0.13160184f, 0.142017573f, -0.166233569f,
                   0.200012267f, -0.250008196f, 0.333333313f, -0.5f);
    const Floats small = MultiplyAdd(f * f, curve, n * kLn2Low) + f;
    const Floats y = MultiplyAdd(n, Splat<Floats>(kLn2High), small);
    const Floats outside = x == 0 ? Splat<Floats>(-kInfinity) : Splat<Floats>(kNaN);
    return x > 0 ? (x == kInfinity ? x : y) : outside;
  }
};

}  // namespace
}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_LIBRARY_ARITHMETIC_H_
