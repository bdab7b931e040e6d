// The building blocks of a matmul in bfloat16 with sums in float32. Both AVX512-BF16 and AMX take
// two steps of the depth at once, so the factors are rounded into pairs as they are packed.
#pragma once

#include "tiles.h"

namespace fleetx {

// AMX takes whole tiles of 16 rows, 16 pairs and 16 columns, so zeros fill the factors up to these.
constexpr Index kPairUnit = 16;

constexpr Index padded_pairs(Index depth) { return round_up(ceil_div(depth, 2), kPairUnit); }
constexpr Index left_size(Index rows, Index depth) { return round_up(rows, kPairUnit) * padded_pairs(depth); }

// A right-hand factor, as panels of [pairs, kTileCols].
struct PackedPairs {
  Packed pairs;

  // `k` is even, and `col` a multiple of kTileCols.
  PackedPairs from(Index k, Index col) const { return {pairs.from(k / 2, col)}; }
};

// Packs a[rows, depth] as rows of pairs into `buffer`, which holds left_size(rows, depth) of them.
template <class T>
Matrix pack_left_pairs(MatrixOf<T> a, Index rows, Index depth, float* buffer);

// `buffer` holds packed_size(padded_pairs(depth), cols) pairs.
template <class T>
PackedPairs pack_right_pairs(MatrixOf<T> b, Index depth, Index cols, float* buffer);

// c[rows, cols] = a[rows, depth] b[depth, cols], for packed factors.
void multiply_pairs(Matrix a, PackedPairs b, Result c, Index rows, Index cols, Index depth);

// The same on AMX. It returns false if there is none, or if the system does not let us use it.
bool multiply_on_amx(Matrix a, Packed b, Result c, Index rows, Index cols, Index pairs);

}  // namespace fleetx
