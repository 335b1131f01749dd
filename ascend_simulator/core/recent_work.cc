#include "ascend_simulator/core/recent_work.h"

#include <iterator>
#include <utility>

#include "ascend_simulator/core/profile.h"

namespace ascend_simulator {
namespace {

// The average between queued kernels in profiles of cards. Those also show reads that hit what the
// last kernel wrote, but how long an array stays in L2 is assumed.
constexpr double kGapSeconds = 1e-6;
// Of a range that is touched more thinly than this, we do not know which parts are in L2.
constexpr double kLeastShareTouched = 0.9;

}  // namespace

RecentWork::Arrival RecentWork::Admit(const Chip& chip, const std::vector<Accesses>& reads,
                                      const std::vector<Accesses>& writes, std::uint64_t moved) {
  const std::lock_guard lock(mutex_);
  const std::uint64_t profile = ProfilesStarted();
  const bool is_first = std::exchange(profile_, profile) != profile;
  if (is_first) visits_.clear();
  Arrival arrival{is_first ? 0 : kGapSeconds, 0};
  for (const Accesses& read : reads) arrival.cached_bytes += CachedBytes(chip, read, moved);
  moved_so_far_ += moved;
  for (const Accesses& read : reads) Remember(read, moved);
  for (const Accesses& write : writes) Remember(write, moved);
  return arrival;
}

// An array's first bytes must outlast the rest of the launch that left them, and its last bytes
// nearly all of the launch that reads them.
double RecentWork::CachedBytes(const Chip& chip, const Accesses& read, std::uint64_t moved) const {
  if (read.bytes == 0) return 0;
  auto at = visits_.upper_bound(read.begin);
  if (at != visits_.begin() && std::prev(at)->second.end > read.begin) --at;
  double held = 0;
  for (; at != visits_.end() && at->first < read.end; ++at) {
    const auto& [begin, visit] = *at;
    const std::uint64_t between = moved_so_far_ - visit.moved_until_its_end;
    if (between + std::max(visit.moved, moved) <= chip.l2_bytes()) {
      held += std::min(visit.end, read.end) - std::max(begin, read.begin);
    }
  }
  return held * std::min(read.bytes, read.span()) / read.span();
}

void RecentWork::Remember(const Accesses& range, std::uint64_t moved) {
  if (range.bytes == 0 || range.bytes < kLeastShareTouched * range.span()) return;
  SplitAt(range.begin);
  SplitAt(range.end);
  visits_.erase(visits_.lower_bound(range.begin), visits_.lower_bound(range.end));
  visits_[range.begin] = {range.end, moved, moved_so_far_};
}

void RecentWork::SplitAt(std::uintptr_t address) {
  const auto next = visits_.lower_bound(address);
  if (next == visits_.begin()) return;
  Visit& before = std::prev(next)->second;
  if (before.end <= address) return;
  visits_.emplace_hint(next, address, before);
  before.end = address;
}

}  // namespace ascend_simulator
