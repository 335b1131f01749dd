// Devices. Each has only its default context, so a context is a device.

#ifndef ASCEND_SIMULATOR_ACL_DEVICE_H_
#define ASCEND_SIMULATOR_ACL_DEVICE_H_

#include <atomic>
#include <cstdint>

#include "ascend_simulator/acl/control.h"
#include "ascend_simulator/core/recent_work.h"

namespace ascend_simulator {

struct Device {
  int id() const;

  // Throws if none is left. A graph takes one too.
  void TakeStream();

  std::atomic<int> streams{1};                  // The default stream counts.
  std::atomic<bool> reaches[kMaxDevices] = {};  // Peer access is one-way.
  alignas(64) char hardware_sync_area[64] = {};
  mutable RecentWork recent_work;  // Only the time model looks at it.
};

// The device of the calling thread's context.
Device& CurrentDevice();

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACL_DEVICE_H_
