#include "pjrt_plugin/pjrt/abi/client.h"
#include "pjrt_plugin/pjrt/handles.h"

namespace npu {

void BindEvent(Api& api) {
  api.Bind([](PJRT_Event_Destroy_Args& args) { delete args.event; });
  api.Bind([](PJRT_Event_IsReady_Args& args) { args.is_ready = args.event->future.ready(); });
  api.Bind([](PJRT_Event_Error_Args& args) { ThrowIfFailed(args.event->future.Wait()); });
  api.Bind([](PJRT_Event_Await_Args& args) { ThrowIfFailed(args.event->future.Wait()); });
  api.Bind([](PJRT_Event_OnReady_Args& args) {
    const Future future = args.event->future;  // The callback may destroy the event.
    future.OnReady([callback = args.callback, user_arg = args.user_arg](const Status& status) {
      callback(ToPjrt(status), user_arg);
    });
  });
}

}  // namespace npu
