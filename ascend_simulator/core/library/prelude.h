// What the headers in this folder use from outside it.
//
// They are compiled once for each instruction set, into an unnamed namespace. Whatever they share
// with other files must be declared before the instruction set is chosen, or the linker could keep
// an AVX2 copy of an inline function for everyone.

#ifndef ASCEND_SIMULATOR_CORE_LIBRARY_PRELUDE_H_
#define ASCEND_SIMULATOR_CORE_LIBRARY_PRELUDE_H_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/float16.h"
#include "ascend_simulator/core/map.h"
#include "ascend_simulator/core/routine.h"
#include "ascend_simulator/core/view.h"

#endif  // ASCEND_SIMULATOR_CORE_LIBRARY_PRELUDE_H_
