// aclnnWeightQuantBatchMatmulV2 with a 16-bit result, and aclnnQuantMatmulV5 with an int32 one.

#include <algorithm>
#include <utility>

#include "ascend_simulator/aclnn/executor.h"
#include "ascend_simulator/core/thread_pool.h"
#include "ascend_simulator/narrow_floats.h"

namespace ascend_simulator {
namespace {

// The limits that the operators' documents and source give for the 910B.
constexpr int64_t kMaxSide = 65535, kGroupMultiple = 32;

constexpr int kNibblesInInt32 = 8;
constexpr int64_t kExactDepth = 1024;  // So many products of int8 add up exactly in float32.

// Whether a matrix is a transposed view. Neither operator copies one that lies in a third way.
bool IsTransposed(const char* name, const TensorLayout& layout) {
  if (layout.IsRowMajor()) return false;
  RequireValid(layout.Transposed(layout.rank() - 2, layout.rank() - 1).IsRowMajor(), name,
               " must be contiguous, or a transposed view");
  return true;
}

// A weight as it lies: `lines` of `length` numbers, which run along k if it is transposed.
struct StoredWeight {
  int64_t lines, length;
  bool is_transposed, is_packed;

  int64_t k() const { return is_transposed ? length : lines; }
  int64_t n() const { return is_transposed ? lines : length; }

  // The first of two packed numbers is in the low half of their byte.
  int At(const int8_t* data, int64_t index) const {
    if (!is_packed) return data[index];
    return ((data[index / 2] >> (index % 2 * 4) & 15) ^ 8) - 8;
  }
};

StoredWeight AsStored(const aclTensor& weight) {
  RequireValid(weight.layout.rank() == 2, "the weight must have rank 2");
  const bool is_transposed = IsTransposed("the weight", weight.layout);
  const bool is_packed = weight.type == kInt32Type;
  const Dims& shape = weight.layout.shape;
  return {shape[is_transposed], shape[!is_transposed] * (is_packed ? kNibblesInInt32 : 1),
          is_transposed, is_packed};
}

// The strides of a scale or an offset from one group to the next, and from one column to the next.
std::pair<int64_t, int64_t> FactorStrides(const char* name, const aclTensor& factor,
                                          const StoredWeight& weight, int64_t group) {
  const Dims& shape = factor.layout.shape;
  if (group == 0) {
    const int64_t count = factor.layout.Elements();
    RequireValid((shape == Dims{count} || shape == Dims{1, count}) && factor.layout.IsRowMajor() &&
                     (count == 1 || count == weight.n()),
                 name, " must hold one number, or one for each column, not ", ToString(shape));
    return {0, count > 1};
  }
  const Dims expected{CeilDivide(weight.k(), group), weight.n()};
  RequireValid(shape == expected, name, " must have shape ", ToString(expected), ", not ",
               ToString(shape));
  RequireValid(IsTransposed(name, factor.layout) == weight.is_transposed, name,
               " must be a transposed view if, and only if, the weight is");
  return {factor.layout.strides[0], factor.layout.strides[1]};
}

struct Dequantisation {
  StoredWeight weight;
  int64_t group, group_stride, column_stride;

  template <typename Narrow>
  void Run(const int8_t* stored, const float* scale, const float* offset, float* out) const {
    ParallelFor(weight.lines, [&](int64_t line) {
      // Along a line, the factors either hold for a group or follow the columns.
      const int64_t run = weight.is_transposed ? group : weight.length;
      const int64_t step = weight.is_transposed ? 0 : column_stride;
      for (int64_t start = 0; start < weight.length; start += run) {
        int64_t at = weight.is_transposed ? start / group * group_stride + line * column_stride
                                          : line / group * group_stride;
        const int64_t first = line * weight.length + start;
        for (int64_t i = 0; i < std::min(run, weight.length - start); ++i, at += step) {
          const float shifted = weight.At(stored, first + i) + (offset ? offset[at] : 0);
          out[first + i] = static_cast<float>(Narrow(shifted * scale[at]));
        }
      }
    });
  }
};

Loops MatrixLoops(const TensorLayout& lhs, const TensorLayout& rhs, const TensorLayout& out,
                  int64_t depth) {
  const int row = out.rank() - 2, column = out.rank() - 1;
  Loops loops;
  for (int axis = 0; axis < row; ++axis) {
    loops.batch.push_back(
        {out.shape[axis], {lhs.strides[axis], rhs.strides[axis], out.strides[axis]}});
  }
  loops.rows = {{out.shape[row], {lhs.strides[row], 0, out.strides[row]}}};
  loops.columns = {{out.shape[column], {0, rhs.strides[column], out.strides[column]}}};
  loops.depth = {{depth, {lhs.strides[column], rhs.strides[row], 0}}};
  return loops;
}

// y = x @ ((weight + offset) * scale)
Operation WeightQuantMatmul(const aclTensor* x_handle, const aclTensor* weight_handle,
                            const aclTensor* scale_handle, const aclTensor* offset_handle,
                            int64_t group, const aclTensor* y_handle) {
  constexpr int kAbsentInputs = 3;  // The result's scale and offset, and the bias.
  Operation operation("aclnnWeightQuantBatchMatmulV2");
  const aclTensor x = operation.Input("x", x_handle, {ACL_FLOAT16, ACL_BF16});
  const StoredWeight weight =
      AsStored(operation.Input("the weight", weight_handle, {kInt8Type, kInt32Type}));
  const aclTensor scale = operation.Input("the scale", scale_handle, {x.type});
  operation.OptionalInput("the offset", offset_handle, {x.type});
  for (int i = 0; i < kAbsentInputs; ++i) operation.Absent(/*is_output=*/false);
  const aclTensor y = operation.Output("y", y_handle, {x.type});
  operation.RequireFormatNd();

  RequireValid(x.layout.rank() == 2, "x must have rank 2");
  const int64_t m = x.layout.shape[0], k = weight.k(), n = weight.n();
  const bool is_x_transposed = IsTransposed("x", x.layout);
  RequireWithin("m", m, 1, is_x_transposed ? kMaxSide : INT32_MAX);
  RequireWithin("k", k, 1, kMaxSide);
  RequireWithin("n", n, 1, kMaxSide);
  RequireValid(x.layout.shape[1] == k && y.layout.shape == Dims{m, n}, "shapes ",
               ToString(x.layout.shape), " and ", ToString({k, n}), " do not multiply to ",
               ToString(y.layout.shape));
  RequireValid(y.layout.IsRowMajor(), "y must be contiguous");
  RequireValid(group >= 0 && group < k && group % kGroupMultiple == 0,
               "the group size must be 0, or a multiple of 32 below k, not ", group);
  const auto strides = FactorStrides("the scale", scale, weight, group);
  if (offset_handle) {
    const aclTensor& offset = operation.Declared(offset_handle).tensor;
    RequireValid(FactorStrides("the offset", offset, weight, group) == strides &&
                     offset.layout.shape == scale.layout.shape,
                 "the offset must have the shape of the scale");
  }

  const FloatArray lhs = operation.Read(x_handle), scales = operation.Read(scale_handle);
  const FloatArray offsets = offset_handle ? operation.Read(offset_handle) : FloatArray{};
  const FloatArray rhs =
      operation.Scratch({{k, n}, weight.is_transposed ? Dims{1, k} : Dims{n, 1}});
  const int stored = operation.Access(weight_handle, /*is_output=*/false);
  const Dequantisation widen{weight, group ? group : k, strides.first, strides.second};
  const auto run = x.type == ACL_BF16 ? &Dequantisation::Run<BFloat16> : &Dequantisation::Run<Half>;
  operation.AddStep([=](const Operation::Buffers& at) {
    (widen.*run)(reinterpret_cast<const int8_t*>(at[stored]), Operation::Address(at, scales),
                 offset_handle ? Operation::Address(at, offsets) : nullptr,
                 Operation::Address(at, rhs));
  });
  const FloatArray result = operation.Write(y_handle);
  operation.Contract(MatrixLoops(lhs.layout, rhs.layout, result.layout, k), Writes::kReplace, lhs,
                     rhs, result);
  operation.CountKernel(WeightQuantKernel({m, n, k, group, weight.is_packed, weight.is_transposed,
                                           is_x_transposed || scale.layout.Elements() == 1}));
  return operation;
}

// out = x1 @ x2, exactly. The scale is required, but an int32 result is not scaled.
Operation IntegerMatmul(const aclTensor* const (&handles)[2], const bool (&transposes)[2],
                        const aclTensor* scale_handle, const aclTensor* out_handle) {
  constexpr int kAbsentInputs = 5;  // The result's scale, three offsets and the bias.
  constexpr const char* kNames[] = {"x1", "x2"};
  Operation operation("aclnnQuantMatmulV5");
  for (const int side : {0, 1}) operation.Input(kNames[side], handles[side], {kInt8Type});
  operation.Absent(/*is_output=*/false);
  const Dims scale = operation.Input("x2Scale", scale_handle, {ACL_FLOAT, ACL_BF16}).layout.shape;
  for (int i = 0; i < kAbsentInputs; ++i) operation.Absent(/*is_output=*/false);
  const TensorLayout out = operation.Output("the simulated out", out_handle, {kInt32Type}).layout;
  operation.RequireFormatNd();

  const int rank = out.rank(), row = rank - 2, column = rank - 1;
  RequireWithin("the rank of out", rank, 2, 6);
  RequireValid(out.IsRowMajor() && out.Elements() > 0, "out must be contiguous, and not empty");
  FloatArray operands[2];
  for (const int side : {0, 1}) {
    const TensorLayout& layout = operation.Declared(handles[side]).tensor.layout;
    RequireValid(layout.rank() == rank, "only operands of the rank of out are simulated");
    const int stored_last = IsTransposed(kNames[side], layout) ? row : column;
    RequireWithin("the stored last axis of an operand", layout.shape[stored_last], 1, kMaxSide);
    operands[side] = operation.Read(handles[side]);
    if (transposes[side]) operands[side].layout = operands[side].layout.Transposed(row, column);
  }
  const FloatArray lhs = operands[0], rhs = operands[1];
  const int64_t m = out.shape[row], n = out.shape[column], k = lhs.layout.shape[column];
  Dims lhs_shape = out.shape, rhs_shape = out.shape;
  lhs_shape[column] = rhs_shape[row] = k;
  RequireValid(k > 0 && lhs.layout.shape == lhs_shape && rhs.layout.shape == rhs_shape, "shapes ",
               ToString(lhs.layout.shape), " and ", ToString(rhs.layout.shape),
               " do not multiply to ", ToString(out.shape));
  RequireValid(scale == Dims{1} || scale == Dims{n}, "x2Scale must have shape [1] or [n]");

  const FloatArray part = operation.Scratch(TensorLayout::RowMajor(out.shape));
  const int result = operation.Access(out_handle, /*is_output=*/true);
  operation.AddStep([=](const Operation::Buffers& at) {
    uint32_t* totals = reinterpret_cast<uint32_t*>(at[result]);  // They wrap around.
    float* sums = Operation::Address(at, part);
    for (int64_t first = 0; first < k; first += kExactDepth) {
      Contraction(
          MatrixLoops(lhs.layout, rhs.layout, part.layout, std::min(kExactDepth, k - first)),
          Writes::kReplace)
          .Run(Operation::Address(at, lhs) + first * lhs.layout.strides[column],
               Operation::Address(at, rhs) + first * rhs.layout.strides[row], sums);
      for (int64_t i = 0, count = out.Elements(); i < count; ++i) {
        totals[i] = (first ? totals[i] : 0) + static_cast<int32_t>(sums[i]);
      }
    }
  });
  operation.CountKernel(MatmulKernel({out.Elements() / (m * n), m, n, k, sizeof(int8_t)},
                                     lhs.layout.strides.back() != 1));
  return operation;
}

}  // namespace

ASCEND_EXPORT aclnnStatus aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(
    const aclTensor* x, const aclTensor* weight, const aclTensor* antiquant_scale,
    const aclTensor* antiquant_offset, const aclTensor* quant_scale, const aclTensor* quant_offset,
    const aclTensor* bias, int group_size, const aclTensor* y, uint64_t* workspace_size,
    aclOpExecutor** executor) {
  return Enter(kAclnn, __func__, [&] {
    RequireValid(!quant_scale && !quant_offset, "a quantised result is not simulated");
    RequireValid(!bias, "a bias is not simulated");
    CreateExecutor(WeightQuantMatmul(x, weight, antiquant_scale, antiquant_offset, group_size, y),
                   workspace_size, executor);
  });
}

ASCEND_EXPORT aclnnStatus aclnnQuantMatmulV5GetWorkspaceSize(
    const aclTensor* x1, const aclTensor* x2, const aclTensor* x1_scale, const aclTensor* x2_scale,
    const aclTensor* y_scale, const aclTensor* x1_offset, const aclTensor* x2_offset,
    const aclTensor* y_offset, const aclTensor* bias, bool transpose_x1, bool transpose_x2,
    int64_t group_size, aclTensor* out, uint64_t* workspace_size, aclOpExecutor** executor) {
  return Enter(kAclnn, __func__, [&] {
    RequireValid(!x1_scale && !y_scale && !x1_offset && !x2_offset && !y_offset && !group_size,
                 "an int32 result takes no scale but x2Scale, no offset and no groups");
    RequireValid(!bias, "a bias is not simulated");
    CreateExecutor(IntegerMatmul({x1, x2}, {transpose_x1, transpose_x2}, x2_scale, out),
                   workspace_size, executor);
  });
}

ASCEND_EXPORT aclnnStatus aclnnWeightQuantBatchMatmulV2(void* workspace, uint64_t size,
                                                        aclOpExecutor* executor,
                                                        aclrtStream stream) {
  return Enter(kAclnn, __func__, [&] {
    Execute("aclnnWeightQuantBatchMatmulV2", workspace, size, executor, stream);
  });
}

ASCEND_EXPORT aclnnStatus aclnnQuantMatmulV5(void* workspace, uint64_t size,
                                             aclOpExecutor* executor, aclrtStream stream) {
  return Enter(kAclnn, __func__,
               [&] { Execute("aclnnQuantMatmulV5", workspace, size, executor, stream); });
}

}  // namespace ascend_simulator
