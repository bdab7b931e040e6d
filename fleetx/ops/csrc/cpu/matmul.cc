// Paddle's bundled BLAS is from 2019 and runs at under half speed on AMD cores, and attention
// needs matmuls small enough to stay in cache. This one serves both.
#include "matmul.h"

#include <unistd.h>

#include "product.h"

namespace fleetx {
namespace {

constexpr Index kStripRows = 8 * kTileRows;  // rows of a transposed left factor copied at once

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

template <class Right>
void multiply_part(const MatmulOf<Right>& p) {
  if constexpr (kBlocksInL3) {
    // Copying blocks of a does not pay if its sums are short, or if all of b stays in L2 for many rows.
    const bool b_stays = p.a.col_stride == 1 && p.k_block() * p.cols <= 1 << 16 && p.rows > p.cols;
    if (p.depth > 48 && !b_stays) return multiply_on_zen_3(p);
  }
  static thread_local Scratch scratch;
  const Index k_block = p.k_block();
  float* buffer = scratch.reserve(packed_size(k_block, p.cols));
  for (Index k = 0; k < p.depth; k += k_block) {
    const Index depth = std::min(k_block, p.depth - k);
    const Packed packed = pack(p.b.from(k, 0), depth, p.cols, buffer);
    const auto run = p.a.col_stride != 1 ? multiply_transposed : multiply_in_place<>;
    run(p.a.from(0, k), packed, p.c.for_block_at(k), p.rows, p.cols, depth);
  }
}

// Threads share nothing: each packs for its own part of c.
template <class Right>
void multiply_in_parts(const MatmulOf<Right>& p) {
  for_each_part(p.rows, p.cols, p.k_block(), kTileRows, [&](Span rows, Span cols) {
    const Result c = p.c.from(rows.first, cols.first);
    multiply_part<Right>({p.a.from(rows.first, 0), p.b.from(0, cols.first), c, rows.count, cols.count, p.depth});
  });
}

}  // namespace

Index block_floats() {
  if (kBlocksInL3) return (4 << 20) / sizeof(float);
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  const Index cache = 0;
#endif
  return std::clamp<Index>(cache, 512 << 10, 2 << 20) * 2 / 5 / sizeof(float);
}

// c[rows, cols] = a b + bias, added to c if `accumulate`. Each factor is contiguous, and is stored
// transposed if its flag is set.
FLEETX_KERNEL fleetx_matmul(const float* a, Index transpose_a, const float* b, Index transpose_b,
                            const float* bias, float* c, Index accumulate, Index rows, Index cols,
                            Index depth) {
  const Result result{c, cols, accumulate != 0, bias};
  if (is_trivial(result, rows, cols, depth)) return;
  const Matmul matmul{stored(a, rows, depth, transpose_a), stored(b, depth, cols, transpose_b), result, rows, cols, depth};
  rows <= kFewRows && !transpose_a ? multiply_few_rows(matmul) : multiply_in_parts(matmul);
}

// The same for a packed weight, which is [inputs, outputs] unless it is transposed. It does not round a.
FLEETX_KERNEL fleetx_matmul_dequantized(const float* a, const void* b, Index b_type, Index transpose_b,
                                        const float* bias, float* c, Index accumulate, Index rows, Index cols,
                                        Index depth) {
  const Result result{c, cols, accumulate != 0, bias};
  if (is_trivial(result, rows, cols, depth)) return;
  const PackedMatrix right = stored_packed(b, b_type - kFirstPacked, depth, cols, transpose_b);
  const MatmulOf<PackedMatrix> matmul{stored(a, rows, depth, false), right, result, rows, cols, depth};
  const bool is_bfloat16 = b_type == kFirstPacked;
  rows <= kFewRows && is_bfloat16 && !transpose_b ? multiply_few_rows(matmul) : multiply_in_parts(matmul);
}

}  // namespace fleetx
