// Decoding's matmul. It reads the right factor once and in place, kLanes runs side by side.
#include <numeric>

#include "matmul.h"

namespace fleetx {
namespace {

constexpr Index kAhead = 8 * kLineFloats, kColsPerTask = 384;

// How far a prefetch lies from place `at` of a run: further on, or in the next kLanes runs.
Index lead(Index at, Index length, Index stride) {
  return at + kAhead < length ? kAhead : kAhead - length + kLanes * stride;
}

// Adds a[:, k : k + height] b[k : k + height, col : col + width] to one vector for each row.
template <bool ByColumns, class Height, class Width>
FLEETX_INLINE void multiply_square(const Matmul& p, Index k, Index col, Height height, Width width, Index ahead,
                                   Vec* sums) {
  const float* from = p.b.from(k, col).data;
  const Index stride = ByColumns ? p.b.col_stride : p.b.row_stride;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) prefetch(from + i * stride + ahead);
  Vec square[kLanes];
  if constexpr (ByColumns) {
    load_square(square, from, stride, width, height);
    transpose(square);
  } else {
    load_square(square, from, stride, height, width);
  }
  for (Index row = 0; row < p.rows; ++row) {
    const float* left = p.a.from(row, k).data;
    Vec sum = sums[row];
#pragma GCC unroll 16
    for (int i = 0; i < height; ++i) sum += splat(left[i]) * square[i];
    sums[row] = sum;
  }
}

void put_sums(const Matmul& p, Index k, Index col, int count, const Vec* sums) {
  for (Index row = 0; row < p.rows; ++row) p.c.for_block_at(k).from(row, 0).put(col, sums[row], count);
}

// Tasks take blocks of the depth, and so long runs. They divide columns only to feed more threads.
void along_rows(const Matmul& p) {
  static thread_local Scratch scratch;
  const Index k_block = p.k_block(), k_blocks = ceil_div(p.depth, k_block), stride = p.b.row_stride;
  const Index vectors = ceil_div(p.cols, kLanes);
  const Index across = std::min<Index>(vectors, thread_count / std::gcd(k_blocks, thread_count));
  Vec* const partials = reinterpret_cast<Vec*>(scratch.reserve(k_blocks * vectors * p.rows * kLanes));
  const auto sums_at = [&](Index k, Index col) { return partials + (k / k_block * vectors + col / kLanes) * p.rows; };

  parallel_for(k_blocks * across, [&](Index task) {
    const Index start = task / across * k_block;
    const Span cols = share(p.cols, kLanes, task % across, across);
    Vec* const sums = sums_at(start, cols.first);
    std::fill_n(sums, ceil_div(cols.count, kLanes) * p.rows, Vec{});
    for_each_vector(std::min(k_block, p.depth - start), [&](Index k, auto height) {
      for_each_vector(cols.count, [&](Index col, auto width) {
        multiply_square<false>(p, start + k, cols.first + col, height, width, lead(col, cols.count, stride),
                               sums + col / kLanes * p.rows);
      });
    });
  });
  parallel_for(ceil_div(p.cols, kColsPerTask), [&](Index task) {
    const Index first = task * kColsPerTask;
    for (Index k = 0; k < p.depth; k += k_block) {
      const Vec* sums = sums_at(k, first);
      for_each_vector(std::min(kColsPerTask, p.cols - first), [&](Index col, auto width) {
        put_sums(p, k, first + col, width, sums + col / kLanes * p.rows);
      });
    }
  });
}

void along_columns(const Matmul& p) {
  const Index k_block = p.k_block(), stride = p.b.col_stride;
  parallel_for(ceil_div(p.cols, kColsPerTask), [&](Index task) {
    const Index first = task * kColsPerTask;
    for_each_vector(std::min(kColsPerTask, p.cols - first), [&](Index col, auto width) {
      for (Index start = 0; start < p.depth; start += k_block) {
        Vec sums[kFewRows];
        std::fill_n(sums, p.rows, Vec{});
        for_each_vector(std::min(k_block, p.depth - start), [&](Index k, auto height) {
          multiply_square<true>(p, start + k, first + col, height, width, lead(start + k, p.depth, stride), sums);
        });
        put_sums(p, start, first + col, width, sums);
      }
    });
  });
}

}  // namespace

void multiply_few_rows(const Matmul& matmul) { (matmul.b.col_stride == 1 ? along_rows : along_columns)(matmul); }

}  // namespace fleetx
