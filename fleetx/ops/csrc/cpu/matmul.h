// The whole matmul. Both ways to compute it add in one order, so a row's result has the
// same bits in a batch of any size.
#pragma once

#include "tiles.h"

namespace fleetx {

// c[rows, cols] = a[rows, depth] b[depth, cols].
struct Matmul {
  Matrix a, b;
  Result c;
  Index rows, cols, depth;

  // The depth is summed in equal blocks, each added to c in turn. Shorter ones allow wider
  // blocks of b, which share the cost of copying a transposed a.
  Index k_block() const {
    const Index longest = a.col_stride == 1 ? 384 : 192;
    return round_up(ceil_div(depth, ceil_div(depth, longest)), 16);
  }
  Result result_of_stretch(Index k) const { return k == 0 ? c : Result{c.data, c.row_stride, true}; }
};

// For so few rows that reading b takes longer than the arithmetic.
constexpr Index kFewRows = 16;
void multiply_few_rows(const Matmul& matmul);

}  // namespace fleetx
