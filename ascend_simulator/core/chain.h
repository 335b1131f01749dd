// Runs consecutive elementwise calls with no work between them, a strip at a time.
//
// A tile is about as large as the host's first-level cache, so a call that swept whole tiles would
// evict what the next one needs. A chain takes a strip of the tiles through many calls, then the
// next strip. It does so only where the buffer ends up byte for byte the same.

#ifndef ASCEND_SIMULATOR_CORE_CHAIN_H_
#define ASCEND_SIMULATOR_CORE_CHAIN_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "ascend_simulator/core/binary.h"
#include "ascend_simulator/core/map.h"
#include "ascend_simulator/core/prefetcher.h"

namespace ascend_simulator {

// A chain with its operands at known addresses, which are already checked.
class Schedule {
 public:
  // One call, with its operands counted in bytes from the start of a core's memory.
  struct Step {
    Loop loop;
    Rows rows;
    PerOperand<std::int64_t> start;
    PerOperand<std::int64_t> advance;  // From one strip to the next.
  };

  using Bind = std::function<View(const Operand&)>;

  Schedule(const std::vector<const Call*>& calls, const Bind& bind, const std::byte* memory);

  void Run(std::byte* memory, Prefetcher& prefetcher) const;

  // False if the calls have to run one by one after all.
  bool usable() const { return !stages_.empty(); }
  std::int64_t elements() const { return elements_; }

 private:
  struct Stage {
    std::int64_t strips;
    std::vector<Step> steps;
  };

  std::vector<Stage> stages_;
  std::int64_t elements_ = 0;
};

class Chain {
 public:
  static bool CanHold(const Call& call);

  explicit Chain(std::vector<const Call*> calls);
  Chain(const Chain&) = delete;
  ~Chain();

  const std::vector<const Call*>& calls() const { return calls_; }

  // The schedule for the addresses in these registers, made on first use. Null if the addresses
  // keep changing. Thread-safe.
  const Schedule* ScheduleFor(const std::int64_t* registers, const Schedule::Bind& bind,
                              const std::byte* memory) const;

 private:
  struct Known {
    std::vector<std::int64_t> addresses;
    Schedule schedule;
  };

  std::vector<const Call*> calls_;
  std::vector<Register> address_registers_;
  // Double buffering in two nested loops makes four sets of addresses.
  mutable std::array<std::atomic<const Known*>, 4> known_{};
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_CHAIN_H_
