#ifndef PJRT_PLUGIN_PJRT_ABI_PROFILER_H_
#define PJRT_PLUGIN_PJRT_ABI_PROFILER_H_

#include "pjrt_plugin/pjrt/abi/base.h"

constexpr int kPjrtProfilerExtension = 1;

struct PLUGIN_Profiler;

struct PLUGIN_Profiler_Error_Destroy_Args {
  size_t struct_size;
  void* priv;
  PJRT_Error* error;
};

struct PLUGIN_Profiler_Error_Message_Args {
  size_t struct_size;
  void* priv;
  PJRT_Error* error;
  const char* message;
  size_t message_size;
};

struct PLUGIN_Profiler_Error_GetCode_Args {
  size_t struct_size;
  void* priv;
  PJRT_Error* error;
  int code;
};

struct PLUGIN_Profiler_Create_Args {
  size_t struct_size;
  const char* options;
  size_t options_size;
  PLUGIN_Profiler* profiler;
};

struct PLUGIN_Profiler_Destroy_Args {
  size_t struct_size;
  PLUGIN_Profiler* profiler;
};

struct PLUGIN_Profiler_Start_Args {
  size_t struct_size;
  PLUGIN_Profiler* profiler;
};

struct PLUGIN_Profiler_Stop_Args {
  size_t struct_size;
  PLUGIN_Profiler* profiler;
};

struct PLUGIN_Profiler_CollectData_Args {
  size_t struct_size;
  PLUGIN_Profiler* profiler;
  char* buffer;
  size_t buffer_size_in_bytes;
};

struct PLUGIN_Profiler_Api {
  size_t struct_size;
  void* priv;
  PJRT_Error* (*error_destroy)(PLUGIN_Profiler_Error_Destroy_Args*);
  PJRT_Error* (*error_message)(PLUGIN_Profiler_Error_Message_Args*);
  PJRT_Error* (*error_get_code)(PLUGIN_Profiler_Error_GetCode_Args*);
  PJRT_Error* (*create)(PLUGIN_Profiler_Create_Args*);
  PJRT_Error* (*destroy)(PLUGIN_Profiler_Destroy_Args*);
  PJRT_Error* (*start)(PLUGIN_Profiler_Start_Args*);
  PJRT_Error* (*stop)(PLUGIN_Profiler_Stop_Args*);
  PJRT_Error* (*collect_data)(PLUGIN_Profiler_CollectData_Args*);
};

struct PJRT_Profiler_Extension {
  PJRT_Extension_Base base;
  const PLUGIN_Profiler_Api* profiler_api;
  int64_t traceme_context_id;
};

#endif  // PJRT_PLUGIN_PJRT_ABI_PROFILER_H_
