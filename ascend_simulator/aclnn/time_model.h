// How long the vendor's library is modelled to take, from shapes alone.

#ifndef ASCEND_SIMULATOR_ACLNN_TIME_MODEL_H_
#define ASCEND_SIMULATOR_ACLNN_TIME_MODEL_H_

#include <cstdint>
#include <functional>

#include "ascend_simulator/aclnn/band.h"
#include "ascend_simulator/core/chip.h"

namespace ascend_simulator {

// One of the library's kernels on the cube unit.
struct CubeKernel {
  double useful_cycles;  // Summed over all cores, without padding.
  // Takes the time that its operands and results need in memory.
  std::function<double(const Chip&, double memory_seconds)> seconds;
};

// `batch` products of an m x k matrix and a k x n one.
struct Products {
  int64_t batch, m, n, k;
  int element_bytes;
};

CubeKernel MatmulKernel(const Products& products);

// A product of 16-bit rows with integer weights, which have a scale for each `group` if that is not
// 0.
struct WeightQuantSizes {
  int64_t m, n, k, group;
  bool is_int4, is_transposed;
  bool must_widen;  // As with a transposed x, or one scale for all the weights.
};

CubeKernel WeightQuantKernel(const WeightQuantSizes& sizes);

// The size to give a grouped product's ragged axis. Only the device knows the true sizes.
int64_t ModelledGroupSize(int64_t rows, int64_t groups);

struct ConvolutionSizes {
  int64_t groups, inputs, outputs;  // Channels are those of one group.
  int64_t taps, places;             // Places include the batch.
  int element_bytes;
};

CubeKernel ConvolutionKernel(const ConvolutionSizes& sizes, bool computes_weight);

struct AttentionSizes {
  int64_t heads;  // Over the whole batch.
  int64_t queries, keys, head_size;
  Band band;
  int element_bytes;
  int64_t key_heads, value_size;  // The heads are again over the whole batch.
  bool deterministic;
};

CubeKernel AttentionKernel(const AttentionSizes& sizes, bool backward);

// What the library does unasked, to bring a tensor into or out of the form that it needs.
enum class ConvertedBy { kOwnKernel, kSameKernel };
double ConversionSeconds(const Chip& chip, int64_t elements, int element_bytes, ConvertedBy kind);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_TIME_MODEL_H_
