// How long the vendor's library is modelled to take, from shapes alone.

#ifndef ASCEND_SIMULATOR_ACLNN_TIME_MODEL_H_
#define ASCEND_SIMULATOR_ACLNN_TIME_MODEL_H_

#include <cstdint>
#include <functional>

#include "ascend_simulator/aclnn/band.h"
#include "ascend_simulator/core/chip.h"
#include "ascend_simulator/core/memory_model.h"

namespace ascend_simulator {

// One of the library's kernels on the cube unit.
struct CubeKernel {
  double useful_cycles;  // Summed over all cores, without padding.
  // Takes the traffic of its operands and results.
  std::function<double(const Chip&, const Traffic&)> seconds;
  uint64_t unread_bytes = 0, unwritten_bytes = 0;  // Of those, if it skips a part.
};

// `batch` products of an m x k matrix and a k x n one.
struct Products {
  int64_t batch, m, n, k;
  int element_bytes;
};

CubeKernel MatmulKernel(const Products& products, bool is_left_transposed);

// A product of 16-bit rows with integer weights, which have a scale for each `group` if that is not
// 0.
struct WeightQuantSizes {
  int64_t m, n, k, group;
  bool is_int4, is_transposed;
  bool must_widen;  // As with a transposed x, or one scale for all the weights.
};

CubeKernel WeightQuantKernel(const WeightQuantSizes& sizes);

// A grouped product, whose batch is its groups. They divide its rows, or else its depth.
struct GroupedSizes {
  Products whole;
  bool by_rows;
  int64_t covered;  // How much of the divided axis is in some group.
  int64_t groups_in_use;
};

CubeKernel GroupedKernel(const GroupedSizes& sizes);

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
  bool deterministic, has_mask;
};

CubeKernel AttentionKernel(const AttentionSizes& sizes, bool backward);

// What the library does unasked, to bring a tensor into or out of the form that it needs.
enum class ConvertedBy { kOwnKernel, kSameKernel, kFilterKernel };
double ConversionSeconds(const Chip& chip, int64_t elements, int element_bytes, ConvertedBy kind);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_TIME_MODEL_H_
