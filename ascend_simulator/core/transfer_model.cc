#include "ascend_simulator/core/transfer_model.h"

#include <algorithm>

#include "ascend_simulator/core/memory_model.h"
#include "ascend_simulator/core/profile.h"

namespace ascend_simulator {
namespace {

struct Link {
  double start_seconds;
  double bytes_per_second;
};

// The rates are those by which HCCL chooses its algorithms, for PCIe 4.0 and for one HCCS link. The
// start of a copy is assumed.
constexpr Link kHostLink{10e-6, 27.2e9};
constexpr Link kCardLink{10e-6, kCardLinkBytesPerSecond};
constexpr std::uint64_t kMemsetBlockBytes = 64 << 20;  // As in CANN's `MemSetAsync`.

Counters OneLaunch(std::uint64_t read, std::uint64_t written) {
  Counters work;
  work.launches = 1;
  work.bytes_read = read;
  work.bytes_written = written;
  return work;
}

Counters OverLink(const Link& link, std::uint64_t bytes, Counters work) {
  work.roofline_seconds = bytes / link.bytes_per_second;
  work.modelled_seconds = link.start_seconds + work.roofline_seconds;
  return work;
}

// Assumed: a launch, and its time in memory.
Counters WithinDevice(const Chip& chip, std::uint64_t bytes, RecentWork::Arrival arrival = {}) {
  const Traffic traffic = Traffic::Streamed(bytes, bytes, arrival.cached_bytes);
  Counters work = OneLaunch(bytes, bytes);
  work.roofline_seconds = LeastMemorySeconds(chip, traffic);
  work.modelled_seconds = arrival.gap_seconds + kLaunchSeconds + MemorySeconds(chip, traffic);
  return work;
}

}  // namespace

void RecordCopy(const Chip& chip, RecentWork& recent, Route route, const Accesses& from,
                const Accesses& to) {
  if (!Profiling()) return;
  const std::uint64_t bytes = from.bytes;
  switch (route) {
    case Route::kWithinDevice:
      return Record("copy", WithinDevice(chip, bytes, recent.Admit(chip, {from}, {to}, 2 * bytes)));
    case Route::kHostToDevice:
      return Record("copy from the host", OverLink(kHostLink, bytes, OneLaunch(0, bytes)));
    case Route::kDeviceToHost:
      return Record("copy to the host", OverLink(kHostLink, bytes, OneLaunch(bytes, 0)));
    case Route::kBetweenDevices:
      return Record("copy between devices", OverLink(kCardLink, bytes, OneLaunch(bytes, bytes)));
  }
}

void RecordMemset(const Chip& chip, std::uint64_t bytes) {
  if (!Profiling()) return;
  // Only the first block comes from the host. The rest is copied from that on the device.
  const std::uint64_t sent = std::min(bytes, kMemsetBlockBytes);
  Counters work = OverLink(kHostLink, sent, OneLaunch(0, bytes));
  if (bytes > sent) work.modelled_seconds += WithinDevice(chip, bytes - sent).modelled_seconds;
  work.roofline_seconds = LeastMemorySeconds(chip, Traffic::Streamed(0, bytes));
  Record("memset", work);
}

void RecordCollective(std::string_view name, std::uint64_t bytes_read, std::uint64_t bytes_written,
                      std::uint64_t bytes_over_busiest_link, double seconds) {
  if (!Profiling()) return;
  Counters work = OneLaunch(bytes_read, bytes_written);
  work.roofline_seconds = bytes_over_busiest_link / kCardLinkBytesPerSecond;
  work.modelled_seconds = seconds;
  Record(name, work);
}

}  // namespace ascend_simulator
