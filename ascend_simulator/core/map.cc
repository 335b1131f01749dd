#include "ascend_simulator/core/map.h"

#include <algorithm>
#include <utility>

namespace ascend_simulator {
namespace {

// Elements that lie `stride` bits apart, from `first` bits after `data`.
struct Spread {
  std::byte* data;
  std::int64_t first;
  std::int64_t stride;
};

template <typename T>
void CopyElements(const Spread& to, const Spread& from, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    Write(to.data + ((to.first + i * to.stride) >> 3),
          Read<T>(from.data + ((from.first + i * from.stride) >> 3)));
  }
}

void CopyBits(const Spread& to, const Spread& from, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t source = from.first + i * from.stride, target = to.first + i * to.stride;
    const std::byte bit = from.data[source >> 3] >> (source & 7) & std::byte{1};
    std::byte& byte = to.data[target >> 3];
    byte = (byte & ~(std::byte{1} << (target & 7))) | bit << (target & 7);
  }
}

void Copy(int bits, const Spread& to, const Spread& from, std::int64_t count) {
  if (bits == 1) CopyBits(to, from, count);
  if (bits == 8) CopyElements<std::int8_t>(to, from, count);
  if (bits == 16) CopyElements<std::int16_t>(to, from, count);
  if (bits == 32) CopyElements<std::int32_t>(to, from, count);
  if (bits == 64) CopyElements<std::int64_t>(to, from, count);
}

}  // namespace

Map::Map(const Loops& loops, const Layout* const* layouts, int operand_count)
    : loops_(&loops), operand_count_(operand_count), sizes_(layouts[0]->sizes) {
  for (int i = 0; i < operand_count; ++i) {
    const Layout& layout = *layouts[i];
    for (int axis = 0; axis < kRank; ++axis) {
      if (layout.sizes[axis] == 1) continue;
      if (layout.sizes[axis] != sizes_[axis]) FaultOnShapes(layout, *layouts[0]);
      strides_[i][axis] = layout.strides[axis] * layout.bits;
    }
  }
  MergeAxes();

  rows_.count = sizes_[1];
  rows_.length = sizes_[kLast];
  int repeats = 0;
  for (int i = 0; i < operand_count; ++i) {
    const auto [plane, row, element] = strides_[i];
    if (plane % 8 != 0 || row % 8 != 0) return;
    if (rows_.length > 1 && element != layouts[i]->bits) {
      if (i == 0 || element != 0) return;
      repeats |= 1 << (i - 1);
    }
    rows_.pitch[i] = row / 8;
  }
  loop_ = loops[repeats];
}

// Makes the last axes as long as they can be.
void Map::MergeAxes() {
  for (int inner = kLast, outer = kLast - 1; outer >= 0; --outer) {
    if (sizes_[outer] == 1) continue;
    const bool continues = std::all_of(strides_.begin(), strides_.end(), [&](const Extents& s) {
      return s[outer] == s[inner] * sizes_[inner];
    });
    if (continues && sizes_[inner] > 1) {
      sizes_[inner] *= std::exchange(sizes_[outer], 1);
      continue;
    }
    if (sizes_[inner] > 1) --inner;
    std::swap(sizes_[inner], sizes_[outer]);
    for (Extents& strides : strides_) std::swap(strides[inner], strides[outer]);
  }
}

void Map::Run(const View* views) const {
  PerOperand<std::byte*> data;
  int bit_offsets = 0;
  for (int i = 0; i < operand_count_; ++i) {
    data[i] = views[i].data;
    bit_offsets |= views[i].bit;
  }
  if (loop_ == nullptr || bit_offsets != 0) return RunStaged(views);
  loop_(rows_, data.data());
  for (std::int64_t plane = 1; plane < sizes_[0]; ++plane) {
    for (int i = 0; i < operand_count_; ++i) data[i] += strides_[i][0] / 8;
    loop_(rows_, data.data());
  }
}

// Packs the sources a piece at a time, and spreads the results out again.
void Map::RunStaged(const View* views) const {
  constexpr std::int64_t kPiece = 64;
  std::byte stages[kMaxMapOperands][kPiece * sizeof(std::int64_t)] = {};
  std::byte* const data[] = {stages[0], stages[1], stages[2], stages[3]};
  for (std::int64_t plane = 0; plane < sizes_[0]; ++plane) {
    for (std::int64_t row = 0; row < sizes_[1]; ++row) {
      for (std::int64_t start = 0; start < sizes_[kLast]; start += kPiece) {
        const std::int64_t count = std::min(kPiece, sizes_[kLast] - start);
        const auto spread = [&](int i) {
          const Extents& s = strides_[i];
          return Spread{views[i].data, views[i].bit + plane * s[0] + row * s[1] + start * s[2],
                        s[2]};
        };
        for (int i = 1; i < operand_count_; ++i) {
          const int bits = views[i].layout->bits;
          Copy(bits, {stages[i], 0, bits}, spread(i), count);
        }
        (*loops_)[0]({1, count, {}}, data);
        const int bits = views[0].layout->bits;
        Copy(bits, spread(0), {stages[0], 0, bits}, count);
      }
    }
  }
}

}  // namespace ascend_simulator
