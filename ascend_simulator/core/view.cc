#include "ascend_simulator/core/view.h"

#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/kernel.h"

namespace ascend_simulator {
namespace {

std::string Join(const Extents& extents) {
  std::string text;
  for (std::int64_t extent : extents) text += (text.empty() ? "[" : ", ") + std::to_string(extent);
  return text + "]";
}

}  // namespace

void Layout::FaultOnExtent() const { Fault("no memory holds an operand of " + ToString()); }

std::string Layout::ToString() const {
  return "sizes " + Join(sizes) + " and strides " + Join(strides) + " in " + std::to_string(bits) +
         "-bit elements";
}

bool View::IsAligned() const {
  if (bit != 0 || reinterpret_cast<std::uintptr_t>(data) % kBlockBytes != 0) return false;
  for (int axis = 0; axis < kLast; ++axis) {
    if (layout->sizes[axis] > 1 && layout->strides[axis] * layout->bits % (8 * kBlockBytes) != 0) {
      return false;
    }
  }
  return layout->sizes[kLast] == 1 || layout->strides[kLast] == 1;
}

void Fault(const std::string& message) { throw KernelFault(message); }

void FaultOnShapes(const Layout& a, const Layout& b) {
  Fault("an operand of " + a.ToString() + " does not go with one of " + b.ToString());
}

}  // namespace ascend_simulator
