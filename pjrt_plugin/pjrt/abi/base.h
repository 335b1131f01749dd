// This folder declares the part of the PJRT C API, version 0.114, that the plugin implements.
// A struct may stop short of its full length. Tests check each offset and slot against pypjrt.
#ifndef PJRT_PLUGIN_PJRT_ABI_BASE_H_
#define PJRT_PLUGIN_PJRT_ABI_BASE_H_

#include <cstddef>
#include <cstdint>

constexpr int kPjrtMinorVersion = 114;
constexpr size_t kPjrtSlotCount = 138;

// The plugin defines these handles; the framework never looks inside.
struct PJRT_Buffer;
struct PJRT_Bytes;
struct PJRT_Client;
struct PJRT_Device;
struct PJRT_DeviceDescription;
struct PJRT_Error;
struct PJRT_Event;
struct PJRT_Executable;
struct PJRT_LoadedExecutable;
struct PJRT_Memory;
struct PJRT_TopologyDescription;

using PJRT_CallbackError = PJRT_Error* (*)(int code, const char* message, size_t message_size);

struct PJRT_Extension_Base {
  size_t struct_size;
  int type;
  PJRT_Extension_Base* next;
};

struct PJRT_Struct {
  size_t struct_size;
  PJRT_Extension_Base* extension_start;
};

// The arguments of the function at this position in PJRT_Api.
template <size_t kPosition>
struct PJRT_Entry : PJRT_Struct {
  static constexpr size_t kSlot = kPosition;
};

enum PJRT_NamedValue_Type {
  PJRT_NamedValue_kString = 0,
  PJRT_NamedValue_kInt64 = 1,
  PJRT_NamedValue_kInt64List = 2,
  PJRT_NamedValue_kFloat = 3,
};

struct PJRT_NamedValue : PJRT_Struct {
  const char* name;
  size_t name_size;
  PJRT_NamedValue_Type type;
  union {
    const char* string_value;
    int64_t int64_value;
    const int64_t* int64_array_value;
    float float_value;
  };
  size_t value_size;
};

// Every error and every memory starts with a pointer to its table.

struct PJRT_Error_FunctionTable {
  size_t struct_size;
  size_t instance_size;
  PJRT_Extension_Base* extension_start;
  void (*destroy)(PJRT_Error*);
  void (*message)(const PJRT_Error*, const char**, size_t*);
  int (*get_code)(const PJRT_Error*);
  void (*for_each_payload)(const PJRT_Error*, void*, void*);
};

struct PJRT_Memory_FunctionTable : PJRT_Struct {
  size_t instance_struct_size;
  void* (*get_user_data)(PJRT_Memory*, const void*);
  void (*set_user_data)(PJRT_Memory*, const void*, void*, void (*)(void*));
};

struct PJRT_Api_Version : PJRT_Struct {
  int major_version;
  int minor_version;
};

struct PJRT_Api : PJRT_Struct {
  PJRT_Api_Version pjrt_api_version;
  void* slots[kPjrtSlotCount];
};

#endif  // PJRT_PLUGIN_PJRT_ABI_BASE_H_
