// The building blocks of a matmul in bfloat16 with sums in float32. Both AVX512-BF16 and AMX take
// two steps of the depth at once, so the factors are rounded into pairs as they are packed.
#pragma once

#include "tiles.h"

namespace fleetx {

// AMX takes whole tiles of 16 rows, 16 pairs and 16 columns, so zeros fill the factors up to these.
constexpr Index kPairUnit = 16;

constexpr Index padded_pairs(Index depth) { return round_up(ceil_div(depth, 2), kPairUnit); }
constexpr Index left_size(Index rows, Index depth) { return round_up(rows, kPairUnit) * padded_pairs(depth); }

// Whether there is AMX, and the system lets us use it. If so, each tile of a packed factor is contiguous.
bool uses_amx();

// A right-hand factor, as panels of [pairs, panel_cols].
struct PackedPairs {
  float* data;
  Index pairs, panel_cols;

  // `k` is a multiple of 2 kPairUnit, and `col` of panel_cols.
  PackedPairs from(Index k, Index col) const { return {data + col * pairs + k / 2 * panel_cols, pairs, panel_cols}; }
};

// Packs a[rows, depth] into `buffer`, which holds left_size(rows, depth) pairs. Every 16th row starts
// at row x padded_pairs(depth).
template <class T>
const float* pack_left_pairs(MatrixOf<T> a, Index rows, Index depth, float* buffer);

// `buffer` holds packed_size(padded_pairs(depth), cols) pairs.
template <class T>
PackedPairs pack_right_pairs(MatrixOf<T> b, Index depth, Index cols, float* buffer);

// c[rows, cols] = a[rows, depth] b[depth, cols], for packed factors.
void multiply_pairs(const float* a, PackedPairs b, Result c, Index rows, Index cols, Index depth);

// The same, if uses_amx(). `pairs` is padded. It fetches `after` during its last rows.
void multiply_on_amx(const float* a, PackedPairs b, Result c, Index rows, Index cols, Index pairs, Upcoming after);

}  // namespace fleetx
