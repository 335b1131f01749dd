// HCCL's collectives. Reductions combine the ranks in order, so every rank gets the same bits on
// every run.

#include <algorithm>
#include <cstring>
#include <iterator>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/hccl/communicator.h"
#include "ascend_simulator/narrow_floats.h"

namespace ascend_simulator {
namespace {

constexpr uint64_t kMaxCount = uint64_t{1} << 40;
constexpr char kNanByte = '\xFF';  // Makes a NaN of every float type, at any offset.

template <typename T>
void Reduce(HcclReduceOp op, char* total_bytes, const char* part_bytes, size_t size) {
  // Unsigned arithmetic wraps, as the chip's does.
  using Number = std::conditional_t<std::is_integral_v<T>, uint64_t, float>;
  using Ordered = std::conditional_t<std::is_integral_v<T>, T, float>;
  const auto combine = [&](auto function) {
    T* total = reinterpret_cast<T*>(total_bytes);
    const T* part = reinterpret_cast<const T*>(part_bytes);
    for (size_t i = 0; i < size / sizeof(T); ++i) total[i] = T(function(total[i], part[i]));
  };
  switch (op) {
    case HCCL_REDUCE_SUM:
      return combine([](Number a, Number b) { return a + b; });
    case HCCL_REDUCE_PROD:
      return combine([](Number a, Number b) { return a * b; });
    case HCCL_REDUCE_MAX:
      return combine([](Ordered a, Ordered b) { return a > b || a != a ? a : b; });
    case HCCL_REDUCE_MIN:
      return combine([](Ordered a, Ordered b) { return a < b || a != a ? a : b; });
  }
}

struct Type {
  const char* name;
  size_t bytes;
  decltype(&Reduce<float>) reduce;  // Null if the 910B only moves this type.
};

// In the order of HcclDataType.
constexpr Type kTypes[] = {
    {"int8", 1, Reduce<int8_t>},  {"int16", 2, Reduce<int16_t>}, {"int32", 4, Reduce<int32_t>},
    {"float16", 2, Reduce<Half>}, {"float32", 4, Reduce<float>}, {"int64", 8, Reduce<int64_t>},
    {"uint64", 8, nullptr},       {"uint8", 1, nullptr},         {"uint16", 2, nullptr},
    {"uint32", 4, nullptr},       {"float64", 8, nullptr},       {"bfloat16", 2, Reduce<BFloat16>},
};
constexpr const char* kReductionNames[] = {"sum", "product", "max", "min"};

// `count` elements of a type.
struct Payload {
  Payload(uint64_t count, HcclDataType code) : count(count) {
    Require(static_cast<size_t>(code) < std::size(kTypes), HCCL_E_NOT_SUPPORT,
            "the 910B has no data type ", code);
    Require(count <= kMaxCount, HCCL_E_PARA, "a count of ", count, " is out of range");
    type = &kTypes[code];
  }

  size_t bytes() const { return count * type->bytes; }
  std::string In(const std::string& call) const {
    return call + " of " + std::to_string(count) + " " + type->name;
  }

  uint64_t count;
  const Type* type;
};

// Gives the reduction's name.
std::string CheckReduction(const void* send, const void* receive, HcclDataType code,
                           HcclReduceOp op) {
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(send) | reinterpret_cast<uintptr_t>(receive);
  Require(addresses % kTypes[code].bytes == 0, HCCL_E_PARA, "a buffer is not aligned for ",
          kTypes[code].name);
  Require(static_cast<size_t>(op) < std::size(kReductionNames), HCCL_E_PARA, "unknown reduction ",
          op);
  const bool no_product = code == HCCL_DATA_TYPE_INT16 || code == HCCL_DATA_TYPE_BFP16;
  Require(kTypes[code].reduce && !(op == HCCL_REDUCE_PROD && no_product), HCCL_E_NOT_SUPPORT,
          "the 910B has no ", kReductionNames[op], " of ", kTypes[code].name);
  return kReductionNames[op];
}

struct Piece {
  char* data;
  size_t size;
};

// A buffer cut into one piece for each rank. The last pieces may be short or empty.
struct Pieces {
  Piece operator[](int rank) const {
    const size_t offset = std::min(rank * step, total);
    return {static_cast<char*>(const_cast<void*>(data)) + offset, std::min(size, total - offset)};
  }

  const void* data;
  size_t size;
  size_t step = size;  // 0 gives every rank the same piece.
  size_t total = SIZE_MAX;
};

// Sends outgoing[r] to each rank r, and receives incoming[r] from it.
void AllToAll(Communicator& communicator, const Pieces& outgoing, const Pieces& incoming) {
  std::vector<Message> messages;
  for (int peer = 0; peer < communicator.size(); ++peer) {
    const Piece from = outgoing[peer], to = incoming[peer];
    if (peer != communicator.rank()) {
      messages.push_back({true, peer, from.data, from.size});
      messages.push_back({false, peer, to.data, to.size});
    } else if (to.size && to.data != from.data) {
      std::memmove(to.data, from.data, to.size);
    }
  }
  communicator.Exchange(std::move(messages));
}

void ReduceScatter(Communicator& communicator, const Pieces& outgoing, Piece result,
                   const Type& type, HcclReduceOp op) {
  const std::unique_ptr<char[]> received(new char[result.size * communicator.size()]);
  const Pieces parts{received.get(), result.size};
  AllToAll(communicator, outgoing, parts);
  std::copy_n(parts[0].data, result.size, result.data);
  for (int rank = 1; rank < communicator.size(); ++rank) {
    type.reduce(op, result.data, parts[rank].data, result.size);
  }
}

size_t RankCount(HcclComm handle) { return Handles<Communicator>::Get(handle)->size(); }

const Servers& ServersOf(HcclComm handle) { return Handles<Communicator>::Get(handle)->servers(); }

// Sends and receives between pairs of ranks, none of which blocks another.
class Batch {
 public:
  Batch(const char* function, HcclComm handle)
      : handle_(handle),
        traffic_{function, {}, {}, 0, 0},
        sent_(RankCount(handle)),
        received_(sent_) {}

  void Add(bool sends, uint32_t peer, const void* data, const Payload& payload) {
    Require(peer < RankCount(handle_), HCCL_E_PARA, "there is no rank ", peer);
    const Message message{sends, static_cast<int>(peer),
                          static_cast<char*>(const_cast<void*>(data)), payload.bytes()};
    (sends ? traffic_.read : traffic_.written).push_back({data, message.size});
    (sends ? sent_ : received_)[peer] += message.size;
    if (message.peer == Handles<Communicator>::Get(handle_)->rank()) {
      return (sends ? local_sends_ : local_receives_).push_back(message);
    }
    agreements_.push_back({sends, message.peer, payload.In("a transfer")});
    remote_.push_back(message);
    traffic_.over_busiest_link = std::max(traffic_.over_busiest_link, message.size);
  }

  // All of `buffer` up to the end of the last receive is written, and holds garbage between them.
  void OverwriteGaps(const void* buffer) {
    uintptr_t end = reinterpret_cast<uintptr_t>(buffer);
    for (const Range& run : traffic_.written) {
      if (run.size > 0) end = std::max(end, run.begin() + run.size);
    }
    spoiled_ = {static_cast<char*>(const_cast<void*>(buffer)),
                end - reinterpret_cast<uintptr_t>(buffer)};
    traffic_.written = {{spoiled_.data, spoiled_.size}};
  }

  // `seconds_of` is the algorithm's time.
  void Submit(aclrtStream stream, double (Servers::*seconds_of)(const std::vector<size_t>&) const) {
    std::vector<size_t> busier = sent_;
    for (size_t peer = 0; peer < busier.size(); ++peer) {
      busier[peer] = std::max(sent_[peer], received_[peer]);
    }
    traffic_.seconds = (ServersOf(handle_).*seconds_of)(busier);
    Communicator::Submit(handle_, stream, traffic_, [*this](Communicator& c) {
      c.Agree(agreements_);
      std::fill_n(spoiled_.data, spoiled_.size, kNanByte);
      c.Exchange(remote_);
      CopyLocally();
    });
  }

 private:
  // A send to oneself meets the receive from oneself.
  void CopyLocally() const {
    Require(local_sends_.size() == local_receives_.size(), HCCL_E_PARA,
            "a rank's sends to itself are unmatched");
    for (size_t i = 0; i < local_sends_.size(); ++i) {
      const Message &send = local_sends_[i], &receive = local_receives_[i];
      Require(send.size == receive.size, HCCL_E_PARA, "a rank sends itself ", send.size,
              " bytes and receives ", receive.size);
      std::copy_n(send.data, send.size, receive.data);
    }
  }

  HcclComm handle_;
  Traffic traffic_;
  std::vector<size_t> sent_, received_;  // Bytes, by peer.
  Piece spoiled_{};
  std::vector<Agreement> agreements_;
  std::vector<Message> remote_, local_sends_, local_receives_;
};

}  // namespace

ASCEND_EXPORT HcclResult HcclAllReduce(void* send, void* receive, uint64_t count, HcclDataType type,
                                       HcclReduceOp op, HcclComm handle, aclrtStream stream) {
  return HcclResult(Enter(kHccl, __func__, [&] {
    const Payload payload(count, type);
    const std::string call = payload.In("an all-reduce " + CheckReduction(send, receive, type, op));
    const size_t total = payload.bytes(), ranks = RankCount(handle);
    const size_t share = (count + ranks - 1) / ranks * payload.type->bytes;
    const double seconds = ServersOf(handle).AllReduce(total);
    Communicator::Submit(handle, stream,
                         {"HcclAllReduce", {{send, total}}, {{receive, total}}, 2 * share, seconds},
                         [=](Communicator& c) {
                           const Pieces results{receive, share, share, total};
                           const Piece ours = results[c.rank()];
                           c.AgreeWithAll(call);
                           ReduceScatter(c, {send, share, share, total}, ours, *payload.type, op);
                           AllToAll(c, {ours.data, ours.size, 0}, results);
                         });
  }));
}

ASCEND_EXPORT HcclResult HcclReduceScatter(void* send, void* receive, uint64_t count,
                                           HcclDataType type, HcclReduceOp op, HcclComm handle,
                                           aclrtStream stream) {
  return HcclResult(Enter(kHccl, __func__, [&] {
    const Payload payload(count, type);
    const std::string call =
        payload.In("a reduce-scatter " + CheckReduction(send, receive, type, op));
    const size_t share = payload.bytes(), total = share * RankCount(handle);
    const double seconds = ServersOf(handle).ReduceScatter(share);
    Communicator::Submit(
        handle, stream, {"HcclReduceScatter", {{send, total}}, {{receive, share}}, share, seconds},
        [=](Communicator& c) {
          c.AgreeWithAll(call);
          ReduceScatter(c, {send, share}, {static_cast<char*>(receive), share}, *payload.type, op);
        });
  }));
}

ASCEND_EXPORT HcclResult HcclAllGather(void* send, void* receive, uint64_t count, HcclDataType type,
                                       HcclComm handle, aclrtStream stream) {
  return HcclResult(Enter(kHccl, __func__, [&] {
    const Payload payload(count, type);
    const size_t share = payload.bytes(), total = share * RankCount(handle);
    const double seconds = ServersOf(handle).AllGather(share);
    Communicator::Submit(handle, stream,
                         {"HcclAllGather", {{send, share}}, {{receive, total}}, share, seconds},
                         [=](Communicator& c) {
                           c.AgreeWithAll(payload.In("an all-gather"));
                           AllToAll(c, {send, share, 0}, {receive, share});
                         });
  }));
}

ASCEND_EXPORT HcclResult HcclAlltoAll(const void* send, uint64_t send_count, HcclDataType send_type,
                                      const void* receive, uint64_t receive_count,
                                      HcclDataType receive_type, HcclComm handle,
                                      aclrtStream stream) {
  return HcclResult(Enter(kHccl, __func__, [&] {
    Require(send_count == receive_count && send_type == receive_type, HCCL_E_PARA,
            "what is sent and received must have one count and type");
    const Payload payload(send_count, send_type);
    const size_t share = payload.bytes(), total = share * RankCount(handle);
    Require(!Range{send, total}.Overlaps({receive, total}), HCCL_E_PARA, "the buffers overlap");
    const double seconds = ServersOf(handle).AllToAll(std::vector(RankCount(handle), share));
    Communicator::Submit(handle, stream,
                         {"HcclAlltoAll", {{send, total}}, {{receive, total}}, share, seconds},
                         [=](Communicator& c) {
                           c.AgreeWithAll(payload.In("an all-to-all"));
                           AllToAll(c, {send, share}, {receive, share});
                         });
  }));
}

ASCEND_EXPORT HcclResult HcclBatchSendRecv(HcclSendRecvItem* items, uint32_t count, HcclComm handle,
                                           aclrtStream stream) {
  return HcclResult(Enter(kHccl, __func__, [&] {
    Require(items && count > 0, HCCL_E_PARA, "the batch is empty");
    Batch batch("HcclBatchSendRecv", handle);
    for (uint32_t i = 0; i < count; ++i) {
      const HcclSendRecvItem& item = items[i];
      const bool sends = item.sendRecvType == HCCL_SEND;
      Require(sends || item.sendRecvType == HCCL_RECV, HCCL_E_PARA, "neither a send nor a receive");
      batch.Add(sends, item.remoteRank, item.buf, Payload(item.count, item.dataType));
    }
    batch.Submit(stream, &Servers::SendAndReceive);
  }));
}

// The counts and offsets are arrays of uint64 on the host, with an entry for each rank.
ASCEND_EXPORT HcclResult HcclAlltoAllV(const void* send, const void* send_counts,
                                       const void* send_offsets, HcclDataType send_type,
                                       const void* receive, const void* receive_counts,
                                       const void* receive_offsets, HcclDataType receive_type,
                                       HcclComm handle, aclrtStream stream) {
  return HcclResult(Enter(kHccl, __func__, [&] {
    Require(send != receive, HCCL_E_PARA, "the buffers are the same");
    Batch batch("HcclAlltoAllV", handle);
    for (uint32_t peer = 0; peer < RankCount(handle); ++peer) {
      const auto entry = [&](const void* array, HcclDataType type) {
        return Payload((&Pointee(static_cast<const uint64_t*>(array), HCCL_E_PTR))[peer], type);
      };
      batch.Add(true, peer, static_cast<const char*>(send) + entry(send_offsets, send_type).bytes(),
                entry(send_counts, send_type));
      batch.Add(false, peer,
                static_cast<const char*>(receive) + entry(receive_offsets, receive_type).bytes(),
                entry(receive_counts, receive_type));
    }
    // Several of HCCL's routines receive into their own buffer, and copy it out as one block.
    batch.OverwriteGaps(receive);
    batch.Submit(stream, &Servers::AllToAllV);
  }));
}

}  // namespace ascend_simulator
