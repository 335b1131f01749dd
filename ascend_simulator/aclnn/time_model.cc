#include "ascend_simulator/aclnn/time_model.h"

#include <algorithm>
#include <cmath>

#include "ascend_simulator/aclnn/axes.h"

namespace ascend_simulator {
namespace {

// docs/simulator.md says what the names of the sources stand for.

// In a cycle, a cube core multiplies two 16 x 16 blocks of a 16-bit type; float32 takes four,
// and int8 half (pto). No rate is published for HF32, so it is modelled as float32.
constexpr int64_t kCubeSide = 16;
constexpr int kFloat32Cycles = 4;

// Fitted to bench and cards, as is the power in Overlapped.
constexpr double kStartSeconds = 5e-6;
// Of the cube's peak, fitted to cards and bench. A plain product reaches the most. One whose left
// side is transposed, or whose rows are in groups or windows, waits more for its operands.
constexpr double kPlainShare = 0.87, kAwkwardShare = 0.75, kFilterGradientShare = 0.55;
constexpr int64_t kProductTileShort = 128, kProductTileLong = 256;  // Assumed.
// Fitted to cards: beyond this the library cuts smaller tiles, and one core draws no more.
constexpr double kMostIdling = 1.5, kMissBytesPerSecond = 72e9;
// Assumed. It explains the one gradient over 151,936 logits in cards.
constexpr double kShareOfL2ForPanel = 0.5;
constexpr double kTileLoadBytesPerSecond = 135.0 * (1 << 30);  // For one core (pto).
constexpr double kTileStoreBytesPerSecond = 70.0 * (1 << 30);

constexpr int64_t kLongSequence = 1024;

// The operator's tiling source says when it cuts rows into two or three planes. For groups it has
// two such routines, and under determinism takes the second. That they are as fast is assumed.
constexpr int kIntegerPlanes = 3;
// Fitted to cards for int8, and assumed for int4. The second is for each element of the rows.
constexpr double kWeightQuantStartSeconds = 15e-6, kCuttingSecondsPerElement = 80e-12;

// Times are those of a 910B2, and are scaled to other chips.
constexpr const Chip& kMeasuredChip = *FindChip("Ascend910B2");
// Fitted to the convolutions of bench and cards.
constexpr double kConversionSecondsPerElement = 4.2e-12, kFilterSecondsPerByte = 10e-12;
// Fitted to pto, bench and cards.
constexpr double kAttentionStartSeconds = 45e-6;
constexpr double kSecondsPerScore = 3.5e-12;  // Forward, in 16 bits, with heads of 128.
constexpr double kMaskedTileSurcharge = 0.5;
constexpr double kMeasuredHeadSize = 128;
constexpr double kFloat32AttentionFactor = 2.2;  // Assumed: a plain float32 product's rate.

double CyclesPerSecond(const Chip& chip) { return chip.cube_cores * chip.clock_hz; }

double UsefulCycles(const Products& p) {
  const double cycles_per_block = p.element_bytes == 4 ? kFloat32Cycles : p.element_bytes / 2.0;
  return 1.0 * p.batch * p.m * p.n * p.k * cycles_per_block / (kCubeSide * kCubeSide * kCubeSide);
}

double CubeSeconds(const Chip& chip, Products p) {
  for (int64_t* size : {&p.m, &p.n, &p.k}) *size = RoundUp(*size, kCubeSide);
  return UsefulCycles(p) / CyclesPerSecond(chip);
}

// Arithmetic and memory overlap only in part: the longer dominates, but the shorter is not free.
double Overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

double ProductSeconds(const Chip& chip, const Products& p, double share, Traffic traffic) {
  const auto [narrow, wide] = std::minmax(p.m, p.n);
  const int64_t down = CeilDivide(narrow, kProductTileShort);
  const int64_t across = CeilDivide(wide, kProductTileLong);
  const double line_bytes = 1.0 * p.k * p.element_bytes;

  // Cores take tiles in whole rounds.
  const int64_t tiles = std::max<int64_t>(p.batch * down * across, 1);
  const double idling = std::min(1.0 * RoundUp(tiles, chip.cube_cores) / tiles, kMostIdling);

  // The larger operand is read once for each panel of the smaller that L2 holds.
  const double panels = narrow * line_bytes / (kShareOfL2ForPanel * chip.l2_bytes());
  traffic.read += (std::max(1.0, std::min<double>(panels, down)) - 1) * p.batch * wide * line_bytes;
  const double memory =
      std::max(MemorySeconds(chip, traffic) / kCubeShareOfMemoryRate,
               idling * traffic.missed() / (chip.cube_cores * kMissBytesPerSecond));

  // Each tile loads its own rows and columns, which limits narrow products, and stores its
  // results, which limits shallow ones.
  const double loaded = p.batch * line_bytes * (narrow * across + wide * down);
  const double transfers =
      std::max(loaded / kTileLoadBytesPerSecond, traffic.written / kTileStoreBytesPerSecond);
  return kStartSeconds + std::max(Overlapped(CubeSeconds(chip, p) * idling / share, memory),
                                  transfers / chip.cube_cores);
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

CubeKernel MatmulKernel(const Products& products, bool is_left_transposed) {
  const double share = is_left_transposed ? kAwkwardShare : kPlainShare;
  return {UsefulCycles(products), [=](const Chip& chip, const Traffic& traffic) {
            return ProductSeconds(chip, products, share, traffic);
          }};
}

CubeKernel WeightQuantKernel(const WeightQuantSizes& s) {
  const Products planes{1, kIntegerPlanes * s.m, s.n, s.k, 1}, widened{1, s.m, s.n, s.k, 2};
  return {UsefulCycles(widened), [=](const Chip& chip, const Traffic& traffic) {
            if (MultipliesIntegers(s)) {
              const double cutting = s.m * s.k * kCuttingSecondsPerElement *
                                     CyclesPerSecond(kMeasuredChip) / CyclesPerSecond(chip);
              return kWeightQuantStartSeconds + cutting +
                     ProductSeconds(chip, planes, kPlainShare, traffic);
            }
            // Assumed: the vector cores hand the widened weights to the cube through L2.
            const double weights = 1.0 * s.k * s.n, stored = weights / (s.is_int4 ? 2 : 1);
            Traffic widening = Traffic::Streamed(stored, 2 * weights);
            widening.rewritten = widening.written;
            const double rest = traffic.read - stored;
            const Traffic product =
                Traffic::Streamed(rest, traffic.written, std::min(traffic.cached, rest));
            return kWeightQuantStartSeconds + MemorySeconds(chip, widening) +
                   ProductSeconds(chip, widened, kPlainShare, product);
          }};
}

CubeKernel GroupedKernel(const GroupedSizes& s) {
  const auto [groups, m, n, k, element_bytes] = s.whole;
  const int64_t in_use = std::max<int64_t>(s.groups_in_use, 1);
  // A group ends, on average, half way through a tile. This fits bench. That empty groups
  // and rows in no group are free is assumed.
  const int64_t each = CeilDivide(s.covered, in_use) + kProductTileShort / 2;
  const Products run{in_use, s.by_rows ? each : m, n, s.by_rows ? k : each, element_bytes};
  const Products useful{1, s.by_rows ? s.covered : m, n, s.by_rows ? k : s.covered, element_bytes};
  CubeKernel kernel{UsefulCycles(useful), [=](const Chip& chip, const Traffic& traffic) {
                      return ProductSeconds(chip, run, kAwkwardShare, traffic);
                    }};
  if (s.by_rows) {
    kernel.unread_bytes = (m - s.covered + (groups - s.groups_in_use) * n) * k * element_bytes;
    kernel.unwritten_bytes = (m - s.covered) * n * element_bytes;
  } else {
    kernel.unread_bytes = (k - s.covered) * (m + n) * element_bytes;
  }
  return kernel;
}

// Assumed: a product for each tap. The input's gradient also visits inputs that a stride skips.
CubeKernel ConvolutionKernel(const ConvolutionSizes& s, bool computes_weight) {
  // Narrow groups are merged until they fill the cube's blocks.
  const int64_t merged =
      std::clamp<int64_t>(kCubeSide / std::min(s.inputs, s.outputs), 1, s.groups);
  const Products useful{s.groups * s.taps, s.places, s.outputs, s.inputs, s.element_bytes};
  const Products run{CeilDivide(s.groups, merged) * s.taps, s.places, merged * s.outputs,
                     merged * s.inputs, s.element_bytes};
  // With float32 the cube is so slow that its operands are always there.
  const double share = s.element_bytes == 4 ? kPlainShare
                       : computes_weight    ? kFilterGradientShare
                                            : kAwkwardShare;
  return {UsefulCycles(useful), [=](const Chip& chip, const Traffic& traffic) {
            return kStartSeconds +
                   Overlapped(CubeSeconds(chip, run) / share,
                              MemorySeconds(chip, traffic) / kCubeShareOfMemoryRate);
          }};
}

CubeKernel AttentionKernel(const AttentionSizes& sizes, bool backward) {
  const double visited = MeanKeysVisited(sizes);
  // Each block of queries pays more for a tile that the mask cuts through.
  const double keys =
      visited + sizes.has_mask * kMaskedTileSurcharge * std::min<double>(visited, kTileKeys);
  const Products useful{sizes.heads * (backward ? 5 : 2), sizes.queries,
                        std::min<int64_t>(visited, sizes.keys), sizes.head_size,
                        sizes.element_bytes};
  return {UsefulCycles(useful), [=](const Chip& chip, const Traffic& traffic) {
            const int64_t blocks = sizes.heads * CeilDivide(sizes.queries, kTileQueries);
            double scores = keys * kTileQueries * RoundUp(blocks, chip.cube_cores);
            if (backward && SharesOutOnlyKeyHeads(sizes)) {
              const double rounds = CeilDivide(sizes.key_heads, chip.vector_cores);
              const double of_one_head = keys * kTileQueries * blocks / sizes.key_heads;
              scores = std::max(scores, of_one_head * rounds * chip.vector_cores);
            }
            const double seconds = scores * kSecondsPerScore * RelativeScoreCost(sizes, backward) *
                                   CyclesPerSecond(kMeasuredChip) / CyclesPerSecond(chip);
            return kAttentionStartSeconds + std::max(seconds, MemorySeconds(chip, traffic));
          }};
}

// By the operators' sources, the library converts a convolution's three tensors, any strided tensor
// but a transposed matrix, and those that matmul_copies.cc names. It converts attention's if the
// head size is no multiple of 16, or if positions lie over 65,535 elements apart.
double ConversionSeconds(const Chip& chip, int64_t elements, int element_bytes, ConvertedBy kind) {
  const double bytes = 1.0 * elements * element_bytes;
  const double measured = kind == ConvertedBy::kFilterKernel
                              ? bytes * kFilterSecondsPerByte
                              : elements * kConversionSecondsPerElement;
  const double shuffling =
      measured * kMeasuredChip.memory_bytes_per_second / chip.memory_bytes_per_second;
  const double start = kind == ConvertedBy::kSameKernel ? 0 : kStartSeconds;
  return start + std::max(shuffling, MemorySeconds(chip, Traffic::Streamed(bytes, bytes)));
}

}  // namespace ascend_simulator
