#ifndef PJRT_PLUGIN_RUNTIME_KEY_VALUE_STORE_H_
#define PJRT_PLUGIN_RUNTIME_KEY_VALUE_STORE_H_

#include <chrono>
#include <memory>
#include <optional>
#include <string>

namespace npu {

// Where processes, or the devices of one process, leave each other small messages.
class KeyValueStore {
 public:
  using Seconds = std::chrono::seconds;

  virtual ~KeyValueStore() = default;
  virtual void Put(const std::string& key, const std::string& value) = 0;

  // Waits for the key. After `timeout` it throws, and says that `awaited` did not happen.
  std::string Get(const std::string& key, Seconds timeout, const std::string& awaited);

 private:
  // Empty if the key has not come by then.
  virtual std::optional<std::string> WaitFor(const std::string& key, Seconds timeout) = 0;
};

std::shared_ptr<KeyValueStore> MakeLocalStore();

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_KEY_VALUE_STORE_H_
