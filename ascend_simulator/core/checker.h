// The checking mode: finds what the simulator would get right by luck, and a card might not.

#ifndef ASCEND_SIMULATOR_CORE_CHECKER_H_
#define ASCEND_SIMULATOR_CORE_CHECKER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>

#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/flags.h"
#include "ascend_simulator/core/routine.h"
#include "ascend_simulator/core/view.h"

namespace ascend_simulator {

// Follows one block at a time. Every method may throw KernelFault.
//
// Races are found with vector clocks. A pipe's work falls into epochs, which end whenever it sets a
// flag. Each block of the buffer remembers the epoch in which each pipe last read it and wrote it.
class Checker {
 public:
  explicit Checker(std::byte* buffer) : buffer_(buffer) {}

  void StartBlock();
  void FinishBlock() const;

  // These come before the operation that they describe.
  void Call(const Routine& routine, const View* views);
  void Scratch(const Routine& routine, const View& view);
  void ScalarAccess(Space space, std::byte* address, std::size_t bytes, bool writes);

  void SetFlag(const Flag& flag);
  void WaitFlag(const Flag& flag);
  void Barrier();

 private:
  using Epoch = std::uint32_t;
  using Clock = std::array<Epoch, kPipeCount>;  // The last epoch of each pipe known to be over.
  using Shadow = std::array<Epoch, kBufferBytes / kBlockBytes>;

  struct Transfer {
    std::byte* data;
    Layout layout;
    Pipe pipe;
    Epoch epoch;
    View view() const { return {data, &layout, 0, Space::kDevice}; }
  };

  void CheckAlignment(const Routine& routine, const View* views) const;
  void AccessBuffer(Pipe pipe, const std::byte* begin, const std::byte* end, bool writes);
  void AccessDevice(Pipe pipe, const View& view, bool writes);
  Epoch Now(Pipe pipe) const { return clocks_[pipe][pipe] + 1; }

  std::byte* const buffer_;
  std::size_t used_bytes_ = kBufferBytes;  // Beyond them, the buffer is still poisoned.
  std::array<Clock, kPipeCount> clocks_{};
  Clock last_access_{};
  std::array<Shadow, kPipeCount> reads_{}, writes_{};
  std::deque<Transfer> transfers_;  // The most recent, to or from device memory.
  RaisedFlags<Clock> flags_;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_CHECKER_H_
