#if defined(__x86_64__)

#include <immintrin.h>

#include "ascend_simulator/core/library/prelude.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define ASCEND_SIMULATOR_AVX2
#include "ascend_simulator/core/library/table.h"

namespace ascend_simulator {

const std::vector<Routine>& Avx2Routines() { return Routines(); }

}  // namespace ascend_simulator

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif  // defined(__x86_64__)
