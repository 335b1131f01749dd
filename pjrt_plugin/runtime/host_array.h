#ifndef PJRT_PLUGIN_RUNTIME_HOST_ARRAY_H_
#define PJRT_PLUGIN_RUNTIME_HOST_ARRAY_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "pjrt_plugin/runtime/array_type.h"

namespace npu {

// An array in the user's memory, with any alignment and any strides, zero and negative included.
class HostArray {
 public:
  // Null `byte_strides` mean dense and row-major.
  HostArray(const void* data, const ArrayType& type, const int64_t* byte_strides);

  const char* data() const { return data_; }
  bool is_dense() const { return axes_.empty(); }

  // Writes the elements densely, in row-major order.
  void Pack(char* destination) const;

 private:
  struct Axis {
    int64_t extent;
    int64_t stride;
  };

  char* PackAxis(size_t level, const char* source, char* destination) const;

  const char* data_;
  size_t run_;              // Bytes that are contiguous.
  std::vector<Axis> axes_;  // What steps from run to run, innermost first.
};

}  // namespace npu

#endif  // PJRT_PLUGIN_RUNTIME_HOST_ARRAY_H_
