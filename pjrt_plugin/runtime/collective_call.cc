#include "pjrt_plugin/runtime/collective_call.h"

#include <algorithm>
#include <sstream>
#include <string>

#include "pjrt_plugin/error.h"

namespace npu {
namespace {

// Collectives that only move data treat every type as bytes.
constexpr HcclDataType kBytes = HCCL_DATA_TYPE_INT8;

constexpr size_t kStreamCopyAlignment = 64;

HcclDataType ReducedType(const ElementType& element) {
  if (element.name == "float32") return HCCL_DATA_TYPE_FP32;
  if (element.name == "bfloat16") return HCCL_DATA_TYPE_BFP16;
  if (element.name == "float16") return HCCL_DATA_TYPE_FP16;
  if (element.name == "int8") return HCCL_DATA_TYPE_INT8;
  if (element.name == "int16") return HCCL_DATA_TYPE_INT16;
  if (element.name == "int32") return HCCL_DATA_TYPE_INT32;
  if (element.name == "int64") return HCCL_DATA_TYPE_INT64;
  throw Error(Code::kInvalidArgument, "HCCL cannot reduce " + std::string(element.name));
}

HcclReduceOp ReduceOp(Collective::Reduction reduction) {
  constexpr HcclReduceOp kOps[] = {HCCL_REDUCE_SUM, HCCL_REDUCE_PROD, HCCL_REDUCE_MAX,
                                   HCCL_REDUCE_MIN};
  return kOps[reduction];
}

std::vector<int> DevicesOf(const std::vector<size_t>& group, const std::vector<int>& device_ids) {
  std::vector<int> ids;
  for (const size_t member : group) ids.push_back(device_ids.at(member));
  return ids;
}

// Copies in the stream's order, from and to any address.
void CopyRows(char* to, const char* from, size_t size, aclrtStream stream) {
  if (size == 0) return;
  const auto addresses = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  if (addresses % kStreamCopyAlignment == 0) {
    return CANN_CALL(aclrtMemcpyAsync, to, size, from, size, ACL_MEMCPY_DEVICE_TO_DEVICE, stream);
  }
  CANN_CALL(aclrtSynchronizeStream, stream);
  CANN_CALL(aclrtMemcpy, to, size, from, size, ACL_MEMCPY_DEVICE_TO_DEVICE);
}

}  // namespace

void CheckRankOrder(const Collective& op, const Cluster& cluster,
                    const std::vector<int>& device_ids) {
  if (op.kind == Collective::kAllReduce || op.kind == Collective::kPermute || op.ragged) return;
  for (const std::vector<size_t>& group : op.groups) {
    const std::vector<int> ids = DevicesOf(group, device_ids);
    if (ids == cluster.InRankOrder(ids)) continue;
    throw Error(Code::kFailedPrecondition,
                "The program was compiled for devices that were spread over the hosts in another "
                "way. Compile it again.");
  }
}

size_t DigestOf(const std::vector<Collective>& ops, const std::vector<int>& device_ids) {
  std::ostringstream text;
  for (const Collective& op : ops) {
    text << op.kind << ' ' << op.reduction << ' ' << op.count << ' ' << op.element->name;
    for (const std::vector<size_t>& group : op.groups) {
      for (const int id : DevicesOf(group, device_ids)) text << ' ' << id;
      text << ';';
    }
  }
  return std::hash<std::string>()(text.str());
}

CollectiveCall::CollectiveCall(const Collective& op, const Cluster& cluster,
                               const std::vector<int>& device_ids, size_t partition)
    : op_(op) {
  const int own = device_ids.at(partition);
  if (op.kind == Collective::kPermute) {
    // Every device helps to make the communicator, whether or not it uses it here.
    if (device_ids.size() > 1) communicator_ = &cluster.FindCommunicator(device_ids, own);
    for (const std::vector<size_t>& pair : op.groups) {
      if (pair.at(0) == partition) target_ = RankOf(device_ids.at(pair.at(1)));
      if (pair.at(1) == partition) source_ = RankOf(device_ids.at(pair.at(0)));
    }
    return;
  }
  for (const std::vector<size_t>& group : op.groups) {
    if (std::count(group.begin(), group.end(), partition) == 0) continue;
    const std::vector<int> ids = DevicesOf(group, device_ids);
    if (ids.size() > 1) communicator_ = &cluster.FindCommunicator(ids, own);
    if (!op.ragged) return;
    for (const int id : ids) rank_at_.push_back(RankOf(id));
    return;
  }
  throw Error(Code::kInvalidArgument,
              "Partition " + std::to_string(partition) + " is in no group of a collective");
}

void CollectiveCall::Run(const Frame& frame, aclrtStream stream) const {
  char* const send = op_.send.In(frame);
  char* const receive = op_.receive.In(frame);
  const uint64_t size = op_.count * op_.element->size;
  if (size == 0) return;
  if (op_.kind == Collective::kPermute && !source_ && !target_) return;
  if (communicator_ == nullptr || target_ == communicator_->rank) {
    if (send == receive) return;
    return CANN_CALL(aclrtMemcpyAsync, receive, size, send, size, ACL_MEMCPY_DEVICE_TO_DEVICE,
                     stream);
  }
  switch (op_.kind) {
    case Collective::kAllReduce:
      return CANN_CALL(HcclAllReduce, send, receive, op_.count, ReducedType(*op_.element),
                       ReduceOp(op_.reduction), communicator_->handle, stream);
    case Collective::kReduceScatter:
      return CANN_CALL(HcclReduceScatter, send, receive, op_.count, ReducedType(*op_.element),
                       ReduceOp(op_.reduction), communicator_->handle, stream);
    case Collective::kAllGather:
      return CANN_CALL(HcclAllGather, send, receive, size, kBytes, communicator_->handle, stream);
    case Collective::kAllToAll:
      return CANN_CALL(HcclAlltoAll, send, size, kBytes, receive, size, kBytes,
                       communicator_->handle, stream);
    case Collective::kPermute:
      return Permute(send, receive, size, stream);
  }
}

// HCCL moves one run of rows between each pair of ranks, so each slice takes a call.
void CollectiveCall::RunRagged(const std::vector<int32_t>& table, const Frame& frame,
                               aclrtStream stream) const {
  const Collective::Ragged& ragged = *op_.ragged;
  for (size_t slice = 0; slice < ragged.slices; ++slice) {
    const auto part = [&](size_t index) { return &table[index * table.size() / 4 + slice]; };
    const Runs sent = ReadRuns(part(0), part(1), ragged.send_rows, "operand");
    const Runs received = ReadRuns(part(2), part(3), ragged.receive_rows, "output");
    if (communicator_ != nullptr) {
      ExchangeRuns(sent, received, frame, stream);
    } else {
      CopyRows(op_.receive.In(frame) + received.offsets[0], op_.send.In(frame) + sent.offsets[0],
               std::min(sent.sizes[0], received.sizes[0]), stream);
    }
  }
}

CollectiveCall::Runs CollectiveCall::ReadRuns(const int32_t* firsts, const int32_t* counts,
                                              size_t rows, const char* array) const {
  Runs runs{std::vector<uint64_t>(ranks()), std::vector<uint64_t>(ranks())};
  for (size_t position = 0; position < ranks(); ++position) {
    const size_t entry = position * op_.ragged->slices;
    const int64_t count = counts[entry], first = count == 0 ? 0 : firsts[entry];
    if (first < 0 || count < 0 || first + count > static_cast<int64_t>(rows)) {
      throw Error(Code::kInvalidArgument, "ragged_all_to_all has " + std::to_string(count) +
                                              " rows from row " + std::to_string(first) +
                                              " of an " + array + " of " + std::to_string(rows));
    }
    runs.offsets[rank_at_[position]] = first * op_.count;
    runs.sizes[rank_at_[position]] = count * op_.count;
  }
  return runs;
}

// HCCL may overwrite all that lies before and between the runs that it receives. So it always gets
// them back to back: in the output if they belong there that way, and otherwise in the staging
// buffer, from which they are copied.
void CollectiveCall::ExchangeRuns(const Runs& sent, const Runs& received, const Frame& frame,
                                  aclrtStream stream) const {
  std::vector<uint64_t> packed(ranks());
  uint64_t total = 0, start = 0;
  bool is_packed = true;
  for (size_t rank = 0; rank < ranks(); ++rank) {
    if (total == 0) start = received.offsets[rank];
    is_packed &= received.sizes[rank] == 0 || received.offsets[rank] == start + total;
    packed[rank] = total;
    total += received.sizes[rank];
  }
  if (total > op_.ragged->receive_rows * op_.count) {
    throw Error(Code::kInvalidArgument, "ragged_all_to_all receives " +
                                            std::to_string(total / op_.count) +
                                            " rows, which is more than its output has");
  }
  char* const output = op_.receive.In(frame);
  char* const landing = is_packed ? output + start : op_.ragged->staging.In(frame);
  CANN_CALL(HcclAlltoAllV, op_.send.In(frame), sent.sizes.data(), sent.offsets.data(), kBytes,
            landing, received.sizes.data(), packed.data(), kBytes, communicator_->handle, stream);
  if (is_packed) return;
  for (size_t rank = 0; rank < ranks(); ++rank) {
    CopyRows(output + received.offsets[rank], landing + packed[rank], received.sizes[rank], stream);
  }
}

// In one batch, a device's send and receive do not wait for each other, so a ring cannot deadlock.
void CollectiveCall::Permute(char* send, char* receive, uint64_t size, aclrtStream stream) const {
  HcclSendRecvItem items[2];
  uint32_t count = 0;
  if (target_) items[count++] = {HCCL_SEND, send, size, kBytes, *target_};
  if (source_) items[count++] = {HCCL_RECV, receive, size, kBytes, *source_};
  CANN_CALL(HcclBatchSendRecv, items, count, communicator_->handle, stream);
}

}  // namespace npu
