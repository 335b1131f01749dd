#include "ascend_simulator/hccl/time_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "ascend_simulator/acl/control.h"
#include "ascend_simulator/core/transfer_model.h"

namespace ascend_simulator {
namespace {

// Fitted to the profiles in Ascend/msinsight and the all-reduces in xiaowanCN/aiconfigurator-npu.
constexpr double kCallSeconds = 32e-6;
constexpr double kPeerSeconds = 4.5e-6;    // For each peer that a step within a server waits for.
constexpr double kStagingShare = 2.0 / 3;  // Of the memory's peak rate.

// HCCL's latency for a step between servers, and its 80% of each card's 200 Gbit/s port. That the
// network is never congested is assumed.
constexpr double kNetworkStepSeconds = 60e-6, kNetworkBytesPerSecond = 20e9;

// The sizes at which HCCL changes algorithm. A scatter's is that under determinism, our default.
constexpr size_t kLargestOneStepSum = 256 << 10;
constexpr size_t kPipelinedGather = 32 << 10, kPipelinedScatter = 256 << 10,
                 kPipelinedSum = 1 << 20;

// Each call first copies its input to HCCL's own buffer, which its peers can reach.
double Start(double input_bytes) {
  const double rate = kStagingShare * machine.chip.load()->memory_bytes_per_second;
  return kCallSeconds + 2 * input_bytes / rate;
}

double OverNetwork(double steps, double bytes) {
  return steps * kNetworkStepSeconds + bytes / kNetworkBytesPerSecond;
}

}  // namespace

Servers::Servers(std::vector<int> server_of, int own_rank)
    : server_of_(std::move(server_of)), own_rank_(own_rank) {
  std::vector<int> cards(*std::max_element(server_of_.begin(), server_of_.end()) + 1);
  for (const int server : server_of_) seat_of_.push_back(cards[server]++);
  const bool is_even = std::equal(cards.begin() + 1, cards.end(), cards.begin());
  cards_ = is_even ? cards[0] : 1;
  servers_ = server_of_.size() / cards_;
}

// One step in which so many bytes pass over each of a card's links at once.
double Servers::WithinServer(double bytes) const {
  return cards_ == 1 ? 0 : (cards_ - 1) * kPeerSeconds + bytes / kCardLinkBytesPerSecond;
}

// A gather or a scatter of so many bytes in all, among one card of each server.
double Servers::Halving(double bytes) const {
  return OverNetwork(std::ceil(std::log2(servers_)), bytes - bytes / servers_);
}

// A ring between the servers. Each piece goes round a server while the next one arrives.
double Servers::Pipelined(double share) const {
  const double within = WithinServer(share);
  return (servers_ - 1) * std::max(within, OverNetwork(1, share)) + within;
}

double Servers::GatherOrScatter(double share, size_t pipelined_from) const {
  if (cards_ > 1 && share >= pipelined_from) return Pipelined(share);
  return WithinServer(share) + Halving(share * server_of_.size());
}

double Servers::AllGather(size_t share) const {
  return Start(share) + GatherOrScatter(share, kPipelinedGather);
}

double Servers::ReduceScatter(size_t share) const {
  return Start(share * server_of_.size()) + GatherOrScatter(share, kPipelinedScatter);
}

double Servers::AllReduce(size_t bytes) const {
  if (servers_ == 1 && bytes <= kLargestOneStepSum) return Start(bytes) + WithinServer(bytes);
  const double of_card = static_cast<double>(bytes) / cards_, share = of_card / servers_;
  if (cards_ > 1 && share >= kPipelinedSum) return Start(bytes) + 2 * Pipelined(share);
  return Start(bytes) + 2 * (WithinServer(of_card) + Halving(of_card));
}

// Pieces first go to the card of this server that faces their target, then to one server a step.
double Servers::AllToAll(const std::vector<size_t>& bytes) const {
  std::vector<double> by_seat(cards_);
  double remote = 0;
  for (size_t rank = 0; rank < bytes.size(); ++rank) {
    if (cards_ > 1 && seat_of_[rank] != seat_of_[own_rank_]) by_seat[seat_of_[rank]] += bytes[rank];
    if (cards_ > 1 ? !IsNeighbour(rank) : rank != own_rank_) remote += bytes[rank];
  }
  return Start(std::accumulate(bytes.begin(), bytes.end(), 0.0)) +
         WithinServer(*std::max_element(by_seat.begin(), by_seat.end())) +
         OverNetwork(servers_ - 1, remote);
}

// Between servers, the ranks first gather each other's lengths and offsets.
double Servers::AllToAllV(const std::vector<size_t>& bytes) const {
  return (servers_ > 1 ? AllGather(4 * sizeof(uint64_t) * bytes.size()) : 0) + AllToAll(bytes);
}

double Servers::SendAndReceive(const std::vector<size_t>& bytes) const {
  double slowest = 0;
  for (size_t rank = 0; rank < bytes.size(); ++rank) {
    if (rank == own_rank_ || bytes[rank] == 0) continue;
    const double over_link = kPeerSeconds + bytes[rank] / kCardLinkBytesPerSecond;
    slowest = std::max(slowest, IsNeighbour(rank) ? over_link : OverNetwork(1, bytes[rank]));
  }
  return Start(*std::max_element(bytes.begin(), bytes.end())) + slowest;
}

}  // namespace ascend_simulator
