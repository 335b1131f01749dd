#include "ascend_simulator/core/profile.h"

#include <atomic>
#include <map>
#include <mutex>
#include <string>

namespace ascend_simulator {
namespace {

struct Profile {
  std::mutex mutex;
  std::map<std::string, Counters, std::less<>> rows;
};

std::atomic<bool> profiling{false};
std::atomic<std::uint64_t> profiles_started{0};
thread_local std::string_view row_name;

// Never destroyed: streams may still be running when the process exits.
Profile& TheProfile() {
  static Profile* const profile = new Profile;
  return *profile;
}

}  // namespace

Counters& Counters::operator+=(const Counters& other) {
  launches += other.launches;
  blocks += other.blocks;
  bytes_read += other.bytes_read;
  bytes_written += other.bytes_written;
  vector_calls += other.vector_calls;
  vector_cycles += other.vector_cycles;
  scalar_operations += other.scalar_operations;
  modelled_seconds += other.modelled_seconds;
  roofline_seconds += other.roofline_seconds;
  cube_cycles += other.cube_cycles;
  return *this;
}

bool Profiling() { return profiling.load(std::memory_order_relaxed); }

std::uint64_t ProfilesStarted() { return profiles_started; }

void Record(std::string_view name, const Counters& counters) {
  Profile& profile = TheProfile();
  std::lock_guard lock(profile.mutex);
  if (Profiling()) profile.rows[std::string(row_name.empty() ? name : row_name)] += counters;
}

RowName::RowName(std::string_view label) : outer_(row_name) {
  if (!label.empty()) row_name = label;
}

RowName::~RowName() { row_name = outer_; }

// What ascend_simulator/profile.py calls. These are no part of CANN's ABI.
extern "C" {

// Returns false if a profile is already being recorded.
[[gnu::visibility("default")]] bool ascendSimulatorStartProfile() {
  if (profiling.exchange(true)) return false;
  ++profiles_started;
  return true;
}

[[gnu::visibility("default")]] void ascendSimulatorStopProfile(
    void (*visit)(const char* name, const Counters* counters)) {
  Profile& profile = TheProfile();
  std::unique_lock lock(profile.mutex);
  profiling = false;
  const auto rows = std::move(profile.rows);
  profile.rows.clear();
  lock.unlock();
  for (const auto& [name, counters] : rows) visit(name.c_str(), &counters);
}

}  // extern "C"

}  // namespace ascend_simulator
