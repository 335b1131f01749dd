// The inner loops of a contraction. A panel is a dense matrix that is two host vectors wide.

#ifndef ASCEND_SIMULATOR_ACLNN_PANEL_H_
#define ASCEND_SIMULATOR_ACLNN_PANEL_H_

#include <cstdint>

namespace ascend_simulator {

inline constexpr int kMaxPanelWidth = 32;
inline constexpr int kTileRows = 6;

// A matrix whose element (i, j) is data[rows[i] + columns[j]].
template <typename T>
struct Scattered {
  T* data;
  const int64_t* rows;
  int64_t row_count;
  const int64_t* columns;
  int64_t column_count;
};

int PanelWidth();

// Copies a matrix no wider than a panel, and zeroes the rest of each row.
void LoadPanel(const Scattered<const float>& from, float* panel);

// Elements that `to` names twice receive both values if `accumulate`.
void StorePanel(const float* panel, const Scattered<float>& to, bool accumulate);

// The first `width` columns of product = lhs @ rhs. `product` has room for a whole number of tiles.
void MultiplyPanel(const Scattered<const float>& lhs, const float* rhs, int64_t width,
                   float* product);

}  // namespace ascend_simulator

#endif  // ASCEND_SIMULATOR_ACLNN_PANEL_H_
