#ifndef PJRT_PLUGIN_RUNTIME_CLUSTER_H_
#define PJRT_PLUGIN_RUNTIME_CLUSTER_H_

#include <memory>
#include <string>
#include <vector>

#include "pjrt_plugin/runtime/device.h"
#include "pjrt_plugin/runtime/key_value_store.h"

namespace npu {

// The devices of every process, numbered by process and then by ordinal.
class Cluster {
 public:
  struct Member {
    int host;  // The number of the first process on the same machine.
    int process;
    int ordinal;
    std::string soc;
  };

  // Exchanges device lists with the other processes. Those with one `host_name` share a machine.
  Cluster(int process, int process_count, const std::string& host_name,
          std::shared_ptr<KeyValueStore> store);

  int process() const { return process_; }
  const std::vector<Member>& members() const { return members_; }

  // Null for a device of another process.
  Device* LocalDevice(int id) const;

  // The order that a communicator gives these devices. HCCL needs each host's ranks side by side,
  // so a group that spans processes is sorted by host. Any other keeps its order.
  std::vector<int> InRankOrder(std::vector<int> ids) const;

  // The communicator of the devices `ids`, in any order, for the local one `own`.
  Communicator& FindCommunicator(const std::vector<int>& ids, int own) const;

  // These wait for every member to do the same from its own queue.

  // HCCL sets up links at the first call that needs them, and gives a late peer only minutes. So
  // the members wait for each other here, for hours, before calls that they have not made yet.
  // `digest` stands for those calls.
  void Meet(Communicator& communicator, size_t digest) const;
  void Connect(Communicator& communicator) const;

 private:
  bool SpansProcesses(const std::vector<int>& ids) const;

  const int process_;
  const std::shared_ptr<KeyValueStore> store_;
  std::string prefix_;
  std::vector<Member> members_;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_CLUSTER_H_
