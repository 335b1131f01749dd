// The two-phase protocol that every aclnn operator follows.

#ifndef ASCEND_SIMULATOR_ACLNN_EXECUTOR_H_
#define ASCEND_SIMULATOR_ACLNN_EXECUTOR_H_

#include <cstdint>

#include "ascend_simulator/aclnn/operation.h"

namespace ascend_simulator {

// Ends phase 1.
void CreateExecutor(Operation operation, uint64_t* workspace_size, aclOpExecutor** executor);

// Phase 2 of the operator called `name`. Destroys the executor unless it is repeatable.
void Execute(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor,
             aclrtStream stream);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_EXECUTOR_H_
