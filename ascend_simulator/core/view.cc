#include "ascend_simulator/core/view.h"

#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/kernel.h"

namespace ascend_simulator {
namespace {

// Every routine has an operand in the buffer, so none takes more elements than that has bits.
constexpr std::int64_t kMaxCount = 8 * kBufferBytes;
// Longer than any card's memory, and short enough that no extent overflows.
constexpr std::int64_t kMaxStride = std::int64_t{1} << 35;

std::string Join(const Extents& extents) {
  std::string text;
  for (std::int64_t extent : extents) text += (text.empty() ? "[" : ", ") + std::to_string(extent);
  return text + "]";
}

}  // namespace

Layout::Layout(Type type, const Extents& sizes, const Extents& strides)
    : type(type),
      bits(BitsOf(type)),
      sizes(sizes),
      strides(strides),
      count(0),
      lowest_bit(0),
      highest_bit(bits - 1) {
  if (sizes[0] == 0 || sizes[1] == 0 || sizes[2] == 0) return;
  count = 1;
  for (int axis = 0; axis < kRank; ++axis) {
    const std::int64_t size = sizes[axis], stride = strides[axis];
    if (size == 1) continue;
    if (size < 0 || size > kMaxCount || (count *= size) > kMaxCount || stride < -kMaxStride ||
        stride > kMaxStride) {
      Fault("no memory holds an operand of " + ToString());
    }
    (stride < 0 ? lowest_bit : highest_bit) += (size - 1) * stride * bits;
  }
}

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
