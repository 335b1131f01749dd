#ifndef PJRT_PLUGIN_PJRT_ABI_CLIENT_H_
#define PJRT_PLUGIN_PJRT_ABI_CLIENT_H_

#include "pjrt_plugin/pjrt/abi/base.h"

struct PJRT_KeyValueGetCallback_Args : PJRT_Struct {
  const char* key;
  size_t key_size;
  int timeout_in_ms;
  PJRT_CallbackError* callback_error;
  void* user_arg;
  char* value;
  size_t value_size;
  void (*value_deleter_callback)(char*);
};

struct PJRT_KeyValuePutCallback_Args : PJRT_Struct {
  const char* key;
  size_t key_size;
  const char* value;
  size_t value_size;
  PJRT_CallbackError* callback_error;
  void* user_arg;
};

// Errors and events.

struct PJRT_Error_Destroy_Args : PJRT_Entry<0> {
  PJRT_Error* error;
};

struct PJRT_Error_Message_Args : PJRT_Entry<1> {
  PJRT_Error* error;
  const char* message;
  size_t message_size;
};

struct PJRT_Error_GetCode_Args : PJRT_Entry<2> {
  PJRT_Error* error;
  int code;
};

struct PJRT_Error_ForEachPayload_Args : PJRT_Entry<132> {
  PJRT_Error* error;
};

struct PJRT_Event_Destroy_Args : PJRT_Entry<5> {
  PJRT_Event* event;
};

struct PJRT_Event_IsReady_Args : PJRT_Entry<6> {
  PJRT_Event* event;
  bool is_ready;
};

struct PJRT_Event_Error_Args : PJRT_Entry<7> {
  PJRT_Event* event;
};

struct PJRT_Event_Await_Args : PJRT_Entry<8> {
  PJRT_Event* event;
};

struct PJRT_Event_OnReady_Args : PJRT_Entry<9> {
  PJRT_Event* event;
  void (*callback)(PJRT_Error*, void*);
  void* user_arg;
};

// The plugin and its clients.

struct PJRT_Plugin_Initialize_Args : PJRT_Entry<3> {};

struct PJRT_Plugin_Attributes_Args : PJRT_Entry<4> {
  const PJRT_NamedValue* attributes;
  size_t num_attributes;
};

struct PJRT_Client_Create_Args : PJRT_Entry<10> {
  const PJRT_NamedValue* create_options;
  size_t num_options;
  PJRT_Error* (*kv_get_callback)(PJRT_KeyValueGetCallback_Args*);
  void* kv_get_user_arg;
  PJRT_Error* (*kv_put_callback)(PJRT_KeyValuePutCallback_Args*);
  void* kv_put_user_arg;
  PJRT_Client* client;
};

struct PJRT_Client_Destroy_Args : PJRT_Entry<11> {
  PJRT_Client* client;
};

struct PJRT_Client_UpdateGlobalProcessInfo_Args : PJRT_Entry<113> {};

struct PJRT_Client_PlatformName_Args : PJRT_Entry<12> {
  PJRT_Client* client;
  const char* platform_name;
  size_t platform_name_size;
};

struct PJRT_Client_ProcessIndex_Args : PJRT_Entry<13> {
  PJRT_Client* client;
  int process_index;
};

struct PJRT_Client_PlatformVersion_Args : PJRT_Entry<14> {
  PJRT_Client* client;
  const char* platform_version;
  size_t platform_version_size;
};

struct PJRT_Client_Devices_Args : PJRT_Entry<15> {
  PJRT_Client* client;
  PJRT_Device* const* devices;
  size_t num_devices;
};

struct PJRT_Client_AddressableDevices_Args : PJRT_Entry<16> {
  PJRT_Client* client;
  PJRT_Device* const* addressable_devices;
  size_t num_addressable_devices;
};

struct PJRT_Client_LookupDevice_Args : PJRT_Entry<17> {
  PJRT_Client* client;
  int id;
  PJRT_Device* device;
};

struct PJRT_Client_LookupAddressableDevice_Args : PJRT_Entry<18> {
  PJRT_Client* client;
  int local_hardware_id;
  PJRT_Device* addressable_device;
};

struct PJRT_Client_AddressableMemories_Args : PJRT_Entry<19> {
  PJRT_Client* client;
  PJRT_Memory* const* addressable_memories;
  size_t num_addressable_memories;
};

struct PJRT_Client_DefaultDeviceAssignment_Args : PJRT_Entry<21> {
  PJRT_Client* client;
  int num_replicas;
  int num_partitions;
  size_t default_assignment_size;
  int* default_assignment;
};

#endif  // PJRT_PLUGIN_PJRT_ABI_CLIENT_H_
