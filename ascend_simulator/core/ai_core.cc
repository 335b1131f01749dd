#include "ascend_simulator/core/ai_core.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <string>
#include <utility>

#include "ascend_simulator/core/float16.h"
#include "ascend_simulator/core/scalar.h"

namespace ascend_simulator {
namespace {

// About what the host spends, in nanoseconds.
constexpr std::uint64_t kWorkPerIteration = 8;
constexpr std::uint64_t kWorkPerCall = 16;
constexpr std::uint64_t kElementsPerWork = 16;

struct Memory {
  const char* name;
  std::size_t start, size;
};

constexpr Memory MemoryOf(Space space) {
  switch (space) {
    case Space::kL1:
      return {"L1", 0, kL1Bytes};
    case Space::kL0A:
      return {"L0A", kL1Bytes, kL0Bytes};
    case Space::kL0B:
      return {"L0B", kL1Bytes + kL0Bytes, kL0Bytes};
    case Space::kL0C:
      return {"L0C", kL1Bytes + 2 * kL0Bytes, kL0CBytes};
    default:
      return {"the on-chip buffer", 0, kBufferBytes};
  }
}

[[noreturn, gnu::cold, gnu::noinline]] void FaultOutside(const char* memory, std::uint64_t size,
                                                         std::int64_t first, std::uint64_t bytes) {
  Fault("access to " + std::to_string(bytes) + " bytes at offset " + std::to_string(first) +
        " is outside " + memory + " of " + std::to_string(size) + " bytes");
}

[[noreturn, gnu::cold, gnu::noinline]] void FaultOnTimeout() {
  Fault("it timed out in an endless loop");
}

}  // namespace

void AiCore::Start(const CoreCode& binary, const FastCode& fast_code, const Launch& launch,
                   const FindAllocation& find_allocation, CoreFlags* flags) {
  flags_ = flags;
  binary_ = &binary;
  fast_code_ = &fast_code;
  launch_ = &launch;
  find_allocation_ = &find_allocation;
  allocations_.assign(binary.slot_count, {});
  std::fill(std::copy(binary.constants.begin(), binary.constants.end(), registers_),
            registers_ + binary.register_count, 0);
  registers_[binary.block_count] = launch.blocks;
  registers_[binary.core_index] = index_ == kSecondVectorCore;
  const auto* const packed = static_cast<const std::byte*>(launch.arguments);
  for (const Argument& argument : binary.arguments) {
    registers_[argument.target] = scalar::Load(packed + argument.offset, argument.spare_bits);
  }
  if (!launch.checking) checker_.reset();
  if (launch.checking && !checker_) checker_ = std::make_unique<Checker>(index_, buffer_);
}

void AiCore::StartBlock(std::uint32_t block, bool is_timed, const std::vector<AiCore*>& cores) {
  registers_[binary_->block_index] = block;
  work_ = kWorkPerCall;
  iterations_left_ = launch_->iteration_limit;
  is_done_ = false;
  timeline_.reset();
  if (is_timed) timeline_.emplace(*launch_->chip);
  next_ = (checker_ || timeline_ ? binary_->code : fast_code_->code).data();
  if (!checker_) return;
  std::vector<const Checker*> peers;
  for (const AiCore* core : cores) {
    if (core != this) peers.push_back(core->checker_.get());
  }
  checker_->StartBlock(std::move(peers));
}

bool AiCore::Resume() {
  if (is_done_) return false;
  const auto before = std::pair(next_, awaits_passed_);
  checker_ || timeline_ ? Interpret<true>() : Interpret<false>();
  if (is_done_ && checker_) checker_->FinishBlock();
  return is_done_ || before != std::pair(next_, awaits_passed_);
}

[[gnu::always_inline]] inline std::byte* AiCore::OnChip(Space space, std::uint64_t first,
                                                        std::uint64_t bytes) {
  const Memory memory = MemoryOf(space);
  if (bytes > memory.size || first > memory.size - bytes) {
    FaultOutside(memory.name, memory.size, first, bytes);
  }
  return buffer_ + memory.start + first;
}

// An access must stay in the allocation that its base address points into.
inline std::byte* AiCore::InDevice(std::uint64_t base, std::uint32_t slot, std::uint64_t first,
                                   std::uint64_t bytes) {
  Allocation& allocation = allocations_[slot];
  if (base - allocation.begin >= allocation.size) {
    allocation = (*find_allocation_)(base);
    if (allocation.size == 0) Fault("an address is not in any device allocation");
  }
  if (bytes > allocation.size || first - allocation.begin > allocation.size - bytes) {
    FaultOutside("a device allocation", allocation.size, first - allocation.begin, bytes);
  }
  return reinterpret_cast<std::byte*>(first);
}

inline View AiCore::Bind(const Operand& operand, const Layout& layout) {
  if (operand.space == Space::kRegister) {
    return {reinterpret_cast<std::byte*>(&registers_[operand.base]), &layout, 0, operand.space};
  }
  const std::uint64_t base = registers_[operand.base];
  const std::int64_t offset = registers_[operand.offset];
  const int bit = layout.bits == 1 ? offset & 7 : 0;
  const std::uint64_t address =
      base + (layout.bits == 1 ? offset >> 3 : std::uint64_t(offset) * (layout.bits >> 3));
  const std::int64_t lowest = (bit + layout.lowest_bit) >> 3;
  const std::uint64_t bytes = ((bit + layout.highest_bit) >> 3) - lowest + 1;
  std::byte* const first = operand.space != Space::kDevice
                               ? OnChip(operand.space, address + lowest, bytes)
                               : InDevice(base, operand.slot, address + lowest, bytes);
  return {first - lowest, &layout, bit, operand.space};
}

template <bool kObserved>
void AiCore::Execute(const Call& call) try {
  const Routine& routine = *call.routine;
  Layout dynamic[kMaxOperands];
  const Layout* layouts[kMaxOperands];
  View views[kMaxOperands];
  for (int i = 0; i < routine.operand_count; ++i) {
    const Operand& operand = call.operands[i];
    // Built in place: copying it would stall on the stores that have just made it.
    layouts[i] =
        operand.layout ? &*operand.layout : new (&dynamic[i]) Layout(LayoutOf(operand, registers_));
    if (layouts[i]->count == 0) return;
  }
  for (int i = 0; i < routine.operand_count; ++i) views[i] = Bind(call.operands[i], *layouts[i]);
  work_ += kWorkPerCall + layouts[routine.kind == Kind::kReduce]->count / kElementsPerWork;

  const int device = DeviceOperandOf(routine.kind);
  if (kObserved && timeline_) Time(call, views);
  if (kObserved && checker_) {
    checker_->Call(routine, views);
    if (device >= 0) ReportAccess(views[device].begin(), views[device].end(), device == 0);
    for (const Operand& operand : call.scratch) {
      const Layout layout = LayoutOf(operand, registers_);
      if (layout.count > 0) checker_->Scratch(routine, Bind(operand, layout));
    }
  }

  if (!kObserved && device >= 0 && index_ != kCubeCore) {
    prefetcher_.Expect(&call - binary_->calls.data(), views[device]);
  }

  if (routine.procedure != nullptr) {
    routine.procedure(views, buffer_);
  } else if (call.map) {
    call.map->Run(views);
  } else {
    Map(routine.loops, layouts, routine.operand_count).Run(views);
  }
} catch (const KernelFault& fault) {
  Fault(call.symbol + ": " + fault.what());
}

template <bool kObserved>
[[gnu::always_inline]] inline std::byte* AiCore::ScalarAddress(const Instruction& instruction,
                                                               Space space, bool writes) {
  const std::uint64_t bytes = scalar::BytesOf(instruction.spare_bits);
  const std::uint64_t base = registers_[instruction.a];
  const std::uint64_t first = base + registers_[instruction.b] * bytes;
  std::byte* const address = space == Space::kBuffer
                                 ? OnChip(space, first, bytes)
                                 : InDevice(base, instruction.target, first, bytes);
  if (kObserved && checker_) checker_->ScalarAccess(space, address, bytes, writes);
  if (kObserved && checker_ && space == Space::kDevice)
    ReportAccess(address, address + bytes, writes);
  if (kObserved && timeline_ && space == Space::kDevice) {
    timeline_->DeviceAccess(base, address, bytes, writes);
  }
  return address;
}

void AiCore::ReportAccess(const std::byte* begin, const std::byte* end, bool writes) const {
  if (!launch_->on_access) return;
  launch_->on_access(reinterpret_cast<std::uintptr_t>(begin), end - begin, writes);
}

void AiCore::Time(const Call& call, const View* views) {
  const Kind kind = call.routine->kind;
  if (PipeOf(kind) == kVectorPipe) return timeline_->VectorCall(*call.routine, views);
  const int device = DeviceOperandOf(kind);
  const std::uint64_t pointer = device < 0 ? 0 : registers_[call.operands[device].base];
  if (IsForCube(kind)) return timeline_->CubeCall(*call.routine, pointer, views);
  timeline_->Transfer(kind, pointer, views[1 - device], views[device]);
}

// Runs the loop that FastCode found, up to its last jump, and says how often it has jumped.
[[gnu::noinline]] std::uint64_t AiCore::Tally(const Instruction* code, std::uint64_t most_jumps) {
  const Instruction &place = code[0], &load = code[1], &add = code[2], &loop = code[4];
  const std::uint64_t places = registers_[place.a], counts = registers_[load.a];
  const std::uint64_t amount = registers_[add.b], step = registers_[loop.b];
  const std::int64_t stop = registers_[loop.a];
  for (std::uint64_t i = registers_[loop.result], jumps = 0;; i += step, ++jumps) {
    const std::int64_t index = Read<std::int32_t>(OnChip(Space::kBuffer, places + 4 * i, 4));
    std::byte* const count = OnChip(Space::kBuffer, counts + 4 * index, 4);
    const auto old = Read<std::int32_t>(count), sum = std::int32_t(old + amount);
    Write(count, sum);
    if (std::int64_t(i + step) < stop && jumps < most_jumps) continue;
    registers_[loop.result] = i;
    registers_[place.result] = index;
    registers_[load.result] = old;
    registers_[add.result] = sum;
    return jumps;
  }
}

[[gnu::noinline]] void AiCore::RunChain(const Chain& chain) {
  const auto bind = [this](const Operand& operand) { return Bind(operand, *operand.layout); };
  if (const Schedule* schedule = chain.ScheduleFor(registers_, bind, buffer_)) {
    schedule->Run(buffer_, prefetcher_);
    work_ += kWorkPerCall + schedule->elements() / kElementsPerWork;
  } else {
    for (const Call* call : chain.calls()) Execute<false>(*call);
  }
}

void AiCore::Synchronise(const Instruction& instruction) {
  const auto tell = [&](auto& observer) {
    if (!observer) return;
    if (instruction.opcode == Opcode::kBarrier) return observer->Barrier();
    const Flag flag(registers_[instruction.a], registers_[instruction.b],
                    registers_[instruction.c]);
    instruction.opcode == Opcode::kSetFlag ? observer->SetFlag(flag) : observer->WaitFlag(flag);
  };
  tell(checker_);
  tell(timeline_);
}

CoreFlags& AiCore::Flags() const {
  if (flags_ == nullptr) Fault("only a mixed kernel has flags between cores");
  return *flags_;
}

void AiCore::Signal(std::uint64_t flag, std::uint64_t pipe) {
  if (pipe >= kPipeCount) Fault("there is no such pipe");
  CoreFlags::Message message;
  if (checker_) message.clock = checker_->Release(Pipe(pipe));
  if (timeline_) message.cycle = timeline_->Release(Pipe(pipe));
  Flags().Set(index_, flag, message);
}

bool AiCore::TryAwait(std::uint64_t flag) {
  const std::optional<CoreFlags::Message> message = Flags().TryWait(index_, flag);
  if (!message) return false;
  if (checker_) checker_->Acquire(kScalarPipe, message->clock);
  if (timeline_) timeline_->Acquire(message->cycle);
  ++awaits_passed_;
  return true;
}

template <bool kObserved>
void AiCore::Interpret() {
  using namespace scalar;  // NOLINT: this function is what they are for.
  const Instruction* const code = (kObserved ? binary_->code : fast_code_->code).data();
  std::int64_t* const registers = registers_;
  std::uint64_t iterations_left = iterations_left_;
  const Instruction* next = next_;

  const auto step = [&](Opcode opcode) __attribute__((always_inline)) {
    const Instruction& now = *next++;
    const Signed a = registers[now.a], b = registers[now.b];
    const Unsigned ua = a, ub = b;
    const auto c = [&] { return registers[now.c]; };
    const auto divisor = [&] { return Divisor(a, b, now.spare_bits); };
    const auto count = [&] { return ShiftCount(b, now.spare_bits); };
    const auto give = [&](Signed x) { registers[now.result] = x; };
    const auto give_wrapped = [&](Unsigned x) { give(Wrap(x, now.spare_bits)); };
    const auto give_float = [&](float x) { give(FromFloat(x)); };
    const auto address = [&](Space space, bool writes) {
      return ScalarAddress<kObserved>(now, space, writes);
    };
    const auto jump = [&] {
      if (iterations_left-- == 0) FaultOnTimeout();
      next = code + now.target;
    };
    if (kObserved && timeline_) timeline_->ScalarOperation();

    // clang-format off
    switch (opcode) {
      case Opcode::kMove: give(a); break;
      case Opcode::kSelect: give(registers[a != 0 ? now.b : now.c]); break;
      case Opcode::kAdd: give_wrapped(ua + ub); break;
      case Opcode::kSubtract: give_wrapped(ua - ub); break;
      case Opcode::kMultiply: give_wrapped(ua * ub); break;
      case Opcode::kMultiplyAdd: give(ua * ub + c()); break;
      case Opcode::kMultiplyHigh: give(__int128_t{a} * b >> 64); break;
      case Opcode::kMultiplyHighUnsigned: give(__uint128_t{ua} * ub >> 64); break;
      case Opcode::kDivide: give(a / divisor()); break;
      case Opcode::kRemainder: give(a % divisor()); break;
      case Opcode::kFloorDivide: give(FloorDivide(a, divisor())); break;
      case Opcode::kDivideUnsigned: give_wrapped(ua / UnsignedDivisor(b)); break;
      case Opcode::kRemainderUnsigned: give_wrapped(ua % UnsignedDivisor(b)); break;
      case Opcode::kAnd: give(a & b); break;
      case Opcode::kOr: give(a | b); break;
      case Opcode::kXor: give(a ^ b); break;
      case Opcode::kShiftLeft: give_wrapped(ua << count()); break;
      case Opcode::kShiftRight: give_wrapped(a >> count()); break;
      case Opcode::kShiftRightUnsigned: give_wrapped(ua >> count()); break;
      case Opcode::kMin: give(std::min(a, b)); break;
      case Opcode::kMax: give(std::max(a, b)); break;
      case Opcode::kMinUnsigned: give_wrapped(std::min(ua, ub)); break;
      case Opcode::kMaxUnsigned: give_wrapped(std::max(ua, ub)); break;
      case Opcode::kEqual: give(FromBool(a == b)); break;
      case Opcode::kNotEqual: give(FromBool(a != b)); break;
      case Opcode::kLess: give(FromBool(a < b)); break;
      case Opcode::kLessEqual: give(FromBool(a <= b)); break;
      case Opcode::kLessUnsigned: give(FromBool(ua < ub)); break;
      case Opcode::kLessEqualUnsigned: give(FromBool(ua <= ub)); break;

      case Opcode::kFloatAdd: give_float(ToFloat(a) + ToFloat(b)); break;
      case Opcode::kFloatSubtract: give_float(ToFloat(a) - ToFloat(b)); break;
      case Opcode::kFloatMultiply: give_float(ToFloat(a) * ToFloat(b)); break;
      case Opcode::kFloatDivide: give_float(ToFloat(a) / ToFloat(b)); break;
      case Opcode::kFloatMin: give_float(Min(ToFloat(a), ToFloat(b))); break;
      case Opcode::kFloatMax: give_float(Max(ToFloat(a), ToFloat(b))); break;
      case Opcode::kFloatSqrt: give_float(std::sqrt(ToFloat(a))); break;
      case Opcode::kFloatCompare: give(FromBool(Outcome(ToFloat(a), ToFloat(b)) & c())); break;
      case Opcode::kFromSigned: give_float(a); break;
      case Opcode::kFromUnsigned: give_float(ua); break;
      case Opcode::kToSigned: give(ToSigned(ToFloat(a), now.spare_bits)); break;
      case Opcode::kToUnsigned: give_wrapped(ToUnsigned(ToFloat(a), now.spare_bits)); break;
      case Opcode::kFromF16: give_float(HalfToFloat(a)); break;
      case Opcode::kToF16: give(std::int16_t(FloatToHalf(ToFloat(a)))); break;
      case Opcode::kFromBF16: give_float(BFloat16ToFloat(a)); break;
      case Opcode::kToBF16: give(std::int16_t(FloatToBFloat16(ToFloat(a)))); break;

      case Opcode::kLoadBuffer: give(Load(address(Space::kBuffer, false), now.spare_bits)); break;
      case Opcode::kLoadDevice: give(Load(address(Space::kDevice, false), now.spare_bits)); break;
      case Opcode::kStoreBuffer: Store(address(Space::kBuffer, true), now.spare_bits, c()); break;
      case Opcode::kStoreDevice: Store(address(Space::kDevice, true), now.spare_bits, c()); break;

      case Opcode::kJumpUnless: if (a == 0) jump(); break;
      case Opcode::kLoop: if ((registers[now.result] += ub) < a) jump(); break;
      case Opcode::kCall: Execute<kObserved>(binary_->calls[now.target]); break;
      case Opcode::kChain: RunChain(*fast_code_->chains[now.target]); break;
      case Opcode::kLoadWord: give(Read<std::int32_t>(OnChip(Space::kBuffer, ua + 4 * ub, 4))); break;
      case Opcode::kStoreWord: Write<std::int32_t>(OnChip(Space::kBuffer, ua + 4 * ub, 4), c()); break;
      case Opcode::kAddWords: give(std::int32_t(ua + ub)); break;
      case Opcode::kTally: iterations_left -= Tally(&now, iterations_left); next += 3; break;
      case Opcode::kReturn:
        work_ += (launch_->iteration_limit - iterations_left) * kWorkPerIteration;
        is_done_ = true;
        break;

      case Opcode::kSignal: Signal(a, b); break;
      case Opcode::kAwait: break;

      case Opcode::kSetFlag:
      case Opcode::kWaitFlag:
      case Opcode::kBarrier: if (kObserved) Synchronise(now); break;
      }
    // clang-format on
  };

  // Each opcode has its own copy of the step and of the jump to the next one. Processors predict
  // those jumps far better than the single jump of a switch: this runs about three times as fast.
#define ADDRESS(label, name) &&label,
#define HANDLER(label, name)                                                        \
  label:                                                                            \
  if (Opcode::label == Opcode::kAwait && !TryAwait(registers[next->a])) goto pause; \
  step(Opcode::label);                                                              \
  if (Opcode::label == Opcode::kReturn) return;                                     \
  goto* kHandlers[static_cast<int>(next->opcode)];

  static const void* const kHandlers[] = {ASCEND_SIMULATOR_OPCODES(ADDRESS)};
  goto* kHandlers[static_cast<int>(next->opcode)];
  ASCEND_SIMULATOR_OPCODES(HANDLER)
#undef ADDRESS
#undef HANDLER

pause:
  next_ = next;
  iterations_left_ = iterations_left;
}

}  // namespace ascend_simulator
