// aclnnConvolution and aclnnConvolutionBackward. The output and both gradients are one loop nest
// over input, weight and output; they differ in which of the three is written.

#include <initializer_list>
#include <optional>
#include <utility>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/aclnn/executor.h"

namespace ascend_simulator {
namespace {

// The limits that the operators' documents give for the 910B.
constexpr int64_t kMaxGroups = 65535, kMaxSize = 1000000, kMaxPadding = 255, kMaxDilation = 255;
constexpr int64_t kMaxBackwardKernel = 255, kMax3dKernel = 511, kMax3dStride = 63;

constexpr int kInput = 0, kWeight = 1, kOutput = 2;
constexpr int kFirstSpatialAxis = 2;

struct Window {
  Dims stride, dilation;  // Of the spatial axes.
  Padding padding;        // Of all the input's axes.
  int64_t groups;
};

Dims SpatialValues(const char* what, const aclIntArray* array, int spatial_rank) {
  const Dims values = Handles<aclIntArray>::Get(array)->values;
  RequireValid(static_cast<int>(values.size()) == spatial_rank, what, " must have ", spatial_rank,
               " values, not ", values.size());
  return values;
}

// Two values for each axis pad its two sides.
Padding InputPadding(const aclIntArray* array, int spatial_rank, bool backward) {
  const Dims values = Handles<aclIntArray>::Get(array)->values;
  const bool may_differ = spatial_rank == 2 || (spatial_rank == 1 && !backward);
  const int per_axis = may_differ && static_cast<int>(values.size()) == 2 * spatial_rank ? 2 : 1;
  RequireValid(static_cast<int>(values.size()) == per_axis * spatial_rank, "the padding has ",
               values.size(), " values for ", spatial_rank, " axes");
  Padding padding{Dims(kFirstSpatialAxis), Dims(kFirstSpatialAxis)};
  for (int axis = 0; axis < spatial_rank; ++axis) {
    padding.low.push_back(values[per_axis * axis]);
    padding.high.push_back(values[per_axis * axis + per_axis - 1]);
  }
  return padding;
}

void CheckTensors(Operation& operation, const aclTensor& input,
                  std::initializer_list<const aclTensor*> tensors) {
  const int rank = input.layout.rank();
  RequireWithin("the rank", rank, 3, 5);
  const aclFormat formats[] = {ACL_FORMAT_NCL, ACL_FORMAT_NCHW, ACL_FORMAT_NCDHW};
  for (const aclTensor* tensor : tensors) {
    RequireValid(tensor->layout.rank() == rank, "the tensors differ in rank");
    RequireValid(tensor->format == formats[rank - 3], "the format must be NCL, NCHW or NCDHW");
    for (const int64_t size : tensor->layout.shape) RequireWithin("a size", size, 1, kMaxSize);
    if (!tensor->layout.IsRowMajor()) operation.CountConversion(*tensor);
  }
}

Window CheckedWindow(const Dims& input, const Dims& weight, const Dims& output,
                     const aclIntArray* stride, const aclIntArray* padding,
                     const aclIntArray* dilation, bool transposed, int64_t groups, bool backward) {
  RequireValid(!transposed, "transposed convolution is not simulated");
  const int spatial_rank = static_cast<int>(input.size()) - kFirstSpatialAxis;
  const Window window{SpatialValues("the stride", stride, spatial_rank),
                      SpatialValues("the dilation", dilation, spatial_rank),
                      InputPadding(padding, spatial_rank, backward), groups};
  RequireWithin("groups", groups, 1, kMaxGroups);
  RequireValid(weight[1] * groups == input[1] && weight[0] % groups == 0, groups,
               " groups do not fit ", input[1], " channels and a weight of ", ToString(weight));

  Dims expected{input[0], weight[0]};
  for (int i = 0; i < spatial_rank; ++i) {
    const int axis = kFirstSpatialAxis + i;
    const bool is_depth = spatial_rank == 3 && i == 0, limited = spatial_rank == 3 && i > 0;
    const int64_t largest_kernel = backward && !is_depth ? kMaxBackwardKernel
                                   : limited             ? kMax3dKernel
                                                         : kMaxSize;
    RequireWithin("a kernel size", weight[axis], 1, largest_kernel);
    RequireWithin("a stride", window.stride[i], 1, limited ? kMax3dStride : INT32_MAX);
    RequireWithin("a dilation", window.dilation[i], 1, kMaxDilation);
    int64_t padded = input[axis];
    for (const int64_t side : {window.padding.low[axis], window.padding.high[axis]}) {
      RequireWithin("a padding", side, 0, is_depth ? kMaxSize : kMaxPadding);
      padded += side;
    }
    const int64_t reach = (weight[axis] - 1) * window.dilation[i] + 1;
    RequireValid(reach <= padded, "a window of ", reach, " exceeds the padded input of ", padded);
    expected.push_back((padded - reach) / window.stride[i] + 1);
  }
  RequireValid(output == expected, "the output must have shape ", ToString(expected), ", not ",
               ToString(output));
  return window;
}

// The nest's loops, with the strides of {padded input, weight, output}.
struct Nest {
  Nest(const Window& window, const TensorLayout& x, const TensorLayout& w, const TensorLayout& y) {
    const int64_t inputs = w.shape[1], outputs = w.shape[0] / window.groups;
    groups = {
        {window.groups, {inputs * x.strides[1], outputs * w.strides[0], outputs * y.strides[1]}}};
    filters = {{outputs, {0, w.strides[0], y.strides[1]}}};
    places = {{y.shape[0], {x.strides[0], 0, y.strides[0]}}};
    taps = {{inputs, {x.strides[1], w.strides[1], 0}}};
    for (int axis = kFirstSpatialAxis; axis < x.rank(); ++axis) {
      const int i = axis - kFirstSpatialAxis;
      const int64_t step = y.shape[axis] > 1 ? window.stride[i] * x.strides[axis] : 0;
      places.push_back({y.shape[axis], {step, 0, y.strides[axis]}});
      taps.push_back({w.shape[axis], {window.dilation[i] * x.strides[axis], w.strides[axis], 0}});
    }
  }

  Axes groups, filters, places, taps;
};

// `loops`, in which the arrays `lhs`, `rhs` and `out` of the nest take those roles.
Loops WithRoles(Loops loops, int lhs, int rhs, int out) {
  for (Axes* axes : {&loops.batch, &loops.rows, &loops.columns, &loops.depth}) {
    for (Axis& axis : *axes) {
      axis.strides = {axis.strides[lhs], axis.strides[rhs], axis.strides[out]};
    }
  }
  return loops;
}

// Each output adds its share to every input under its window.
void ScatterInputGradient(Operation& operation, const Window& window, const FloatArray& dy,
                          const FloatArray& w, const FloatArray& padded_dx) {
  const Nest nest(window, padded_dx.layout, w.layout, dy.layout);
  operation.Fill(padded_dx, 0);
  operation.Contract(
      WithRoles({nest.groups, nest.places, nest.taps, nest.filters}, kOutput, kWeight, kInput),
      Writes::kAddOverlapping, dy, w, padded_dx);
}

// Without a stride, the input's gradient is itself a convolution of the output's, which is faster
// than scattering unless most of it would run over padding.
std::optional<Window> ReverseWindow(Window window, const TensorLayout& x, const TensorLayout& w,
                                    const TensorLayout& y) {
  if (x.Elements() / x.shape[1] > 2 * (y.Elements() / y.shape[1])) return std::nullopt;
  for (int axis = kFirstSpatialAxis; axis < x.rank(); ++axis) {
    const int i = axis - kFirstSpatialAxis;
    for (int64_t* side : {&window.padding.low[axis], &window.padding.high[axis]}) {
      *side = (w.shape[axis] - 1) * window.dilation[i] - *side;
      if (*side < 0 || window.stride[i] > 1) return std::nullopt;
    }
  }
  return window;
}

// Convolves with the weight mirrored, and its inputs and outputs swapped within each group.
void GatherInputGradient(Operation& operation, const Window& reverse, const FloatArray& padded_dy,
                         FloatArray w, const FloatArray& dx) {
  const int64_t inputs = w.layout.shape[1], outputs = w.layout.shape[0] / reverse.groups;
  const int64_t group_stride = outputs * w.layout.strides[0];
  w.layout = w.layout.Transposed(0, 1);
  w.layout.shape[0] = inputs * reverse.groups;
  w.layout.shape[1] = outputs;
  for (int axis = kFirstSpatialAxis; axis < w.layout.rank(); ++axis) {
    w.byte_offset += (w.layout.shape[axis] - 1) * w.layout.strides[axis] * sizeof(float);
    w.layout.strides[axis] *= -1;
  }
  Nest nest(reverse, padded_dy.layout, w.layout, dx.layout);
  nest.groups[0].strides[kWeight] = group_stride;
  operation.Contract({nest.groups, nest.places, nest.filters, nest.taps}, Writes::kReplace,
                     padded_dy, w, dx);
}

// The cube works in a format of its own, so a card converts all three tensors. For the input's
// gradient it visits every input, even those that a stride skips.
void CountWork(Operation& operation, int computed, int64_t groups, const aclTensor& x,
               const aclTensor& w, const aclTensor& y) {
  const TensorLayout& visited = computed == kInput ? x.layout : y.layout;
  const Dims& weight = w.layout.shape;
  const ConvolutionSizes sizes{groups,
                               weight[1],
                               weight[0] / groups,
                               w.layout.Elements() / (weight[0] * weight[1]),
                               visited.Elements() / visited.shape[1],
                               ElementBytes(x.type)};
  operation.CountKernel(ConvolutionKernel(sizes, computed == kWeight));
  operation.CountConversion(x);
  operation.CountConversion(w, ConvertedBy::kFilterKernel);
  operation.CountConversion(y);
}

aclTensor Gradient(Operation& operation, const char* name, const aclTensor* handle,
                   const aclTensor& of) {
  const aclTensor gradient = operation.Output(name, handle);
  RequireValid(gradient.layout.shape == of.layout.shape && gradient.format == of.format, name,
               " must have the shape and format of what it is the gradient of");
  RequireValid(gradient.layout.IsRowMajor(), name, " must be contiguous");
  return gradient;
}

}  // namespace

ASCEND_EXPORT aclnnStatus aclnnConvolutionGetWorkspaceSize(
    const aclTensor* input, const aclTensor* weight, const aclTensor* bias,
    const aclIntArray* stride, const aclIntArray* padding, const aclIntArray* dilation,
    bool transposed, const aclIntArray* /*output_padding*/, int64_t groups, aclTensor* output,
    int8_t cube_math_type, uint64_t* workspace_size, aclOpExecutor** executor) {
  return Enter(kAclnn, __func__, [&] {
    Operation operation("aclnnConvolution", cube_math_type);
    const aclTensor x = operation.Input("the input", input);
    const aclTensor w = operation.Input("the weight", weight);
    const aclTensor b = bias ? operation.Input("the bias", bias) : aclTensor{};
    const aclTensor y = operation.Output("the output", output);
    CheckTensors(operation, x, {&x, &w, &y});
    const Window window = CheckedWindow(x.layout.shape, w.layout.shape, y.layout.shape, stride,
                                        padding, dilation, transposed, groups, false);
    CountWork(operation, kOutput, groups, x, w, y);

    const FloatArray lhs = operation.Read(input, window.padding), rhs = operation.Read(weight);
    const FloatArray out = operation.Write(output);
    if (bias) {
      RequireValid(b.layout.shape == Dims{w.layout.shape[0]} && b.type == x.type,
                   "the bias must have the input's type, and one element for each output channel");
      TensorLayout per_channel{y.layout.shape, Dims(y.layout.rank(), 0)};
      per_channel.strides[1] = b.layout.strides[0];
      operation.Assign(out, bias, per_channel);
    }
    const Nest nest(window, lhs.layout, rhs.layout, out.layout);
    operation.Contract({nest.groups, nest.places, nest.filters, nest.taps},
                       bias ? Writes::kAdd : Writes::kReplace, lhs, rhs, out);
    CreateExecutor(std::move(operation), workspace_size, executor);
  });
}

ASCEND_EXPORT aclnnStatus aclnnConvolutionBackwardGetWorkspaceSize(
    const aclTensor* grad_output, const aclTensor* input, const aclTensor* weight,
    const aclIntArray* /*bias_sizes*/, const aclIntArray* stride, const aclIntArray* padding,
    const aclIntArray* dilation, bool transposed, const aclIntArray* output_padding, int groups,
    const aclBoolArray* output_mask, int8_t cube_math_type, aclTensor* grad_input,
    aclTensor* grad_weight, aclTensor* /*grad_bias*/, uint64_t* workspace_size,
    aclOpExecutor** executor) {
  return Enter(kAclnn, __func__, [&] {
    Operation operation("aclnnConvolutionBackward", cube_math_type);
    const aclTensor y = operation.Input("the output's gradient", grad_output);
    const aclTensor x = operation.Input("the input", input);
    const aclTensor w = operation.Input("the weight", weight);
    CheckTensors(operation, x, {&x, &w, &y});
    const Window window = CheckedWindow(x.layout.shape, w.layout.shape, y.layout.shape, stride,
                                        padding, dilation, transposed, groups, true);
    const int spatial_rank = x.layout.rank() - kFirstSpatialAxis;
    for (const int64_t value : SpatialValues("the output padding", output_padding, spatial_rank)) {
      RequireWithin("an output padding", value, 0, 0);
    }
    const std::vector<bool> wanted = Handles<aclBoolArray>::Get(output_mask)->values;
    RequireValid(wanted.size() == 3, "the output mask must have 3 values");
    RequireValid(!wanted[2], "the bias's gradient is not simulated");

    if (wanted[kInput]) {
      RequireValid(Gradient(operation, "the input's gradient", grad_input, x).type == x.type,
                   "the input's gradient must have the input's type");
      CountWork(operation, kInput, groups, x, w, y);
      const auto reverse = ReverseWindow(window, x.layout, w.layout, y.layout);
      const FloatArray dy = operation.Read(grad_output, reverse ? reverse->padding : Padding{});
      const FloatArray filter = operation.Read(weight);
      if (reverse) {
        GatherInputGradient(operation, *reverse, dy, filter, operation.Write(grad_input));
      } else {
        ScatterInputGradient(operation, window, dy, filter,
                             operation.Write(grad_input, window.padding));
      }
    } else {
      operation.Absent(/*is_output=*/true);
    }
    if (wanted[kWeight]) {
      Gradient(operation, "the weight's gradient", grad_weight, w);
      CountWork(operation, kWeight, groups, x, w, y);
      const FloatArray lhs = operation.Read(input, window.padding),
                       dw = operation.Write(grad_weight);
      const FloatArray dy = operation.Read(grad_output);
      const Nest nest(window, lhs.layout, dw.layout, dy.layout);
      operation.Contract(
          WithRoles({nest.groups, nest.taps, nest.filters, nest.places}, kInput, kOutput, kWeight),
          Writes::kReplace, lhs, dy, dw);
    }
    CreateExecutor(std::move(operation), workspace_size, executor);
  });
}

ASCEND_EXPORT aclnnStatus aclnnConvolution(void* workspace, uint64_t size, aclOpExecutor* executor,
                                           aclrtStream stream) {
  return Enter(kAclnn, __func__,
               [&] { Execute("aclnnConvolution", workspace, size, executor, stream); });
}

ASCEND_EXPORT aclnnStatus aclnnConvolutionBackward(void* workspace, uint64_t size,
                                                   aclOpExecutor* executor, aclrtStream stream) {
  return Enter(kAclnn, __func__,
               [&] { Execute("aclnnConvolutionBackward", workspace, size, executor, stream); });
}

}  // namespace ascend_simulator
