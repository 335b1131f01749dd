// Objects that callers hold by pointer. A stale or made-up handle is an error, not a crash.

#ifndef ASCEND_SIMULATOR_ACL_HANDLES_H_
#define ASCEND_SIMULATOR_ACL_HANDLES_H_

#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "ascend_simulator/acl/entry.h"

namespace ascend_simulator {

// T names itself in `kKind`, and the status for a bad handle in `kBadHandle`.
template <typename T>
class Handles {
 public:
  static T* Add(std::shared_ptr<T> object) {
    Handles& self = Instance();
    std::lock_guard lock(self.mutex_);
    T* handle = object.get();
    self.live_.emplace(handle, std::move(object));
    return handle;
  }

  static std::shared_ptr<T> Get(const void* handle) {
    Handles& self = Instance();
    std::lock_guard lock(self.mutex_);
    return self.Find(handle)->second;
  }

  static std::shared_ptr<T> Remove(const void* handle) {
    Handles& self = Instance();
    std::lock_guard lock(self.mutex_);
    return std::move(self.live_.extract(self.Find(handle)).mapped());
  }

 private:
  // Never destroyed, like all the simulator's state: work may be in flight when the process exits.
  static Handles& Instance() {
    static Handles& instance = *new Handles;
    return instance;
  }

  auto Find(const void* handle) {
    const auto found = live_.find(handle);
    Require(found != live_.end(), T::kBadHandle, "the ", T::kKind,
            handle ? " was destroyed, or never created" : " is null");
    return found;
  }

  std::mutex mutex_;
  std::unordered_map<const void*, std::shared_ptr<T>> live_;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACL_HANDLES_H_
