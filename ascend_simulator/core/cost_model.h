// Counts a block's work, and models how long a card would take over it.

#ifndef ASCEND_SIMULATOR_CORE_COST_MODEL_H_
#define ASCEND_SIMULATOR_CORE_COST_MODEL_H_

#include <array>
#include <cstdint>
#include <vector>

#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/flags.h"
#include "ascend_simulator/core/profile.h"
#include "ascend_simulator/core/routine.h"
#include "ascend_simulator/core/view.h"

namespace ascend_simulator {

// One block's four pipes, which overlap as far as its flags let them.
class Timeline {
 public:
  explicit Timeline(const Chip& chip) : chip_(chip) {}

  void ScalarOperation() { ScalarOperations(1); }
  void ScalarAccess(Space space, std::size_t bytes, bool writes);
  void Call(const Routine& routine, const View* views);
  void SetFlag(const Flag& flag);
  void WaitFlag(const Flag& flag);
  void Barrier();

  // Its `modelled_seconds` is the block's time on a core with the chip's memory to itself.
  Counters Finish();

 private:
  void ScalarOperations(std::int64_t count) {
    counters_.scalar_operations += count;
    free_at_[kScalarPipe] += count;
  }
  void Occupy(Pipe pipe, double cycles);
  void Transfer(Kind kind, const View& tile, const View& device);

  const Chip& chip_;
  std::array<double, kPipeCount> free_at_{};  // In cycles.
  RaisedFlags<double> flags_;
  Counters counters_;
};

// A whole launch, from what Timeline::Finish gave for each of its blocks.
Counters ModelLaunch(const Chip& chip, const std::vector<Counters>& blocks);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_COST_MODEL_H_
