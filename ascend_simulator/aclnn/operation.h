// What phase 1 of an aclnn call prepares: contractions in float32, between the conversions that
// bring each tensor into the workspace and back when it cannot be used where it lies.

#ifndef ASCEND_SIMULATOR_ACLNN_OPERATION_H_
#define ASCEND_SIMULATOR_ACLNN_OPERATION_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "ascend_simulator/aclnn/contraction.h"
#include "ascend_simulator/aclnn/tensor.h"

namespace ascend_simulator {

// Zeros around each axis. Empty for none.
struct Padding {
  Dims low, high;
};

// A float32 array that an operation computes on: a parameter itself, or a copy in the workspace.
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

  // `name` is the function of phase 2.
  Operation(const char* name, int8_t cube_math_type);

  // Declares the tensor parameters, inputs and outputs each in the order of the signature.
  aclTensor Input(const char* name, const aclTensor* handle);
  aclTensor Output(const char* name, const aclTensor* handle);
  void Absent(bool is_output);

  FloatArray Read(const aclTensor* handle, const Padding& padding = {});
  FloatArray Write(const aclTensor* handle, const Padding& padding = {});

  // Sets `out` to a parameter, read through `layout`, which has the shape of `out`.
  void Assign(const FloatArray& out, const aclTensor* handle, const TensorLayout& layout);
  void Zero(const FloatArray& out);
  void Contract(const Loops& loops, Writes writes, const FloatArray& lhs, const FloatArray& rhs,
                const FloatArray& out);

  // For the modelled time: a card would first copy this parameter into a dense one.
  void CountHiddenCopy(const aclTensor& tensor);

  const char* name() const { return name_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  uint64_t workspace_bytes() const { return workspace_bytes_; }

  // The address of each parameter's first element, then the workspace.
  using Buffers = std::vector<char*>;
  void Run(const Buffers& buffers) const;

 private:
  using Step = std::function<void(const Buffers&)>;

  aclTensor Declare(const char* name, const aclTensor* handle, bool is_output);
  int Access(const aclTensor* handle, bool is_output);
  FloatArray Stage(const TensorLayout& layout, const Padding& padding);
  void RecordWork() const;

  const char* name_;
  bool hf32_;
  std::vector<Parameter> parameters_;
  std::vector<Step> steps_, write_backs_;
  uint64_t workspace_bytes_ = 0;
  double cube_cycles_ = 0, ideal_cube_cycles_ = 0;
  uint64_t hidden_copy_bytes_ = 0;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_OPERATION_H_
