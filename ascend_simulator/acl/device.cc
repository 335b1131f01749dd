#include "ascend_simulator/acl/device.h"

#include <algorithm>
#include <iterator>

#include "ascend_simulator/acl/entry.h"

namespace ascend_simulator {
namespace {

constexpr int kStreamsPerDevice = 1984;

std::atomic<int> references{0};  // Calls of aclInit that have not been finalised.
Device devices[kMaxDevices];
thread_local Device* current_device = nullptr;

Device& DeviceWithId(int64_t id) {
  const int count = machine.device_count;
  Require(0 <= id && id < count, ACL_ERROR_RT_INVALID_DEVICEID, "there is no device ", id,
          " among ", count);
  return devices[id];
}

int64_t Attribute(const Chip& chip, aclrtDevAttr attribute) {
  switch (attribute) {
    case ACL_DEV_ATTR_CUBE_CORE_NUM:
      return chip.cube_cores;
    case ACL_DEV_ATTR_VECTOR_CORE_NUM:
      return chip.vector_cores;
    case ACL_DEV_ATTR_UBUF_PER_VECTOR_CORE:
      return kBufferBytes;
    case ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE:
      return int64_t{chip.memory_gib} << 30;
  }
  Refuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "attribute ", attribute, " is not simulated");
}

}  // namespace

int Device::id() const { return static_cast<int>(this - devices); }

void Device::TakeStream() {
  if (++streams <= kStreamsPerDevice) return;
  --streams;
  Refuse(ACL_ERROR_RT_NO_STREAM_RESOURCE, "a device has only ", kStreamsPerDevice, " streams");
}

Device& CurrentDevice() {
  Require(current_device && references > 0, ACL_ERROR_RT_CONTEXT_NULL,
          "this thread has no context");
  return *current_device;
}

ASCEND_EXPORT aclError aclInit(const char* /*config_path*/) {
  return Enter(kAcl, __func__, [] {
    Require(references++ == 0, ACL_ERROR_REPEAT_INITIALIZE, "already initialised");
  });
}

ASCEND_EXPORT aclError aclFinalizeReference(uint64_t* remaining) {
  return Enter(kAcl, __func__, [&] {
    Require(references > 0, ACL_ERROR_UNINITIALIZE, "aclInit has not been called");
    const int left = --references;
    if (remaining) *remaining = left;
  });
}

ASCEND_EXPORT const char* aclrtGetSocName() { return machine.chip.load()->soc.data(); }

ASCEND_EXPORT aclError aclrtGetDeviceCount(uint32_t* count) {
  return Enter(kAcl, __func__, [&] { Pointee(count) = machine.device_count; });
}

ASCEND_EXPORT aclError aclrtGetDeviceInfo(uint32_t id, aclrtDevAttr attribute, int64_t* value) {
  return Enter(kAcl, __func__, [&] {
    DeviceWithId(id);
    Pointee(value) = Attribute(*machine.chip, attribute);
  });
}

ASCEND_EXPORT aclError aclrtSetDevice(int32_t id) {
  return Enter(kAcl, __func__, [&] {
    Require(references > 0, ACL_ERROR_UNINITIALIZE, "aclInit has not been called");
    current_device = &DeviceWithId(id);
  });
}

ASCEND_EXPORT aclError aclrtGetCurrentContext(aclrtContext* context) {
  return Enter(kAcl, __func__, [&] { Pointee(context) = &CurrentDevice(); });
}

ASCEND_EXPORT aclError aclrtSetCurrentContext(aclrtContext context) {
  return Enter(kAcl, __func__, [&] {
    Device* device = std::find_if(std::begin(devices), std::end(devices),
                                  [&](const Device& device) { return &device == context; });
    Require(device != std::end(devices), ACL_ERROR_RT_CONTEXT_NULL, "not a context");
    current_device = device;
  });
}

// Simulated operators are always deterministic, so this changes only their modelled time.
ASCEND_EXPORT aclError aclrtCtxSetSysParamOpt(aclSysParamOpt option, int64_t value) {
  return Enter(kAcl, __func__, [&] {
    CurrentDevice();
    Require(option == ACL_OPT_DETERMINISTIC, ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "option ", option,
            " is not simulated");
    machine.deterministic = value != 0;
  });
}

ASCEND_EXPORT aclError aclrtDeviceCanAccessPeer(int32_t* can_access, int32_t id, int32_t peer) {
  return Enter(kAcl, __func__, [&] {
    Require(&DeviceWithId(id) != &DeviceWithId(peer), ACL_ERROR_RT_PARAM_INVALID,
            "a device is not its own peer");
    Pointee(can_access) = 1;
  });
}

ASCEND_EXPORT aclError aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags) {
  return Enter(kAcl, __func__, [&] {
    Require(&CurrentDevice() != &DeviceWithId(peer), ACL_ERROR_RT_PARAM_INVALID,
            "a device is not its own peer");
    Require(flags == 0, ACL_ERROR_RT_PARAM_INVALID, "the flags must be 0");
    CurrentDevice().reaches[peer] = true;
  });
}

ASCEND_EXPORT aclError aclrtGetHardwareSyncAddr(void** address) {
  return Enter(kAcl, __func__, [&] { Pointee(address) = CurrentDevice().hardware_sync_area; });
}

}  // namespace ascend_simulator
