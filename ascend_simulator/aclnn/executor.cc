#include "ascend_simulator/aclnn/executor.h"

#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "ascend_simulator/acl/handles.h"
#include "ascend_simulator/acl/stream.h"

namespace ascend_simulator {

struct aclOpExecutor : Descriptor {
  static constexpr const char* kKind = "executor";

  const Device* device;
  std::shared_ptr<const Operation> operation;
  // As in CANN, an executor neither copies nor owns its tensors.
  std::vector<std::weak_ptr<aclTensor>> tensors;
  bool repeatable = false;
};

namespace {

constexpr uintptr_t kTensorAlignment = 32;

bool IsDense(const TensorLayout& layout) { return layout.Elements() == layout.Extent(); }

// The memory of each parameter that the operation accesses, and last the workspace.
std::vector<Range> Ranges(const aclOpExecutor& executor, Range workspace) {
  const auto& parameters = executor.operation->parameters();
  std::vector<Range> ranges(parameters.size() + 1, {nullptr, 0});
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].handle) continue;
    const auto tensor = executor.tensors[i].lock();
    RequireValid(tensor != nullptr, parameters[i].name, " was destroyed before its executor");
    RequireValid(reinterpret_cast<uintptr_t>(tensor->data) % kTensorAlignment == 0,
                 parameters[i].name, " is not aligned to ", kTensorAlignment, " bytes");
    if (parameters[i].accessed) ranges[i] = tensor->Span();
  }
  ranges.back() = workspace;
  return ranges;
}

void CheckMemory(const Device& device, const Operation& operation,
                 const std::vector<Range>& ranges) {
  const auto& parameters = operation.parameters();
  RequireOnDevice(device, ranges.back(), "the workspace", ACLNN_ERR_PARAM_INVALID);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Operation::Parameter& parameter = parameters[i];
    RequireOnDevice(device, ranges[i], parameter.name, ACLNN_ERR_PARAM_INVALID);
    RequireValid(!ranges[i].Overlaps(ranges.back()), parameter.name, " overlaps the workspace");
    for (size_t j = 0; parameter.is_output && j < i; ++j) {
      // Views with gaps may interleave without touching.
      RequireValid(!ranges[i].Overlaps(ranges[j]) || !IsDense(parameter.tensor.layout) ||
                       !IsDense(parameters[j].tensor.layout),
                   parameter.name, " overlaps ", parameters[j].name);
    }
  }
}

void Rebind(aclOpExecutor* handle, bool is_output, size_t index, const aclTensor* tensor,
            void* address) {
  const auto executor = Handles<aclOpExecutor>::Get(handle);
  RequireValid(executor->repeatable, "the executor is not repeatable");
  size_t position = 0;
  for (const Operation::Parameter& parameter : executor->operation->parameters()) {
    if (parameter.is_output != is_output || position++ != index) continue;
    RequireValid(parameter.handle && parameter.handle == tensor, "that is not tensor ", index,
                 " of phase 1");
    Handles<aclTensor>::Get(tensor)->data = address;
    return;
  }
  Refuse(ACLNN_ERR_PARAM_INVALID, "there is no tensor ", index, " among ", position);
}

const aclTensor* Member(const aclTensorList* handle, size_t index) {
  const auto list = Handles<aclTensorList>::Get(handle);
  RequireValid(index < list->tensors.size(), "the list has no tensor ", index);
  return list->tensors[index];
}

}  // namespace

void CreateExecutor(Operation operation, uint64_t* workspace_size, aclOpExecutor** handle) {
  auto executor = std::make_shared<aclOpExecutor>();
  executor->device = &CurrentDevice();
  for (const Operation::Parameter& parameter : operation.parameters()) {
    executor->tensors.push_back(parameter.handle ? Handles<aclTensor>::Get(parameter.handle)
                                                 : nullptr);
  }
  Pointee(workspace_size, ACLNN_ERR_PARAM_NULLPTR) = operation.workspace_bytes();
  aclOpExecutor*& created = Pointee(handle, ACLNN_ERR_PARAM_NULLPTR);
  executor->operation = std::make_shared<Operation>(std::move(operation));
  created = Handles<aclOpExecutor>::Add(std::move(executor));
}

void Execute(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* handle,
             aclrtStream stream_handle) {
  const auto executor = Handles<aclOpExecutor>::Get(handle);
  if (!executor->repeatable) Handles<aclOpExecutor>::Remove(handle);
  const auto stream = Stream::InCurrentContext(stream_handle);
  const Device& device = stream->device;
  const std::shared_ptr<const Operation> operation = executor->operation;
  RequireValid(std::strcmp(operation->name(), name) == 0, "the executor is for ",
               operation->name());
  RequireValid(executor->device == &device, "the executor was made on another device");
  RequireValid(workspace_size >= operation->workspace_bytes(), "the workspace must have ",
               operation->workspace_bytes(), " bytes, not ", workspace_size);

  Require(!Strikes(InjectedFault::kOperatorLoad), ACLNN_ERR_INNER,
          "there is no memory for the operator's code (injected)");

  std::vector<Range> ranges = Ranges(*executor, {workspace, operation->workspace_bytes()});
  CheckMemory(device, *operation, ranges);
  const bool deferred = machine.checking;
  stream->Submit([&device, operation, deferred, ranges = std::move(ranges)] {
    if (deferred) CheckMemory(device, *operation, ranges);
    Operation::Buffers buffers(ranges.size());
    const auto& parameters = operation->parameters();
    for (size_t i = 0; i < ranges.size(); ++i) {
      Touch(ranges[i], i == parameters.size() || parameters[i].is_output, operation->name());
      buffers[i] = static_cast<char*>(const_cast<void*>(ranges[i].data));
    }
    Poison(buffers.back(), ranges.back().size);
    buffers.pop_back();
    operation->Run(std::move(buffers), device.recent_work);
  });
}

ASCEND_EXPORT aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* handle) {
  constexpr Library kWithInnerErrors{kAclnn.first_code, kAclnn.last_code, ACLNN_ERR_INNER};
  return Enter(kWithInnerErrors, __func__, [&] {
    const auto executor = Handles<aclOpExecutor>::Get(handle);
    Require(!Strikes(InjectedFault::kExecutorReuse), ACLNN_ERR_INNER,
            "unrepeatable executor (injected)");
    executor->repeatable = true;
  });
}

ASCEND_EXPORT aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return Enter(kAclnn, __func__, [&] { Handles<aclOpExecutor>::Remove(executor); });
}

ASCEND_EXPORT aclnnStatus aclSetInputTensorAddr(aclOpExecutor* executor, size_t index,
                                                aclTensor* tensor, void* address) {
  return Enter(kAclnn, __func__, [&] { Rebind(executor, false, index, tensor, address); });
}

ASCEND_EXPORT aclnnStatus aclSetOutputTensorAddr(aclOpExecutor* executor, size_t index,
                                                 aclTensor* tensor, void* address) {
  return Enter(kAclnn, __func__, [&] { Rebind(executor, true, index, tensor, address); });
}

ASCEND_EXPORT aclnnStatus aclSetDynamicInputTensorAddr(aclOpExecutor* executor, size_t index,
                                                       size_t index_in_list, aclTensorList* list,
                                                       void* address) {
  return Enter(kAclnn, __func__,
               [&] { Rebind(executor, false, index, Member(list, index_in_list), address); });
}

ASCEND_EXPORT aclnnStatus aclSetDynamicOutputTensorAddr(aclOpExecutor* executor, size_t index,
                                                        size_t index_in_list, aclTensorList* list,
                                                        void* address) {
  return Enter(kAclnn, __func__,
               [&] { Rebind(executor, true, index, Member(list, index_in_list), address); });
}

}  // namespace ascend_simulator
