// Dropout masks as a hash of where a value lies in the run. ops/dropout.py holds the NumPy reference.
#pragma once

#include "hashing.h"

namespace fleetx {

// The mask of one row: of one token's features, or of one query's attention weights.
struct RowMask {
  std::uint64_t key;
  std::uint32_t threshold;
  float scale;

  // Zeroes or rescales the values in columns [col, col + kLanes).
  FLEETX_INLINE Vec apply(Vec values, Index col) const {
    if (threshold == 0) return values;
    return values * (column_bits(key, col) >= threshold ? splat(scale) : Vec{});
  }
};

// Each row has a 64-bit key, which Python derives from the seed, layer, sample and position.
struct Dropout {
  const std::uint64_t* row_keys;  // null for no dropout
  double probability;

  RowMask row(Index number) const {
    if (!row_keys) return {};
    return {row_keys[number], static_cast<std::uint32_t>(probability * 4294967296.0),
            static_cast<float>(1.0 / (1.0 - probability))};
  }
};

}  // namespace fleetx
