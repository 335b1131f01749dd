#include "ascend_simulator/aclnn/panel.h"

#include <algorithm>

namespace ascend_simulator {
namespace {

template <int kLanes>
struct Lanes {
  typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4)));
};

// Keeps kRows x kVectors sums in registers for the whole depth.
template <int kLanes, int kRows, int kVectors>
[[gnu::always_inline]] inline void MultiplyTile(const Scattered<const float>& lhs, int64_t row,
                                                const float* rhs, float* product) {
  using Vector = typename Lanes<kLanes>::Vector;
  const float* rows[kRows];
  Vector sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    rows[r] = lhs.data + lhs.rows[row + r < lhs.row_count ? row + r : row];
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Vector{};
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < lhs.column_count; ++k) {
    const Vector* factors = reinterpret_cast<const Vector*>(rhs) + 2 * k;
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) sums[r][v] += rows[r][lhs.columns[k]] * factors[v];
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      reinterpret_cast<Vector*>(product)[2 * (row + r) + v] = sums[r][v];
    }
  }
}

template <int kLanes>
[[gnu::always_inline]] inline void Multiply(const Scattered<const float>& lhs, const float* rhs,
                                            int64_t width, float* product) {
  for (int64_t row = 0; row < lhs.row_count; row += kTileRows) {
    const int64_t rows_left = lhs.row_count - row;
    if (width <= kLanes) {
      MultiplyTile<kLanes, kTileRows, 1>(lhs, row, rhs, product);
    } else if (rows_left <= 2) {
      MultiplyTile<kLanes, 2, 2>(lhs, row, rhs, product);
    } else if (rows_left <= 4) {
      MultiplyTile<kLanes, 4, 2>(lhs, row, rhs, product);
    } else {
      MultiplyTile<kLanes, kTileRows, 2>(lhs, row, rhs, product);
    }
  }
}

// Unlike the vector unit, the cube does not round products before it adds them.
#define MULTIPLY_WITH(name, lanes, ...)                                                     \
  [[gnu::optimize("fp-contract=fast"), __VA_ARGS__]] void name(                             \
      const Scattered<const float>& lhs, const float* rhs, int64_t width, float* product) { \
    Multiply<lanes>(lhs, rhs, width, product);                                              \
  }

MULTIPLY_WITH(MultiplyBaseline, 4)
#ifdef __x86_64__
MULTIPLY_WITH(MultiplyAvx2, 8, gnu::target("avx2,fma"))
MULTIPLY_WITH(MultiplyAvx512, 16, gnu::target("avx512f"))
#endif
#undef MULTIPLY_WITH

struct InstructionSet {
  int panel_width;
  decltype(&MultiplyPanel) multiply;
};

const InstructionSet kHost = []() -> InstructionSet {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) return {32, MultiplyAvx512};
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return {16, MultiplyAvx2};
#endif
  return {8, MultiplyBaseline};
}();

using Quad = Lanes<4>::Vector;

Quad& QuadAt(float* address) { return *reinterpret_cast<Quad*>(address); }
const Quad& QuadAt(const float* address) { return *reinterpret_cast<const Quad*>(address); }

// The rows of a 4 x 4 block.
struct Square {
  Quad rows[4];

  Square Transposed() const {
    typedef int Lane __attribute__((vector_size(16)));
    constexpr Lane kLow = {0, 4, 1, 5}, kHigh = {2, 6, 3, 7};
    const Quad a = __builtin_shuffle(rows[0], rows[2], kLow);
    const Quad b = __builtin_shuffle(rows[1], rows[3], kLow);
    const Quad c = __builtin_shuffle(rows[0], rows[2], kHigh);
    const Quad d = __builtin_shuffle(rows[1], rows[3], kHigh);
    return {{__builtin_shuffle(a, b, kLow), __builtin_shuffle(a, b, kHigh),
             __builtin_shuffle(c, d, kLow), __builtin_shuffle(c, d, kHigh)}};
  }
};

// Whether `kLength` offsets from `first` on exist and are consecutive.
template <int kLength>
bool IsRun(const int64_t* offsets, int64_t first, int64_t count) {
  if (first + kLength > count) return false;
  int64_t gaps = 0;
  for (int i = 1; i < kLength; ++i) gaps |= offsets[first + i] - offsets[first] - i;
  return gaps == 0;
}

enum class Direction { kLoad, kStore, kAdd };

// Moves between a matrix and a panel, four elements at a time wherever either its rows or its
// columns are consecutive.
template <Direction kDirection, typename Matrix, typename Panel>
void Move(const Scattered<Matrix> matrix, Panel* panel) {
  const auto move = [](auto& scattered, auto& dense) {
    if constexpr (kDirection == Direction::kLoad) dense = scattered;
    if constexpr (kDirection == Direction::kStore) scattered = dense;
    if constexpr (kDirection == Direction::kAdd) scattered += dense;
  };
  const auto move_quad = [](Matrix* scattered, auto* dense) {
    if constexpr (kDirection == Direction::kLoad) QuadAt(dense) = QuadAt(scattered);
    if constexpr (kDirection == Direction::kStore) QuadAt(scattered) = QuadAt(dense);
    if constexpr (kDirection == Direction::kAdd) QuadAt(scattered) += QuadAt(dense);
  };
  const int64_t width = kHost.panel_width;
  const auto [data, rows, row_count, columns, column_count] = matrix;

  int64_t j = 0;
  // Whole cache lines first: rows are often a power of two apart, and evict each other.
  for (; IsRun<16>(columns, j, column_count); j += 16) {
    for (int64_t i = 0; i < row_count; ++i) {
      Matrix* line = data + rows[i] + columns[j];
      for (int c = 0; c < 16; c += 4) move_quad(line + c, panel + i * width + j + c);
    }
  }
  for (; j < column_count; j += 4) {
    if (IsRun<4>(columns, j, column_count)) {
      Matrix* first = data + columns[j];
      for (int64_t i = 0; i < row_count; ++i) move_quad(first + rows[i], panel + i * width + j);
      continue;
    }
    const int64_t group = std::min<int64_t>(4, column_count - j);
    for (int64_t i = 0; i < row_count;) {
      Matrix* row = data + rows[i];
      Panel* dense = panel + i * width + j;
      if (group < 4 || !IsRun<4>(rows, i, row_count)) {
        for (int64_t c = 0; c < group; ++c) move(row[columns[j + c]], dense[c]);
        i += 1;
        continue;
      }
      Square square;
      if constexpr (kDirection == Direction::kLoad) {
        for (int c = 0; c < 4; ++c) square.rows[c] = QuadAt(row + columns[j + c]);
        square = square.Transposed();
        for (int r = 0; r < 4; ++r) QuadAt(dense + r * width) = square.rows[r];
      } else {
        for (int r = 0; r < 4; ++r) square.rows[r] = QuadAt(dense + r * width);
        square = square.Transposed();
        for (int c = 0; c < 4; ++c) {
          move_quad(row + columns[j + c], reinterpret_cast<const float*>(&square.rows[c]));
        }
      }
      i += 4;
    }
  }
}

}  // namespace

int PanelWidth() { return kHost.panel_width; }

void LoadPanel(const Scattered<const float>& from, float* panel) {
  if (from.column_count < kHost.panel_width) {
    std::fill_n(panel, from.row_count * kHost.panel_width, 0.0f);
  }
  Move<Direction::kLoad>(from, panel);
}

void StorePanel(const float* panel, const Scattered<float>& to, bool accumulate) {
  accumulate ? Move<Direction::kAdd>(to, panel) : Move<Direction::kStore>(to, panel);
}

void MultiplyPanel(const Scattered<const float>& lhs, const float* rhs, int64_t width,
                   float* product) {
  kHost.multiply(lhs, rhs, width, product);
}

}  // namespace ascend_simulator
