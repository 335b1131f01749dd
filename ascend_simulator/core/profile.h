// Counts the work that is asked of the device, by kernel or library call.

#ifndef ASCEND_SIMULATOR_CORE_PROFILE_H_
#define ASCEND_SIMULATOR_CORE_PROFILE_H_

#include <cstdint>
#include <string_view>

namespace ascend_simulator {

struct Counters {
  std::uint64_t launches = 0;
  std::uint64_t blocks = 0;
  std::uint64_t bytes_read = 0;  // From device memory.
  std::uint64_t bytes_written = 0;
  std::uint64_t vector_calls = 0;
  std::uint64_t vector_cycles = 0;  // Modelled, summed over all cores.
  std::uint64_t scalar_operations = 0;
  double modelled_seconds = 0;
  double roofline_seconds = 0;    // The same bytes and cycles at the whole chip's peak rates.
  std::uint64_t cube_cycles = 0;  // Modelled, summed over all cores.

  Counters& operator+=(const Counters& other);
};

// Whether a profile is being recorded: one relaxed load. Nothing is counted otherwise.
bool Profiling();

// Tells one profile from the next.
std::uint64_t ProfilesStarted();

// Adds to the profile's row called `name`, unless a RowName says otherwise. Thread-safe.
void Record(std::string_view name, const Counters& counters);

// While it lives, what this thread records goes to the row called `label`, if that is not empty.
class RowName {
 public:
  explicit RowName(std::string_view label);
  ~RowName();
  RowName(const RowName&) = delete;
  RowName& operator=(const RowName&) = delete;

 private:
  std::string_view outer_;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_PROFILE_H_
