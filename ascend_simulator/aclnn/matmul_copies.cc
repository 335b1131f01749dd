#include "ascend_simulator/aclnn/matmul_copies.h"

#include <algorithm>

#include "ascend_simulator/acl/control.h"

namespace ascend_simulator {
namespace {

// The rules are those of CANN 9.1's matmul_util.cpp and matmul_v3_base_tiling.cpp. Their further
// cases, for HF32, for tall float32 operands with short rows and for multiples of 16,384, are not
// modelled.
constexpr int64_t kLongestRow = 65535, kShortRow = 128;
constexpr int64_t kDepthForManyCores = 15000, kDepthForOneCore = 27392;

// An operand as it lies in memory.
struct Stored {
  explicit Stored(const aclTensor& tensor) {
    const TensorLayout& layout = tensor.layout;
    const int last = layout.rank() - 1;
    is_transposed = !layout.IsRowMajor() && layout.Transposed(last - 1, last).IsRowMajor();
    is_strided = !layout.IsRowMajor() && !is_transposed;
    if (layout.shape[last - is_transposed] == 1) is_transposed ^= true;  // A vector is one row.
    row = layout.shape[last - is_transposed];
    elements = layout.Elements();
  }

  bool LoadsDirectly() const { return row < kShortRow ? row % 16 == 0 : row <= kLongestRow; }
  // Closed code picks the routine for such rows, so they are assumed to be converted always.
  bool HasAwkwardHalves() const { return row % 128 != 0 && row != 192 && (row > 128 || row % 16); }

  bool is_transposed, is_strided;
  int64_t row, elements;
};

// For 16-bit matrices with a 16-bit result. Deep products go to routines that convert for
// themselves.
bool ConvertsBothOperands(const Stored& a, const Stored& b, int64_t m, int64_t n, int64_t k) {
  if (a.LoadsDirectly() && b.LoadsDirectly()) return false;
  if (k == 1 || std::max(a.elements, b.elements) <= kLongestRow) return false;
  const bool has_few_tiles = (m / 128) * (n / 128) < machine.chip.load()->cube_cores / 2;
  const bool runs_along_depth = !a.is_transposed && b.is_transposed;
  if (k >= kDepthForManyCores && has_few_tiles && !runs_along_depth) return false;
  const bool is_addressable = k % 128 == 0 || 2 * (a.elements + b.elements) <= INT32_MAX;
  return !(k >= std::max(kDepthForOneCore, 2 * std::max(m, n)) && is_addressable);
}

}  // namespace

void CountMatmulCopies(Operation& operation, const aclTensor& lhs, const aclTensor& rhs,
                       const aclTensor& out) {
  const Stored a(lhs), b(rhs);
  if (a.is_strided) operation.CountConversion(lhs);
  if (b.is_strided) operation.CountConversion(rhs);
  if (!out.layout.IsRowMajor()) operation.CountConversion(out);

  const bool has_halves = out.layout.rank() == 2 && ElementBytes(lhs.type) == 2;
  const int64_t m = out.layout.shape.end()[-2], n = out.layout.shape.back();
  if (has_halves && out.type == lhs.type &&
      ConvertsBothOperands(a, b, m, n, lhs.layout.shape.back())) {
    operation.CountConversion(lhs);
    operation.CountConversion(rhs);
    if (n % 256 != 0) operation.CountConversion(out);
    return;
  }
  for (const auto& [stored, tensor] : {std::pair{a, lhs}, std::pair{b, rhs}}) {
    if (stored.row > kLongestRow || (has_halves && stored.HasAwkwardHalves())) {
      operation.CountConversion(tensor, ConvertedBy::kSameKernel);
    }
  }
}

}  // namespace ascend_simulator
