// How long one rank's part in a collective takes, by the algorithm that HCCL would pick.

#ifndef ASCEND_SIMULATOR_HCCL_TIME_MODEL_H_
#define ASCEND_SIMULATOR_HCCL_TIME_MODEL_H_

#include <cstddef>
#include <vector>

namespace ascend_simulator {

inline constexpr int kCardsInServer = 8;

// The ranks of a communicator, as one of them sees them. Times are in seconds.
class Servers {
 public:
  Servers() = default;
  // `server_of` has each rank's server. Servers are numbered from 0, with no gaps.
  Servers(std::vector<int> server_of, int own_rank);

  double AllReduce(size_t bytes) const;
  // `share` is the bytes of one rank's piece.
  double AllGather(size_t share) const;
  double ReduceScatter(size_t share) const;
  // These take the bytes that pass between this rank and each rank, in the busier direction.
  double AllToAll(const std::vector<size_t>& bytes) const;
  double AllToAllV(const std::vector<size_t>& bytes) const;
  double SendAndReceive(const std::vector<size_t>& bytes) const;

 private:
  bool IsNeighbour(size_t rank) const { return server_of_[rank] == server_of_[own_rank_]; }
  double WithinServer(double bytes) const;
  double Halving(double bytes) const;
  double Pipelined(double share) const;
  double GatherOrScatter(double share, size_t pipelined_from) const;

  std::vector<int> server_of_;
  std::vector<int> seat_of_;  // Each rank's place among those of its server.
  size_t own_rank_ = 0;
  // If servers differ in their number of ranks, HCCL treats each rank as a server of one.
  int servers_ = 1, cards_ = 1;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_HCCL_TIME_MODEL_H_
