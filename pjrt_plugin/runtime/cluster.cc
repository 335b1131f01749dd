#include "pjrt_plugin/runtime/cluster.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <utility>

#include "pjrt_plugin/error.h"

namespace npu {
namespace {

using Seconds = KeyValueStore::Seconds;

// HCCL's default for connecting, and the most that it can be set to.
constexpr Seconds kShortestWait{120}, kLongestWait{7200};

constexpr char kAgreed[] = "agreed";

Seconds ConnectTimeout() {
  const char* setting = std::getenv("HCCL_CONNECT_TIMEOUT");
  return std::clamp(Seconds(setting ? std::strtoll(setting, nullptr, 10) : 0), kShortestWait,
                    kLongestWait);
}

// Processes may disagree on which run failed, and would then pair up different runs.
void ThrowIfBroken(const Communicator& communicator) {
  if (communicator.spans_processes && communicator.was_left) {
    throw Error(Code::kUnavailable,
                "An earlier failure broke the link to the job's other processes. Restart the job.");
  }
}

}  // namespace

Cluster::Cluster(int process, int process_count, const std::string& host_name,
                 std::shared_ptr<KeyValueStore> store)
    : process_(process), store_(std::move(store)) {
  // A key can be written only once, and a job may clear its back ends and start them again.
  static std::atomic<int> clusters_joined{0};
  prefix_ = process_count == 1 ? "npu/" : "npu/" + std::to_string(clusters_joined++) + "/";

  const Runtime& runtime = Runtime::Get();
  store_->Put(prefix_ + "devices/" + std::to_string(process),
              std::to_string(runtime.devices.size()) + " " + runtime.soc + " " + host_name);
  std::map<std::string, int> hosts;
  for (int other = 0; other < process_count; ++other) {
    const std::string number = std::to_string(other);
    std::istringstream entry(store_->Get(prefix_ + "devices/" + number, kShortestWait,
                                         "process " + number + " to start JAX"));
    int count = 0;
    std::string soc, machine;
    entry >> count >> soc >> machine;
    const int host = hosts.try_emplace(machine, other).first->second;
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      members_.push_back({host, other, ordinal, soc});
    }
  }
}

Device* Cluster::LocalDevice(int id) const {
  const Member& member = members_.at(id);
  return member.process == process_ ? Runtime::Get().devices[member.ordinal].get() : nullptr;
}

bool Cluster::SpansProcesses(const std::vector<int>& ids) const {
  return std::any_of(ids.begin(), ids.end(), [&](int id) {
    return members_.at(id).process != members_.at(ids.front()).process;
  });
}

std::vector<int> Cluster::InRankOrder(std::vector<int> ids) const {
  if (!SpansProcesses(ids)) return ids;
  std::sort(ids.begin(), ids.end(), [&](int a, int b) {
    return std::pair(members_.at(a).host, a) < std::pair(members_.at(b).host, b);
  });
  return ids;
}

Communicator& Cluster::FindCommunicator(const std::vector<int>& ids, int own) const {
  const std::vector<int> ranked = InRankOrder(ids);
  std::string name = prefix_ + "communicator";
  for (const int id : ranked) name += "-" + std::to_string(id);
  const auto [entry, is_new] = LocalDevice(own)->communicators.try_emplace(name);
  Communicator& communicator = entry->second;
  if (!is_new) return communicator;
  communicator.name = name;
  communicator.device_ids = ranked;
  communicator.rank = communicator.RankOf(own);
  communicator.spans_processes = SpansProcesses(ranked);
  return communicator;
}

// All members must agree on whether to meet. So that depends on the calls, and not on whether the
// program is new: a process may compile again what its peers have kept.
void Cluster::Meet(Communicator& communicator, size_t digest) const {
  ThrowIfBroken(communicator);
  if (!communicator.met_for.insert(digest).second) return;
  LocalDevice(communicator.device_ids[communicator.rank])->queue.WaitForEarlierItems();
  const std::string key =
      communicator.name + "/meeting-" + std::to_string(communicator.met_for.size()) + "/";
  const auto process_of = [&](size_t rank) {
    return "process " + std::to_string(members_[communicator.device_ids[rank]].process);
  };
  const std::string own = std::to_string(digest);

  // Rank 0 hears from everybody and answers once, which keeps the traffic linear.
  std::string verdict = kAgreed;
  if (communicator.rank == 0) {
    for (size_t rank = 1; rank < communicator.size(); ++rank) {
      const std::string awaited = process_of(rank) + " to run the same program";
      if (store_->Get(key + std::to_string(rank), kLongestWait, awaited) == own) continue;
      verdict = "The collectives of " + process_of(rank) + " differ from those of " +
                process_of(0) + ". Every process must run the same programs in the same order.";
    }
    store_->Put(key + "verdict", verdict);
  } else {
    store_->Put(key + std::to_string(communicator.rank), own);
    verdict = store_->Get(key + "verdict", kLongestWait, "every process to run the same program");
  }
  if (verdict != kAgreed) throw Error(Code::kFailedPrecondition, verdict);
}

void Cluster::Connect(Communicator& communicator) const {
  ThrowIfBroken(communicator);
  const std::string key = communicator.name + "/" + std::to_string(communicator.connections++);
  HcclRootInfo root;
  if (communicator.rank == 0) {
    CANN_CALL(HcclGetRootInfo, &root);
    store_->Put(key, std::string(root.internal, sizeof root));
  } else {
    const std::string first = "npu:" + std::to_string(communicator.device_ids[0]);
    const std::string bytes = store_->Get(key, ConnectTimeout(), first + " to connect");
    if (bytes.size() != sizeof root) throw Error(Code::kInternal, "HCCL's root info is damaged");
    std::memcpy(&root, bytes.data(), sizeof root);
  }
  HcclComm handle = nullptr;
  CANN_CALL(HcclCommInitRootInfo, communicator.size(), &root, communicator.rank, &handle);
  communicator.handle = handle;
}

}  // namespace npu
