#ifndef PJRT_PLUGIN_RUNTIME_CONTEXT_H_
#define PJRT_PLUGIN_RUNTIME_CONTEXT_H_

#include <atomic>
#include <mutex>

#include "pjrt_plugin/cann/api.h"

namespace npu {

// A device's ACL context and its one stream. Opening a card takes seconds and reserves some of its
// memory, so that is put off until the device is first used.
class Context {
 public:
  explicit Context(int ordinal) : ordinal_(ordinal) {}

  // Directs this thread's CANN calls to the device.
  void Activate() {
    if (!open_) Open();
    CANN_CALL(aclrtSetCurrentContext, context_);
  }

  int ordinal() const { return ordinal_; }

  // These need an earlier Activate.
  aclrtStream stream() const { return stream_; }
  void* hardware_sync_address() const { return hardware_sync_address_; }
  void Synchronize() const { CANN_CALL(aclrtSynchronizeStream, stream_); }

 private:
  void Open() {
    std::lock_guard lock(mutex_);
    if (open_) return;
    CANN_CALL(aclrtSetDevice, ordinal_);
    CANN_CALL(aclrtGetCurrentContext, &context_);
    CANN_CALL(aclrtCtxSetSysParamOpt, ACL_OPT_DETERMINISTIC, 1);
    CANN_CALL(aclrtGetHardwareSyncAddr, &hardware_sync_address_);
    CANN_CALL(aclrtCreateStream, &stream_);
    open_ = true;
  }

  const int ordinal_;
  std::mutex mutex_;
  std::atomic<bool> open_{false};
  aclrtContext context_ = nullptr;
  aclrtStream stream_ = nullptr;
  void* hardware_sync_address_ = nullptr;
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_CONTEXT_H_
