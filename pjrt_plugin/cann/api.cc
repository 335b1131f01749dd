#include "pjrt_plugin/cann/api.h"

#include <dlfcn.h>

#include "pjrt_plugin/error.h"

namespace npu {
namespace {

class Libraries {
 public:
  explicit Libraries(const std::vector<std::string>& paths) : paths_(paths) {}

  void* Find(const char* symbol) {
    for (size_t i = 0; i < paths_.size(); ++i) {
      if (i == handles_.size()) Open(paths_[i]);
      if (handles_[i] == nullptr) continue;
      if (void* address = dlsym(handles_[i], symbol)) return address;
    }
    throw Error(Code::kFailedPrecondition,
                std::string("no library provides ") + symbol + failures_);
  }

 private:
  // Never closed: CANN keeps threads and exit handlers.
  void Open(const std::string& path) {
    handles_.push_back(dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL));
    if (handles_.back() == nullptr) failures_ += std::string("; ") + dlerror();
  }

  const std::vector<std::string>& paths_;
  std::vector<void*> handles_;
  std::string failures_;
};

}  // namespace

CannApi cann;

void LoadCann(const std::vector<std::string>& paths) {
  Libraries libraries(paths);
  CannApi api;
#define CANN_SYMBOL(result, name, ...) \
  api.name = reinterpret_cast<decltype(api.name)>(libraries.Find(#name));
#include "pjrt_plugin/cann/symbols.h"
#undef CANN_SYMBOL
  cann = api;
}

void ThrowCannError(int status, const char* function) {
  std::string message = std::string(function) + " failed with status " + std::to_string(status);
  const char* detail = cann.aclGetRecentErrMsg();
  if (detail != nullptr && *detail != '\0') message += std::string(": ") + detail;
  throw Error(status == kAclOutOfMemory ? Code::kResourceExhausted : Code::kInternal, message);
}

}  // namespace npu
