// Overlaps the host's memory traffic with its arithmetic, as a card's double buffering does.

#ifndef ASCEND_SIMULATOR_CORE_PREFETCHER_H_
#define ASCEND_SIMULATOR_CORE_PREFETCHER_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "ascend_simulator/core/view.h"

namespace ascend_simulator {

// Guesses that each transfer will next move on as far as it just did, and brings that window into
// the cache a few lines at a time. A prefetch never faults, so a wrong guess is only a waste.
class Prefetcher {
 public:
  // `site` tells one load or store in the kernel from another.
  void Expect(std::size_t site, const View& transferred) {
    const auto address = reinterpret_cast<std::uintptr_t>(transferred.data);
    Site& history = sites_[site % sites_.size()];
    const std::uintptr_t step = address - history.address;
    const bool steady = step == history.step && step != 0;
    history = {address, step};
    const Layout& layout = *transferred.layout;
    if (!steady || layout.strides[kLast] != 1) return;
    // An update in place stores where it has loaded.
    for (unsigned i = 0; i < kWindows; ++i) {
      if (windows_[i].first == address + step) return;
    }
    if (end_ - next_ == kWindows) ++next_;
    const std::int64_t lines = CeilDivide(layout.sizes[kLast] * layout.bits / 8, kLineBytes);
    recent_lines_ = std::min(recent_lines_ + layout.sizes[1] * lines, kRecentElements / 16);
    windows_[end_++ % kWindows] = {address + step,  0,     0,
                                   layout.sizes[1], lines, transferred.Pitch(1)};
  }

  // Spreads the lines evenly over the arithmetic, going by how much of each there has lately been.
  std::int64_t LinesPerStep(std::int64_t elements, std::int64_t steps) {
    if ((recent_elements_ += elements * steps) > kRecentElements) {
      recent_elements_ /= 2;
      recent_lines_ /= 2;
    }
    return next_ == end_ ? 0 : CeilDivide(elements * recent_lines_, recent_elements_);
  }

  void Fetch(std::int64_t lines) {
    while (lines > 0 && next_ != end_) {
      Window& window = windows_[next_ % kWindows];
      const std::int64_t count = std::min(lines, window.row_lines - window.line);
      std::uintptr_t address = window.first + window.row * window.pitch + window.line * kLineBytes;
      for (std::int64_t i = 0; i < count; ++i, address += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      }
      lines -= count;
      if ((window.line += count) < window.row_lines) continue;
      window.line = 0;
      if (++window.row == window.rows) ++next_;
    }
  }

 private:
  static constexpr std::int64_t kLineBytes = 64;
  static constexpr unsigned kWindows = 8;
  static constexpr std::int64_t kRecentElements = 1 << 18;

  struct Site {
    std::uintptr_t address, step;
  };
  struct Window {
    std::uintptr_t first;
    std::int64_t row, line;  // The next to fetch.
    std::int64_t rows, row_lines, pitch;
  };

  std::array<Site, 256> sites_{};
  std::array<Window, kWindows> windows_{};
  unsigned next_ = 0, end_ = 0;
  std::int64_t recent_lines_ = 0, recent_elements_ = 0;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_PREFETCHER_H_
