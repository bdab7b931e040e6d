// The whole matmul. All ways to compute it add in one order, so a row's result has the
// same bits in a batch of any size.
#pragma once

#include "matmul_packed.h"
#include "parallel.h"
#include "tiles.h"

namespace fleetx {

// Zen 3 has a matmul of its own, whose packed blocks lie in L3. Older compilers call Zen 4 so too.
#if defined(__znver3__) && defined(__FMA__) && !defined(__AVX512F__)
#define FLEETX_ZEN_3
constexpr bool kBlocksInL3 = true;
#else
constexpr bool kBlocksInL3 = false;
#endif
constexpr Index kLongestInL3 = 512;

// c[rows, cols] = a[rows, depth] b[depth, cols].
template <class Right>
struct MatmulOf {
  Matrix a;
  Right b;
  Result c;
  Index rows, cols, depth;

  // The depth is summed in equal blocks, each added to c in turn. Shorter ones allow wider
  // blocks of b, which share the cost of copying a transposed a.
  Index k_block() const {
    const Index longest = kBlocksInL3 ? kLongestInL3 : a.row_stride == 1 ? 192 : 384;
    return round_up(ceil_div(depth, ceil_div(depth, longest)), 16);
  }
};
using Matmul = MatmulOf<Matrix>;

// Whether there is nothing to multiply. If so, c has its result.
inline bool is_trivial(const Result& c, Index rows, Index cols, Index depth) {
  if (depth == 0 && !c.accumulate) std::fill_n(c.data, rows * cols, 0.0f);
  return rows == 0 || cols == 0 || depth == 0;
}

// The size of a packed block of the right factor: under half of L2, or a part of L3.
Index block_floats();

// Calls body(rows, columns) for parts of a result, each of which needs one such block.
template <class Body>
void for_each_part(Index rows, Index cols, Index packed_depth, Index row_unit, Body body) {
  const Index panels = ceil_div(cols, kTileCols);
  Index across = ceil_div(panels, block_floats() / (packed_depth * kTileCols)), down = 1;
  const Index threads = omp_in_parallel() ? 1 : thread_count;  // the others have work of their own
  // To give all threads equal work: more parts across read a again, and more down pack b again.
  if (rows <= cols) across = std::min(panels, round_up(across, threads));
  const auto uneven = [&] { return round_up(across * down, threads) * 8 > across * down * 9; };
  while (uneven() && rows / (down + 1) >= std::max<Index>(row_unit, 4 * kTileRows)) ++down;

  parallel_for(across * down, [&](Index task) {
    // In half panels, so that an odd number of panels is shared evenly.
    body(share(rows, row_unit, task / across, down), share(cols, kTileCols / 2, task % across, across));
  });
}

// One thread's part.
template <class Right>
void multiply_on_zen_3(const MatmulOf<Right>& part);

// For so few rows that reading b takes longer than the arithmetic.
constexpr Index kFewRows = 16;
void multiply_few_rows(const Matmul& matmul);
void multiply_few_rows(const MatmulOf<PackedMatrix>& matmul);  // of bfloat16, and not transposed

}  // namespace fleetx
