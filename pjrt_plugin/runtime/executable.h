#ifndef PJRT_PLUGIN_RUNTIME_EXECUTABLE_H_
#define PJRT_PLUGIN_RUNTIME_EXECUTABLE_H_

#include <memory>
#include <mutex>
#include <vector>

#include "pjrt_plugin/runtime/buffer.h"
#include "pjrt_plugin/runtime/cluster.h"
#include "pjrt_plugin/runtime/compiler.h"
#include "pjrt_plugin/runtime/step_runner.h"

namespace npu {

// A compilation, loaded on those of its devices that are in this process.
class Executable : public std::enable_shared_from_this<Executable> {
 public:
  // What one local device keeps between runs.
  struct Shard {
    Shard(const Program& program, Device& device, size_t partition)
        : device(device), partition(partition), runner(program, device) {}

    Device& device;
    const size_t partition;
    StepRunner runner;
    std::unique_ptr<Buffer> constants, partition_id;
  };

  // One shard's part in a run.
  struct Call {
    std::vector<Buffer*> arguments;
    std::vector<std::unique_ptr<Buffer>> results;
    Future done;
  };

  Executable(std::shared_ptr<const Compilation> compilation,
             std::shared_ptr<const Cluster> cluster);

  const std::vector<std::unique_ptr<Shard>>& shards() const { return shards_; }

  // Queues one run, given a call for each shard. Arguments listed in `kept` are not donated. If
  // this throws, nothing was queued and nothing was donated.
  void Execute(std::vector<Call>& calls, const std::vector<bool>& kept);

 private:
  class Gathering;
  struct Run;

  const Program& program() const { return compilation_->program; }
  void UploadConstants();
  void CheckArguments(const Shard& shard, const Call& call, const std::vector<bool>& kept) const;
  std::vector<Memory> AllocateSlots(const Shard& shard, const std::vector<bool>& kept) const;
  Run Bind(Shard& shard, Call& call, std::vector<Memory>& slots,
           const std::vector<bool>& kept) const;
  Status Perform(Run& run, Gathering* peers) const;

  const std::shared_ptr<const Compilation> compilation_;
  const std::shared_ptr<const Cluster> cluster_;
  std::vector<std::unique_ptr<Shard>> shards_;
  bool is_brief_;
  std::mutex upload_mutex_;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_EXECUTABLE_H_
