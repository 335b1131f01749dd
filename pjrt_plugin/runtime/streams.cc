#include "pjrt_plugin/runtime/streams.h"

namespace npu {
namespace {

// Makes the event the first time. A stream that waits for it keeps to the recording of that moment.
void Record(aclrtEvent& event, aclrtStream stream) {
  if (event == nullptr) CANN_CALL(aclrtCreateEventExWithFlag, &event, kAclEventSync);
  CANN_CALL(aclrtRecordEvent, event, stream);
}

}  // namespace

aclrtStream LazyStream::Get() {
  aclrtStream stream = stream_;
  if (stream != nullptr) return stream;
  CANN_CALL(aclrtCreateStream, &stream);
  return stream_ = stream;
}

void RunStreams::Begin(const RunStreams* previous) {
  for (SideStream& side : sides_) {
    side.is_used = false;
    side.open_ticket.reset();
  }
  for (Ticket& ticket : tickets_) ticket.side.reset();
  end_was_seen_ = is_released_ = false;
  if (previous == nullptr || previous->end_was_seen_) return;
  CANN_CALL(aclrtStreamWaitEvent, main(), previous->end_);
}

aclrtStream RunStreams::Fork(Side which) {
  SideStream& side = sides_[which];
  const aclrtStream stream = side.stream.Get();
  side.is_used = true;
  Record(fork_, main());
  CANN_CALL(aclrtStreamWaitEvent, stream, fork_);
  return stream;
}

void RunStreams::Issue(size_t ticket, Side which) {
  if (ticket >= tickets_.size()) tickets_.resize(ticket + 1);
  Record(tickets_[ticket].event, sides_[which].stream.Get());
  tickets_[ticket].side = which;
  sides_[which].open_ticket = ticket;
}

void RunStreams::Await(size_t ticket) {
  if (ticket >= tickets_.size() || !tickets_[ticket].side) return;
  SideStream& side = sides_[*tickets_[ticket].side];
  if (side.open_ticket == ticket) side.open_ticket.reset();
  tickets_[ticket].side.reset();
  CANN_CALL(aclrtStreamWaitEvent, main(), tickets_[ticket].event);
}

void RunStreams::Join(Side which) {
  SideStream& side = sides_[which];
  if (!side.open_ticket) return;
  side.open_ticket.reset();
  Record(side.end, side.stream.Get());
  CANN_CALL(aclrtStreamWaitEvent, main(), side.end);
}

void RunStreams::End() {
  for (const Side which : {kCollectiveSide, kTransferSide}) Join(which);
  Record(end_, main());
}

bool RunStreams::HasEnded() {
  aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
  CANN_CALL(aclrtQueryEventStatus, end_, &status);
  return end_was_seen_ = status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

void RunStreams::WaitForEnd() {
  context_.Activate();
  CANN_CALL(aclrtSynchronizeEvent, end_);
  end_was_seen_ = true;
}

Status RunStreams::TakeFault() {
  Status first;
  const auto take = [&](aclrtStream stream) {
    const Status fault = Try([&] { CANN_CALL(aclrtSynchronizeStream, stream); });
    if (!first) first = fault;
  };
  if (main_.Peek() != nullptr) take(main_.Peek());
  for (const SideStream& side : sides_) {
    if (side.is_used) take(side.stream.Peek());
  }
  return first;
}

void RunStreams::Abort() const {
  context_.Activate();
  // A stream that waits for an aborted one may hang, so they all go, even if one is refused.
  Status first;
  for (const LazyStream* stream : {&sides_[0].stream, &sides_[1].stream, &main_}) {
    if (stream->Peek() == nullptr) continue;
    const Status refusal = Try([&] { CANN_CALL(aclrtStreamAbort, stream->Peek()); });
    if (!first) first = refusal;
  }
  ThrowIfFailed(first);
}

}  // namespace npu
