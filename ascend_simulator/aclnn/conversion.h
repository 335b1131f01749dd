// Copies a strided array to or from float32.

#ifndef ASCEND_SIMULATOR_ACLNN_CONVERSION_H_
#define ASCEND_SIMULATOR_ACLNN_CONVERSION_H_

#include "ascend_simulator/aclnn/axes.h"
#include "ascend_simulator/aclnn/tensor.h"

namespace ascend_simulator {

class Conversion {
 public:
  // The layouts have one shape, and the source may repeat elements. With `hf32`, a float32 source
  // is rounded to the 11 mantissa bits that the cube then keeps.
  Conversion(aclDataType from_type, const TensorLayout& from, aclDataType to_type,
             const TensorLayout& to, bool hf32 = false);

  void Run(const void* from, void* to) const;

 private:
  // Converts the iterations `first` to `first + count - 1`.
  using Loop = void (*)(const Axes&, const void* from, void* to, int64_t first, int64_t count);

  Axes axes_;
  Loop loop_;
};

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_CONVERSION_H_
