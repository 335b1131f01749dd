// Writes a trace as an XSpace, the protocol buffer that jax.profiler and XProf read.
#ifndef PJRT_PLUGIN_PJRT_XSPACE_H_
#define PJRT_PLUGIN_PJRT_XSPACE_H_

#include <string>
#include <vector>

#include "pjrt_plugin/runtime/trace.h"

namespace npu {

std::string XSpaceOf(const std::vector<trace::Span>& spans);

}  // namespace npu

#endif  // PJRT_PLUGIN_PJRT_XSPACE_H_
