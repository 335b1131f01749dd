#include "pjrt_plugin/pjrt/abi/client.h"
#include "pjrt_plugin/pjrt/api.h"

namespace npu {
namespace {

// The framework reads some errors through their own table, and others through the entry points.
constexpr PJRT_Error_FunctionTable kErrorFunctions{
    sizeof kErrorFunctions,
    sizeof(PJRT_Error::function_table),
    nullptr,
    [](PJRT_Error* error) { delete error; },
    [](const PJRT_Error* error, const char** message, size_t* size) {
      Expose(std::string_view(error->error.what()), *message, *size);
    },
    [](const PJRT_Error* error) { return static_cast<int>(error->error.code()); },
    [](const PJRT_Error*, void*, void*) {}};

}  // namespace

PJRT_Error* ToPjrt(const Status& status) {
  return status ? new PJRT_Error{&kErrorFunctions, *status} : nullptr;
}

void BindError(Api& api) {
  api.Bind([](PJRT_Error_Destroy_Args& args) { delete args.error; });
  api.Bind([](PJRT_Error_Message_Args& args) {
    kErrorFunctions.message(args.error, &args.message, &args.message_size);
  });
  api.Bind([](PJRT_Error_GetCode_Args& args) { args.code = kErrorFunctions.get_code(args.error); });
  api.Bind([](PJRT_Error_ForEachPayload_Args&) {});
}

}  // namespace npu
