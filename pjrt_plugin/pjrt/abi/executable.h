#ifndef PJRT_PLUGIN_PJRT_ABI_EXECUTABLE_H_
#define PJRT_PLUGIN_PJRT_ABI_EXECUTABLE_H_

#include "pjrt_plugin/pjrt/abi/base.h"

struct PJRT_Program : PJRT_Struct {
  const char* code;
  size_t code_size;
  const char* format;
  size_t format_size;
};

struct PJRT_ExecuteOptions : PJRT_Struct {
  void* send_callbacks;
  void* recv_callbacks;
  size_t num_send_ops;
  size_t num_recv_ops;
  int launch_id;
  const int64_t* non_donatable_input_indices;
  size_t num_non_donatable_input_indices;
};

struct PJRT_LogicalDeviceIds {
  int replica;
  int partition;
};

// Executables.

struct PJRT_Client_Compile_Args : PJRT_Entry<20> {
  PJRT_Client* client;
  const PJRT_Program* program;
  const char* compile_options;
  size_t compile_options_size;
  PJRT_LoadedExecutable* executable;
};

struct PJRT_Compile_Args : PJRT_Entry<89> {
  const PJRT_TopologyDescription* topology;
  const PJRT_Program* program;
  const char* compile_options;
  size_t compile_options_size;
  PJRT_Client* client;
  PJRT_Executable* executable;
};

struct PJRT_Executable_DeserializeAndLoad_Args : PJRT_Entry<56> {
  PJRT_Client* client;
  const char* serialized_executable;
  size_t serialized_executable_size;
  PJRT_LoadedExecutable* loaded_executable;
  const char* overridden_serialized_compile_options;
  size_t overridden_serialized_compile_options_size;
};

struct PJRT_Executable_Destroy_Args : PJRT_Entry<40> {
  PJRT_Executable* executable;
};

struct PJRT_Executable_Name_Args : PJRT_Entry<41> {
  PJRT_Executable* executable;
  const char* executable_name;
  size_t executable_name_size;
};

struct PJRT_Executable_NumReplicas_Args : PJRT_Entry<42> {
  PJRT_Executable* executable;
  size_t num_replicas;
};

struct PJRT_Executable_NumPartitions_Args : PJRT_Entry<43> {
  PJRT_Executable* executable;
  size_t num_partitions;
};

struct PJRT_Executable_NumOutputs_Args : PJRT_Entry<44> {
  PJRT_Executable* executable;
  size_t num_outputs;
};

struct PJRT_Executable_SizeOfGeneratedCodeInBytes_Args : PJRT_Entry<45> {
  PJRT_Executable* executable;
  int64_t size_in_bytes;
};

struct PJRT_Executable_GetCostAnalysis_Args : PJRT_Entry<46> {
  PJRT_Executable* executable;
  size_t num_properties;
  const PJRT_NamedValue* properties;
};

struct PJRT_Executable_OutputMemoryKinds_Args : PJRT_Entry<47> {
  PJRT_Executable* executable;
  size_t num_outputs;
  const char* const* memory_kinds;
  const size_t* memory_kind_sizes;
};

struct PJRT_Executable_ParameterMemoryKinds_Args : PJRT_Entry<134> {
  PJRT_Executable* executable;
  size_t num_parameters;
  const char* const* memory_kinds;
  const size_t* memory_kind_sizes;
};

struct PJRT_Executable_OutputElementTypes_Args : PJRT_Entry<90> {
  PJRT_Executable* executable;
  const int* output_types;
  size_t num_output_types;
};

struct PJRT_Executable_OutputDimensions_Args : PJRT_Entry<91> {
  PJRT_Executable* executable;
  size_t num_outputs;
  const int64_t* dims;
  const size_t* dim_sizes;
};

struct PJRT_Executable_Serialize_Args : PJRT_Entry<49> {
  PJRT_Executable* executable;
  const char* serialized_bytes;
  size_t serialized_bytes_size;
  PJRT_Bytes* serialized_executable;
  void (*serialized_executable_deleter)(PJRT_Bytes*);
};

struct PJRT_Executable_GetCompileOptions_Args : PJRT_Entry<124> {
  PJRT_Executable* executable;
  const char* serialized_bytes;
  size_t serialized_bytes_size;
  PJRT_Bytes* serialized_compile_options;
  void (*serialized_compile_options_deleter)(PJRT_Bytes*);
};

struct PJRT_Executable_Fingerprint_Args : PJRT_Entry<94> {
  PJRT_Executable* executable;
  const char* executable_fingerprint;
  size_t executable_fingerprint_size;
};

struct PJRT_Executable_GetCompiledMemoryStats_Args : PJRT_Entry<96> {
  PJRT_Executable* executable;
  int64_t generated_code_size_in_bytes;
  int64_t argument_size_in_bytes;
  int64_t output_size_in_bytes;
  int64_t alias_size_in_bytes;
  int64_t temp_size_in_bytes;
  int64_t host_generated_code_size_in_bytes;
  int64_t host_argument_size_in_bytes;
  int64_t host_output_size_in_bytes;
  int64_t host_alias_size_in_bytes;
  int64_t host_temp_size_in_bytes;
  int64_t peak_memory_in_bytes;
  int64_t total_size_in_bytes;
  int64_t total_allocation_bytes;
  int64_t indefinite_allocations;
  int64_t peak_unpadded_heap_bytes;
};

// Loaded executables.

struct PJRT_LoadedExecutable_Destroy_Args : PJRT_Entry<50> {
  PJRT_LoadedExecutable* executable;
};

struct PJRT_LoadedExecutable_Delete_Args : PJRT_Entry<53> {
  PJRT_LoadedExecutable* executable;
};

struct PJRT_LoadedExecutable_IsDeleted_Args : PJRT_Entry<54> {
  PJRT_LoadedExecutable* executable;
  bool is_deleted;
};

struct PJRT_LoadedExecutable_GetExecutable_Args : PJRT_Entry<51> {
  PJRT_LoadedExecutable* loaded_executable;
  PJRT_Executable* executable;
};

struct PJRT_LoadedExecutable_AddressableDevices_Args : PJRT_Entry<52> {
  PJRT_LoadedExecutable* executable;
  PJRT_Device* const* addressable_devices;
  size_t num_addressable_devices;
};

struct PJRT_LoadedExecutable_AddressableDeviceLogicalIds_Args : PJRT_Entry<130> {
  PJRT_LoadedExecutable* executable;
  PJRT_LogicalDeviceIds* addressable_device_logical_ids;
  size_t num_addressable_device_logical_ids;
};

struct PJRT_LoadedExecutable_GetDeviceAssignment_Args : PJRT_Entry<117> {
  PJRT_LoadedExecutable* executable;
  const char* serialized_bytes;
  size_t serialized_bytes_size;
  PJRT_Bytes* serialized_device_assignment;
  void (*serialized_device_assignment_deleter)(PJRT_Bytes*);
};

struct PJRT_LoadedExecutable_Execute_Args : PJRT_Entry<55> {
  PJRT_LoadedExecutable* executable;
  PJRT_ExecuteOptions* options;
  PJRT_Buffer* const* const* argument_lists;
  size_t num_devices;
  size_t num_args;
  PJRT_Buffer** const* output_lists;
  PJRT_Event** device_complete_events;
  PJRT_Device* execute_device;
};

// The shardings extension.

constexpr int kPjrtShardingsExtension = 19;

struct PJRT_Shardings_PJRT_Executable_ParameterShardings_Args : PJRT_Struct {
  PJRT_Executable* executable;
  size_t num_parameters;
  const char* const* shardings;
  const size_t* sharding_sizes;
};

struct PJRT_Shardings_PJRT_Executable_OutputShardings_Args : PJRT_Struct {
  PJRT_Executable* executable;
  size_t num_outputs;
  const char* const* shardings;
  const size_t* sharding_sizes;
};

struct PJRT_Shardings_Extension {
  PJRT_Extension_Base base;
  PJRT_Error* (*PJRT_Shardings_PJRT_Executable_ParameterShardings)(
      PJRT_Shardings_PJRT_Executable_ParameterShardings_Args*);
  PJRT_Error* (*PJRT_Shardings_PJRT_Executable_OutputShardings)(
      PJRT_Shardings_PJRT_Executable_OutputShardings_Args*);
};

#endif  // PJRT_PLUGIN_PJRT_ABI_EXECUTABLE_H_
