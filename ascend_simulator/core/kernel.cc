#include "ascend_simulator/core/kernel.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "ascend_simulator/core/binary.h"
#include "ascend_simulator/core/block_runner.h"
#include "ascend_simulator/core/cost_model.h"
#include "ascend_simulator/core/thread_pool.h"

namespace ascend_simulator {
namespace {

constexpr std::uint32_t kMaxBlocks = 65535;
// With less work than this left, a launch is over before a second thread would be of use.
constexpr std::uint64_t kWorkToShare = 10'000;

// Deals each thread a run of blocks, so that one launch after another it meets the same data in its
// cache. A thread that finishes its own run helps with the others.
class BlockQueues {
 public:
  BlockQueues(std::uint32_t first, std::uint32_t end, std::size_t threads) : queues_(threads) {
    for (std::size_t i = 0; i < threads; ++i) {
      queues_[i].next = first + (end - first) * i / threads;
      queues_[i].end = first + (end - first) * (i + 1) / threads;
    }
  }

  template <typename RunBlock>
  void Drain(std::size_t thread, RunBlock run_block) {
    for (std::size_t i = 0; i < queues_.size(); ++i) {
      Queue& queue = queues_[(thread + i) % queues_.size()];
      for (std::uint32_t block; (block = queue.next++) < queue.end;) run_block(block);
    }
  }

 private:
  struct alignas(64) Queue {
    std::atomic<std::uint32_t> next;
    std::uint32_t end;
  };
  std::vector<Queue> queues_;
};

}  // namespace

struct Kernel::Loaded {
  explicit Loaded(Binary parsed) : code(std::move(parsed)) {}

  const KernelCode code;
  // Lets a launch of few, long blocks be shared from its start.
  mutable std::atomic<std::uint64_t> last_first_block_work{0};
};

Kernel::Kernel(const void* binary, std::size_t size)
    : loaded_(std::make_unique<Loaded>(ParseBinary(binary, size))) {}

Kernel::~Kernel() = default;

const std::string& Kernel::name() const { return loaded_->code.binary.name; }

std::size_t Kernel::argument_bytes() const {
  const Binary& binary = loaded_->code.binary;
  return std::max(binary.vector ? binary.vector->argument_bytes : 0,
                  binary.cube ? binary.cube->argument_bytes : 0);
}

bool Kernel::uses_cube() const { return loaded_->code.binary.cube.has_value(); }

bool Kernel::is_mixed() const { return uses_cube() && loaded_->code.binary.vector; }

void Kernel::Run(const Launch& launch, const FindAllocation& find_allocation) const {
  if (launch.blocks == 0 || launch.blocks > kMaxBlocks) {
    Fault("kernel " + name() + " cannot run as " + std::to_string(launch.blocks) + " blocks");
  }
  if (launch.argument_bytes < argument_bytes()) {
    Fault("kernel " + name() + " takes " + std::to_string(argument_bytes()) +
          " bytes of arguments, not " + std::to_string(launch.argument_bytes));
  }
  std::vector<BlockCost> costs(Profiling() ? launch.blocks : 0);
  const auto start_runner = [&]() -> BlockRunner& {
    BlockRunner& runner = BlockRunner::OfThisThread();
    runner.Start(loaded_->code, launch, find_allocation);
    return runner;
  };
  const auto run_block = [&](BlockRunner& runner, std::uint32_t block) {
    const std::uint64_t work = runner.RunBlock(block, costs.empty() ? nullptr : &costs[block]);
    if (block == 0) loaded_->last_first_block_work.store(work, std::memory_order_relaxed);
    return work;
  };

  std::uint32_t next = 0;
  std::uint64_t block_work = loaded_->last_first_block_work.load(std::memory_order_relaxed);
  const auto runs_alone = [&] { return block_work * (launch.blocks - next - 1) < kWorkToShare; };
  if (runs_alone()) {
    BlockRunner& runner = start_runner();
    while (next < launch.blocks && runs_alone()) block_work = run_block(runner, next++);
  }
  if (next < launch.blocks) {
    const std::size_t threads = std::min<std::size_t>(ThreadCount(), launch.blocks - next);
    BlockQueues queues(next, launch.blocks, threads);
    ParallelFor(threads, [&](std::size_t thread) {
      BlockRunner& runner = start_runner();
      queues.Drain(thread, [&](std::uint32_t block) { run_block(runner, block); });
    });
  }
  if (costs.empty()) return;
  Record(name(), ModelLaunch(*launch.chip, *launch.recent_work, uses_cube(), costs));
}

}  // namespace ascend_simulator
