#ifndef PJRT_PLUGIN_PJRT_ABI_DEVICE_H_
#define PJRT_PLUGIN_PJRT_ABI_DEVICE_H_

#include "pjrt_plugin/pjrt/abi/base.h"

// Devices.

struct PJRT_DeviceDescription_Id_Args : PJRT_Entry<23> {
  PJRT_DeviceDescription* device_description;
  int id;
};

struct PJRT_DeviceDescription_ProcessIndex_Args : PJRT_Entry<24> {
  PJRT_DeviceDescription* device_description;
  int process_index;
};

struct PJRT_DeviceDescription_Attributes_Args : PJRT_Entry<25> {
  PJRT_DeviceDescription* device_description;
  size_t num_attributes;
  const PJRT_NamedValue* attributes;
};

struct PJRT_DeviceDescription_Kind_Args : PJRT_Entry<26> {
  PJRT_DeviceDescription* device_description;
  const char* device_kind;
  size_t device_kind_size;
};

struct PJRT_DeviceDescription_DebugString_Args : PJRT_Entry<27> {
  PJRT_DeviceDescription* device_description;
  const char* debug_string;
  size_t debug_string_size;
};

struct PJRT_DeviceDescription_ToString_Args : PJRT_Entry<28> {
  PJRT_DeviceDescription* device_description;
  const char* to_string;
  size_t to_string_size;
};

struct PJRT_Device_GetDescription_Args : PJRT_Entry<29> {
  PJRT_Device* device;
  PJRT_DeviceDescription* device_description;
};

struct PJRT_Device_IsAddressable_Args : PJRT_Entry<30> {
  PJRT_Device* device;
  bool is_addressable;
};

struct PJRT_Device_LocalHardwareId_Args : PJRT_Entry<31> {
  PJRT_Device* device;
  int local_hardware_id;
};

struct PJRT_Device_AddressableMemories_Args : PJRT_Entry<32> {
  PJRT_Device* device;
  PJRT_Memory* const* memories;
  size_t num_memories;
};

struct PJRT_Device_DefaultMemory_Args : PJRT_Entry<33> {
  PJRT_Device* device;
  PJRT_Memory* memory;
};

struct PJRT_Device_GetAttributes_Args : PJRT_Entry<128> {
  PJRT_Device* device;
  const PJRT_NamedValue* attributes;
  size_t num_attributes;
  void* device_attributes;
  void (*attributes_deleter)(void*);
};

struct PJRT_Device_CreateAsyncTrackingEvent_Args : PJRT_Entry<122> {
  PJRT_Device* device;
  const char* description;
  size_t description_size;
  void* event;
};

struct PJRT_Device_MemoryStats_Args : PJRT_Entry<34> {
  PJRT_Device* device;
  int64_t bytes_in_use;
  int64_t peak_bytes_in_use;
  bool peak_bytes_in_use_is_set;
  int64_t num_allocs;
  bool num_allocs_is_set;
  int64_t largest_alloc_size;
  bool largest_alloc_size_is_set;
  int64_t bytes_limit;
  bool bytes_limit_is_set;
  int64_t bytes_reserved;
  bool bytes_reserved_is_set;
  int64_t peak_bytes_reserved;
  bool peak_bytes_reserved_is_set;
  int64_t bytes_reservable_limit;
  bool bytes_reservable_limit_is_set;
  int64_t largest_free_block_bytes;
  bool largest_free_block_bytes_is_set;
  int64_t pool_bytes;
  bool pool_bytes_is_set;
  int64_t peak_pool_bytes;
  bool peak_pool_bytes_is_set;
  int64_t peak_allocated_bytes;
  bool peak_allocated_bytes_is_set;
};

// Memories.

struct PJRT_Memory_Id_Args : PJRT_Entry<35> {
  PJRT_Memory* memory;
  int id;
};

struct PJRT_Memory_Kind_Args : PJRT_Entry<36> {
  PJRT_Memory* memory;
  const char* kind;
  size_t kind_size;
};

struct PJRT_Memory_Kind_Id_Args : PJRT_Entry<97> {
  PJRT_Memory* memory;
  int kind_id;
};

struct PJRT_Memory_DebugString_Args : PJRT_Entry<37> {
  PJRT_Memory* memory;
  const char* debug_string;
  size_t debug_string_size;
};

struct PJRT_Memory_ToString_Args : PJRT_Entry<38> {
  PJRT_Memory* memory;
  const char* to_string;
  size_t to_string_size;
};

struct PJRT_Memory_AddressableByDevices_Args : PJRT_Entry<39> {
  PJRT_Memory* memory;
  PJRT_Device* const* devices;
  size_t num_devices;
};

#endif  // PJRT_PLUGIN_PJRT_ABI_DEVICE_H_
