#include "pjrt_plugin/runtime/host_array.h"

#include <cstring>
#include <type_traits>

namespace npu {
namespace {

template <size_t kSize>
constexpr std::integral_constant<size_t, kSize> kFixed;

// A `Size` known at compile time turns each memcpy into one move.
template <typename Size>
char* CopyRuns(const char* source, int64_t count, int64_t stride, Size size, char* destination) {
  for (int64_t i = 0; i < count; ++i, destination += size) {
    std::memcpy(destination, source + i * stride, size);
  }
  return destination;
}

}  // namespace

HostArray::HostArray(const void* data, const ArrayType& type, const int64_t* byte_strides)
    : data_(static_cast<const char*>(data)), run_(type.size) {
  if (byte_strides == nullptr || type.size == 0) return;
  run_ = type.element.size;
  for (size_t axis = type.shape.size(); axis-- > 0;) {
    const int64_t extent = type.shape[axis];
    if (extent == 1) continue;
    if (axes_.empty() && byte_strides[axis] == static_cast<int64_t>(run_)) {
      run_ *= extent;
    } else {
      axes_.push_back({extent, byte_strides[axis]});
    }
  }
}

void HostArray::Pack(char* destination) const {
  if (is_dense()) {
    std::memcpy(destination, data_, run_);
  } else {
    PackAxis(axes_.size() - 1, data_, destination);
  }
}

char* HostArray::PackAxis(size_t level, const char* source, char* destination) const {
  const auto [extent, stride] = axes_[level];
  if (level > 0) {
    for (int64_t i = 0; i < extent; ++i) {
      destination = PackAxis(level - 1, source + i * stride, destination);
    }
    return destination;
  }
  switch (run_) {
    case 1:
      return CopyRuns(source, extent, stride, kFixed<1>, destination);
    case 2:
      return CopyRuns(source, extent, stride, kFixed<2>, destination);
    case 4:
      return CopyRuns(source, extent, stride, kFixed<4>, destination);
    case 8:
      return CopyRuns(source, extent, stride, kFixed<8>, destination);
    default:
      return CopyRuns(source, extent, stride, run_, destination);
  }
}

}  // namespace npu
