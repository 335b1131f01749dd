#include "pjrt_plugin/runtime/key_value_store.h"

#include <condition_variable>
#include <map>
#include <mutex>

#include "pjrt_plugin/error.h"
#include "pjrt_plugin/runtime/process.h"

namespace npu {
namespace {

// A long wait is made of short ones, so that it does not hold up the process's exit.
constexpr KeyValueStore::Seconds kShortWait{2};

class LocalStore : public KeyValueStore {
 public:
  void Put(const std::string& key, const std::string& value) override {
    std::lock_guard lock(mutex_);
    values_[key] = value;
    changed_.notify_all();
  }

 private:
  std::optional<std::string> WaitFor(const std::string& key, Seconds timeout) override {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, timeout, [&] { return values_.count(key) != 0; })) return {};
    return values_[key];
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
};

}  // namespace

std::string KeyValueStore::Get(const std::string& key, Seconds timeout,
                               const std::string& awaited) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  do {
    if (const std::optional<std::string> value = WaitFor(key, kShortWait)) return *value;
    if (process::abandon == process::Abandon::kEverything) {
      throw Error(Code::kCancelled, "The process is exiting");
    }
  } while (std::chrono::steady_clock::now() < deadline);
  throw Error(Code::kUnavailable, "Could not reach the job's other processes: waited " +
                                      std::to_string(timeout.count()) + " s for " + awaited);
}

std::shared_ptr<KeyValueStore> MakeLocalStore() { return std::make_shared<LocalStore>(); }

}  // namespace npu
