#include "pjrt_plugin/runtime/replay.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

namespace npu {
namespace {

// Each graph takes at least one of a device's 2,000 streams.
constexpr size_t kGraphsPerStretch = 8, kGraphsPerDevice = 256;
constexpr size_t kRememberedMisses = 16, kMissesBeforeCapture = 2, kReplaysPerCapture = 16;
constexpr size_t kRunsStagedAfterMoving = 2;
constexpr size_t kMostStagedSlots = 16, kStagedBytes = Device::kScratchBytes / kMostStagedSlots;

void AddSlots(const Program& program, const Steps& steps, std::set<size_t>& slots) {
  for (const Step& step : steps) {
    if (const auto* loop = std::get_if<Repeat>(&step.action)) {
      AddSlots(program, loop->body, slots);
    } else if (const auto* launch = std::get_if<Launch>(&step.action)) {
      for (const auto& [position, address] : launch->addresses) slots.insert(address.slot);
    } else if (const auto* call = std::get_if<CallOperator>(&step.action)) {
      slots.insert(kWorkspaceSlot);
      for (const Operator::Argument& argument : program.operators[call->index].arguments) {
        if (const auto* tensor = std::get_if<Tensor>(&argument)) slots.insert(tensor->address.slot);
        if (const auto* list = std::get_if<Operator::Tensors>(&argument)) {
          for (const Tensor& tensor : *list) slots.insert(tensor.address.slot);
        }
      }
    } else {
      const Copy& copy = std::get<Copy>(step.action);  // A graph holds nothing else.
      slots.insert({copy.source.slot, copy.destination.slot});
    }
  }
}

void FindSlots(const Program& program, Steps& steps) {
  for (Step& step : steps) {
    if (auto* loop = std::get_if<While>(&step.action)) {
      FindSlots(program, loop->condition);
      FindSlots(program, loop->body);
    } else if (auto* branch = std::get_if<Branch>(&step.action)) {
      for (Steps& inner : branch->branches) FindSlots(program, inner);
    } else if (auto* stretch = std::get_if<Replayable>(&step.action)) {
      std::set<size_t> slots;
      AddSlots(program, stretch->steps, slots);
      stretch->slots.assign(slots.begin(), slots.end());
    }
  }
}

// The size of an argument or result that may be swapped for a copy of itself.
std::optional<size_t> StageableSize(const Program& program, size_t slot) {
  if (slot < kFirstArgumentSlot) return {};
  const size_t first_result = program.ResultSlot(0), argument = slot - kFirstArgumentSlot;
  const auto& aliases = program.aliases;
  const bool is_result = slot >= first_result;
  const bool is_aliased = is_result ? aliases[slot - first_result].has_value()
                                    : std::count(aliases.begin(), aliases.end(), argument) > 0;
  const size_t size =
      (is_result ? program.results[slot - first_result] : program.arguments[argument])->size;
  return !is_aliased && size <= kStagedBytes ? std::optional(size) : std::nullopt;
}

}  // namespace

void FindReplayedSlots(Program& program) {
  FindSlots(program, program.steps);
  auto* whole =
      program.steps.size() == 1 ? std::get_if<Replayable>(&program.steps[0].action) : nullptr;
  if (whole == nullptr) return;
  for (const size_t slot : whole->slots) {
    if (const auto size = StageableSize(program, slot)) whole->stageable.emplace(slot, *size);
  }
}

Replayer::~Replayer() {
  if (!process::MayCallCann()) return;
  for (const Graph& graph : graphs_) Destroy(graph);
}

bool Replayer::Replay(const Replayable& stretch, const Frame& frame, aclrtStream stream,
                      const Capture& capture) {
  if (has_given_up_) return false;
  const std::vector<size_t> staged = SlotsToStage(stretch, frame);
  Frame fixed = frame;
  Graph* graph = nullptr;
  has_given_up_ = Try([&] {
                    for (size_t i = 0; i < staged.size(); ++i)
                      fixed.bases[staged[i]] = device_.Scratch() + i * kStagedBytes;
                    Key key;
                    for (const size_t slot : stretch.slots) key.push_back(fixed.bases[slot]);
                    graph = Find(key);
                    if (graph == nullptr && IsWorthCapturing(key)) graph = Add(key, fixed, capture);
                  }).has_value();
  if (graph == nullptr) return false;

  const auto copy = [&](size_t slot, const Frame& from, const Frame& to) {
    const size_t size = stretch.stageable.at(slot);
    CANN_CALL(aclrtMemcpyAsync, to.bases[slot], size, from.bases[slot], size,
              ACL_MEMCPY_DEVICE_TO_DEVICE, stream);
  };
  const auto results = std::lower_bound(staged.begin(), staged.end(), program_.ResultSlot(0));
  if (!staged.empty()) Mark("copies to and from a replayed graph", stream);
  for (auto slot = staged.begin(); slot != results; ++slot) copy(*slot, frame, fixed);
  has_given_up_ = Try([&] { CANN_CALL(aclmdlRIExecuteAsync, graph->handle, stream); }).has_value();
  if (has_given_up_) return false;
  for (auto slot = results; slot != staged.end(); ++slot) copy(*slot, fixed, frame);
  graph->last_use = device_.queue.running_item();
  ++replays_;
  return true;
}

// A small array that keeps moving, such as a new token, would never let a key come back. It is
// copied through a fixed place instead, unless there are so many that replay would save little.
std::vector<size_t> Replayer::SlotsToStage(const Replayable& stretch, const Frame& frame) {
  std::vector<size_t> staged;
  for (const auto& [slot, size] : stretch.stageable) {
    Whereabouts& seen =
        whereabouts_.try_emplace(slot, Whereabouts{frame.bases[slot]}).first->second;
    if (frame.bases[slot] != seen.base) seen = {frame.bases[slot], kRunsStagedAfterMoving};
    if (seen.runs_to_stage == 0) continue;
    --seen.runs_to_stage;
    staged.push_back(slot);
  }
  if (staged.size() > std::min(kMostStagedSlots, stretch.launches / 2)) staged.clear();
  return staged;
}

Replayer::Graph* Replayer::Find(const Key& key) {
  for (Graph& graph : graphs_) {
    if (graph.key == key) return &graph;
  }
  return nullptr;
}

bool Replayer::IsWorthCapturing(const Key& key) {
  const size_t misses = std::count(missed_.begin(), missed_.end(), key);
  missed_.push_back(key);
  if (missed_.size() > kRememberedMisses) missed_.pop_front();
  const bool has_paid_off = captures_ < kGraphsPerStretch + replays_ / kReplaysPerCapture;
  const bool has_room =
      graphs_.size() == kGraphsPerStretch || device_.graph_count < kGraphsPerDevice;
  return misses >= kMissesBeforeCapture && has_paid_off && has_room;
}

Replayer::Graph* Replayer::Add(const Key& key, const Frame& frame, const Capture& capture) {
  device_.queue.WaitForEarlierItems();  // No event may be waited for during a capture.
  if (graphs_.size() == kGraphsPerStretch) {
    const auto stalest = std::min_element(graphs_.begin(), graphs_.end(),
                                          [](auto& a, auto& b) { return a.last_use < b.last_use; });
    if (!device_.queue.HasFinished(stalest->last_use)) return nullptr;
    Destroy(*stalest);
    graphs_.erase(stalest);
  }
  const aclrtStream stream = device_.capture_stream.Get();
  aclmdlRI handle = nullptr;
  CANN_CALL(aclmdlRICaptureBegin, stream, ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL);
  const Status captured = Try([&] { capture(frame, stream); });
  CANN_CALL(aclmdlRICaptureEnd, stream, &handle);
  graphs_.push_back({key, handle, 0});
  ++device_.graph_count;
  ++captures_;
  ThrowIfFailed(captured);
  return &graphs_.back();
}

void Replayer::Destroy(const Graph& graph) {
  --device_.graph_count;
  Try([&] {
    device_.context.Activate();
    CANN_CALL(aclmdlRIDestroy, graph.handle);
  });
}

}  // namespace npu
