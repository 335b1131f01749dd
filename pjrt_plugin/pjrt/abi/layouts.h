#ifndef PJRT_PLUGIN_PJRT_ABI_LAYOUTS_H_
#define PJRT_PLUGIN_PJRT_ABI_LAYOUTS_H_

#include "pjrt_plugin/pjrt/abi/base.h"

constexpr int kPjrtLayoutsExtension = 4;

struct PJRT_Layouts_MemoryLayout;

struct PJRT_Layouts_MemoryLayout_Destroy_Args : PJRT_Struct {
  PJRT_Layouts_MemoryLayout* layout;
};

struct PJRT_Layouts_MemoryLayout_Serialize_Args : PJRT_Struct {
  PJRT_Layouts_MemoryLayout* layout;
  const char* serialized_bytes;
  size_t serialized_bytes_size;
  PJRT_Bytes* serialized_layout;
  void (*serialized_layout_deleter)(PJRT_Bytes*);
};

struct PJRT_Layouts_PJRT_Client_GetDefaultLayout_Args : PJRT_Struct {
  PJRT_Client* client;
  int type;
  const int64_t* dims;
  size_t num_dims;
  PJRT_Layouts_MemoryLayout* layout;
};

struct PJRT_Layouts_PJRT_Topology_GetDefaultLayout_Args : PJRT_Struct {
  PJRT_TopologyDescription* topology_description;
  int type;
  const int64_t* dims;
  size_t num_dims;
  PJRT_Layouts_MemoryLayout* layout;
};

struct PJRT_Layouts_PJRT_Buffer_MemoryLayout_Args : PJRT_Struct {
  PJRT_Buffer* buffer;
  PJRT_Layouts_MemoryLayout* layout;
};

struct PJRT_Layouts_PJRT_Executable_GetOutputLayouts_Args : PJRT_Struct {
  PJRT_Executable* executable;
  size_t num_outputs;
  PJRT_Layouts_MemoryLayout* const* layouts;
};

struct PJRT_Layouts_PJRT_Executable_GetParameterLayouts_Args : PJRT_Struct {
  PJRT_Executable* executable;
  size_t num_parameters;
  PJRT_Layouts_MemoryLayout* const* layouts;
};

struct PJRT_Layouts_Extension {
  PJRT_Extension_Base base;
  PJRT_Error* (*PJRT_Layouts_MemoryLayout_Destroy)(PJRT_Layouts_MemoryLayout_Destroy_Args*);
  PJRT_Error* (*PJRT_Layouts_MemoryLayout_Serialize)(PJRT_Layouts_MemoryLayout_Serialize_Args*);
  PJRT_Error* (*PJRT_Layouts_PJRT_Client_GetDefaultLayout)(
      PJRT_Layouts_PJRT_Client_GetDefaultLayout_Args*);
  PJRT_Error* (*PJRT_Layouts_PJRT_Buffer_MemoryLayout)(PJRT_Layouts_PJRT_Buffer_MemoryLayout_Args*);
  PJRT_Error* (*PJRT_Layouts_PJRT_Topology_GetDefaultLayout)(
      PJRT_Layouts_PJRT_Topology_GetDefaultLayout_Args*);
  PJRT_Error* (*PJRT_Layouts_PJRT_Executable_GetOutputLayouts)(
      PJRT_Layouts_PJRT_Executable_GetOutputLayouts_Args*);
  PJRT_Error* (*PJRT_Layouts_PJRT_Executable_GetParameterLayouts)(
      PJRT_Layouts_PJRT_Executable_GetParameterLayouts_Args*);
};

#endif  // PJRT_PLUGIN_PJRT_ABI_LAYOUTS_H_
