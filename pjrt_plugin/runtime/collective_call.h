#ifndef PJRT_PLUGIN_RUNTIME_COLLECTIVE_CALL_H_
#define PJRT_PLUGIN_RUNTIME_COLLECTIVE_CALL_H_

#include <optional>
#include <vector>

#include "pjrt_plugin/runtime/cluster.h"
#include "pjrt_plugin/runtime/program.h"

namespace npu {

// Here `device_ids` gives the device of each partition.

// Throws if HCCL would cut or join the pieces in another order than the compiler counted on.
void CheckRankOrder(const Collective& op, const Cluster& cluster,
                    const std::vector<int>& device_ids);

// Equal on all processes for programs that make the same calls.
size_t DigestOf(const std::vector<Collective>& ops, const std::vector<int>& device_ids);

// One device's part in one collective of a program.
class CollectiveCall {
 public:
  CollectiveCall(const Collective& op, const Cluster& cluster, const std::vector<int>& device_ids,
                 size_t partition);

  // Null if the device is alone in its group. Must be connected before Run.
  Communicator* communicator() const { return communicator_; }

  void Run(const Frame& frame, aclrtStream stream) const;

  // For a ragged all-to-all, whose table has been read from the device.
  size_t table_length() const { return 4 * ranks() * op_.ragged->slices; }
  void RunRagged(const std::vector<int32_t>& table, const Frame& frame, aclrtStream stream) const;

 private:
  // For each rank, a stretch of a buffer, in bytes.
  struct Runs {
    std::vector<uint64_t> offsets, sizes;
  };

  size_t ranks() const { return communicator_ ? communicator_->size() : 1; }
  uint32_t RankOf(int id) const { return communicator_ ? communicator_->RankOf(id) : 0; }
  Runs ReadRuns(const int32_t* firsts, const int32_t* counts, size_t rows, const char* array) const;
  void ExchangeRuns(const Runs& sent, const Runs& received, const Frame& frame,
                    aclrtStream stream) const;
  void Permute(char* send, char* receive, uint64_t size, aclrtStream stream) const;

  const Collective& op_;
  Communicator* communicator_ = nullptr;
  std::optional<uint32_t> source_, target_;
  std::vector<uint32_t> rank_at_;  // By position in the group. Only for a ragged all-to-all.
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_COLLECTIVE_CALL_H_
