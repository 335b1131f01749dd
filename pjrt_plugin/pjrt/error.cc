#include "pjrt_plugin/pjrt/abi/client.h"
#include "pjrt_plugin/pjrt/api.h"

namespace npu {

void BindError(Api& api) {
  api.Bind([](PJRT_Error_Destroy_Args& args) { delete args.error; });
  api.Bind([](PJRT_Error_Message_Args& args) {
    Expose(std::string_view(args.error->error.what()), args.message, args.message_size);
  });
  api.Bind([](PJRT_Error_GetCode_Args& args) {
    args.code = static_cast<int>(args.error->error.code());
  });
  api.Bind([](PJRT_Error_ForEachPayload_Args&) {});
}

}  // namespace npu
