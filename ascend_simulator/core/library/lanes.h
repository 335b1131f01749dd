// Eight elements at a time: how each type is loaded into lanes and stored from them.

#ifndef ASCEND_SIMULATOR_CORE_LIBRARY_LANES_H_
#define ASCEND_SIMULATOR_CORE_LIBRARY_LANES_H_

#include "ascend_simulator/core/library/prelude.h"

namespace ascend_simulator {
namespace {

constexpr int kLanes = 8;

template <typename T>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(T))]] = T;
};
template <typename T>
using Vector = typename VectorOf<T>::Type;
template <typename V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;

using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;  // Also a mask, in which true is -1.
using Words = Vector<std::uint32_t>;

constexpr Ints kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7};

template <typename V>
V Splat(LaneOf<V> x) {
  return V{x, x, x, x, x, x, x, x};
}

template <typename To, typename V>
To Convert(V x) {
  return __builtin_convertvector(x, To);
}

template <typename V>
V ReadVector(const std::byte* address) {
  V x;
  std::memcpy(&x, address, sizeof x);
  return x;
}

template <typename V>
void WriteVector(std::byte* address, V x) {
  std::memcpy(address, &x, sizeof x);
}

// The few operations for which compilers do not find the instruction on their own.
#if defined(ASCEND_SIMULATOR_AVX2)

constexpr int kUnroll = 4;

inline Floats MultiplyAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats SquareRoot(Floats x) { return _mm256_sqrt_ps(x); }
inline Floats Larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats Smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats RoundToEven(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
inline Floats RoundDown(Floats x) { return _mm256_floor_ps(x); }
inline std::uint8_t PackBits(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }

inline Ints LoadWidened(const std::byte* p, std::int8_t) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
}
inline Ints LoadWidened(const std::byte* p, std::uint8_t) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(p)));
}
inline Ints LoadWidened(const std::byte* p, std::int16_t) {
  return Ints(_mm256_cvtepi16_epi32(ReadVector<__m128i>(p)));
}

template <typename T>
void StoreNarrowed(std::byte* p, Ints x) {
  const auto low = __m256i(x & std::numeric_limits<std::make_unsigned_t<T>>::max());
  const auto shorts =
      _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  const __m128i packed = sizeof(T) == 2 ? shorts : _mm_packus_epi16(shorts, shorts);
  std::memcpy(p, &packed, kLanes * sizeof(T));
}

inline Floats LoadHalves(const std::byte* p) { return _mm256_cvtph_ps(ReadVector<__m128i>(p)); }
inline void StoreHalves(std::byte* p, Floats x) {
  WriteVector(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

constexpr int kUnroll = 1;

template <typename Function>
Floats EachLane(Floats x, Function function) {
  for (int i = 0; i < kLanes; ++i) x[i] = function(x[i]);
  return x;
}

inline Floats MultiplyAdd(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats SquareRoot(Floats x) { return EachLane(x, sqrtf); }
inline Floats Larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats Smaller(Floats a, Floats b) { return a < b ? a : b; }
inline Floats RoundToEven(Floats x) { return EachLane(x, nearbyintf); }
inline Floats RoundDown(Floats x) { return EachLane(x, floorf); }

inline std::uint8_t PackBits(Ints mask) {
  std::uint8_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= mask[i] & 1 << i;
  return bits;
}

template <typename T>
Ints LoadWidened(const std::byte* p, T) {
  return Convert<Ints>(ReadVector<Vector<T>>(p));
}

template <typename T>
void StoreNarrowed(std::byte* p, Ints x) {
  WriteVector(p, Convert<Vector<T>>(x));
}

inline Floats LoadHalves(const std::byte* p) {
  Floats x;
  for (int i = 0; i < kLanes; ++i) x[i] = HalfToFloat(Read<std::uint16_t>(p + 2 * i));
  return x;
}

inline void StoreHalves(std::byte* p, Floats x) {
  for (int i = 0; i < kLanes; ++i) Write(p + 2 * i, FloatToHalf(x[i]));
}

#endif

// Each element type has: Load and Store, of kLanes elements; Repeat, of one element in every lane.
// Narrow types are computed on in 32-bit lanes.

template <Type kElement, typename T>
struct Wide {
  static constexpr Type kType = kElement;
  using Scalar = T;
  using Lanes = Vector<T>;
  static Lanes Load(const std::byte* p) { return ReadVector<Lanes>(p); }
  static void Store(std::byte* p, Lanes x) { WriteVector(p, x); }
  static Lanes Repeat(const std::byte* p) { return Splat<Lanes>(Read<T>(p)); }
};

template <Type kElement, typename T>
struct Narrow {
  static constexpr Type kType = kElement;
  using Scalar = T;
  using Lanes = Ints;
  static Ints Load(const std::byte* p) { return LoadWidened(p, T{}); }
  static void Store(std::byte* p, Ints x) { StoreNarrowed<T>(p, x); }
  static Ints Repeat(const std::byte* p) { return Splat<Ints>(Read<T>(p)); }
};

using I8 = Narrow<Type::kI8, std::int8_t>;
using U8 = Narrow<Type::kU8, std::uint8_t>;
using I16 = Narrow<Type::kI16, std::int16_t>;
using I32 = Wide<Type::kI32, std::int32_t>;
using I64 = Wide<Type::kI64, std::int64_t>;
using F32 = Wide<Type::kF32, float>;

struct F16 {
  static constexpr Type kType = Type::kF16;
  using Lanes = Floats;
  static Floats Load(const std::byte* p) { return LoadHalves(p); }
  static void Store(std::byte* p, Floats x) { StoreHalves(p, x); }
  static Floats Repeat(const std::byte* p) {
    return Splat<Floats>(HalfToFloat(Read<std::uint16_t>(p)));
  }
};

struct BF16 {
  static constexpr Type kType = Type::kBF16;
  using Lanes = Floats;
  static Floats Load(const std::byte* p) { return Floats(Words(I16::Load(p)) << 16); }
  static void Store(std::byte* p, Floats x) {
    const auto bits = Words(x);
    I16::Store(p, Ints((x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
  }
  static Floats Repeat(const std::byte* p) { return Floats(Words(I16::Repeat(p)) << 16); }
};

struct Bit {
  static constexpr Type kType = Type::kBit;
  using Lanes = Ints;
  static Ints Load(const std::byte* p) {
    // Loading four bytes and broadcasting them is one instruction; only the first matters.
    return Ints(Splat<Words>(Read<std::uint32_t>(p)) << Words(31 - kLaneIndex)) < 0;
  }
  static void Store(std::byte* p, Ints mask) { Write(p, PackBits(mask)); }
  static Ints Repeat(const std::byte* p) { return Splat<Ints>(-(Read<std::uint8_t>(p) & 1)); }
};

// The bytes that kLanes elements take up.
template <typename T>
constexpr int kVectorBytes = BitsOf(T::kType) * kLanes / 8;

// Copies the first `bits` bits of `from`.
inline void CopyBits(std::byte* to, const std::byte* from, int bits) {
  for (; bits >= 32; bits -= 32, to += 4, from += 4) std::memcpy(to, from, 4);
  for (int step; bits > 0; bits -= step, ++to, ++from) {
    step = std::min(bits, 8);
    const auto mask = std::byte((1 << step) - 1);
    *to = (*to & ~mask) | (*from & mask);
  }
}

template <typename T>
[[gnu::noinline]] void StoreFirst(std::byte* p, typename T::Lanes x, int count) {
  std::byte whole[sizeof x] = {};
  T::Store(whole, x);
  CopyBits(p, whole, count * BitsOf(T::kType));
}

template <typename T>
void StoreOne(std::byte* p, typename T::Lanes x) {
  std::byte whole[kVectorBytes<T>];
  T::Store(whole, x);
  std::memcpy(p, whole, kVectorBytes<T> / kLanes);
}

// For the on-chip buffer, where the rest of a vector can be read and written back.
template <typename T>
void StoreSome(std::byte* p, typename T::Lanes x, std::int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return T::Store(p, x);
  if constexpr (BitsOf(T::kType) == 32 && kUnroll > 1) {
    T::Store(p, kLaneIndex < std::int32_t(count) ? x : T::Load(p));
  } else {
    StoreFirst<T>(p, x, count);
  }
}

}  // namespace
}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_LIBRARY_LANES_H_
