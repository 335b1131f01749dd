// What phase 1 of an aclnn call prepares: contractions in float32, between the conversions that
// bring each tensor into host memory and back when it cannot be used where it lies.

#ifndef ASCEND_SIMULATOR_ACLNN_OPERATION_H_
#define ASCEND_SIMULATOR_ACLNN_OPERATION_H_

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "ascend_simulator/aclnn/contraction.h"
#include "ascend_simulator/aclnn/tensor.h"
#include "ascend_simulator/aclnn/time_model.h"
#include "ascend_simulator/core/recent_work.h"

namespace ascend_simulator {

// Zeros around each axis. Empty for none.
struct Padding {
  Dims low, high;
};

// A float32 array that an operation computes on: a parameter itself, or a staged copy.
struct FloatArray {
  int buffer;
  int64_t byte_offset;
  TensorLayout layout;  // Padding included.
};

class Operation {
 public:
  struct Parameter {
    const char* name;
    const aclTensor* handle;  // Null for an optional tensor that is absent.
    aclTensor tensor;
    bool is_output;
    bool accessed = false;
  };

  // The address of each parameter's first element, then the staged copies.
  using Buffers = std::vector<char*>;
  using Step = std::function<void(const Buffers&)>;
  using KernelOfData = std::function<CubeKernel(const Buffers&)>;
  using Types = std::vector<aclDataType>;
  static inline const Types kFloatTypes{ACL_FLOAT, ACL_FLOAT16, ACL_BF16};

  // `name` is the function of phase 2.
  explicit Operation(const char* name, int8_t cube_math_type = 0);

  // Declares the tensor parameters, inputs and outputs each in the order of the signature.
  aclTensor Input(const char* name, const aclTensor* handle, const Types& types = kFloatTypes);
  void OptionalInput(const char* name, const aclTensor* handle, const Types& types = kFloatTypes);
  aclTensor Output(const char* name, const aclTensor* handle, const Types& types = kFloatTypes);
  // An optional output that the library accepts but gives no value.
  void UnusedOutput(const char* name, const aclTensor* handle);
  void Absent(bool is_output);

  const Parameter& Declared(const aclTensor* handle) const;
  void RequireFormatNd() const;

  FloatArray Read(const aclTensor* handle, const Padding& padding = {});
  FloatArray Write(const aclTensor* handle, const Padding& padding = {});
  FloatArray ReadRowMajor(const aclTensor* handle);
  FloatArray WriteRowMajor(const aclTensor* handle);
  FloatArray Scratch(const TensorLayout& layout) { return Stage(layout, {}); }
  // For a parameter that is used as it is stored. Returns its index in Buffers.
  int Access(const aclTensor* handle, bool is_output);
  static float* Address(const Buffers& buffers, const FloatArray& array);

  // Sets `out` to a parameter, read through `layout`, which has the shape of `out`.
  void Assign(const FloatArray& out, const aclTensor* handle, const TensorLayout& layout);
  void Fill(const FloatArray& out, float value);
  void Contract(const Loops& loops, Writes writes, const FloatArray& lhs, const FloatArray& rhs,
                const FloatArray& out);
  void AddStep(Step step) { steps_.push_back(std::move(step)); }

  // For the modelled time: the kernels that a card would run, and the tensors that it would
  // convert.
  void CountKernel(CubeKernel kernel) {
    CountKernel([=](const Buffers&) { return kernel; });
  }
  void CountKernel(KernelOfData kernel) { kernels_.push_back(std::move(kernel)); }
  void CountConversion(const aclTensor& tensor, ConvertedBy kind = ConvertedBy::kOwnKernel);
  void CountWorkspace(uint64_t bytes) { workspace_bytes_ += bytes; }

  const char* name() const { return name_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  // What a card is assumed to need. The simulator only poisons it.
  uint64_t workspace_bytes() const { return workspace_bytes_; }

  // Takes the address of each parameter.
  void Run(Buffers buffers, RecentWork& recent) const;

 private:
  aclTensor Declare(const char* name, const aclTensor* handle, bool is_output, const Types& types);
  FloatArray Stage(const TensorLayout& layout, const Padding& padding);
  FloatArray Widen(int buffer, const TensorLayout& like, const Padding& padding);
  FloatArray NarrowAfterwards(int buffer, const TensorLayout& like, const Padding& padding);
  void RecordWork(const Buffers& buffers, RecentWork& recent) const;

  const char* name_;
  bool hf32_;
  std::vector<Parameter> parameters_;
  std::vector<Step> steps_, write_backs_;
  uint64_t staged_bytes_ = 0;
  uint64_t workspace_bytes_ = 512;  // Never nothing, so that every caller must provide one.
  std::vector<KernelOfData> kernels_;
  std::vector<std::pair<aclTensor, ConvertedBy>> conversions_;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_OPERATION_H_
