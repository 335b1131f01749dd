// Which of a product's tensors the library first rewrites in the cube's own layout.

#ifndef ASCEND_SIMULATOR_ACLNN_MATMUL_COPIES_H_
#define ASCEND_SIMULATOR_ACLNN_MATMUL_COPIES_H_

#include "ascend_simulator/aclnn/operation.h"

namespace ascend_simulator {

void CountMatmulCopies(Operation& operation, const aclTensor& lhs, const aclTensor& rhs,
                       const aclTensor& out);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_MATMUL_COPIES_H_
