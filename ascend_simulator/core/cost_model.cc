#include "ascend_simulator/core/cost_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ascend_simulator/core/memory_model.h"

namespace ascend_simulator {
namespace {

constexpr double kGiB = 1 << 30;

// docs/simulator.md says what the names of the sources stand for. These figures are pto's.
constexpr double kLoadBytesPerSecond = 101 * kGiB;  // For one core, in whole 32-byte blocks.
constexpr double kStoreBytesPerSecond = 188 * kGiB;
constexpr double kMatrixLoadBytesPerSecond = 135 * kGiB;  // Into L1.
constexpr double kMatrixFillBytesPerSecond = 32 * kGiB;
constexpr double kLeftStageBytesPerSecond = 441 * kGiB;     // From L1 to L0A.
constexpr double kRightStageBytesPerSecond = 220.5 * kGiB;  // From L1 to L0B.
constexpr double kProductStoreBytesPerSecond = 70 * kGiB;   // From L0C.
// A product then takes a cycle for each 16 x 16 results and 32 bytes of depth, or two in float32.
constexpr int kProductStartCycles = 6;
constexpr int kCubeSide = 16;
constexpr int kBlocksPerRepeat = 8;
constexpr int kRowReductionCycles = 7;
constexpr int kCompressCycles = 14;                    // For a repeat.
constexpr double kMergeCyclesPerElement = 78.0 / 128;  // In each round of four-way merges.
constexpr int kStartAndDrainCycles = 32;               // The middle of pto's 20 to 45.

// The start of a vector core's transfer, from pto's fit of 247 GiB/s, halved at 30 KB. It is
// assumed for the cube's transfers too, for a scalar miss, and for a flag between cores.
constexpr double kLatencySeconds = 120e-9;
constexpr double kCastCycles = 1.3;  // For a repeat. The counters in cards give 1.2 to 1.4.
// Fitted to pto's measured sort of 4,800 rows of 1,024 on an A3.
constexpr double kSortCyclesPerElement = 3.6;

// These are assumed. So is that a scalar instruction takes a cycle, and that the cube moves a short
// run no faster than one of kBurstOverheadBytes.
constexpr std::int64_t kScalarLineBytes = 64;   // Leaving an array's last line is a scalar miss.
constexpr int kSortInstructions = 4;            // Beside one for each round.
constexpr int kScalarOperationsPerElement = 4;  // Load, operate, store, and loop.

// The blocks that a window takes up, where every row has its own.
std::int64_t Blocks(const Layout& layout) {
  int inner = kLast;
  while (inner > 0 && (layout.strides[inner] != 1 || layout.sizes[inner] == 1)) --inner;
  const std::int64_t row = layout.strides[inner] == 1 ? layout.sizes[inner] : 1;
  return layout.count / row * CeilDivide(row * layout.bits, 8 * kBlockBytes);
}

// The contiguous runs of device memory in a window. Rows that touch each other are one run.
std::int64_t Bursts(const Layout& layout) {
  std::int64_t run = 1;
  for (int axis = kLast; axis >= 0; --axis) {
    if (layout.sizes[axis] > 1 && layout.strides[axis] != run) break;
    run *= layout.sizes[axis];
  }
  return layout.count / run;
}

std::uintptr_t AddressOf(const std::byte* data) { return reinterpret_cast<std::uintptr_t>(data); }

// The figures for arithmetic, select and copy are pto's. Those for compare, transpose and gather
// are assumed.
double CyclesPerRepeat(const Routine& routine, const View* views) {
  if (routine.kind == Kind::kCopy || routine.kind == Kind::kBroadcast) return 1;
  if (routine.kind == Kind::kGather) return 2 + kBlocksPerRepeat;
  if (routine.kind == Kind::kCompress) return kCompressCycles;
  if (routine.name == "div") return 4;
  if (routine.name.substr(0, 4) == "cast") return kCastCycles;
  const bool with_scalar = routine.operand_count == 3 && views[2].space == Space::kRegister;
  return with_scalar || routine.name == "abs" ? 1 : 2;
}

// The sort unit orders runs of 32, and then merges them four at a time.
std::int64_t SortCycles(std::int64_t length) {
  int rounds = 1;
  for (std::int64_t run = 128; run < length; run *= 4) ++rounds;
  return (kSortInstructions + rounds) * kStartAndDrainCycles +
         length * (kSortCyclesPerElement + rounds * kMergeCyclesPerElement);
}

std::int64_t BytesOf(const View& view) { return view.layout->count * view.layout->bits / 8; }

// Each cycle takes 16 rows and 16 columns through one block of the contracted axis.
std::int64_t ProductCycles(const View* views) {
  const auto [column_blocks, rows, width] = views[0].layout->sizes;
  const Layout& left = *views[1].layout;
  const std::int64_t depth = CeilDivide(left.sizes[kLast] * left.bits, 8 * kBlockBytes);
  const std::int64_t steps = CeilDivide(rows, kCubeSide) * column_blocks * depth;
  return kProductStartCycles + steps * (left.type == Type::kF32 ? 2 : 1);
}

void Merge(std::unordered_map<std::uint64_t, ArrayUse>& arrays, const BlockCost& block) {
  for (const auto& [pointer, use] : block.arrays) {
    arrays[pointer].reads.Add(use.reads);
    arrays[pointer].writes.Add(use.writes);
  }
}

}  // namespace

void BlockCost::Join(const BlockCost& other) {
  const double longest = std::max(counters.modelled_seconds, other.counters.modelled_seconds);
  counters += other.counters;
  counters.blocks = 1;
  counters.modelled_seconds = longest;
  bursts += other.bursts;
  Merge(arrays, other);
}

void Timeline::Count(std::uint64_t pointer, const View& device, bool writes) {
  const std::uint64_t bytes = BytesOf(device);
  ArrayUse& array = cost_.arrays[pointer];
  (writes ? cost_.counters.bytes_written : cost_.counters.bytes_read) += bytes;
  (writes ? array.writes : array.reads)
      .Add({AddressOf(device.begin()), AddressOf(device.end()), bytes});
}

void Timeline::DeviceAccess(std::uint64_t pointer, const std::byte* address, std::size_t bytes,
                            bool writes) {
  ArrayUse& array = cost_.arrays[pointer];
  (writes ? cost_.counters.bytes_written : cost_.counters.bytes_read) += bytes;
  (writes ? array.writes : array.reads)
      .Add({AddressOf(address), AddressOf(address) + bytes, bytes});
  const std::uintptr_t line = AddressOf(address) / kScalarLineBytes;
  if (std::exchange(array.scalar_line, line) != line) MissScalarCache(1);
}

void Timeline::MissScalarCache(std::int64_t lines) {
  cost_.bursts += lines;
  free_at_[kScalarPipe] += lines * kLatencySeconds * chip_.clock_hz;
}

void Timeline::VectorCall(const Routine& routine, const View* views) {
  const bool needs_alignment = routine.kind == Kind::kArithmetic || routine.kind == Kind::kCopy;
  if (needs_alignment && !views[0].IsAligned()) {
    return ScalarOperations(views[0].layout->count * kScalarOperationsPerElement);
  }
  // Every repeat covers eight blocks of the widest operand. A gather reads only what it returns.
  std::int64_t blocks = Blocks(*views[0].layout);
  for (int i = 1; i < routine.operand_count && routine.kind != Kind::kGather; ++i) {
    blocks = std::max(blocks, Blocks(*views[i].layout));
  }
  std::int64_t cycles = kStartAndDrainCycles + std::lround(CeilDivide(blocks, kBlocksPerRepeat) *
                                                           CyclesPerRepeat(routine, views));
  const Layout& source = *views[routine.operand_count - 1].layout;
  if (routine.kind == Kind::kReduce && source.strides[kLast] == 1) {
    cycles += views[0].layout->count * kRowReductionCycles;
  } else if (routine.kind == Kind::kScan) {
    cycles += (source.sizes[kLast] - 1) * kStartAndDrainCycles;  // An instruction for each row.
  } else if (routine.kind == Kind::kSort) {
    cycles = SortCycles(source.count);
  }
  // These two routines hold up the scalar unit: a sort until it starts, the other until it ends.
  const auto wait = [&] {
    free_at_[kScalarPipe] = std::max(free_at_[kScalarPipe], free_at_[kVectorPipe]);
  };
  if (routine.kind == Kind::kSort) wait();
  ++cost_.counters.vector_calls;
  cost_.counters.vector_cycles += cycles;
  Occupy(kVectorPipe, cycles);
  if (routine.kind == Kind::kCompress) wait();
}

void Timeline::Transfer(Kind kind, std::uint64_t pointer, const View& tile, const View& device) {
  const bool loads = kind == Kind::kLoad;
  const std::int64_t bytes = BytesOf(tile);
  Count(pointer, device, !loads);

  const std::int64_t bursts = Bursts(*device.layout);
  if (MovesByScalar(kind, tile, device)) {
    const std::int64_t lines_spanned = CeilDivide(device.end() - device.begin(), kScalarLineBytes);
    MissScalarCache(std::min(lines_spanned, bursts * CeilDivide(bytes / bursts, kScalarLineBytes)));
    return ScalarOperations(tile.layout->count * kScalarOperationsPerElement);
  }
  cost_.bursts += bursts;
  const double moved = Blocks(*tile.layout) * kBlockBytes + bursts * kBurstOverheadBytes;
  const double rate = loads ? kLoadBytesPerSecond : kStoreBytesPerSecond;
  Occupy(PipeOf(kind), (kLatencySeconds + moved / rate) * chip_.clock_hz);
}

void Timeline::CubeCall(const Routine& routine, std::uint64_t pointer, const View* views) {
  const Kind kind = routine.kind;
  if (kind == Kind::kProduct) {
    const std::int64_t cycles = ProductCycles(views);
    cost_.counters.cube_cycles += cycles;
    return Occupy(kProductPipe, cycles);
  }
  double seconds;
  if (kind == Kind::kFillMatrix) {
    seconds = BytesOf(views[0]) / kMatrixFillBytesPerSecond;
  } else if (kind == Kind::kStageMatrix) {
    const bool is_left = views[0].space == Space::kL0A;
    seconds = BytesOf(views[1]) / (is_left ? kLeftStageBytesPerSecond : kRightStageBytesPerSecond);
  } else {
    const bool loads = kind == Kind::kLoadMatrix;
    const View& device = views[DeviceOperandOf(kind)];
    const std::int64_t bursts = Bursts(*device.layout);
    Count(pointer, device, !loads);
    cost_.bursts += bursts;
    // These rates are those of tiles cut from larger matrices, so only short bursts cost more.
    const double moved = std::max<double>(BytesOf(device), bursts * kBurstOverheadBytes);
    seconds =
        kLatencySeconds + moved / (loads ? kMatrixLoadBytesPerSecond : kProductStoreBytesPerSecond);
  }
  Occupy(PipeOf(kind), seconds * chip_.clock_hz);
}

double Timeline::Release(Pipe pipe) const {
  return std::max(free_at_[pipe], free_at_[kScalarPipe]) + kLatencySeconds * chip_.clock_hz;
}

void Timeline::Acquire(double cycle) {
  free_at_[kScalarPipe] = std::max(free_at_[kScalarPipe], cycle);
}

void Timeline::Occupy(Pipe pipe, double cycles) {
  free_at_[pipe] = std::max(free_at_[pipe], free_at_[kScalarPipe]) + cycles;
}

void Timeline::SetFlag(const Flag& flag) {
  flags_.Set(flag, std::max(free_at_[flag.from], free_at_[kScalarPipe]));
}

void Timeline::WaitFlag(const Flag& flag) {
  free_at_[flag.to] = std::max(free_at_[flag.to], flags_.Wait(flag));
}

void Timeline::Barrier() { free_at_.fill(*std::max_element(free_at_.begin(), free_at_.end())); }

BlockCost Timeline::Finish() {
  Barrier();
  cost_.counters.blocks = 1;
  cost_.counters.modelled_seconds = free_at_[kScalarPipe] / chip_.clock_hz;
  return std::move(cost_);
}

Counters ModelLaunch(const Chip& chip, RecentWork& recent, bool uses_cube,
                     const std::vector<BlockCost>& blocks) {
  const int at_once = uses_cube ? chip.cube_cores : chip.vector_cores;
  Counters total;
  Traffic traffic;
  std::unordered_map<std::uint64_t, ArrayUse> arrays;
  std::vector<double> busy(at_once);
  for (const BlockCost& block : blocks) {
    total += block.counters;
    traffic.bursts += block.bursts;
    Merge(arrays, block);
    *std::min_element(busy.begin(), busy.end()) += block.counters.modelled_seconds;
  }
  traffic.read = total.bytes_read;
  traffic.written = total.bytes_written;
  std::vector<Accesses> reads, writes;
  for (const auto& [pointer, use] : arrays) {
    traffic.reread += RepeatedBytes(chip, use.reads.bytes, use.reads.span());
    traffic.rewritten += RepeatedBytes(chip, use.writes.bytes, use.writes.span());
    reads.push_back(use.reads);
    writes.push_back(use.writes);
  }
  const auto arrival = recent.Admit(chip, reads, writes, total.bytes_read + total.bytes_written);
  traffic.cached = arrival.cached_bytes;
  const double share_of_cores = std::min(1.0, 1.0 * blocks.size() / at_once);
  const double start = kLoneLaunchSeconds + (kLaunchSeconds - kLoneLaunchSeconds) * share_of_cores;
  const double busiest = *std::max_element(busy.begin(), busy.end());
  const double memory = MemorySeconds(chip, traffic) / (uses_cube ? kCubeShareOfMemoryRate : 1);
  total.launches = 1;
  total.modelled_seconds = arrival.gap_seconds + start + std::max(memory, busiest);
  total.roofline_seconds = std::max({LeastMemorySeconds(chip, traffic),
                                     total.vector_cycles / (chip.vector_cores * chip.clock_hz),
                                     total.cube_cycles / (chip.cube_cores * chip.clock_hz)});
  return total;
}

}  // namespace ascend_simulator
