#include "pjrt_plugin/runtime/library_call.h"

#include <string>
#include <tuple>
#include <utility>

#include "pjrt_plugin/runtime/descriptors.h"
#include "pjrt_plugin/runtime/process.h"

namespace npu {
namespace {

// An operator of the symbol table.
struct Entry {
  using Planner = aclnnStatus (*)(const Operator&, Descriptors&, const Descriptors::Locate&,
                                  uint64_t* workspace_size, aclOpExecutor**);

  const char* feature;
  size_t parameter_count;
  Planner plan;
  decltype(cann.aclnnMatmul) launch;  // Null if CANN lacks the operator.
};

template <typename Parameter>
Parameter Convert(const Operator& op, size_t index, Descriptors& descriptors,
                  const Descriptors::Locate& locate) {
  try {
    return descriptors.Convert<Parameter>(op.arguments[index], locate);
  } catch (const std::bad_variant_access&) {
    throw Error(Code::kInternal, "Argument " + std::to_string(index) + " of aclnn" + op.name +
                                     " has the wrong type");
  }
}

template <auto kFirstPhase, typename... Parameters>
Entry MakeEntry(const char* feature, decltype(Entry::launch) launch) {
  const auto plan = [](const Operator& op, Descriptors& descriptors,
                       const Descriptors::Locate& locate, uint64_t* size,
                       aclOpExecutor** executor) {
    size_t index = 0;
    const auto next = [&] { return index++; };
    // Braces make the conversions run in order.
    const std::tuple arguments{Convert<Parameters>(op, next(), descriptors, locate)..., size,
                               executor};
    return std::apply(cann.*kFirstPhase, arguments);
  };
  return {feature, sizeof...(Parameters), plan, cann.*kFirstPhase ? launch : nullptr};
}

Entry FindEntry(const std::string& wanted) {
#define CANN_SYMBOL(...)
#define CANN_OPTIONAL(...)
#define CANN_OPERATOR(feature, name, ...)                                           \
  if (wanted == #name)                                                              \
    return MakeEntry<&CannApi::aclnn##name##GetWorkspaceSize, __VA_ARGS__>(feature, \
                                                                           cann.aclnn##name);
#include "pjrt_plugin/cann/symbols.h"
  throw Error(Code::kInternal, "The runtime knows no operator aclnn" + wanted);
}

}  // namespace

// The outcome of an operator's first phase, with the descriptors that its executor points to.
class LibraryCall::Plan {
 public:
  Plan(const Operator& op, const Descriptors::Locate& locate)
      : name_("aclnn" + op.name), entry_(FindEntry(op.name)) {
    const aclnnStatus status = entry_.plan(op, descriptors_, locate, &workspace_size_, &executor_);
    if (status != 0) ThrowCannError(status, (name_ + "GetWorkspaceSize").c_str());
  }

  ~Plan() {
    if (executor_ != nullptr && process::MayCallCann()) cann.aclDestroyAclOpExecutor(executor_);
  }

  bool Keep() {
    is_kept_ = cann.aclSetAclOpExecutorRepeatable(executor_) == 0;
    if (!is_kept_) cann.aclGetRecentErrMsg();  // Clears the refusal's message.
    return is_kept_;
  }

  size_t workspace_size() const { return workspace_size_; }

  void Rebind(const Frame& frame) { descriptors_.Rebind(executor_, frame); }

  // The second phase, which also destroys an executor that is not kept.
  void Launch(const Frame& frame, aclrtStream stream) {
    if (workspace_size_ > frame.workspace_size) {
      throw Error(Code::kInternal, name_ + " wants more workspace than when it was first planned");
    }
    void* workspace = workspace_size_ == 0 ? nullptr : frame.bases[kWorkspaceSlot];
    aclOpExecutor* executor = is_kept_ ? executor_ : std::exchange(executor_, nullptr);
    CheckCann(entry_.launch(workspace, workspace_size_, executor, stream), name_.c_str());
  }

 private:
  const std::string name_;
  const Entry entry_;
  Descriptors descriptors_;
  aclOpExecutor* executor_ = nullptr;
  uint64_t workspace_size_ = 0;
  bool is_kept_ = false;
};

void LibraryCall::CheckAvailable(const Operator& op) {
  const Entry entry = FindEntry(op.name);
  if (entry.launch == nullptr) {
    throw Error(Code::kFailedPrecondition,
                "This CANN has no aclnn" + op.name +
                    ". To do without it, set JAX_NPU_DISABLE=" + entry.feature);
  }
  if (op.arguments.size() != entry.parameter_count) {
    throw Error(Code::kInternal, "aclnn" + op.name + " takes " +
                                     std::to_string(entry.parameter_count) + " arguments");
  }
}

// Planning reads no memory, so each slot gets a made-up address, far from the others.
size_t LibraryCall::WorkspaceSize(const Operator& op) {
  const auto made_up = [](const Address& address) {
    return reinterpret_cast<char*>(((address.slot + 1) << 44) + address.offset);
  };
  return Plan(op, made_up).workspace_size();
}

void LibraryCall::Run(const Operator& op, const Frame& frame, aclrtStream stream) {
  if (kept_ != nullptr) {
    kept_->Rebind(frame);
    return kept_->Launch(frame, stream);
  }
  const auto plan =
      std::make_shared<Plan>(op, [&](const Address& address) { return address.In(frame); });
  reuse_refused_ = reuse_refused_ || !plan->Keep();
  plan->Launch(frame, stream);
  if (!reuse_refused_) kept_ = plan;
  has_run_ = true;
}

}  // namespace npu
