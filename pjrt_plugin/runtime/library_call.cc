#include "pjrt_plugin/runtime/library_call.h"

#include <string>
#include <utility>
#include <vector>

#include "pjrt_plugin/runtime/process.h"

namespace npu {
namespace {

aclDataType DataType(const ElementType& element) {
  if (element.name == "float32") return ACL_FLOAT;
  if (element.name == "float16") return ACL_FLOAT16;
  if (element.name == "bfloat16") return ACL_BF16;
  throw Error(Code::kInvalidArgument, "aclnn cannot multiply " + std::string(element.name));
}

aclFormat ChannelsFirst(const Tensor& tensor) {
  const size_t rank = tensor.shape.size();
  return rank == 3 ? ACL_FORMAT_NCL : rank == 4 ? ACL_FORMAT_NCHW : ACL_FORMAT_NCDHW;
}

// Mode 1 lets float32 run as HF32 and, unlike mode 3, is valid for every type.
int8_t CubeMathType(bool allow_hf32) { return allow_hf32 ? 1 : 0; }

// A view's storage is described as flat, up to its last element.
std::vector<int64_t> StorageShape(const Tensor& tensor, aclFormat format) {
  int64_t span = 1;
  bool dense = tensor.offset == 0;
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    dense = dense && (tensor.shape[axis] == 1 || tensor.strides[axis] == span);
    span += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  if (dense && format != ACL_FORMAT_ND) return tensor.shape;
  return {tensor.offset + span};
}

}  // namespace

// The outcome of an operator's first phase, with the descriptors that its executor points to.
class LibraryCall::Plan {
 public:
  Plan(const Operator& op, const Bases& bases) : bases_(&bases) {
    std::visit([this](const auto& chosen) { Prepare(chosen); }, op);
    bases_ = nullptr;
  }

  ~Plan() {
    if (is_kept_ && !process::forked) cann.aclDestroyAclOpExecutor(executor_);
  }

  bool Keep() {
    is_kept_ = cann.aclSetAclOpExecutorRepeatable(executor_) == 0;
    if (!is_kept_) cann.aclGetRecentErrMsg();  // Clears the refusal's message.
    return is_kept_;
  }

  void Rebind(const Bases& bases) {
    for (Binding& binding : bindings_) {
      char* const data = binding.address.In(bases);
      if (data == binding.data) continue;
      if (binding.is_output) {
        CANN_CALL(aclSetOutputTensorAddr, executor_, binding.position, binding.tensor, data);
      } else {
        CANN_CALL(aclSetInputTensorAddr, executor_, binding.position, binding.tensor, data);
      }
      binding.data = data;
    }
  }

  // The second phase, which also destroys an executor that is not kept.
  void Launch(Device& device) {
    void* workspace = device.Workspace(workspace_size_);
    CheckCann(launch_(workspace, workspace_size_, executor_, device.context.stream()), name_);
  }

 private:
  struct Binding {
    Address address;
    char* data;
    aclTensor* tensor;
    bool is_output;
    size_t position;  // Among the operator's inputs, or among its outputs.
  };

#define PLAN_OPERATOR(name, ...) \
  name_ = #name;                 \
  launch_ = cann.name;           \
  CANN_CALL(name##GetWorkspaceSize, __VA_ARGS__, &workspace_size_, &executor_)

  void Prepare(const Matmul& op) {
    const int8_t math = CubeMathType(op.allow_hf32);
    aclTensor* out = Output(0, op.out);
    if (op.bias) {
      PLAN_OPERATOR(aclnnAddmm, Input(0, *op.bias), Input(1, op.lhs), Input(2, op.rhs), One(),
                    One(), out, math);
    } else if (op.out.shape.size() == 3) {
      PLAN_OPERATOR(aclnnBatchMatMul, Input(0, op.lhs), Input(1, op.rhs), out, math);
    } else {
      PLAN_OPERATOR(aclnnMatmul, Input(0, op.lhs), Input(1, op.rhs), out, math);
    }
  }

  void Prepare(const Convolution& op) {
    const int8_t math = CubeMathType(op.allow_hf32);
    const aclFormat format = ChannelsFirst(op.input);
    const aclIntArray* stride = Integers(op.stride);
    const aclIntArray* padding = Integers(op.padding);
    const aclIntArray* dilation = Integers(op.dilation);
    const aclIntArray* output_padding = Integers(std::vector<int64_t>(op.stride.size(), 0));
    if (op.computes == Convolution::kOutput) {
      PLAN_OPERATOR(aclnnConvolution, Input(0, op.input, format), Input(1, op.weight, format),
                    op.bias ? Input(2, *op.bias) : nullptr, stride, padding, dilation, false,
                    output_padding, op.groups, Output(0, op.output, format), math);
      return;
    }
    // The operator wants both primal tensors, but of the one it differentiates only the shape.
    const bool wanted[3] = {op.computes == Convolution::kInput, op.computes == Convolution::kWeight,
                            false};
    PLAN_OPERATOR(aclnnConvolutionBackward, Input(0, op.output, format), Input(1, op.input, format),
                  Input(2, op.weight, format), Integers({op.weight.shape.at(0)}), stride, padding,
                  dilation, false, output_padding, static_cast<int>(op.groups),
                  Own(cann.aclCreateBoolArray(wanted, 3), cann.aclDestroyBoolArray), math,
                  wanted[0] ? Output(0, op.input, format) : nullptr,
                  wanted[1] ? Output(1, op.weight, format) : nullptr, nullptr);
  }

#undef PLAN_OPERATOR

  aclTensor* Input(size_t position, const Tensor& tensor, aclFormat format = ACL_FORMAT_ND) {
    return Bind(tensor, format, false, position);
  }

  aclTensor* Output(size_t position, const Tensor& tensor, aclFormat format = ACL_FORMAT_ND) {
    return Bind(tensor, format, true, position);
  }

  aclTensor* Bind(const Tensor& tensor, aclFormat format, bool is_output, size_t position) {
    const std::vector<int64_t> storage = StorageShape(tensor, format);
    char* const data = tensor.address.In(*bases_);
    aclTensor* created =
        Own(cann.aclCreateTensor(tensor.shape.data(), tensor.shape.size(),
                                 DataType(*tensor.element), tensor.strides.data(), tensor.offset,
                                 format, storage.data(), storage.size(), data),
            cann.aclDestroyTensor);
    bindings_.push_back({tensor.address, data, created, is_output, position});
    return created;
  }

  const aclIntArray* Integers(const std::vector<int64_t>& values) {
    return Own(cann.aclCreateIntArray(values.data(), values.size()), cann.aclDestroyIntArray);
  }

  const aclScalar* One() {
    float one = 1;
    return Own(cann.aclCreateScalar(&one, ACL_FLOAT), cann.aclDestroyScalar);
  }

  template <typename Descriptor>
  Descriptor* Own(Descriptor* descriptor, aclnnStatus (*destroy)(const Descriptor*)) {
    if (descriptor == nullptr)
      throw Error(Code::kInternal, "aclnn refused an operand's descriptor");
    descriptors_.emplace_back(descriptor, [destroy](const Descriptor* owned) {
      if (!process::forked) destroy(owned);
    });
    return descriptor;
  }

  const Bases* bases_;  // Only while planning.
  std::vector<std::shared_ptr<void>> descriptors_;
  std::vector<Binding> bindings_;
  const char* name_ = nullptr;
  decltype(cann.aclnnMatmul) launch_ = nullptr;
  aclOpExecutor* executor_ = nullptr;
  uint64_t workspace_size_ = 0;
  bool is_kept_ = false;
};

void LibraryCall::Run(const Operator& op, Device& device, const Bases& bases) {
  if (kept_ != nullptr) {
    kept_->Rebind(bases);
    return kept_->Launch(device);
  }
  const auto plan = std::make_shared<Plan>(op, bases);
  reuse_refused_ = reuse_refused_ || !plan->Keep();
  if (!reuse_refused_) kept_ = plan;
  plan->Launch(device);
}

}  // namespace npu
