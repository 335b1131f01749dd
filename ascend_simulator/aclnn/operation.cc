#include "ascend_simulator/aclnn/operation.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <memory>
#include <numeric>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/aclnn/conversion.h"
#include "ascend_simulator/core/memory_model.h"
#include "ascend_simulator/core/profile.h"

namespace ascend_simulator {
namespace {

constexpr int8_t kKeepType = 0, kAllowHf32 = 1;
constexpr int kStaged = -1;

// Host memory for staged copies. Kept from call to call, since fresh pages are slow to touch.
char* Staging(uint64_t bytes) {
  constexpr uint64_t kHugePageBytes = 2 << 20;
  thread_local std::unique_ptr<void, void (*)(void*)> memory(nullptr, std::free);
  thread_local uint64_t capacity = 0;
  if (bytes > capacity) {
    const uint64_t wanted = RoundUp(bytes, kHugePageBytes);
    capacity = 0;
    memory.reset();
    memory.reset(std::aligned_alloc(kHugePageBytes, wanted));
    Require(memory != nullptr, ACLNN_ERR_RUNTIME_ERROR, "the host cannot spare ", wanted,
            " bytes for the simulator's float32 copies");
    madvise(memory.get(), wanted, MADV_HUGEPAGE);
    capacity = wanted;
  }
  Poison(memory.get(), bytes);
  return static_cast<char*>(memory.get());
}

bool Pads(const Padding& padding) {
  const auto any = [](const Dims& sizes) {
    return std::any_of(sizes.begin(), sizes.end(), [](int64_t size) { return size > 0; });
  };
  return any(padding.low) || any(padding.high);
}

// The part of a padded operand that holds the parameter's elements.
FloatArray Interior(FloatArray operand, const Dims& shape, const Padding& padding) {
  for (size_t axis = 0; axis < padding.low.size(); ++axis) {
    operand.byte_offset += padding.low[axis] * operand.layout.strides[axis] * sizeof(float);
  }
  operand.layout.shape = shape;
  return operand;
}

// Axes by falling stride.
std::vector<int> StorageOrder(const TensorLayout& layout) {
  std::vector<int> order(layout.rank());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return layout.strides[a] > layout.strides[b]; });
  return order;
}

bool RepeatsElements(const TensorLayout& layout) {
  const std::vector<int> order = StorageOrder(layout);
  int64_t extent = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (layout.shape[*axis] > 1 && layout.strides[*axis] < extent) return layout.Elements() > 0;
    extent += (layout.shape[*axis] - 1) * layout.strides[*axis];
  }
  return false;
}

uint64_t Bytes(const aclTensor& tensor) {
  return std::min(tensor.layout.Elements(), tensor.layout.Extent()) * ElementBytes(tensor.type);
}

}  // namespace

Operation::Operation(const char* name, int8_t cube_math_type)
    : name_(name), hf32_(cube_math_type == kAllowHf32) {
  RequireValid(cube_math_type == kKeepType || cube_math_type == kAllowHf32, "cubeMathType ",
               int{cube_math_type}, " is not simulated");
}

aclTensor Operation::Input(const char* name, const aclTensor* handle, const Types& types) {
  return Declare(name, handle, false, types);
}

void Operation::OptionalInput(const char* name, const aclTensor* handle, const Types& types) {
  if (!handle) return Absent(/*is_output=*/false);
  Input(name, handle, types);
}

aclTensor Operation::Output(const char* name, const aclTensor* handle, const Types& types) {
  aclTensor tensor = Declare(name, handle, true, types);
  RequireValid(!RepeatsElements(tensor.layout), name, " has elements that share an address");
  return tensor;
}

void Operation::UnusedOutput(const char* name, const aclTensor* handle) {
  if (!handle) return Absent(/*is_output=*/true);
  if (Output(name, handle).layout.Elements() == 0) return;
  Fill(Write(handle), std::numeric_limits<float>::quiet_NaN());
}

void Operation::Absent(bool is_output) { parameters_.push_back({"", nullptr, {}, is_output}); }

aclTensor Operation::Declare(const char* name, const aclTensor* handle, bool is_output,
                             const Types& types) {
  Require(handle, ACLNN_ERR_PARAM_NULLPTR, name, " is null");
  const aclTensor tensor = *Handles<aclTensor>::Get(handle);
  RequireValid(std::count(types.begin(), types.end(), tensor.type), name, " cannot have data type ",
               tensor.type);
  parameters_.push_back({name, handle, tensor, is_output});
  return tensor;
}

const Operation::Parameter& Operation::Declared(const aclTensor* handle) const {
  return *std::find_if(parameters_.begin(), parameters_.end(),
                       [&](const Parameter& p) { return p.handle == handle; });
}

void Operation::RequireFormatNd() const {
  for (const Parameter& p : parameters_) {
    RequireValid(!p.handle || p.tensor.format == ACL_FORMAT_ND, p.name, " must have format ND");
  }
}

float* Operation::Address(const Buffers& buffers, const FloatArray& array) {
  char* buffer = array.buffer == kStaged ? buffers.back() : buffers[array.buffer];
  return reinterpret_cast<float*>(buffer + array.byte_offset);
}

int Operation::Access(const aclTensor* handle, bool is_output) {
  const auto parameter = std::find_if(parameters_.begin(), parameters_.end(), [&](const auto& p) {
    return p.handle == handle && p.is_output == is_output;
  });
  parameter->accessed = true;
  return parameter - parameters_.begin();
}

// The copy keeps the parameter's order of axes, so that converting it is a linear pass.
FloatArray Operation::Stage(const TensorLayout& layout, const Padding& padding) {
  FloatArray staged{kStaged, static_cast<int64_t>(staged_bytes_), layout};
  for (size_t axis = 0; axis < padding.low.size(); ++axis) {
    staged.layout.shape[axis] += padding.low[axis] + padding.high[axis];
  }
  const std::vector<int> order = StorageOrder(layout);
  int64_t elements = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    staged.layout.strides[*axis] = elements;
    elements *= staged.layout.shape[*axis];
  }
  staged_bytes_ += RoundUp(elements * sizeof(float), 64);
  return staged;
}

FloatArray Operation::Read(const aclTensor* handle, const Padding& padding) {
  const int buffer = Access(handle, false);
  const aclTensor& tensor = parameters_[buffer].tensor;
  if (tensor.type == ACL_FLOAT && !hf32_ && !Pads(padding)) return {buffer, 0, tensor.layout};
  return Widen(buffer, tensor.layout, padding);
}

FloatArray Operation::ReadRowMajor(const aclTensor* handle) {
  const TensorLayout& layout = Declared(handle).tensor.layout;
  if (layout.IsRowMajor()) return Read(handle);
  return Widen(Access(handle, false), TensorLayout::RowMajor(layout.shape), {});
}

FloatArray Operation::Widen(int buffer, const TensorLayout& like, const Padding& padding) {
  const aclTensor& tensor = parameters_[buffer].tensor;
  const FloatArray staged = Stage(like, padding);
  if (Pads(padding)) Fill(staged, 0);
  const FloatArray interior = Interior(staged, tensor.layout.shape, padding);
  const Conversion widen(tensor.type, tensor.layout, ACL_FLOAT, interior.layout, hf32_);
  steps_.push_back([=](const Buffers& at) { widen.Run(at[buffer], Address(at, interior)); });
  return staged;
}

FloatArray Operation::Write(const aclTensor* handle, const Padding& padding) {
  const int buffer = Access(handle, true);
  const aclTensor& tensor = parameters_[buffer].tensor;
  if (tensor.type == ACL_FLOAT && !Pads(padding)) return {buffer, 0, tensor.layout};
  return NarrowAfterwards(buffer, tensor.layout, padding);
}

FloatArray Operation::WriteRowMajor(const aclTensor* handle) {
  const TensorLayout& layout = Declared(handle).tensor.layout;
  if (layout.IsRowMajor()) return Write(handle);
  return NarrowAfterwards(Access(handle, true), TensorLayout::RowMajor(layout.shape), {});
}

FloatArray Operation::NarrowAfterwards(int buffer, const TensorLayout& like,
                                       const Padding& padding) {
  const aclTensor& tensor = parameters_[buffer].tensor;
  const FloatArray staged = Stage(like, padding);
  const FloatArray interior = Interior(staged, tensor.layout.shape, padding);
  const Conversion narrow(ACL_FLOAT, interior.layout, tensor.type, tensor.layout);
  write_backs_.push_back([=](const Buffers& at) { narrow.Run(Address(at, interior), at[buffer]); });
  return staged;
}

void Operation::Assign(const FloatArray& out, const aclTensor* handle, const TensorLayout& layout) {
  const int buffer = Access(handle, false);
  const Conversion copy(parameters_[buffer].tensor.type, layout, ACL_FLOAT, out.layout);
  steps_.push_back([=](const Buffers& at) { copy.Run(at[buffer], Address(at, out)); });
}

void Operation::Fill(const FloatArray& out, float value) {
  const TensorLayout everywhere{out.layout.shape, Dims(out.layout.rank(), 0)};
  const Conversion fill(ACL_FLOAT, everywhere, ACL_FLOAT, out.layout);
  steps_.push_back([=](const Buffers& at) { fill.Run(&value, Address(at, out)); });
}

void Operation::Contract(const Loops& loops, Writes writes, const FloatArray& lhs,
                         const FloatArray& rhs, const FloatArray& out) {
  steps_.push_back([=, contraction = Contraction(loops, writes)](const Buffers& at) {
    contraction.Run(Address(at, lhs), Address(at, rhs), Address(at, out));
  });
}

void Operation::CountConversion(const aclTensor& tensor, ConvertedBy kind) {
  conversions_.emplace_back(tensor, kind);
  CountWorkspace(tensor.layout.Elements() * ElementBytes(tensor.type));
}

void Operation::Run(Buffers buffers, RecentWork& recent) const {
  buffers.push_back(Staging(staged_bytes_));
  for (const Step& step : steps_) step(buffers);
  for (const Step& step : write_backs_) step(buffers);
  if (Profiling()) RecordWork(buffers, recent);
}

void Operation::RecordWork(const Buffers& buffers, RecentWork& recent) const {
  const Chip& chip = *machine.chip;
  Counters work;
  work.launches = 1;
  work.blocks = chip.cube_cores;
  std::vector<Accesses> reads, writes;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Parameter& parameter = parameters_[i];
    if (!parameter.accessed) continue;
    const aclTensor& tensor = parameter.tensor;
    Accesses range =
        Accesses::Whole(buffers[i], tensor.layout.Extent() * ElementBytes(tensor.type));
    range.bytes = Bytes(tensor);
    (parameter.is_output ? writes : reads).push_back(range);
    (parameter.is_output ? work.bytes_written : work.bytes_read) += range.bytes;
  }
  std::vector<CubeKernel> kernels;
  for (const KernelOfData& kernel_of : kernels_) {
    kernels.push_back(kernel_of(buffers));
    work.bytes_read -= kernels.back().unread_bytes;
    work.bytes_written -= kernels.back().unwritten_bytes;
    if (kernels.back().unwritten_bytes) writes.clear();  // L2 holds only a part of the result.
  }
  Traffic traffic = Traffic::Streamed(work.bytes_read, work.bytes_written);
  for (const auto& [tensor, kind] : conversions_) {
    const int64_t elements = tensor.layout.Elements();
    work.bytes_read += elements * ElementBytes(tensor.type);
    work.bytes_written += elements * ElementBytes(tensor.type);
    work.modelled_seconds += ConversionSeconds(chip, elements, ElementBytes(tensor.type), kind);
  }
  const auto arrival = recent.Admit(chip, reads, writes, work.bytes_read + work.bytes_written);
  traffic.cached = std::min(arrival.cached_bytes, traffic.read);
  work.modelled_seconds += arrival.gap_seconds;
  double useful_cycles = 0;
  for (const CubeKernel& kernel : kernels) {
    useful_cycles += kernel.useful_cycles;
    work.modelled_seconds += kernel.seconds(chip, traffic);
  }
  work.roofline_seconds = std::max(LeastMemorySeconds(chip, traffic),
                                   useful_cycles / (chip.cube_cores * chip.clock_hz));
  Record(name_, work);
}

}  // namespace ascend_simulator
