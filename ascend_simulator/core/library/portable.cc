#include "ascend_simulator/core/library/table.h"

namespace ascend_simulator {

const std::vector<Routine>& PortableRoutines() { return Routines(); }

}  // namespace ascend_simulator
