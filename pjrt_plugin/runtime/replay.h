// Graph replay: a stretch of small steps is captured once, and then submitted by a single call.
#ifndef PJRT_PLUGIN_RUNTIME_REPLAY_H_
#define PJRT_PLUGIN_RUNTIME_REPLAY_H_

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "pjrt_plugin/runtime/device.h"
#include "pjrt_plugin/runtime/program.h"

namespace npu {

// Finds the slots that each Replayable uses, and those that a copy may stand in for.
void FindReplayedSlots(Program& program);

// The graphs of one stretch on one device. A graph keeps the addresses that it was captured with,
// so there is one for each set of addresses that keeps coming back.
class Replayer {
 public:
  using Capture = std::function<void(const Frame&, aclrtStream)>;

  Replayer(const Program& program, Device& device) : program_(program), device_(device) {}
  Replayer(const Replayer&) = delete;
  ~Replayer();

  // Returns false, having submitted nothing, if the steps are to be launched one by one.
  // `capture` must put them on the stream that it is given.
  bool Replay(const Replayable& stretch, const Frame& frame, aclrtStream stream,
              const Capture& capture);

 private:
  using Key = std::vector<char*>;  // The base of each slot that the stretch uses.

  struct Graph {
    Key key;
    aclmdlRI handle;
    WorkQueue::Ticket last_use;
  };

  struct Whereabouts {
    char* base;
    size_t runs_to_stage = 0;
  };

  std::vector<size_t> SlotsToStage(const Replayable& stretch, const Frame& frame);
  Graph* Find(const Key& key);
  bool IsWorthCapturing(const Key& key);
  Graph* Add(const Key& key, const Frame& frame, const Capture& capture);
  void Destroy(const Graph& graph);

  const Program& program_;
  Device& device_;
  std::vector<Graph> graphs_;
  std::deque<Key> missed_;                     // The latest keys that had no graph.
  std::map<size_t, Whereabouts> whereabouts_;  // By slot.
  size_t captures_ = 0, replays_ = 0;
  bool has_given_up_ = false;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_REPLAY_H_
