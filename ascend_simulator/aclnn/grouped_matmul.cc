// aclnnGroupedMatmulV5, without quantisation and with one tensor in each list.

#include <utility>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/aclnn/executor.h"
#include "ascend_simulator/core/thread_pool.h"

namespace ascend_simulator {
namespace {

// The limits that the operator's document gives for the 910B.
constexpr int64_t kMaxGroups = 1024, kMaxStoredRow = 65535;

constexpr int64_t kGroupsOfRows = 0, kGroupsOfDepth = 2;
constexpr int64_t kRunningTotals = 0, kSizes = 1;

const aclTensor* OnlyTensor(const char* name, const aclTensorList* list) {
  Require(list, ACLNN_ERR_PARAM_NULLPTR, name, " is null");
  const std::vector<const aclTensor*> tensors = Handles<aclTensorList>::Get(list)->tensors;
  RequireValid(tensors.size() == 1, "only lists of one tensor are simulated");
  return tensors[0];
}

// The library goes by the exact strides, even those of axes of length 1.
bool IsTransposedView(const TensorLayout& layout) {
  const int row = layout.rank() - 2, column = layout.rank() - 1;
  return layout.strides[row] == 1 && layout.strides[column] == layout.shape[row] &&
         layout.shape[row] * layout.shape[column] > 1 &&
         layout.Transposed(row, column).IsRowMajor();
}

void CheckMatrix(Operation& operation, const char* name, const aclTensor& tensor, const Dims& shape,
                 aclDataType type) {
  const TensorLayout& layout = tensor.layout;
  RequireValid(layout.shape == shape, name, " must have shape ", ToString(shape), ", not ",
               ToString(layout.shape));
  RequireValid(tensor.type == type, name, " must have the type of x");
  if (!IsTransposedView(layout) && !layout.IsRowMajor()) operation.CountConversion(tensor);
}

void CheckStoredRow(const char* name, const TensorLayout& layout) {
  const int64_t row = layout.shape[layout.rank() - (IsTransposedView(layout) ? 2 : 1)];
  RequireValid(row <= kMaxStoredRow, "the stored last axis of ", name, " must be at most ",
               kMaxStoredRow, ", not ", row);
}

// Where each group starts, and then where the last one ends. A card does not check the list, and
// would leave its operands.
Dims GroupBounds(const int64_t* list, const TensorLayout& layout, int64_t list_type,
                 int64_t total) {
  Dims bounds{0};
  for (int64_t group = 0; group < layout.shape[0]; ++group) {
    const int64_t entry = list[group * layout.strides[0]], start = bounds.back();
    const int64_t base = list_type == kSizes ? start : 0;
    RequireWithin("an entry of the group list", entry, start - base, total - base);
    bounds.push_back(base + entry);
  }
  return bounds;
}

// One group's product. The last two axes of each array are its matrices.
void Multiply(const Products& size, const float* lhs, const TensorLayout& lhs_layout,
              const float* rhs, const TensorLayout& rhs_layout, float* out) {
  const Dims& left = lhs_layout.strides;
  const int64_t* right = &rhs_layout.strides[rhs_layout.rank() - 2];
  Loops loops;
  loops.rows = {{size.m, {left[0], 0, size.n}}};
  loops.columns = {{size.n, {0, right[1], 1}}};
  loops.depth = {{size.k, {left[1], right[0], 0}}};
  Contraction(loops, Writes::kReplace).Run(lhs, rhs, out);
}

// out[rows of group g] = x[those rows] @ weight[g]. Rows in no group are left undefined.
void MultiplyGroupsOfRows(const Dims& bounds, const float* x, const TensorLayout& x_layout,
                          const float* weight, const TensorLayout& weight_layout, float* out) {
  const int64_t m = x_layout.shape[0], k = x_layout.shape[1], n = weight_layout.shape[2];
  ParallelFor(bounds.size() - 1, [&](size_t g) {
    Multiply({1, bounds[g + 1] - bounds[g], n, k, sizeof(float)},
             x + bounds[g] * x_layout.strides[0], x_layout, weight + g * weight_layout.strides[0],
             weight_layout, out + bounds[g] * n);
  });
  Poison(out + bounds.back() * n, (m - bounds.back()) * n * sizeof(float));
}

// out[g] = x[:, part g of the depth] @ weight[that part], which is 0 for an empty part.
void MultiplyGroupsOfDepth(const Dims& bounds, const float* x, const TensorLayout& x_layout,
                           const float* weight, const TensorLayout& weight_layout, float* out) {
  const int64_t m = x_layout.shape[0], n = weight_layout.shape[1];
  ParallelFor(bounds.size() - 1, [&](size_t g) {
    Multiply({1, m, n, bounds[g + 1] - bounds[g], sizeof(float)},
             x + bounds[g] * x_layout.strides[1], x_layout,
             weight + bounds[g] * weight_layout.strides[0], weight_layout, out + g * m * n);
  });
}

Operation GroupedMatmul(const aclTensor* x_handle, const aclTensor* weight_handle,
                        const aclTensor* list_handle, const aclTensor* out_handle,
                        int64_t group_type, int64_t list_type) {
  constexpr int kListsBeforeGroupList = 6;  // The bias, and the scales and offsets.
  Operation operation("aclnnGroupedMatmulV5");
  const aclTensor x = operation.Input("x", x_handle);
  const aclTensor weight = operation.Input("the weight", weight_handle);
  for (int i = 0; i < kListsBeforeGroupList; ++i) operation.Absent(/*is_output=*/false);
  const TensorLayout list = operation.Input("the group list", list_handle, {kInt64Type}).layout;
  const aclTensor out = operation.Output("the output", out_handle);
  operation.RequireFormatNd();

  const bool by_rows = group_type == kGroupsOfRows;
  RequireValid(list.rank() == 1, "the group list must have rank 1");
  RequireValid(x.layout.rank() == 2, "x must have rank 2");
  RequireValid(weight.layout.rank() == (by_rows ? 3 : 2), "the weight must have rank ",
               by_rows ? 3 : 2);
  const int64_t groups = list.shape[0], m = x.layout.shape[0], k = x.layout.shape[1];
  const int64_t n = weight.layout.shape.back();
  RequireWithin("the number of groups", groups, 1, kMaxGroups);
  for (const int64_t size : {m, n, k}) RequireWithin("a size", size, 1, INT32_MAX);
  CheckMatrix(operation, "x", x, {m, k}, x.type);
  CheckMatrix(operation, "the weight", weight, by_rows ? Dims{groups, k, n} : Dims{k, n}, x.type);
  CheckMatrix(operation, "the output", out, by_rows ? Dims{m, n} : Dims{groups, m, n}, x.type);
  CheckStoredRow("x", x.layout);
  CheckStoredRow("the weight", weight.layout);
  RequireValid(IsTransposedView(x.layout) != by_rows, "with groupType ", group_type, ", x must ",
               by_rows ? "not " : "", "be a transposed view");
  RequireValid(by_rows || !IsTransposedView(weight.layout),
               "with groupType 2, the weight must not be a transposed view");

  const FloatArray lhs = operation.Read(x_handle), rhs = operation.Read(weight_handle);
  const FloatArray result = operation.WriteRowMajor(out_handle);
  const int list_buffer = operation.Access(list_handle, /*is_output=*/false);
  const auto read_bounds = [=](const Operation::Buffers& at) {
    const auto* entries = reinterpret_cast<const int64_t*>(at[list_buffer]);
    return GroupBounds(entries, list, list_type, by_rows ? m : k);
  };
  operation.CountKernel([=](const Operation::Buffers& at) {
    const Dims bounds = read_bounds(at);
    int64_t in_use = 0;
    for (int64_t g = 0; g < groups; ++g) in_use += bounds[g] < bounds[g + 1];
    return GroupedKernel({{groups, m, n, k, ElementBytes(x.type)}, by_rows, bounds.back(), in_use});
  });
  operation.AddStep([=](const Operation::Buffers& at) {
    const auto multiply = by_rows ? MultiplyGroupsOfRows : MultiplyGroupsOfDepth;
    multiply(read_bounds(at), Operation::Address(at, lhs), lhs.layout, Operation::Address(at, rhs),
             rhs.layout, Operation::Address(at, result));
  });
  return operation;
}

}  // namespace

ASCEND_EXPORT aclnnStatus aclnnGroupedMatmulV5GetWorkspaceSize(
    const aclTensorList* x, const aclTensorList* weight, const aclTensorList* bias,
    const aclTensorList* scale, const aclTensorList* offset, const aclTensorList* antiquant_scale,
    const aclTensorList* antiquant_offset, const aclTensorList* per_token_scale,
    const aclTensor* group_list, const aclTensorList* activation_input,
    const aclTensorList* activation_scale, const aclTensorList* activation_offset,
    int64_t split_item, int64_t group_type, int64_t group_list_type, int64_t activation_type,
    aclIntArray* /*tuning*/, aclTensorList* out, aclTensorList* activation_out,
    aclTensorList* scale_out, uint64_t* workspace_size, aclOpExecutor** executor) {
  return Enter(kAclnn, __func__, [&] {
    RequireValid(!bias, "a bias is not simulated");
    RequireValid(!scale && !offset && !antiquant_scale && !antiquant_offset && !per_token_scale &&
                     !scale_out,
                 "quantisation is not simulated");
    RequireValid(!activation_input && !activation_scale && !activation_offset && !activation_out &&
                     activation_type == 0,
                 "activations are not supported");
    RequireValid(split_item == 2 || split_item == 3, "splitItem must be 2 or 3, for one result");
    RequireValid(group_type == kGroupsOfRows || group_type == kGroupsOfDepth,
                 "groupType must be 0 or 2");
    RequireWithin("the simulated groupListType", group_list_type, kRunningTotals, kSizes);
    CreateExecutor(GroupedMatmul(OnlyTensor("x", x), OnlyTensor("the weight", weight), group_list,
                                 OnlyTensor("the output", out), group_type, group_list_type),
                   workspace_size, executor);
  });
}

ASCEND_EXPORT aclnnStatus aclnnGroupedMatmulV5(void* workspace, uint64_t size,
                                               aclOpExecutor* executor, aclrtStream stream) {
  return Enter(kAclnn, __func__,
               [&] { Execute("aclnnGroupedMatmulV5", workspace, size, executor, stream); });
}

}  // namespace ascend_simulator
