// aclnnMatmul, aclnnBatchMatMul and aclnnAddmm.

#include <algorithm>
#include <utility>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/aclnn/executor.h"
#include "ascend_simulator/aclnn/matmul_copies.h"

namespace ascend_simulator {
namespace {

constexpr int kMaxMatmulRank = 6;

// `layout` repeated to fill `shape`, by NumPy's rule.
TensorLayout Broadcast(const char* name, const TensorLayout& layout, const Dims& shape) {
  TensorLayout result{shape, Dims(shape.size(), 0)};
  for (int from = layout.rank() - 1, to = result.rank() - 1; from >= 0; --from, --to) {
    if (to < 0 || (layout.shape[from] != 1 && layout.shape[from] != shape[to])) {
      Refuse(ACLNN_ERR_PARAM_INVALID, name, " of shape ", ToString(layout.shape),
             " does not broadcast to ", ToString(shape));
    }
    if (layout.shape[from] != 1) result.strides[to] = layout.strides[from];
  }
  return result;
}

// The size of the `place`th axis from the end, or 1 if there is none.
int64_t FromEnd(const TensorLayout& layout, int place) {
  return place <= layout.rank() ? layout.shape[layout.rank() - place] : 1;
}

void CheckShapes(const TensorLayout& lhs, const TensorLayout& rhs, const TensorLayout& out) {
  Dims expected;
  for (int place = std::max(lhs.rank(), rhs.rank()); place > 2; --place) {
    expected.push_back(FromEnd(FromEnd(lhs, place) == 1 ? rhs : lhs, place));
  }
  expected.push_back(FromEnd(lhs, 2));
  expected.push_back(FromEnd(rhs, 1));
  if (FromEnd(lhs, 1) != FromEnd(rhs, 2) || out.shape != expected) {
    Refuse(ACLNN_ERR_PARAM_INVALID, "shapes ", ToString(lhs.shape), " and ", ToString(rhs.shape),
           " do not multiply to ", ToString(out.shape));
  }
}

Loops ProductLoops(const TensorLayout& lhs_matrices, const TensorLayout& rhs_matrices,
                   const TensorLayout& out) {
  const int row = out.rank() - 2, column = out.rank() - 1;
  const int64_t depth = lhs_matrices.shape.back();
  Dims lhs_shape = out.shape, rhs_shape = out.shape;
  lhs_shape[column] = rhs_shape[row] = depth;
  const Dims lhs = Broadcast("the left matrix", lhs_matrices, lhs_shape).strides;
  const Dims rhs = Broadcast("the right matrix", rhs_matrices, rhs_shape).strides;

  Loops loops;
  for (int axis = 0; axis < row; ++axis) {
    loops.batch.push_back({out.shape[axis], {lhs[axis], rhs[axis], out.strides[axis]}});
  }
  loops.rows = {{out.shape[row], {lhs[row], 0, out.strides[row]}}};
  loops.columns = {{out.shape[column], {0, rhs[column], out.strides[column]}}};
  loops.depth = {{depth, {lhs[column], rhs[row], 0}}};
  return loops;
}

struct Ranks {
  int least, most;
};

// out = lhs @ rhs + bias, where `bias_handle` may be null.
Operation Matmul(const char* name, Ranks ranks, const aclTensor* bias_handle,
                 const aclTensor* lhs_handle, const aclTensor* rhs_handle,
                 const aclTensor* out_handle, int8_t cube_math_type) {
  Operation operation(name, cube_math_type);
  const aclTensor bias = bias_handle ? operation.Input("the bias", bias_handle) : aclTensor{};
  const aclTensor lhs = operation.Input("the left matrix", lhs_handle);
  const aclTensor rhs = operation.Input("the right matrix", rhs_handle);
  const aclTensor out = operation.Output("the output", out_handle);

  operation.RequireFormatNd();
  for (const aclTensor* tensor : {&lhs, &rhs, &out}) {
    const int rank = tensor->layout.rank();
    RequireValid(ranks.least <= rank && rank <= ranks.most, "the rank must be from ", ranks.least,
                 " to ", ranks.most, ", not ", rank);
  }
  CheckShapes(lhs.layout, rhs.layout, out.layout);
  RequireValid((lhs.type == ACL_BF16) == (rhs.type == ACL_BF16),
               "bfloat16 does not mix with another type");

  CountMatmulCopies(operation, lhs, rhs, out);

  const FloatArray left = operation.Read(lhs_handle), right = operation.Read(rhs_handle);
  const FloatArray result = operation.Write(out_handle);
  if (bias_handle) {
    RequireValid(bias.layout.rank() >= 1, "the bias must have rank 1 or 2");
    operation.Assign(result, bias_handle, Broadcast("the bias", bias.layout, out.layout.shape));
  }
  const Loops loops = ProductLoops(left.layout, right.layout, result.layout);
  operation.Contract(loops, bias_handle ? Writes::kAdd : Writes::kReplace, left, right, result);
  operation.CountKernel(
      MatmulKernel({Count(loops.batch), Count(loops.rows), Count(loops.columns), Count(loops.depth),
                    std::max(ElementBytes(lhs.type), ElementBytes(rhs.type))},
                   lhs.layout.strides.back() != 1));
  return operation;
}

}  // namespace

ASCEND_EXPORT aclnnStatus aclnnMatmulGetWorkspaceSize(const aclTensor* self, const aclTensor* mat2,
                                                      aclTensor* out, int8_t cube_math_type,
                                                      uint64_t* workspace_size,
                                                      aclOpExecutor** executor) {
  return Enter(kAclnn, __func__, [&] {
    CreateExecutor(
        Matmul("aclnnMatmul", {2, kMaxMatmulRank}, nullptr, self, mat2, out, cube_math_type),
        workspace_size, executor);
  });
}

ASCEND_EXPORT aclnnStatus aclnnBatchMatMulGetWorkspaceSize(const aclTensor* self,
                                                           const aclTensor* mat2, aclTensor* out,
                                                           int8_t cube_math_type,
                                                           uint64_t* workspace_size,
                                                           aclOpExecutor** executor) {
  return Enter(kAclnn, __func__, [&] {
    CreateExecutor(Matmul("aclnnBatchMatMul", {3, 3}, nullptr, self, mat2, out, cube_math_type),
                   workspace_size, executor);
  });
}

ASCEND_EXPORT aclnnStatus aclnnAddmmGetWorkspaceSize(const aclTensor* self, const aclTensor* mat1,
                                                     const aclTensor* mat2, const aclScalar* beta,
                                                     const aclScalar* alpha, aclTensor* out,
                                                     int8_t cube_math_type,
                                                     uint64_t* workspace_size,
                                                     aclOpExecutor** executor) {
  return Enter(kAclnn, __func__, [&] {
    Require(self, ACLNN_ERR_PARAM_NULLPTR, "the bias is null");
    for (const aclScalar* factor : {beta, alpha}) {
      RequireValid(Handles<aclScalar>::Get(factor)->value == 1, "only factors of 1 are simulated");
    }
    CreateExecutor(Matmul("aclnnAddmm", {2, 2}, self, mat1, mat2, out, cube_math_type),
                   workspace_size, executor);
  });
}

ASCEND_EXPORT aclnnStatus aclnnMatmul(void* workspace, uint64_t size, aclOpExecutor* executor,
                                      aclrtStream stream) {
  return Enter(kAclnn, __func__,
               [&] { Execute("aclnnMatmul", workspace, size, executor, stream); });
}

ASCEND_EXPORT aclnnStatus aclnnBatchMatMul(void* workspace, uint64_t size, aclOpExecutor* executor,
                                           aclrtStream stream) {
  return Enter(kAclnn, __func__,
               [&] { Execute("aclnnBatchMatMul", workspace, size, executor, stream); });
}

ASCEND_EXPORT aclnnStatus aclnnAddmm(void* workspace, uint64_t size, aclOpExecutor* executor,
                                     aclrtStream stream) {
  return Enter(kAclnn, __func__, [&] { Execute("aclnnAddmm", workspace, size, executor, stream); });
}

}  // namespace ascend_simulator
