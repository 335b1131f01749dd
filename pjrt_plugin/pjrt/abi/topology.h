#ifndef PJRT_PLUGIN_PJRT_ABI_TOPOLOGY_H_
#define PJRT_PLUGIN_PJRT_ABI_TOPOLOGY_H_

#include "pjrt_plugin/pjrt/abi/base.h"

struct PJRT_TopologyDescription_Create_Args : PJRT_Entry<82> {
  const char* topology_name;
  size_t topology_name_size;
  const PJRT_NamedValue* create_options;
  size_t num_options;
  PJRT_TopologyDescription* topology;
};

struct PJRT_TopologyDescription_Destroy_Args : PJRT_Entry<83> {
  PJRT_TopologyDescription* topology;
};

struct PJRT_TopologyDescription_PlatformName_Args : PJRT_Entry<84> {
  const PJRT_TopologyDescription* topology;
  const char* platform_name;
  size_t platform_name_size;
};

struct PJRT_TopologyDescription_PlatformVersion_Args : PJRT_Entry<85> {
  const PJRT_TopologyDescription* topology;
  const char* platform_version;
  size_t platform_version_size;
};

struct PJRT_TopologyDescription_GetDeviceDescriptions_Args : PJRT_Entry<86> {
  const PJRT_TopologyDescription* topology;
  PJRT_DeviceDescription* const* descriptions;
  size_t num_descriptions;
};

struct PJRT_TopologyDescription_Serialize_Args : PJRT_Entry<87> {
  const PJRT_TopologyDescription* topology;
  const char* serialized_bytes;
  size_t serialized_bytes_size;
  PJRT_Bytes* serialized_topology;
  void (*serialized_topology_deleter)(PJRT_Bytes*);
};

struct PJRT_TopologyDescription_Deserialize_Args : PJRT_Entry<114> {
  const char* serialized_topology;
  size_t serialized_topology_size;
  PJRT_TopologyDescription* topology;
};

struct PJRT_TopologyDescription_Attributes_Args : PJRT_Entry<88> {
  const PJRT_TopologyDescription* topology;
  const PJRT_NamedValue* attributes;
  size_t num_attributes;
};

struct PJRT_TopologyDescription_Fingerprint_Args : PJRT_Entry<133> {
  const PJRT_TopologyDescription* topology;
  uint64_t fingerprint;
};

// The kinds of memory that a device would have.

constexpr int kPjrtMemoryDescriptionsExtension = 6;

struct PJRT_MemoryDescription;

struct PJRT_DeviceDescription_MemoryDescriptions_Args : PJRT_Struct {
  PJRT_DeviceDescription* device_description;
  const PJRT_MemoryDescription* const* memory_descriptions;
  size_t num_memory_descriptions;
  size_t default_memory_index;
};

struct PJRT_MemoryDescription_Kind_Args : PJRT_Struct {
  const PJRT_MemoryDescription* memory_description;
  const char* kind;
  size_t kind_size;
  int kind_id;
};

struct PJRT_MemoryDescriptions_Extension {
  PJRT_Extension_Base base;
  PJRT_Error* (*PJRT_DeviceDescription_MemoryDescriptions)(
      PJRT_DeviceDescription_MemoryDescriptions_Args*);
  PJRT_Error* (*PJRT_MemoryDescription_Kind)(PJRT_MemoryDescription_Kind_Args*);
};

#endif  // PJRT_PLUGIN_PJRT_ABI_TOPOLOGY_H_
