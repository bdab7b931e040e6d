// The random bits of dropout and of sampling. common/hashing.py holds the NumPy reference.
#pragma once

#include "simd.h"

namespace fleetx {

// For the columns [first, first + kLanes) of the row that has this key.
FLEETX_INLINE Bits column_bits(std::uint64_t key, Index first) {
  Bits x = (lane_numbers() + static_cast<std::uint32_t>(first)) * 0x9E3779B9u + static_cast<std::uint32_t>(key);
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13) ^ static_cast<std::uint32_t>(key >> 32)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

}  // namespace fleetx
