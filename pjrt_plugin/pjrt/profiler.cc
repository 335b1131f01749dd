// Gives jax.profiler a plane for each device, as an XSpace protocol buffer.
#include "pjrt_plugin/pjrt/abi/profiler.h"

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "pjrt_plugin/pjrt/api.h"
#include "pjrt_plugin/runtime/trace.h"

struct PLUGIN_Profiler {
  std::string space;
};

namespace npu {
namespace {

class Message {
 public:
  Message& Add(int field, uint64_t value) {
    Varint(field << 3);
    Varint(value);
    return *this;
  }

  Message& Add(int field, std::string_view value) {
    Varint(field << 3 | 2);
    Varint(value.size());
    bytes += value;
    return *this;
  }

  Message& Add(int field, const Message& value) { return Add(field, value.bytes); }

  std::string bytes;

 private:
  void Varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  }
};

// Field numbers, by message.
enum { kSpacePlanes = 1 };
enum { kId = 1, kName = 2 };  // Of planes, lines and event metadata alike.
enum { kPlaneLines = 3, kPlaneEventMetadata = 4 };
enum { kLineStartNs = 3, kLineEvents = 4 };
enum { kEventMetadataId = 1, kEventOffsetPs = 2, kEventDurationPs = 3 };
enum { kMapKey = 1, kMapValue = 2 };

Message Plane(int device, const std::vector<const trace::Span*>& spans) {
  int64_t start_ns = spans.front()->start_ns;
  for (const trace::Span* span : spans) start_ns = std::min(start_ns, span->start_ns);
  Message lines[2];
  lines[trace::Span::kProgram].Add(kId, 1).Add(kName, "XLA Modules").Add(kLineStartNs, start_ns);
  lines[trace::Span::kStep].Add(kId, 2).Add(kName, "XLA Ops").Add(kLineStartNs, start_ns);

  std::map<std::string_view, uint64_t> ids;
  for (const trace::Span* span : spans) {
    const uint64_t id = ids.try_emplace(span->name, ids.size() + 1).first->second;
    lines[span->level].Add(kLineEvents, Message()
                                            .Add(kEventMetadataId, id)
                                            .Add(kEventOffsetPs, (span->start_ns - start_ns) * 1000)
                                            .Add(kEventDurationPs, span->duration_ns * 1000));
  }
  // Trace viewers show a plane as a device only under a prefix that they know.
  Message plane;
  plane.Add(kId, device).Add(kName, "/device:CUSTOM:npu:" + std::to_string(device));
  for (const Message& line : lines) plane.Add(kPlaneLines, line);
  for (const auto& [name, id] : ids) {
    plane.Add(kPlaneEventMetadata,
              Message().Add(kMapKey, id).Add(kMapValue, Message().Add(kId, id).Add(kName, name)));
  }
  return plane;
}

std::string Space(const std::vector<trace::Span>& spans) {
  std::map<int, std::vector<const trace::Span*>> by_device;
  for (const trace::Span& span : spans) by_device[span.device].push_back(&span);
  Message space;
  for (const auto& [device, own] : by_device) space.Add(kSpacePlanes, Plane(device, own));
  return space.bytes;
}

}  // namespace

void BindProfiler(Api& api) {
  static const PLUGIN_Profiler_Api profiler{
      sizeof profiler,
      nullptr,
      Guarded(+[](PLUGIN_Profiler_Error_Destroy_Args& args) { delete args.error; }),
      Guarded(+[](PLUGIN_Profiler_Error_Message_Args& args) {
        Expose(std::string_view(args.error->error.what()), args.message, args.message_size);
      }),
      Guarded(+[](PLUGIN_Profiler_Error_GetCode_Args& args) {
        args.code = static_cast<int>(args.error->error.code());
      }),
      Guarded(+[](PLUGIN_Profiler_Create_Args& args) { args.profiler = new PLUGIN_Profiler; }),
      Guarded(+[](PLUGIN_Profiler_Destroy_Args& args) { delete args.profiler; }),
      Guarded(+[](PLUGIN_Profiler_Start_Args&) { trace::Start(); }),
      Guarded(
          +[](PLUGIN_Profiler_Stop_Args& args) { args.profiler->space = Space(trace::Stop()); }),
      Guarded(+[](PLUGIN_Profiler_CollectData_Args& args) {
        // A caller may read our bytes where they are, or call again with room of its own.
        std::string& space = args.profiler->space;
        args.buffer_size_in_bytes = space.size();
        if (args.buffer == nullptr) args.buffer = space.data();
        if (args.buffer != space.data()) space.copy(args.buffer, space.size());
      })};
  static PJRT_Profiler_Extension extension{{}, &profiler, 0};
  api.Extend(extension, kPjrtProfilerExtension);
}

}  // namespace npu
