// Decoding's product. It reads the right factor once and in place, kLanes runs side by side.
#include "matmul.h"
#include "parallel.h"

namespace fleetx {
namespace {

constexpr Index kAhead = 8 * kLineFloats;  // along each run

// Adds a[:, k : k + depth] square to one vector of each row's sums.
template <class Count>
FLEETX_INLINE void add_square(const Product& p, Index k, Count depth, const Vec (&square)[kLanes], Vec* sums) {
  for (Index row = 0; row < p.rows; ++row) {
    const float* left = p.a.from(row, k).data;
    Vec sum = sums[row];
#pragma GCC unroll 16
    for (int i = 0; i < depth; ++i) sum += splat(left[i]) * square[i];
    sums[row] = sum;
  }
}

void put_sums(const Product& p, Index k, Index col, int count, Vec* sums) {
  for (Index row = 0; row < p.rows; ++row) {
    p.result_of_stretch(k).from(row, 0).put(col, sums[row], count);
    sums[row] = Vec{};
  }
}

FLEETX_INLINE void prefetch_square(const float* data, Index stride) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) prefetch(data + i * stride);
}

void along_rows(const Product& p, Index first, Index cols) {
  static thread_local Scratch scratch;
  const Index size = ceil_div(cols, kLanes) * p.rows, stretch = p.stretch(), stride = p.b.row_stride;
  Vec* sums = reinterpret_cast<Vec*>(scratch.reserve(size * kLanes));
  std::fill_n(sums, size, Vec{});
  for (Index start = 0; start < p.depth; start += stretch) {
    for_each_vector(std::min(stretch, p.depth - start), [&](Index k, auto height) {
      for_each_vector(cols, [&](Index col, auto width) {
        const float* from = p.b.from(start + k, first + col).data;
        prefetch_square(col + kAhead < cols ? from + kAhead : from + kAhead - cols + kLanes * stride, stride);
        Vec square[kLanes];
        load_square(square, from, stride, height, width);
        add_square(p, start + k, height, square, sums + col / kLanes * p.rows);
      });
    });
    for_each_vector(cols, [&](Index col, auto width) { put_sums(p, start, first + col, width, sums + col / kLanes * p.rows); });
  }
}

void along_columns(const Product& p, Index first, Index cols) {
  const Index stretch = p.stretch(), stride = p.b.col_stride;
  Vec sums[kFewRows] = {};
  for_each_vector(cols, [&](Index col, auto width) {
    for (Index start = 0; start < p.depth; start += stretch) {
      for_each_vector(std::min(stretch, p.depth - start), [&](Index k, auto height) {
        const float* from = p.b.from(start + k, first + col).data;
        prefetch_square(start + k + kAhead < p.depth ? from + kAhead : from + kAhead - p.depth + kLanes * stride, stride);
        Vec square[kLanes];
        load_square(square, from, stride, width, height);
        transpose(square);
        add_square(p, start + k, height, square, sums);
      });
      put_sums(p, start, first + col, width, sums);
    }
  });
}

}  // namespace

void multiply_few_rows(const Product& p) {
  const bool by_rows = p.b.col_stride == 1;
  const Index parts = round_up(ceil_div(p.cols, 2048), thread_count), width = round_up(ceil_div(p.cols, parts), 16);
  parallel_for(ceil_div(p.cols, width), [&](Index part) {
    (by_rows ? along_rows : along_columns)(p, part * width, std::min(width, p.cols - part * width));
  });
}

}  // namespace fleetx
