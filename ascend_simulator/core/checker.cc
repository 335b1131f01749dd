#include "ascend_simulator/core/checker.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace ascend_simulator {
namespace {

// A NaN in every float type, and a huge number in every wider integer type.
constexpr std::uint16_t kPoison = 0x7FFD;
constexpr std::size_t kRememberedTransfers = 16;

void Poison(std::byte* begin, std::size_t bytes) {
  for (std::size_t i = 0; i + 1 < bytes; i += 2) Write(begin + i, kPoison);
}

// Whether two windows on device memory share a byte, as opposed to interleaving.
bool Overlap(const View& a, const View& b) {
  if (a.end() <= b.begin() || b.end() <= a.begin()) return false;
  std::vector<std::tuple<std::byte*, std::byte*, bool>> runs;  // Begin, end, and whether it is b's.
  for (const View* view : {&a, &b}) {
    const auto [planes, rows, length] = view->layout->sizes;
    const std::int64_t run = view->layout->strides[kLast] == 1 ? length : 1;
    for (std::int64_t row = 0; row < planes * rows; ++row) {
      for (std::int64_t k = 0; k < length; k += run) {
        std::byte* const begin = view->Row(row / rows, row % rows) + k * view->Pitch(kLast);
        runs.emplace_back(begin, begin + run * view->layout->bits / 8, view == &b);
      }
    }
  }
  std::sort(runs.begin(), runs.end());
  std::byte* reached[2] = {};
  for (const auto& [begin, end, side] : runs) {
    if (begin < reached[!side]) return true;
    reached[side] = std::max(reached[side], end);
  }
  return false;
}

[[noreturn]] void FaultOnRace(Pipe pipe, bool writes, const std::string& where, int other,
                              bool other_writes) {
  Fault(std::string("race: ") + kPipeNames[pipe] + (writes ? " writes " : " reads ") + where +
        ", which " + kPipeNames[other] + " may still be " + (other_writes ? "writing" : "reading"));
}

}  // namespace

void Checker::StartBlock() {
  Poison(buffer_, std::exchange(used_bytes_, 0));
  flags_.Clear();
  transfers_.clear();
  Barrier();
  if (*std::max_element(clocks_[0].begin(), clocks_[0].end()) > Epoch{1} << 31) {
    clocks_ = {};
    last_access_ = {};
    for (auto* shadows : {&reads_, &writes_}) shadows->fill({});
  }
}

void Checker::FinishBlock() const {
  if (const auto flag = flags_.Any()) Fault(flag->ToString() + " is left set for the next kernel");
}

void Checker::Call(const Routine& routine, const View* views) {
  CheckAlignment(routine, views);
  const Pipe pipe = PipeOf(routine.kind);
  for (int i = 0; i < routine.operand_count; ++i) {
    const bool writes = i < routine.result_count;
    if (views[i].space == Space::kBuffer)
      AccessBuffer(pipe, views[i].begin(), views[i].end(), writes);
    if (views[i].space == Space::kDevice) AccessDevice(pipe, views[i], writes);
  }
}

void Checker::Scratch(const Routine& routine, const View& view) {
  AccessBuffer(PipeOf(routine.kind), view.begin(), view.end(), true);
  Poison(view.begin(), view.end() - view.begin());
}

void Checker::ScalarAccess(Space space, std::byte* address, std::size_t bytes, bool writes) {
  if (space == Space::kBuffer) return AccessBuffer(kScalarPipe, address, address + bytes, writes);
  if (transfers_.empty()) return;
  const Layout layout(Type::kI8, {1, 1, std::int64_t(bytes)}, {0, 0, 1});
  AccessDevice(kScalarPipe, {address, &layout, 0, space}, writes);
}

// Unaligned, the vendor's routines fall back on scalar code. That gets some arithmetic wrong, drops
// atomic stores, and sends other stores through a cache in which cores overwrite each other.
void Checker::CheckAlignment(const Routine& routine, const View* views) const {
  const auto fault = [&](const View& view) {
    Fault("unaligned operand at on-chip address " + std::to_string(view.data - buffer_) + ", of " +
          view.layout->ToString());
  };
  if (routine.kind == Kind::kStore && MovesByScalar(routine.kind, views[1], views[0]))
    fault(views[1]);
  if (routine.kind != Kind::kArithmetic) return;
  for (int i = 0; i < routine.operand_count; ++i) {
    const bool broadcast = views[i].layout->sizes[kLast] < views[0].layout->sizes[kLast];
    if (views[i].space == Space::kBuffer && !broadcast && !views[i].IsAligned()) fault(views[i]);
  }
}

void Checker::AccessBuffer(Pipe pipe, const std::byte* begin, const std::byte* end, bool writes) {
  const std::size_t first = (begin - buffer_) / kBlockBytes;
  const std::size_t last = CeilDivide(end - buffer_, kBlockBytes);
  for (int other = 0; other < kPipeCount; ++other) {
    const Epoch over = clocks_[pipe][other];
    if (other == pipe || last_access_[other] <= over) continue;
    const auto check = [&](const Shadow& shadow, bool other_writes) {
      Epoch races = 0;
      for (std::size_t i = first; i < last; ++i) races |= shadow[i] > over;
      if (races == 0) return;
      const std::string where = "on-chip bytes " + std::to_string(begin - buffer_) + " to " +
                                std::to_string(end - buffer_);
      FaultOnRace(pipe, writes, where, other, other_writes);
    };
    check(writes_[other], true);
    if (writes) check(reads_[other], false);
  }
  // A scalar read is over before anything later is issued.
  if (pipe == kScalarPipe && !writes) return;
  Shadow& shadow = (writes ? writes_ : reads_)[pipe];
  std::fill(&shadow[first], shadow.data() + last, last_access_[pipe] = Now(pipe));
  if (writes) used_bytes_ = std::max(used_bytes_, last * kBlockBytes);
}

void Checker::AccessDevice(Pipe pipe, const View& view, bool writes) {
  for (const Transfer& earlier : transfers_) {
    const bool other_writes = earlier.pipe == kStorePipe;
    if (earlier.pipe != pipe && (writes || other_writes) &&
        earlier.epoch > clocks_[pipe][earlier.pipe] && Overlap(view, earlier.view())) {
      FaultOnRace(pipe, writes, "device memory", earlier.pipe, other_writes);
    }
  }
  if (pipe == kScalarPipe) return;
  if (transfers_.size() == kRememberedTransfers) transfers_.pop_front();
  transfers_.push_back({view.data, *view.layout, pipe, Now(pipe)});
}

void Checker::SetFlag(const Flag& flag) {
  ++clocks_[flag.from][flag.from];
  flags_.Set(flag, clocks_[flag.from]);
}

void Checker::WaitFlag(const Flag& flag) {
  const Clock known = flags_.Wait(flag);
  for (int pipe = 0; pipe < kPipeCount; ++pipe) {
    // The scalar pipe issues all work, so when it waits, everything later does.
    if (pipe != flag.to && flag.to != kScalarPipe) continue;
    for (int other = 0; other < kPipeCount; ++other) {
      clocks_[pipe][other] = std::max(clocks_[pipe][other], known[other]);
    }
  }
}

void Checker::Barrier() {
  Clock all;
  for (int pipe = 0; pipe < kPipeCount; ++pipe) all[pipe] = Now(Pipe(pipe));
  clocks_.fill(all);
}

}  // namespace ascend_simulator
