#ifndef PJRT_PLUGIN_RUNTIME_COLLECTIVE_CALL_H_
#define PJRT_PLUGIN_RUNTIME_COLLECTIVE_CALL_H_

#include <optional>
#include <vector>

#include "pjrt_plugin/runtime/cluster.h"
#include "pjrt_plugin/runtime/program.h"

namespace npu {

// One device's part in one collective of a program.
class CollectiveCall {
 public:
  // `device_ids` gives the device of each partition. Waits for the peers if the group is new.
  CollectiveCall(const Collective& op, const Cluster& cluster, const std::vector<int>& device_ids,
                 size_t partition);

  void Run(const Bases& bases, aclrtStream stream) const;

 private:
  void Permute(char* send, char* receive, uint64_t size, aclrtStream stream) const;

  const Collective& op_;
  HcclComm communicator_ = nullptr;  // Null if the data only moves within this device.
  std::optional<uint32_t> source_, target_;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_COLLECTIVE_CALL_H_
