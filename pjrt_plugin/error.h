// Failures travel as exceptions inside the plugin, and as a Status between threads.
#ifndef PJRT_PLUGIN_ERROR_H_
#define PJRT_PLUGIN_ERROR_H_

#include <new>
#include <optional>
#include <stdexcept>
#include <string>

namespace npu {

// PJRT's error codes.
enum class Code {
  kCancelled = 1,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
};

class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

// Empty on success.
using Status = std::optional<Error>;

template <typename Function>
Status Try(Function&& function) {
  try {
    function();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(Code::kResourceExhausted, "Out of host memory");
  } catch (const std::exception& error) {
    return Error(Code::kInternal, error.what());
  }
}

inline void ThrowIfFailed(const Status& status) {
  if (status) throw *status;
}

}  // namespace npu

#endif  // PJRT_PLUGIN_ERROR_H_
