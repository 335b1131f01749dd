// Counts a block's work, and models how long a card would take over it.

#ifndef ASCEND_SIMULATOR_CORE_COST_MODEL_H_
#define ASCEND_SIMULATOR_CORE_COST_MODEL_H_

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/flags.h"
#include "ascend_simulator/core/profile.h"
#include "ascend_simulator/core/recent_work.h"
#include "ascend_simulator/core/routine.h"
#include "ascend_simulator/core/view.h"

namespace ascend_simulator {

// How a kernel used the device memory behind one of its pointers.
struct ArrayUse {
  Accesses reads, writes;
  std::uintptr_t scalar_line = 0;  // The line that the scalar unit last accessed.
};

struct BlockCost {
  // Takes in another core's part of the same block.
  void Join(const BlockCost& other);

  // Its `modelled_seconds` is the block's time on a core with the chip's memory to itself.
  Counters counters;
  std::uint64_t bursts = 0;
  std::unordered_map<std::uint64_t, ArrayUse> arrays;  // By pointer.
};

// One core's pipes during one block, which overlap as far as its flags let them.
class Timeline {
 public:
  explicit Timeline(const Chip& chip) : chip_(chip) {}

  void ScalarOperation() { ScalarOperations(1); }
  // `pointer` is the kernel's pointer through which device memory is reached.
  void DeviceAccess(std::uint64_t pointer, const std::byte* address, std::size_t bytes,
                    bool writes);
  void Transfer(Kind kind, std::uint64_t pointer, const View& tile, const View& device);
  void VectorCall(const Routine& routine, const View* views);
  void CubeCall(const Routine& routine, std::uint64_t pointer, const View* views);
  void SetFlag(const Flag& flag);
  void WaitFlag(const Flag& flag);
  void Barrier();
  // The cycle at which another core learns that `pipe` has drained, and the wait for such a cycle.
  double Release(Pipe pipe) const;
  void Acquire(double cycle);

  BlockCost Finish();

 private:
  void ScalarOperations(std::int64_t count) {
    cost_.counters.scalar_operations += count;
    free_at_[kScalarPipe] += count;
  }
  void Occupy(Pipe pipe, double cycles);
  void Count(std::uint64_t pointer, const View& device, bool writes);
  void MissScalarCache(std::int64_t lines);

  const Chip& chip_;
  std::array<double, kPipeCount> free_at_{};  // In cycles.
  RaisedFlags<double> flags_;
  BlockCost cost_;
};

// A whole launch, from the cost of each of its blocks.
Counters ModelLaunch(const Chip& chip, RecentWork& recent, bool uses_cube,
                     const std::vector<BlockCost>& blocks);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_COST_MODEL_H_
