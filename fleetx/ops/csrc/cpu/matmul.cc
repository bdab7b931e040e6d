// Paddle's bundled BLAS is from 2019 and runs at under half speed on AMD cores, and attention
// needs matmuls small enough to stay in cache. This one serves both.
#include "matmul.h"

#include <unistd.h>

#include "parallel.h"

namespace fleetx {
namespace {

constexpr Index kStripRows = 8 * kTileRows;  // rows of a transposed left factor copied at once

// A packed block of the right factor takes under half of L2.
Index block_floats() {
  Index cache = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  return std::clamp<Index>(cache, 512 << 10, 2 << 20) * 2 / 5 / sizeof(float);
}

// Reading a transposed left factor in place would touch a new cache line for every multiply-add.
void multiply_transposed(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth) {
  static thread_local Scratch scratch;
  float* strip = scratch.reserve(kStripRows * depth);
  for (Index first = 0; first < rows; first += kStripRows) {
    const Index height = std::min(kStripRows, rows - first);
    for (Index k = 0; k < depth; ++k) {
      const float* from = a.from(first, k).data;
      for (Index r = 0; r < kStripRows; r += kLineFloats) prefetch(from + 16 * a.col_stride + r);
      Index r = 0;
      for (; r + kTileRows <= height; r += kTileRows) {
        std::memcpy(strip + r * depth + k * kTileRows, from + r, kTileRows * sizeof(float));
      }
      if (r < height) std::copy(from + r, from + height, strip + r * depth + k * kTileRows);
    }
    Upcoming next{a.from(first + height, 0).data, a.col_stride, first + height < rows ? depth : 0, kStripRows};
    for (Index r = 0; r < height; r += kTileRows) {
      multiply({strip + r * depth, 1, kTileRows}, b, c.from(first + r, 0), std::min<Index>(kTileRows, height - r),
               cols, depth, next);
    }
  }
}

void multiply_in_place(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth) {
  for (Index row = 0; row < rows; row += kTileRows) {
    const Index height = std::min<Index>(kTileRows, rows - row), after = row + height;
    Upcoming next{a.from(after, 0).data, a.row_stride, std::min<Index>(kTileRows, rows - after), depth};
    multiply(a.from(row, 0), b, c.from(row, 0), height, cols, depth, next);
  }
}

void multiply_part(const Matmul& p) {
  static thread_local Scratch scratch;
  const Index k_block = p.k_block();
  float* buffer = scratch.reserve(packed_size(k_block, p.cols));
  for (Index k = 0; k < p.depth; k += k_block) {
    const Index depth = std::min(k_block, p.depth - k);
    const Packed packed = pack(p.b.from(k, 0), depth, p.cols, buffer);
    const auto run = p.a.col_stride == 1 ? multiply_in_place : multiply_transposed;
    run(p.a.from(0, k), packed, p.result_of_stretch(k), p.rows, p.cols, depth);
  }
}

// Threads share nothing: each packs for its own part of c.
void multiply_in_parts(const Matmul& p) {
  static const Index floats = block_floats();
  const Index panels = ceil_div(p.cols, kTileCols);
  Index across = ceil_div(panels, floats / (p.k_block() * kTileCols)), down = 1;
  // To give all threads equal work: more parts across read a again, and more down pack b again.
  if (p.rows <= p.cols) across = std::min(panels, round_up(across, thread_count));
  const auto uneven = [&] { return round_up(across * down, thread_count) * 8 > across * down * 9; };
  while (uneven() && p.rows / (down + 1) >= 4 * kTileRows) ++down;

  parallel_for(across * down, [&](Index task) {
    const auto [row, rows] = share(p.rows, kTileRows, task / across, down);
    // In half panels, so that an odd number of panels is shared evenly.
    const auto [col, cols] = share(p.cols, kTileCols / 2, task % across, across);
    multiply_part({p.a.from(row, 0), p.b.from(0, col), p.c.from(row, col), rows, cols, p.depth});
  });
}

}  // namespace

// c[rows, cols] = a b + bias, added to c if `accumulate`. Each factor is contiguous, and is stored
// transposed if its flag is set.
FLEETX_KERNEL fleetx_matmul(const float* a, Index transpose_a, const float* b, Index transpose_b,
                            const float* bias, float* c, Index accumulate, Index rows, Index cols,
                            Index depth) {
  if (rows == 0 || cols == 0) return;
  if (depth == 0) {
    if (!accumulate) std::fill_n(c, rows * cols, 0.0f);
    return;
  }
  const Matrix left = transpose_a ? Matrix{a, 1, rows} : Matrix{a, depth, 1};
  const Matrix right = transpose_b ? Matrix{b, 1, depth} : Matrix{b, cols, 1};
  const Matmul matmul{left, right, {c, cols, accumulate != 0, bias}, rows, cols, depth};
  (rows <= kFewRows && !transpose_a ? multiply_few_rows : multiply_in_parts)(matmul);
}

}  // namespace fleetx
