#include "ascend_simulator/aclnn/time_model.h"

#include <algorithm>
#include <cmath>

#include "ascend_simulator/aclnn/axes.h"
#include "ascend_simulator/core/memory_model.h"

namespace ascend_simulator {
namespace {

// docs/simulator.md says what the names of the sources stand for.

// In a cycle, a cube core multiplies two 16 x 16 blocks of a 16-bit type; float32 takes four,
// and int8 half (pto). No rate is published for HF32, so it is modelled as float32.
constexpr int64_t kCubeSide = 16;
constexpr int kFloat32Cycles = 4;

// Fitted to bench, as is the `hypot` in ProductSeconds.
constexpr double kStartSeconds = 5e-6;
constexpr double kShareOfPeak = 0.75, kWeightGradientShareOfPeak = 0.55;
constexpr int64_t kProductTileShort = 128, kProductTileLong = 256;  // Assumed.
constexpr double kTileLoadBytesPerSecond = 135.0 * (1 << 30);       // For one core (pto).

constexpr int64_t kLongSequence = 1024;

// The operator's tiling source says when it cuts rows into two or three planes. For groups it has
// two such routines, and under determinism takes the second. That they are as fast is assumed.
constexpr int kIntegerPlanes = 3;
constexpr double kPlaneSeconds = 3e-6;  // Assumed.

// Measured on a 910B2, and scaled to other chips.
constexpr const Chip& kMeasuredChip = *FindChip("Ascend910B2");
constexpr double kConversionSecondsPerElement = 4.2e-12;  // Fitted to bench's convolutions.
// Fitted to pto and bench.
constexpr double kAttentionStartSeconds = 45e-6;
constexpr double kSecondsPerScore = 3.5e-12;  // Forward, in 16 bits, with heads of 128.
constexpr double kMeasuredHeadSize = 128;
constexpr double kFloat32AttentionFactor = 2.2;  // Assumed: a plain float32 product's rate.

double CyclesPerSecond(const Chip& chip) { return chip.cube_cores * chip.clock_hz; }

double UsefulCycles(const Products& p) {
  const double cycles_per_block = p.element_bytes == 4 ? kFloat32Cycles : p.element_bytes / 2.0;
  return 1.0 * p.batch * p.m * p.n * p.k * cycles_per_block / (kCubeSide * kCubeSide * kCubeSide);
}

// Arithmetic and memory overlap only in part: the longer dominates, but the shorter is not free.
double ProductSeconds(const Chip& chip, Products p, double share_of_peak, double memory_seconds) {
  for (int64_t* size : {&p.m, &p.n, &p.k}) *size = RoundUp(*size, kCubeSide);
  return std::hypot(UsefulCycles(p) / CyclesPerSecond(chip) / share_of_peak, memory_seconds);
}

// Each tile of the result loads its own rows and columns, which limits narrow products.
double TileLoadSeconds(const Chip& chip, const Products& p) {
  const auto [narrow, wide] = std::minmax(p.m, p.n);
  const double lines = 1.0 * narrow * CeilDivide(wide, kProductTileLong) +
                       1.0 * wide * CeilDivide(narrow, kProductTileShort);
  return lines * p.batch * p.k * p.element_bytes / (chip.cube_cores * kTileLoadBytesPerSecond);
}

// How many keys a block of queries visits, on average.
double MeanKeysVisited(const AttentionSizes& sizes) {
  double visited = 0;
  for (int64_t query = 0; query < sizes.queries; query += kTileQueries) {
    const int64_t last_query = std::min(query + kTileQueries, sizes.queries) - 1;
    const int64_t first = sizes.band.FirstKey(query, sizes.keys);
    const int64_t end = sizes.band.EndKey(last_query, sizes.keys);
    if (first >= end) continue;
    visited += std::min(RoundUp(end, kTileKeys), RoundUp(sizes.keys, kTileQueries)) -
               first / kTileKeys * kTileKeys;
  }
  return visited / CeilDivide(sizes.queries, kTileQueries);
}

// The cost of a score, relative to the measured case. Its products grow with the head, but the
// float32 scores and partial results that must leave the cube hardly shrink with it. Forward,
// and from heads of 128 up, that is bench's. For smaller heads it is assumed, since pto limits
// those stores to 70 GiB/s a core. So is the gradient's five products for two: we found no
// published time.
double RelativeScoreCost(const AttentionSizes& sizes, bool backward) {
  const double head = RoundUp(sizes.head_size, kCubeSide) / kMeasuredHeadSize;
  const double type_factor = sizes.element_bytes == 4 ? kFloat32AttentionFactor : 1;
  const double products = (backward ? 5 : 2) / 2.0 * head * type_factor;
  const double bytes_leaving_the_cube = backward ? 8 + 3 * head : 4 + head;
  return std::max(products, bytes_leaving_the_cube / 5);
}

// To add up in a fixed order, such a gradient gives each key head wholly to one vector core
// (flash_attention_score_grad_tiling_s1s2_bn2.cpp).
bool SharesOutOnlyKeyHeads(const AttentionSizes& s) {
  const bool is_short = std::max(s.queries, s.keys) < kLongSequence;
  return s.deterministic && s.value_size == s.head_size && (s.element_bytes == 4 || is_short);
}

// With few rows, the library cuts x into integer planes and multiplies the weights as they are.
bool MultipliesIntegers(const WeightQuantSizes& s) {
  if (s.must_widen) return false;
  if (s.group == 0) {
    return s.m <= 64 && s.k % 32 == 0 && s.n % 32 == 0 && (s.is_transposed || !s.is_int4);
  }
  return s.is_int4 && !s.is_transposed && (s.group == 64 || s.group == 128) && s.m <= s.group / 8 &&
         s.k % s.group == 0 && s.n % 64 == 0;
}

}  // namespace

CubeKernel MatmulKernel(const Products& products) {
  return {UsefulCycles(products), [=](const Chip& chip, double memory_seconds) {
            return kStartSeconds +
                   std::max(ProductSeconds(chip, products, kShareOfPeak, memory_seconds),
                            TileLoadSeconds(chip, products));
          }};
}

CubeKernel WeightQuantKernel(const WeightQuantSizes& s) {
  const CubeKernel planes = MatmulKernel({1, kIntegerPlanes * s.m, s.n, s.k, 1});
  const CubeKernel widened = MatmulKernel({1, s.m, s.n, s.k, 2});
  const double least_cycles = std::min(planes.useful_cycles, widened.useful_cycles);
  return {least_cycles, [=](const Chip& chip, double memory_seconds) {
            if (MultipliesIntegers(s)) return kPlaneSeconds + planes.seconds(chip, memory_seconds);
            // Assumed: the vector cores hand the widened weights to the cube through L2.
            const double weights = 1.0 * s.k * s.n, stored = weights / (s.is_int4 ? 2 : 1);
            const double handing = L2Seconds(chip, {stored + 2 * weights, 2 * weights});
            return widened.seconds(chip, std::max(memory_seconds, handing));
          }};
}

// A group ends, on average, half way through a tile. This fits bench.
int64_t ModelledGroupSize(int64_t rows, int64_t groups) {
  return CeilDivide(rows, groups) + kProductTileShort / 2;
}

// Assumed: a product for each tap. The input's gradient also visits inputs that a stride skips.
CubeKernel ConvolutionKernel(const ConvolutionSizes& s, bool computes_weight) {
  // Narrow groups are merged until they fill the cube's blocks.
  const int64_t merged =
      std::clamp<int64_t>(kCubeSide / std::min(s.inputs, s.outputs), 1, s.groups);
  const Products useful{s.groups * s.taps, s.places, s.outputs, s.inputs, s.element_bytes};
  const Products run{CeilDivide(s.groups, merged) * s.taps, s.places, merged * s.outputs,
                     merged * s.inputs, s.element_bytes};
  const double share = computes_weight ? kWeightGradientShareOfPeak : kShareOfPeak;
  return {UsefulCycles(useful), [=](const Chip& chip, double memory_seconds) {
            return kStartSeconds + ProductSeconds(chip, run, share, memory_seconds);
          }};
}

CubeKernel AttentionKernel(const AttentionSizes& sizes, bool backward) {
  const double keys = MeanKeysVisited(sizes);
  const Products useful{sizes.heads * (backward ? 5 : 2), sizes.queries,
                        std::min<int64_t>(keys, sizes.keys), sizes.head_size, sizes.element_bytes};
  return {UsefulCycles(useful), [=](const Chip& chip, double memory_seconds) {
            const int64_t blocks = sizes.heads * CeilDivide(sizes.queries, kTileQueries);
            double scores = keys * kTileQueries * RoundUp(blocks, chip.cube_cores);
            if (backward && SharesOutOnlyKeyHeads(sizes)) {
              const double rounds = CeilDivide(sizes.key_heads, chip.vector_cores);
              const double of_one_head = keys * kTileQueries * blocks / sizes.key_heads;
              scores = std::max(scores, of_one_head * rounds * chip.vector_cores);
            }
            const double seconds = scores * kSecondsPerScore * RelativeScoreCost(sizes, backward) *
                                   CyclesPerSecond(kMeasuredChip) / CyclesPerSecond(chip);
            return kAttentionStartSeconds + std::max(seconds, memory_seconds);
          }};
}

// By the operators' sources, the library converts a convolution's three tensors, any strided tensor
// but a transposed matrix, and those that matmul_copies.cc names. It converts attention's if the
// head size is no multiple of 16, or if positions lie over 65,535 elements apart.
double ConversionSeconds(const Chip& chip, int64_t elements, int element_bytes, ConvertedBy kind) {
  const double bytes = 1.0 * elements * element_bytes;
  const double shuffling =
      elements * kConversionSecondsPerElement * SustainedRate(kMeasuredChip) / SustainedRate(chip);
  const double start = kind == ConvertedBy::kOwnKernel ? kStartSeconds : 0;
  return start + std::max(shuffling, MemorySeconds(chip, Traffic::Streamed(bytes, bytes)));
}

}  // namespace ascend_simulator
