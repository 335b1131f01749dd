// The host threads that stand in for the chip's cores.

#ifndef ASCEND_SIMULATOR_CORE_THREAD_POOL_H_
#define ASCEND_SIMULATOR_CORE_THREAD_POOL_H_

#include <cstddef>
#include <functional>

namespace ascend_simulator {

// How many threads can be inside one ParallelFor: the CPUs that this process may run on.
int ThreadCount();

// Calls body(0) ... body(count - 1), each once, and returns when all have returned. The caller
// works too, so calls from several threads at once, nested calls and calls after a fork all make
// progress. After a body throws, indices that have not started are skipped and the first exception
// is rethrown. Waking a worker costs some microseconds: run smaller jobs in a plain loop.
void ParallelFor(std::size_t count, const std::function<void(std::size_t)>& body);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_CORE_THREAD_POOL_H_
