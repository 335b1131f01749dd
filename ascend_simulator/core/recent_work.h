// What one device's earlier launches mean for its next: a gap before it, and arrays still in L2.

#ifndef ASCEND_SIMULATOR_CORE_RECENT_WORK_H_
#define ASCEND_SIMULATOR_CORE_RECENT_WORK_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "ascend_simulator/core/chip.h"

namespace ascend_simulator {

// So many bytes moved, all between two addresses.
struct Accesses {
  static Accesses Whole(const void* data, std::uint64_t bytes) {
    const auto begin = reinterpret_cast<std::uintptr_t>(data);
    return {begin, begin + bytes, bytes};
  }

  void Add(const Accesses& more) {
    *this = {std::min(begin, more.begin), std::max(end, more.end), bytes + more.bytes};
  }
  std::uint64_t span() const { return bytes == 0 ? 0 : end - begin; }

  std::uintptr_t begin = UINTPTR_MAX, end = 0;
  std::uint64_t bytes = 0;
};

// Thread-safe. Each profile starts with an idle device and nothing in L2.
class RecentWork {
 public:
  struct Arrival {
    double gap_seconds;
    double cached_bytes;  // Of the launch's reads.
  };

  // Takes in a launch, which moves `moved` bytes in all.
  Arrival Admit(const Chip& chip, const std::vector<Accesses>& reads,
                const std::vector<Accesses>& writes, std::uint64_t moved);

 private:
  // The launch that last touched a range of memory.
  struct Visit {
    std::uintptr_t end;
    std::uint64_t moved;
    std::uint64_t moved_until_its_end;
  };

  double CachedBytes(const Chip& chip, const Accesses& read, std::uint64_t moved) const;
  void Remember(const Accesses& range, std::uint64_t moved);
  void SplitAt(std::uintptr_t address);

  std::mutex mutex_;
  std::uint64_t profile_ = 0;
  std::uint64_t moved_so_far_ = 0;
  std::map<std::uintptr_t, Visit> visits_;  // By where they begin. None overlap.
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_RECENT_WORK_H_
