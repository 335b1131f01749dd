// Reductions and scans. The assembler has made their axis the last, whatever its stride.

#ifndef ASCEND_SIMULATOR_CORE_LIBRARY_REDUCTIONS_H_
#define ASCEND_SIMULATOR_CORE_LIBRARY_REDUCTIONS_H_

#include "ascend_simulator/core/library/arithmetic.h"

namespace ascend_simulator {
namespace {

inline void CheckOuterSizes(const View& result, const View& source) {
  const Extents &a = result.layout->sizes, &b = source.layout->sizes;
  if (a[0] != b[0] || a[1] != b[1]) FaultOnShapes(*result.layout, *source.layout);
}

// How many neighbouring columns one vector can serve.
inline int ColumnsAtOnce(const View& result, const View& source) {
  return result.layout->strides[1] == 1 && source.layout->strides[1] == 1 ? kLanes : 1;
}

template <typename Op, typename T>
struct Reduction {
  using Lanes = typename T::Lanes;

  static void Run(const View* views, std::byte*) {
    const View &result = views[0], &source = views[1];
    CheckOuterSizes(result, source);
    const auto [planes, columns, length] = source.layout->sizes;
    const bool contiguous = source.layout->strides[kLast] == 1 && length > 1;
    const int step = contiguous ? 1 : ColumnsAtOnce(result, source);
    for (std::int64_t i = 0; i < planes; ++i) {
      for (std::int64_t j = 0; j < columns; j += step) {
        const std::byte* const first = source.Row(i, j);
        const Lanes x =
            contiguous ? OfRow(first, length) : Fold(first, source.Pitch(kLast), length);
        step == 1 ? StoreOne<T>(result.Row(i, j), x)
                  : StoreSome<T>(result.Row(i, j), x, columns - j);
      }
    }
  }

  static Lanes Identity() { return Splat<Lanes>(Op::template kIdentity<LaneOf<Lanes>>); }

  // Combines `count` vectors, `pitch` bytes apart, in four independent chains.
  static Lanes Fold(const std::byte* p, std::int64_t pitch, std::int64_t count) {
    Lanes a = Identity(), b = a, c = a, d = a;
    for (; count >= 4; count -= 4, p += 4 * pitch) {
      a = Op::Apply(a, T::Load(p));
      b = Op::Apply(b, T::Load(p + pitch));
      c = Op::Apply(c, T::Load(p + 2 * pitch));
      d = Op::Apply(d, T::Load(p + 3 * pitch));
    }
    a = Op::Apply(Op::Apply(a, b), Op::Apply(c, d));
    for (; count > 0; --count, p += pitch) a = Op::Apply(a, T::Load(p));
    return a;
  }

  // The result is in the first lane.
  static Lanes OfRow(const std::byte* row, std::int64_t length) {
    Lanes x = Fold(row, kVectorBytes<T>, length / kLanes);
    if (const int rest = length % kLanes; rest != 0) {
      const auto lane = Convert<decltype(x == x)>(kLaneIndex);
      x = Op::Apply(x, lane < rest ? T::Load(row + length / kLanes * kVectorBytes<T>) : Identity());
    }
    x = Op::Apply(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
    x = Op::Apply(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
    return Op::Apply(x, __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6));
  }
};

template <typename Op, typename T>
void Scan(const View* views, std::byte*) {
  const View &result = views[0], &source = views[1];
  CheckSameSizes(result, source);
  const auto [planes, columns, length] = source.layout->sizes;
  const int step = ColumnsAtOnce(result, source);
  for (std::int64_t i = 0; i < planes; ++i) {
    for (std::int64_t j = 0; j < columns; j += step) {
      const std::int64_t count = std::min<std::int64_t>(step, columns - j);
      auto total = Reduction<Op, T>::Identity();
      for (std::int64_t k = 0; k < length; ++k) {
        total = Op::Apply(total, T::Load(source.Row(i, j) + k * source.Pitch(kLast)));
        StoreSome<T>(result.Row(i, j) + k * result.Pitch(kLast), total, count);
      }
    }
  }
}

// The value and place of the element that no later one beats. A NaN beats any number.
template <typename Beats, typename T>
void FindExtreme(const View* views, std::byte*) {
  const View &values = views[0], &places = views[1], &source = views[2];
  CheckOuterSizes(values, source);
  CheckOuterSizes(places, source);
  const auto [planes, columns, length] = source.layout->sizes;
  const bool later_wins_ties = Beats::Apply(Floats{}, Floats{})[0];
  for (std::int64_t i = 0; i < planes; ++i) {
    for (std::int64_t j = 0; j < columns; ++j) {
      Floats best = T::Repeat(source.Row(i, j));
      std::int32_t place = 0;
      for (std::int32_t k = 1; k < length; ++k) {
        const Floats x = T::Repeat(source.Row(i, j) + k * source.Pitch(kLast));
        if (x[0] != x[0] ? later_wins_ties || best[0] == best[0] : Beats::Apply(x, best)[0]) {
          best = x;
          place = k;
        }
      }
      StoreOne<T>(values.Row(i, j), best);
      Write(places.Row(i, j), place);
    }
  }
}

}  // namespace
}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_LIBRARY_REDUCTIONS_H_
