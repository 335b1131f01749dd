#include "ascend_simulator/aclnn/attention_operation.h"

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "ascend_simulator/acl/control.h"
#include "ascend_simulator/aclnn/attention_tiles.h"

namespace ascend_simulator {
namespace {

// The limits that the operators' documents give for the 910B.
constexpr int64_t kMaxBatch = 2 << 20, kMaxHeads = 256, kMaxLength = 1 << 20;
constexpr int64_t kTriangleSide = 2048;
// Beyond these the library transposes or pads its operands.
constexpr int64_t kMaxPositionStride = 65535, kHeadSizeMultiple = 16;

enum SparseMode { kMaskWithinLimits, kMaskAlone, kCausal, kCausalFromTheEnd, kBandFromTheEnd };
constexpr int64_t kZeroMaskedRows = 2;

struct Arguments : AttentionVersion, AttentionInputs, AttentionOptions {};

// A row-major array of `shape`, seen as [batch, head, position, feature].
TensorLayout ByHead(const char* name, std::string_view layout, Dims shape, int64_t head_size) {
  RequireValid(shape.size() == layout.size(), name, " must have rank ", layout.size());
  std::string axes(layout);
  if (axes.back() == 'H') {
    RequireValid(head_size > 0 && shape[2] % head_size == 0, name,
                 " does not hold a whole number of heads");
    axes.replace(2, 1, "ND");
    shape = {shape[0], shape[1], shape[2] / head_size, head_size};
  }
  const TensorLayout stored = TensorLayout::RowMajor(shape);
  TensorLayout view;
  for (const char axis : std::string_view("BNSD")) {
    view.shape.push_back(stored.shape[axes.find(axis)]);
    view.strides.push_back(stored.strides[axes.find(axis)]);
  }
  return view;
}

Band CheckedBand(const Arguments& a, int64_t queries, int64_t keys) {
  if (!a.mask || a.sparse_mode == kMaskAlone) return {};  // Without a mask, the mode is ignored.
  const int64_t diagonal = a.sparse_mode >= kCausalFromTheEnd ? keys - queries : 0;
  if (a.sparse_mode == kCausal || a.sparse_mode == kCausalFromTheEnd) {
    return {-Band::kUnlimited, diagonal};
  }
  const auto limited = [](int64_t n) { return std::clamp(n, -Band::kUnlimited, Band::kUnlimited); };
  const Band band{diagonal - limited(a.tokens_before), diagonal + limited(a.tokens_after)};
  RequireValid(band.low <= band.high && band.low < keys && band.high > -queries,
               "preTokens and nextTokens leave no scores between them");
  return band;
}

// A card trusts its mask, and silently computes something else if it is not as the mode says.
void CheckTriangle(const ScoreArray& mask) {
  for (int64_t i = 0; i < kTriangleSide; ++i) {
    const uint8_t* row = static_cast<const uint8_t*>(mask.data) + mask.RowOffset(0, 0, i);
    uint8_t wrong = 0;
    for (int64_t j = 0; j <= i; ++j) wrong |= row[j * mask.strides[3]];
    for (int64_t j = i + 1; j < kTriangleSide; ++j) wrong |= row[j * mask.strides[3]] ^ 1;
    RequireValid(!wrong, "the mask must be 1 above its diagonal and 0 elsewhere");
  }
}

void CheckMaskCoversBand(const AttentionProblem& p) {
  const ScoreArray& mask = p.mask;
  for (int64_t batch = 0; batch < (mask.strides[0] ? p.batch : 1); ++batch) {
    for (int64_t head = 0; head < (mask.strides[1] ? p.heads : 1); ++head) {
      for (int64_t i = 0; i < p.queries; ++i) {
        const auto* row = static_cast<const uint8_t*>(mask.data) + mask.RowOffset(batch, head, i);
        bool shown = false;
        for (int64_t j = 0; j < p.band.FirstKey(i, p.keys); ++j) shown |= !row[j * mask.strides[3]];
        for (int64_t j = p.band.EndKey(i, p.keys); j < p.keys; ++j) {
          shown |= !row[j * mask.strides[3]];
        }
        RequireValid(!shown, "the mask shows a key outside preTokens and nextTokens");
      }
    }
  }
}

// Unless rows are whole blocks, a card's kernel counts the gap between them in bytes, in 16 bits.
// It checks nothing, and reads every row of a tile but the first from the wrong place.
void CheckRowsCanBeRead(const Operation::Parameter& scores) {
  const Dims& shape = scores.tensor.layout.shape;
  const int64_t rows = shape.end()[-2], bytes = shape.back() * ElementBytes(scores.tensor.type);
  RequireValid(rows == 1 || bytes <= UINT16_MAX || bytes % kBlockBytes == 0, scores.name,
               " would be misread: its rows of ", bytes, " bytes are over ", UINT16_MAX,
               " and no multiple of ", kBlockBytes);
}

// Checks a call's tensors, which its operation has declared, and stages them.
class AttentionCall {
 public:
  // Gives the array, once the addresses of a run are known.
  template <typename Array>
  using Late = std::function<Array(const Operation::Buffers&)>;

  AttentionCall(Operation& operation, const Arguments& arguments)
      : operation_(operation), a_(arguments) {
    Require(a_.layout, ACLNN_ERR_PARAM_NULLPTR, "the layout is null");
    layout_ = a_.layout;
    RequireValid(layout_ == "BSND" || layout_ == "BNSD" || layout_ == "BSH" || layout_ == "SBH",
                 "the layout must be BSND, BNSD, BSH or SBH, not ", layout_);
    RequireValid(!a_.drop_mask && a_.keep_probability == 1, "dropout is not simulated");
    RequireValid(!a_.padding_mask && !a_.prefix, "padding masks and prefixes are not simulated");
    RequireWithin("the simulated sparseMode", a_.sparse_mode, 0, kBandFromTheEnd);
    RequireValid(a_.bias || a_.bias_order == kAddThenScale, "without a bias, pseType must be 1");
    RequireWithin("innerPrecise", a_.inner_precise, 0, kZeroMaskedRows);
    RequireWithin("headNum", a_.heads, 1, kMaxHeads);
    ReadSizes();
    problem_.scale = a_.scale;
    problem_.scales_bias = a_.bias_order == kAddThenScale;
    problem_.band = CheckedBand(a_, problem_.queries, problem_.keys);
    problem_.zeroes_masked_rows = a_.inner_precise == kZeroMaskedRows;
  }

  Dims QueryShape() const { return {p().batch, p().heads, p().queries, p().head_size}; }
  Dims KeyShape() const { return {p().batch, p().key_heads, p().keys, p().head_size}; }
  Dims ValueShape() const { return {p().batch, p().key_heads, p().keys, p().value_size}; }
  Dims OutShape() const { return {p().batch, p().heads, p().queries, p().value_size}; }

  // An operand or result in the call's layout and type.
  Late<Heads> Stage(const aclTensor* handle, bool is_output, const Dims& shape) {
    return Stage(handle, is_output, shape, layout_, p().type, rearranges_);
  }

  Late<Heads> StageStatistic(const aclTensor* handle, bool is_output) {
    const Dims shape{p().batch, p().heads, p().queries, kStatisticCopies};
    return Stage(handle, is_output, shape, "BNSD", ACL_FLOAT, false);
  }

  Late<AttentionProblem> StageProblem(const AttentionResults& results, bool backward) {
    const auto query = Stage(a_.query, false, QueryShape()), key = Stage(a_.key, false, KeyShape());
    const auto value = Stage(a_.value, false, ValueShape());
    const auto out = Stage(results.out, !backward, OutShape());
    const auto maximum = StageStatistic(results.maximum, !backward);
    const auto sum = StageStatistic(results.sum, !backward);
    const auto bias = Bias(), mask = Mask();
    operation_.CountKernel(
        AttentionKernel({p().batch * p().heads, p().queries, p().keys, p().head_size, p().band,
                         ElementBytes(p().type), p().batch * p().key_heads, p().value_size,
                         machine.deterministic, a_.mask != nullptr},
                        backward));
    return [=, sizes = problem_, triangle = TakesTriangle()](const Operation::Buffers& at) {
      AttentionProblem problem = sizes;
      problem.query = query(at), problem.key = key(at), problem.value = value(at);
      problem.out = out(at), problem.maximum = maximum(at), problem.sum = sum(at);
      problem.bias = bias(at), problem.mask = mask(at);
      if (triangle) CheckTriangle(std::exchange(problem.mask, {}));
      if (problem.mask.data) CheckMaskCoversBand(problem);
      return problem;
    };
  }

 private:
  const AttentionProblem& p() const { return problem_; }
  bool TakesTriangle() const { return a_.mask && a_.sparse_mode >= kCausal; }

  void ReadSizes() {
    const auto last_size = [](const Dims& shape) { return shape.empty() ? 0 : shape.back(); };
    const aclTensor& query = operation_.Declared(a_.query).tensor;
    const Dims& keys = operation_.Declared(a_.key).tensor.layout.shape;
    const Dims& values = operation_.Declared(a_.value).tensor.layout.shape;
    const Dims& queries = query.layout.shape;
    const TensorLayout q = ByHead("the query", layout_, queries, last_size(queries) / a_.heads);
    const Dims k = ByHead("the key", layout_, keys, q.shape[3]).shape;
    RequireValid(q.shape[1] == a_.heads, "headNum must be the query's ", q.shape[1], " heads");
    RequireValid(k[1] > 0 && a_.heads % k[1] == 0, "the query's ", a_.heads,
                 " heads must be a multiple of the key's ", k[1]);
    const Dims v = ByHead("the value", layout_, values, last_size(values) / k[1]).shape;

    problem_.type = query.type;
    RequireWithin("the batch", problem_.batch = q.shape[0], 1, kMaxBatch);
    problem_.heads = a_.heads;
    problem_.key_heads = k[1];
    RequireWithin("the query's length", problem_.queries = q.shape[2], 1, kMaxLength);
    RequireWithin("the key's length", problem_.keys = k[2], 1, kMaxLength);
    RequireWithin("the head size", problem_.head_size = q.shape[3], 1, a_.max_head_size);
    RequireWithin("the value's head size", problem_.value_size = v[3], 1, q.shape[3]);
    RequireValid(q.strides[2] <= INT32_MAX, "positions this far apart are not simulated");
    rearranges_ = q.strides[2] > kMaxPositionStride || p().head_size % kHeadSizeMultiple != 0 ||
                  p().value_size % kHeadSizeMultiple != 0;
  }

  Late<Heads> Stage(const aclTensor* handle, bool is_output, const Dims& shape,
                    std::string_view layout, aclDataType type, bool rearranged) {
    const Operation::Parameter& parameter = operation_.Declared(handle);
    const aclTensor& tensor = parameter.tensor;
    const TensorLayout view = ByHead(parameter.name, layout, tensor.layout.shape, shape[3]);
    RequireValid(view.shape == shape, parameter.name, " must have batch, heads, length and size ",
                 ToString(shape), ", not ", ToString(view.shape));
    RequireValid(tensor.type == type, parameter.name, " must have data type ", type);
    if (rearranged || !tensor.layout.IsRowMajor()) operation_.CountConversion(tensor);
    const FloatArray array =
        is_output ? operation_.WriteRowMajor(handle) : operation_.ReadRowMajor(handle);
    return [=](const Operation::Buffers& at) {
      return Heads{Operation::Address(at, array), view.strides[0], view.strides[1],
                   view.strides[2]};
    };
  }

  Late<ScoreArray> Bias() {
    if (a_.bias) {
      RequireValid(operation_.Declared(a_.bias).tensor.type == p().type,
                   "the bias must have the query's type");
    }
    const auto [b, n, q, k] = std::array{p().batch, p().heads, p().queries, p().keys};
    return InPlace(a_.bias, {{b, n, q, k}, {1, n, q, k}, {b, n, 1, k}});
  }

  Late<ScoreArray> Mask() {
    if (TakesTriangle()) return InPlace(a_.mask, {{kTriangleSide, kTriangleSide}});
    const auto [b, n, q, k] = std::array{p().batch, p().heads, p().queries, p().keys};
    return InPlace(a_.mask, {{q, k}, {1, 1, q, k}, {b, 1, q, k}, {b, n, q, k}});
  }

  // These are as large as the scores, so they are read where they lie.
  Late<ScoreArray> InPlace(const aclTensor* handle, const std::vector<Dims>& shapes) {
    if (!handle) return [](const Operation::Buffers&) { return ScoreArray{}; };
    const Operation::Parameter& parameter = operation_.Declared(handle);
    const TensorLayout& layout = parameter.tensor.layout;
    std::string allowed;
    for (const Dims& shape : shapes) allowed += (allowed.empty() ? "" : " or ") + ToString(shape);
    RequireValid(std::count(shapes.begin(), shapes.end(), layout.shape), parameter.name,
                 " must have shape ", allowed, ", not ", ToString(layout.shape));
    CheckRowsCanBeRead(parameter);
    if (!layout.IsRowMajor()) operation_.CountConversion(parameter.tensor);
    std::array<int64_t, 4> strides{};
    for (int axis = 0; axis < layout.rank(); ++axis) {
      if (layout.shape[axis] > 1) strides[4 - layout.rank() + axis] = layout.strides[axis];
    }
    return [=, buffer = operation_.Access(handle, false)](const Operation::Buffers& at) {
      return ScoreArray{at[buffer], strides};
    };
  }

  Operation& operation_;
  const Arguments a_;
  std::string_view layout_;
  AttentionProblem problem_{};
  bool rearranges_ = false;
};

void DeclareBiasAndMasks(Operation& operation, const AttentionInputs& a) {
  operation.OptionalInput("the bias", a.bias);
  operation.Absent(/*is_output=*/false);  // The dropout mask.
  operation.Absent(/*is_output=*/false);  // The padding mask.
  operation.OptionalInput("the mask", a.mask, {kBoolType, kUint8Type});
}

}  // namespace

Operation ForwardAttention(const AttentionVersion& version, const AttentionInputs& inputs,
                           const AttentionOptions& options, const AttentionResults& results) {
  Operation operation(version.name);
  operation.Input("the query", inputs.query);
  operation.Input("the key", inputs.key);
  operation.Input("the value", inputs.value);
  DeclareBiasAndMasks(operation, inputs);
  operation.Output("the softmax's maximum", results.maximum);
  operation.Output("the softmax's sum", results.sum);
  operation.UnusedOutput("softmaxOut", results.softmax);
  operation.Output("the output", results.out);
  operation.RequireFormatNd();

  AttentionCall call(operation, {version, inputs, options});
  const auto problem = call.StageProblem(results, /*backward=*/false);
  operation.AddStep([=](const Operation::Buffers& at) { Attend(problem(at)); });
  return operation;
}

Operation BackwardAttention(const AttentionVersion& version, const AttentionInputs& inputs,
                            const AttentionOptions& options, const AttentionResults& results,
                            const AttentionGradientTensors& gradients) {
  Operation operation(version.name);
  operation.Input("the query", inputs.query);
  operation.Input("the key", inputs.key);
  operation.Input("the value", inputs.value);
  operation.Input("the output's gradient", gradients.out);
  DeclareBiasAndMasks(operation, inputs);
  operation.Input("the softmax's maximum", results.maximum);
  operation.Input("the softmax's sum", results.sum);
  operation.OptionalInput("softmaxIn", results.softmax);
  operation.Input("the output", results.out);
  // A card adds up the gradients in float32, in its workspace.
  for (const aclTensor& gradient : {operation.Output("the query's gradient", gradients.query),
                                    operation.Output("the key's gradient", gradients.key),
                                    operation.Output("the value's gradient", gradients.value)}) {
    operation.CountWorkspace(gradient.layout.Elements() * sizeof(float));
  }
  operation.UnusedOutput("the bias's gradient", gradients.bias);
  operation.RequireFormatNd();

  // The gradient's tiling adds a band's limits in 32 bits, and then no longer takes it for a band.
  const bool is_band = inputs.mask && options.sparse_mode == kBandFromTheEnd;
  RequireValid(!is_band || 1.0 * options.tokens_before + options.tokens_after <= INT32_MAX,
               "the sum of preTokens and nextTokens overflows 32 bits");

  AttentionCall call(operation, {version, inputs, options});
  const auto problem = call.StageProblem(results, /*backward=*/true);
  const auto of_out = call.Stage(gradients.out, false, call.OutShape());
  const auto of_query = call.Stage(gradients.query, true, call.QueryShape());
  const auto of_key = call.Stage(gradients.key, true, call.KeyShape());
  const auto of_value = call.Stage(gradients.value, true, call.ValueShape());
  operation.AddStep([=](const Operation::Buffers& at) {
    AttendBackward(problem(at), {of_out(at), of_query(at), of_key(at), of_value(at)});
  });
  return operation;
}

}  // namespace ascend_simulator
