#ifndef PJRT_PLUGIN_RUNTIME_FUTURE_H_
#define PJRT_PLUGIN_RUNTIME_FUTURE_H_

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "pjrt_plugin/error.h"

namespace npu {

// The outcome of work that may not have finished. Copies share one state.
class Future {
 public:
  using Callback = std::function<void(const Status&)>;

  Future() : state_(std::make_shared<State>()) {}

  bool ready() const { return state_->ready.load(std::memory_order_acquire); }
  bool succeeded() const { return ready() && !state_->status; }

  // Called once. Runs the waiting callbacks on this thread.
  void Set(Status status) const {
    std::vector<Callback> callbacks;
    {
      std::lock_guard lock(state_->mutex);
      state_->status = std::move(status);
      state_->ready.store(true, std::memory_order_release);
      callbacks.swap(state_->callbacks);
    }
    state_->changed.notify_all();
    for (const Callback& callback : callbacks) callback(state_->status);
  }

  void OnReady(Callback callback) const {
    if (!ready()) {
      std::lock_guard lock(state_->mutex);
      if (!ready()) return state_->callbacks.push_back(std::move(callback));
    }
    callback(state_->status);
  }

  const Status& Wait() const {
    if (!ready()) {
      std::unique_lock lock(state_->mutex);
      state_->changed.wait(lock, [this] { return ready(); });
    }
    return state_->status;
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::atomic<bool> ready{false};
    Status status;
    std::vector<Callback> callbacks;
  };

  std::shared_ptr<State> state_;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_FUTURE_H_
