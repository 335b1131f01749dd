#include "ascend_simulator/aclnn/operation.h"

#include <algorithm>
#include <numeric>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/aclnn/conversion.h"
#include "ascend_simulator/core/profile.h"

namespace ascend_simulator {
namespace {

constexpr int8_t kKeepType = 0, kAllowHf32 = 1;
constexpr int kWorkspace = -1;

// In a cycle, a cube core multiplies two 16 x 16 blocks of a 16-bit type; float32 takes four.
constexpr int64_t kCubeSide = 16;
constexpr int kFloat32Cycles = 4;

float* Address(const Operation::Buffers& buffers, const FloatArray& operand) {
  char* buffer = operand.buffer == kWorkspace ? buffers.back() : buffers[operand.buffer];
  return reinterpret_cast<float*>(buffer + operand.byte_offset);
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
  return std::min(tensor.layout.Elements(), tensor.layout.Extent()) * tensor.ElementBytes();
}

}  // namespace

Operation::Operation(const char* name, int8_t cube_math_type)
    : name_(name), hf32_(cube_math_type == kAllowHf32) {
  RequireValid(cube_math_type == kKeepType || cube_math_type == kAllowHf32, "cubeMathType ",
               int{cube_math_type}, " is not simulated");
}

aclTensor Operation::Input(const char* name, const aclTensor* handle) {
  return Declare(name, handle, false);
}

aclTensor Operation::Output(const char* name, const aclTensor* handle) {
  aclTensor tensor = Declare(name, handle, true);
  RequireValid(!RepeatsElements(tensor.layout), name, " has elements that share an address");
  return tensor;
}

void Operation::Absent(bool is_output) { parameters_.push_back({"", nullptr, {}, is_output}); }

aclTensor Operation::Declare(const char* name, const aclTensor* handle, bool is_output) {
  Require(handle, ACLNN_ERR_PARAM_NULLPTR, name, " is null");
  parameters_.push_back({name, handle, *Handles<aclTensor>::Get(handle), is_output});
  return parameters_.back().tensor;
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
  FloatArray staged{kWorkspace, static_cast<int64_t>(workspace_bytes_), layout};
  for (size_t axis = 0; axis < padding.low.size(); ++axis) {
    staged.layout.shape[axis] += padding.low[axis] + padding.high[axis];
  }
  const std::vector<int> order = StorageOrder(layout);
  int64_t elements = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    staged.layout.strides[*axis] = elements;
    elements *= staged.layout.shape[*axis];
  }
  workspace_bytes_ += RoundUp(elements * sizeof(float), 64);
  return staged;
}

FloatArray Operation::Read(const aclTensor* handle, const Padding& padding) {
  const int buffer = Access(handle, false);
  const aclTensor& tensor = parameters_[buffer].tensor;
  if (tensor.type == ACL_FLOAT && !hf32_ && !Pads(padding)) return {buffer, 0, tensor.layout};

  const FloatArray staged = Stage(tensor.layout, padding);
  if (Pads(padding)) Zero(staged);
  const FloatArray interior = Interior(staged, tensor.layout.shape, padding);
  const Conversion widen(tensor.type, tensor.layout, ACL_FLOAT, interior.layout, hf32_);
  steps_.push_back([=](const Buffers& at) { widen.Run(at[buffer], Address(at, interior)); });
  return staged;
}

FloatArray Operation::Write(const aclTensor* handle, const Padding& padding) {
  const int buffer = Access(handle, true);
  const aclTensor& tensor = parameters_[buffer].tensor;
  if (tensor.type == ACL_FLOAT && !Pads(padding)) return {buffer, 0, tensor.layout};

  const FloatArray staged = Stage(tensor.layout, padding);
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

void Operation::Zero(const FloatArray& out) {
  static constexpr float kZero = 0;
  const TensorLayout everywhere{out.layout.shape, Dims(out.layout.rank(), 0)};
  const Conversion fill(ACL_FLOAT, everywhere, ACL_FLOAT, out.layout);
  steps_.push_back([=](const Buffers& at) { fill.Run(&kZero, Address(at, out)); });
}

void Operation::Contract(const Loops& loops, Writes writes, const FloatArray& lhs,
                         const FloatArray& rhs, const FloatArray& out) {
  steps_.push_back([=, contraction = Contraction(loops, writes)](const Buffers& at) {
    contraction.Run(Address(at, lhs), Address(at, rhs), Address(at, out));
  });

  // No rate is published for HF32, so it is modelled as float32.
  const bool wide = std::all_of(parameters_.begin(), parameters_.end(), [](const Parameter& p) {
    return p.is_output || p.tensor.type == ACL_FLOAT;
  });
  double cycles = 1.0 * Count(loops.batch) * (wide ? kFloat32Cycles : 1), ideal_cycles = cycles;
  for (const Axes* axes : {&loops.rows, &loops.columns, &loops.depth}) {
    cycles *= CeilDivide(Count(*axes), kCubeSide);
    ideal_cycles *= 1.0 * Count(*axes) / kCubeSide;
  }
  cube_cycles_ += cycles;
  ideal_cube_cycles_ += ideal_cycles;
}

void Operation::CountHiddenCopy(const aclTensor& tensor) { hidden_copy_bytes_ += Bytes(tensor); }

void Operation::Run(const Buffers& buffers) const {
  for (const Step& step : steps_) step(buffers);
  for (const Step& step : write_backs_) step(buffers);
  if (Profiling()) RecordWork();
}

void Operation::RecordWork() const {
  const Chip& chip = *machine.chip;
  Counters work;
  work.launches = 1;
  work.blocks = chip.cube_cores;
  work.bytes_read = work.bytes_written = hidden_copy_bytes_;
  uint64_t bytes = 0;
  for (const Parameter& parameter : parameters_) {
    if (!parameter.accessed) continue;
    (parameter.is_output ? work.bytes_written : work.bytes_read) += Bytes(parameter.tensor);
    bytes += Bytes(parameter.tensor);
  }
  const double cycles_per_second = chip.cube_cores * chip.clock_hz;
  const double memory_seconds = bytes / chip.memory_bytes_per_second;
  work.roofline_seconds = std::max(memory_seconds, ideal_cube_cycles_ / cycles_per_second);
  work.modelled_seconds = kLaunchSeconds + 2 * hidden_copy_bytes_ / chip.memory_bytes_per_second +
                          std::max(memory_seconds, cube_cycles_ / cycles_per_second);
  Record(name_, work);
}

}  // namespace ascend_simulator
