// Turns an operation on lanes into loops over rows.

#ifndef ASCEND_SIMULATOR_CORE_LIBRARY_LOOPS_H_
#define ASCEND_SIMULATOR_CORE_LIBRARY_LOOPS_H_

#include "ascend_simulator/core/library/lanes.h"

namespace ascend_simulator {
namespace {

// A source's row, by vectors.
template <typename T, bool kRepeats>
struct Source {
  explicit Source(const std::byte* row) : row(row) {}
  typename T::Lanes operator[](std::int64_t i) const { return T::Load(row + i * kVectorBytes<T>); }
  const std::byte* row;
};

template <typename T>
struct Source<T, true> {
  explicit Source(const std::byte* row) : lanes(T::Repeat(row)) {}
  typename T::Lanes operator[](std::int64_t) const { return lanes; }
  typename T::Lanes lanes;
};

template <typename Op, typename Out, typename... Sources>
void MapRow(std::byte* out, std::int64_t length, Sources... sources) {
  for (std::int64_t i = 0; length > 0; ++i, length -= kLanes) {
    StoreSome<Out>(out + i * kVectorBytes<Out>, Op::Apply(sources[i]...), length);
  }
}

// For a length that is a multiple of the batch. A batch is all loaded before any of it is stored,
// so that its vectors can overlap in the processor.
template <typename Op, typename Out, typename... Sources>
void MapRowInBatches(std::byte* out, std::int64_t length, Sources... sources) {
  for (std::int64_t i = 0; i < length / kLanes; i += kUnroll) {
    typename Out::Lanes batch[kUnroll];
#pragma GCC unroll kUnroll
    for (int j = 0; j < kUnroll; ++j) batch[j] = Op::Apply(sources[i + j]...);
#pragma GCC unroll kUnroll
    for (int j = 0; j < kUnroll; ++j) Out::Store(out + (i + j) * kVectorBytes<Out>, batch[j]);
  }
}

template <typename Op, typename Out, typename... In>
struct Elementwise {
  // A loop for each subset of the sources in `kMayRepeat`.
  template <unsigned kMayRepeat, std::size_t... kSubset>
  static constexpr Loops Variants(std::index_sequence<kSubset...>) {
    return {Variant<kSubset, (kSubset & ~kMayRepeat) == 0>(std::index_sequence_for<In...>())...};
  }

  template <unsigned kRepeats, bool kWanted, std::size_t... kIndex>
  static constexpr Loop Variant(std::index_sequence<kIndex...>) {
    if constexpr (kWanted) return Run<kRepeats, kIndex...>;
    return nullptr;
  }

  template <unsigned kRepeats, std::size_t... kIndex>
  static void Run(const Rows& rows, std::byte* const* data) {
    if constexpr (kUnroll > 1 && ((BitsOf(In::kType) <= 32) && ...) && BitsOf(Out::kType) <= 32) {
      if (rows.length % (kUnroll * kLanes) == 0)
        return Sweep<true, kRepeats, kIndex...>(rows, data);
    }
    Sweep<false, kRepeats, kIndex...>(rows, data);
  }

  template <bool kInBatches, unsigned kRepeats, std::size_t... kIndex>
  [[gnu::flatten, gnu::noinline]] static void Sweep(const Rows& rows, std::byte* const* data) {
    const std::int64_t length = rows.length;
    std::byte* out = data[0];
    const std::byte* in[] = {data[kIndex + 1]...};
    for (std::int64_t left = rows.count;;) {
      if constexpr (kInBatches) {
        MapRowInBatches<Op, Out>(out, length, Source<In, (kRepeats >> kIndex & 1)>(in[kIndex])...);
      } else {
        MapRow<Op, Out>(out, length, Source<In, (kRepeats >> kIndex & 1)>(in[kIndex])...);
      }
      if (--left == 0) return;
      out += rows.pitch[0];
      ((in[kIndex] += rows.pitch[kIndex + 1]), ...);
    }
  }
};

// Logic on packed bits needs no unpacking: a vector holds 256 of them.
template <typename Op, std::size_t... kIndex>
void MapPackedBits(const Rows& rows, std::byte* const* data) {
  constexpr std::int64_t kBits = 8 * sizeof(Ints);
  for (std::int64_t row = 0; row < rows.count; ++row) {
    for (std::int64_t i = 0; i < rows.length; i += kBits) {
      const Ints x = Op::Apply(I32::Load(data[kIndex] + row * rows.pitch[kIndex] + i / 8)...);
      std::byte* const out = data[0] + row * rows.pitch[0] + i / 8;
      if (rows.length - i >= kBits) {
        I32::Store(out, x);
      } else {
        CopyBits(out, reinterpret_cast<const std::byte*>(&x), rows.length - i);
      }
    }
  }
}

}  // namespace
}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_LIBRARY_LOOPS_H_
