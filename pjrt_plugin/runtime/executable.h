#ifndef PJRT_PLUGIN_RUNTIME_EXECUTABLE_H_
#define PJRT_PLUGIN_RUNTIME_EXECUTABLE_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "pjrt_plugin/runtime/buffer.h"
#include "pjrt_plugin/runtime/cluster.h"
#include "pjrt_plugin/runtime/compiler.h"
#include "pjrt_plugin/runtime/step_runner.h"

namespace npu {

// What `Executable::TemporarySize` should be. Only a device can ask the library for its workspace.
size_t ExpectedTemporarySize(const Program& program);

// A compilation, loaded on those of its devices that are in this process.
class Executable {
 public:
  // What one local device keeps between runs.
  struct Shard {
    Device& device;
    size_t partition;
    std::shared_ptr<StepRunner> runner;
    std::unique_ptr<Buffer> constants = nullptr, partition_id = nullptr;
  };

  // One shard's part in a run.
  struct Call {
    std::vector<Buffer*> arguments;
    std::vector<std::unique_ptr<Buffer>> results;
    Future done;
  };

  Executable(std::shared_ptr<const Compilation> compilation,
             std::shared_ptr<const Cluster> cluster);

  const std::vector<Shard>& shards() const { return shards_; }

  // The device memory that a run takes for its arena and its workspace. Allocates none.
  size_t TemporarySize();

  // Queues one run, given a call for each shard. Arguments listed in `kept` are not donated. If
  // this throws, nothing was queued and nothing was donated.
  void Execute(std::vector<Call>& calls, const std::vector<bool>& kept);

 private:
  const Program& program() const { return compilation_->program; }
  void Load();
  void CheckArguments(const Shard& shard, const Call& call, const std::vector<bool>& kept) const;
  std::vector<Memory> AllocateSlots(const Shard& shard, const std::vector<bool>& kept) const;
  std::shared_ptr<Run> Bind(Shard& shard, Call& call, std::vector<Memory>& slots,
                            const std::vector<bool>& kept) const;

  const std::shared_ptr<const Compilation> compilation_;
  std::vector<Shard> shards_;
  bool is_brief_;
  std::mutex load_mutex_;
  std::optional<size_t> temporary_size_;
  std::atomic<bool> is_loaded_{false};
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_EXECUTABLE_H_
