#include "ascend_simulator/core/cost_model.h"

#include <algorithm>

namespace ascend_simulator {
namespace {

// docs/simulator.md says which of these figures the vendor publishes, and which are assumed.
constexpr double kGiB = 1 << 30;
constexpr double kLoadBytesPerSecond = 101 * kGiB;  // For one core.
constexpr double kStoreBytesPerSecond = 188 * kGiB;
constexpr int kBlocksPerRepeat = 8;
constexpr int kStartAndDrainCycles = 32;
constexpr int kRowReductionCycles = 7;
constexpr int kScalarOperationsPerElement = 4;  // Load, operate, store, and loop.

// The blocks that a window takes up, where every row has its own.
std::int64_t Blocks(const Layout& layout) {
  int inner = kLast;
  while (inner > 0 && (layout.strides[inner] != 1 || layout.sizes[inner] == 1)) --inner;
  const std::int64_t row = layout.strides[inner] == 1 ? layout.sizes[inner] : 1;
  return layout.count / row * CeilDivide(row * layout.bits, 8 * kBlockBytes);
}

int CyclesPerRepeat(const Routine& routine, const View* views) {
  if (routine.kind == Kind::kCopy || routine.kind == Kind::kBroadcast) return 1;
  if (routine.kind == Kind::kGather) return 2 + kBlocksPerRepeat;
  if (routine.name == "div") return 4;
  const bool with_scalar = routine.operand_count == 3 && views[2].space == Space::kRegister;
  return with_scalar || routine.name == "abs" ? 1 : 2;
}

}  // namespace

void Timeline::ScalarAccess(Space space, std::size_t bytes, bool writes) {
  if (space == Space::kDevice) (writes ? counters_.bytes_written : counters_.bytes_read) += bytes;
}

void Timeline::Call(const Routine& routine, const View* views) {
  if (routine.kind == Kind::kLoad) return Transfer(routine.kind, views[0], views[1]);
  if (routine.kind == Kind::kStore) return Transfer(routine.kind, views[1], views[0]);

  const bool needs_alignment = routine.kind == Kind::kArithmetic || routine.kind == Kind::kCopy;
  if (needs_alignment && !views[0].IsAligned()) {
    return ScalarOperations(views[0].layout->count * kScalarOperationsPerElement);
  }
  // Every repeat covers eight blocks of the widest operand. A gather reads only what it returns.
  std::int64_t blocks = Blocks(*views[0].layout);
  for (int i = 1; i < routine.operand_count && routine.kind != Kind::kGather; ++i) {
    blocks = std::max(blocks, Blocks(*views[i].layout));
  }
  std::int64_t cycles =
      kStartAndDrainCycles + CeilDivide(blocks, kBlocksPerRepeat) * CyclesPerRepeat(routine, views);
  const Layout& source = *views[routine.operand_count - 1].layout;
  if (routine.kind == Kind::kReduce && source.strides[kLast] == 1) {
    cycles += views[0].layout->count * kRowReductionCycles;
  } else if (routine.kind == Kind::kScan) {
    cycles += (source.sizes[kLast] - 1) * kStartAndDrainCycles;  // An instruction for each row.
  }
  ++counters_.vector_calls;
  counters_.vector_cycles += cycles;
  Occupy(kVectorPipe, cycles);
}

void Timeline::Transfer(Kind kind, const View& tile, const View& device) {
  const bool loads = kind == Kind::kLoad;
  (loads ? counters_.bytes_read : counters_.bytes_written) +=
      tile.layout->count * tile.layout->bits / 8;
  if (MovesByScalar(kind, tile, device)) {
    return ScalarOperations(tile.layout->count * kScalarOperationsPerElement);
  }
  const double bytes = Blocks(*tile.layout) * kBlockBytes;
  Occupy(PipeOf(kind),
         bytes / (loads ? kLoadBytesPerSecond : kStoreBytesPerSecond) * chip_.clock_hz);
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

Counters Timeline::Finish() {
  Barrier();
  counters_.blocks = 1;
  counters_.modelled_seconds = free_at_[kScalarPipe] / chip_.clock_hz;
  return counters_;
}

Counters ModelLaunch(const Chip& chip, const std::vector<Counters>& blocks) {
  Counters total;
  std::vector<double> busy(chip.vector_cores);
  for (const Counters& block : blocks) {
    total += block;
    *std::min_element(busy.begin(), busy.end()) += block.modelled_seconds;
  }
  const double memory = (total.bytes_read + total.bytes_written) / chip.memory_bytes_per_second;
  total.launches = 1;
  total.modelled_seconds =
      kLaunchSeconds + std::max(memory, *std::max_element(busy.begin(), busy.end()));
  total.roofline_seconds =
      std::max(memory, total.vector_cycles / (chip.vector_cores * chip.clock_hz));
  return total;
}

}  // namespace ascend_simulator
