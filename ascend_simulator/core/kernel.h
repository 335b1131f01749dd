// A kernel binary, as the assembler writes it, and how to run it.

#ifndef ASCEND_SIMULATOR_CORE_KERNEL_H_
#define ASCEND_SIMULATOR_CORE_KERNEL_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/profile.h"
#include "ascend_simulator/core/recent_work.h"

namespace ascend_simulator {

// The bytes are not a kernel binary of this version.
class InvalidBinary : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A running kernel did something that a card would not survive, or would get wrong.
class KernelFault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A device allocation. Device addresses are host addresses.
struct Allocation {
  std::uintptr_t begin = 0;
  std::size_t size = 0;
};

// Gives the live allocation that holds `address`, or an empty one. Called from several threads.
using FindAllocation = std::function<Allocation(std::uintptr_t address)>;

struct Launch {
  std::uint32_t blocks = 1;
  // Packed as for aclrtLaunchKernelWithHostArgs: at least Kernel::argument_bytes() bytes.
  const void* arguments = nullptr;
  std::size_t argument_bytes = 0;
  // Poisons fresh on-chip memory, and faults on unaligned operands and on races between pipes.
  bool checking = false;
  // While checking, hears of each range of device memory that is touched. Called from any thread.
  std::function<void(std::uintptr_t begin, std::size_t size, bool is_write)> on_access;
  // The chip whose time is modelled, and what ran on it. Both must be set for a profile.
  const Chip* chip = nullptr;
  RecentWork* recent_work = nullptr;
  // A block whose loops go round more often than this faults, as a card's watchdog would make it.
  std::uint64_t iteration_limit = std::uint64_t{1} << 36;
};

class Kernel {
 public:
  // Copies what it needs from `binary`. Throws InvalidBinary.
  Kernel(const void* binary, std::size_t size);
  ~Kernel();

  const std::string& name() const;
  std::size_t argument_bytes() const;
  bool uses_cube() const;
  bool is_mixed() const;  // Whether a block is a cube core and two vector cores.

  // Runs every block and returns when all are done. Several threads may run one kernel at once.
  // While a profile is being recorded, adds the launch's Counters to it. Throws KernelFault.
  void Run(const Launch& launch, const FindAllocation& find_allocation) const;

 private:
  struct Loaded;
  std::unique_ptr<const Loaded> loaded_;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_KERNEL_H_
