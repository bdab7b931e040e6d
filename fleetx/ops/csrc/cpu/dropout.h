// Dropout masks as a hash of where a value lies in the run. ops/dropout.py holds the NumPy reference.
#pragma once

#include "simd.h"

namespace fleetx {

// The mask of one row: of one token's features, or of one query's attention weights.
struct RowMask {
  std::uint32_t low, high, threshold;
  float scale;

  // Zeroes or rescales the values in columns [col, col + kLanes).
  FLEETX_INLINE Vec apply(Vec values, Index col) const {
    if (threshold == 0) return values;
    Bits x = (lane_numbers() + static_cast<std::uint32_t>(col)) * 0x9E3779B9u + low;
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13) ^ high) * 0xC2B2AE35u;
    return values * ((x ^ (x >> 16)) >= threshold ? splat(scale) : Vec{});
  }
};

// Each row has a 64-bit key, which Python derives from the seed, layer, sample and position.
struct Dropout {
  const std::uint64_t* row_keys;  // null for no dropout
  double probability;

  RowMask row(Index number) const {
    if (!row_keys) return {};
    const std::uint64_t key = row_keys[number];
    return {static_cast<std::uint32_t>(key), static_cast<std::uint32_t>(key >> 32),
            static_cast<std::uint32_t>(probability * 4294967296.0),
            static_cast<float>(1.0 / (1.0 - probability))};
  }
};

}  // namespace fleetx
