#include "pjrt_plugin/runtime/run.h"

#include <utility>

#include "pjrt_plugin/runtime/step_runner.h"

namespace npu {

Run::Run(std::shared_ptr<StepRunner> runner, Future done)
    : runner_(std::move(runner)), device_(runner_->device), done_(std::move(done)) {}

void Run::Submit() {
  if (const Status failure = Agree(Try([&] { Prepare(); }))) {
    if (runner_->spans_processes()) runner_->Disconnect();
    return done_.Set(failure);
  }
  const Status own = Try([&] { PutOnStreams(); });
  if (const Status failure = peers ? peers->MeetAfterSubmitting(own) : own) return GiveUp(failure);

  bool has_ended = false;
  if (device_.queue.HasFinishedEarlierItems()) Try([&] { has_ended = streams_->HasEnded(); });
  if (has_ended) return Finish(true);
  device_.queue.FinishLater([self = shared_from_this()] { self->Finish(false); });
}

void Run::Prepare() {
  device_.context.Activate();
  runner_->FindCommunicators();
  if (peers && runner_->has_suspect_links()) peers->must_reconnect = true;
  for (const Future& download : downloads) download.Wait();
  // Other processes will run whatever happens here, and learn of a failure at the end.
  if (runner_->spans_processes()) return runner_->MeetOtherProcesses();
  for (const Future& input : doubtful_inputs) {
    if (input.ready()) ThrowIfFailed(input.Wait());
  }
}

void Run::PutOnStreams() {
  if (peers && peers->must_reconnect) runner_->Disconnect();
  runner_->Connect();
  streams_ = &device_.BeginRun();
  if (peers) peers->Enlist(*streams_);
  runner_->Submit(*this);
  streams_->End();
  if (runner_->spans_processes()) {
    ConfirmWithOtherProcesses();
  } else if (peers && runner_->program.waits_for_device) {
    WaitForDevice();  // A peer that reads from its device may need this one's collectives to run.
  }
}

// A stream carries on after a fault, and so sends its peers garbage. Processes share no Gathering,
// so they tell each other by one last collective.
void Run::ConfirmWithOtherProcesses() {
  Status failure = streams_->TakeFault();
  if (const Status inherited = InputFailure()) failure = inherited;
  const bool any_failed = runner_->AnyProcessSays(failure.has_value(), streams_->main());
  ThrowIfFailed(failure);
  if (any_failed)
    throw Error(Code::kInternal, runner_->program.name + " failed on another device of the job");
}

// After a failure in the midst of submitting, here or on a peer. Leaves the device idle.
void Run::GiveUp(const Status& failure) {
  const bool has_collectives = !runner_->program.collectives.empty();
  Agree({});  // Nobody is aborting this shard's streams any more.
  device_.queue.WaitForEarlierItems();
  Try([&] {
    device_.context.Activate();
    if (streams_ != nullptr && has_collectives) streams_->Abort();
  });
  if (streams_ != nullptr) streams_->TakeFault();
  runner_->Disconnect();
  done_.Set(failure);
}

void Run::Finish(bool has_ended) {
  Status status = has_ended ? Status() : Try([&] { streams_->WaitForEnd(); });
  // An event reports no fault, but the streams, which are idle by now, do.
  if (const Status fault = streams_->TakeFault()) status = fault;
  if (status) runner_->SuspectLinks();
  if (const Status inherited = InputFailure()) status = inherited;
  status = Agree(status);
  streams_->Release();  // First, since whoever waits for this run may start another at once.
  done_.Set(status);
}

void Run::WaitForDevice() {
  const Status fault = Try([&] { CANN_CALL(aclrtSynchronizeStream, streams_->main()); });
  ThrowIfPeerFailed();
  ThrowIfFailed(InputFailure());
  ThrowIfFailed(fault);
}

void Run::ThrowIfPeerFailed() const {
  if (peers) peers->ThrowIfAnyFailed();
}

Status Run::InputFailure() const {
  for (const Future& input : doubtful_inputs) {
    if (const Status& failure = input.Wait()) return failure;
  }
  return {};
}

}  // namespace npu
