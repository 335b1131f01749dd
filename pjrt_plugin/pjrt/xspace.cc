#include "pjrt_plugin/pjrt/xspace.h"

#include <algorithm>
#include <map>
#include <string_view>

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

  Message& AddDouble(int field, double value) {
    Varint(field << 3 | 1);
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  std::string bytes;

 private:
  void Varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  }
};

// Field numbers, by message.
enum { kSpacePlanes = 1 };
enum { kId = 1, kName = 2 };  // Of planes, lines and both kinds of metadata alike.
enum { kPlaneLines = 3, kPlaneEventMetadata = 4, kPlaneStatMetadata = 5, kPlaneStats = 6 };
enum { kLineStartNs = 3, kLineEvents = 4 };
enum { kEventMetadataId = 1, kEventOffsetPs = 2, kEventDurationPs = 3, kEventStats = 4 };
enum { kEventMetadataStats = 5 };
enum {
  kStatMetadataId = 1,
  kStatDouble = 2,
  kStatUnsigned = 3,
  kStatBytes = 6,
  kStatReference = 7
};
enum { kBreakdownAccesses = 1 };
enum { kAccessType = 1, kAccessSpace = 2, kAccessBytes = 3 };
enum { kMapKey = 1, kMapValue = 2 };

using Spans = std::vector<const trace::Span*>;
using Stats = std::vector<Message>;

// Counts from 1, in the order in which keys are first seen.
template <typename Key>
uint64_t Number(std::map<Key, uint64_t>& numbers, const Key& key) {
  return numbers.try_emplace(key, numbers.size() + 1).first->second;
}

// Makes statistics. A plane holds each of their names and texts once, and refers to it by number.
class StatWriter {
 public:
  Message Count(const char* name, double value) {
    return Named(name).Add(kStatUnsigned, static_cast<uint64_t>(value));
  }
  Message Real(const char* name, double value) { return Named(name).AddDouble(kStatDouble, value); }
  Message Text(const char* name, const std::string& value) {
    return Named(name).Add(kStatReference, Number(strings_, value));
  }

  // XProf adds up the reads and writes of device memory. We know only that sum, and call it reads.
  Message Traffic(const char* name, double bytes) {
    constexpr uint64_t kRead = 1, kDeviceMemory = 1;
    Message access;
    access.Add(kAccessType, kRead).Add(kAccessSpace, kDeviceMemory);
    access.Add(kAccessBytes, static_cast<uint64_t>(bytes));
    return Named(name).Add(kStatBytes, Message().Add(kBreakdownAccesses, access));
  }

  void AddStringsTo(Message& plane) const {
    for (const auto& [text, id] : strings_) {
      plane.Add(kPlaneStatMetadata,
                Message().Add(kMapKey, id).Add(kMapValue, Message().Add(kId, id).Add(kName, text)));
    }
  }

 private:
  Message Named(const std::string& name) {
    return Message().Add(kStatMetadataId, Number(strings_, name));
  }

  std::map<std::string, uint64_t> strings_;
};

// XProf fills its tables only from planes that are named as a GPU's or a TPU's, and a GPU's needs
// HLO. So each device has a second plane with a TPU's name, and with its statistics where a TPU has
// them: in the metadata that a step's events share.
enum class Reader { kPeople, kXprofTables };

class SpaceWriter {
 public:
  void AddPlane(int device, const Spans& spans, Reader reader) {
    const bool is_for_tables = reader == Reader::kXprofTables;
    // Trace viewers show a plane as a device only under a prefix that they know.
    const std::string prefix = is_for_tables ? "/device:TPU:" : "/device:CUSTOM:npu:";
    Message plane, programs, steps;
    plane.Add(kId, device).Add(kName, prefix + std::to_string(device));
    int64_t start_ns = spans.front()->start_ns;
    for (const trace::Span* span : spans) start_ns = std::min(start_ns, span->start_ns);
    programs.Add(kId, 1).Add(kName, "XLA Modules").Add(kLineStartNs, start_ns);
    steps.Add(kId, 2).Add(kName, "XLA Ops").Add(kLineStartNs, start_ns);

    StatWriter writer;
    std::map<const trace::Subject*, Stats> stats_of_events;
    for (const trace::Span* span : spans) {
      const trace::Subject& subject = *span->subject;
      const auto [found, is_new] = stats_of_events.try_emplace(&subject);
      if (is_new) {
        Stats stats = StatsOf(subject, writer);
        std::string name = subject.label;
        if (!is_for_tables) {
          found->second.swap(stats);
        } else if (subject.program) {
          stats.push_back(writer.Traffic("memory_access_breakdown", subject.bytes));
          name += " [" + subject.kind + "]";  // XProf merges the steps that have one name.
        }
        plane.Add(kPlaneEventMetadata, Metadata(IdOf(subject), name, stats));
      }
      Message event;
      event.Add(kEventMetadataId, IdOf(subject))
          .Add(kEventOffsetPs, (span->start_ns - start_ns) * 1000)
          .Add(kEventDurationPs, span->duration_ns * 1000);
      for (const Message& stat : found->second) event.Add(kEventStats, stat);
      (subject.program ? steps : programs).Add(kLineEvents, event);
    }
    plane.Add(kPlaneLines, programs).Add(kPlaneLines, steps);

    const trace::Subject& any = *spans.front()->subject;
    const trace::Chip& chip = *(any.program ? any.program->chip : any.chip);
    plane.Add(kPlaneStats, writer.Text("device_type_string", chip.name))
        .Add(kPlaneStats, writer.Real("peak_teraflops_per_second", chip.flop_rate / 1e12))
        .Add(kPlaneStats, writer.Real("peak_hbm_bw_gigabytes_per_second", chip.memory_rate / 1e9));
    writer.AddStringsTo(plane);
    space.Add(kSpacePlanes, plane);
  }

  Message space;

 private:
  // It is the same on all devices, so that XProf adds them up.
  uint64_t IdOf(const trace::Subject& subject) { return Number(ids_, &subject); }

  Stats StatsOf(const trace::Subject& step, StatWriter& writer) {
    if (!step.program) return {writer.Count("program_id", IdOf(step))};
    Stats stats{writer.Count("program_id", IdOf(*step.program)),
                writer.Count("symbol_id", IdOf(step)),
                writer.Text("kernel", step.routine),
                writer.Text("hlo_category", step.kind),
                writer.Text("tf_op", step.scope + ":"),
                writer.Count("flops", step.flops),
                writer.Count("bytes_accessed", step.bytes)};
    const std::string innermost = step.source.substr(0, step.source.find(" from "));
    if (!innermost.empty()) stats.push_back(writer.Text("source", innermost));
    return stats;
  }

  static Message Metadata(uint64_t id, const std::string& name, const Stats& stats) {
    Message metadata;
    metadata.Add(kId, id).Add(kName, name);
    for (const Message& stat : stats) metadata.Add(kEventMetadataStats, stat);
    return Message().Add(kMapKey, id).Add(kMapValue, metadata);
  }

  std::map<const trace::Subject*, uint64_t> ids_;
};

}  // namespace

std::string XSpaceOf(const std::vector<trace::Span>& spans) {
  std::map<int, Spans> by_device;
  for (const trace::Span& span : spans) by_device[span.device].push_back(&span);
  SpaceWriter writer;
  for (const Reader reader : {Reader::kPeople, Reader::kXprofTables}) {
    for (const auto& [device, own] : by_device) writer.AddPlane(device, own, reader);
  }
  return writer.space.bytes;
}

}  // namespace npu
