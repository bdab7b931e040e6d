// A weight of packed.cc as the right factor of the float matmuls. It is dequantized where those pack
// their factor anyway, so a product has the bits that it would have with the same values in float32.
#pragma once

#include "pairs.h"
#include "tiles.h"

namespace fleetx {

// [inputs, outputs], or its transpose. A view starts at an input and an output that kLanes divides.
struct PackedMatrix {
  const void* data;
  Index type, blocks;  // of a panel, which runs through all inputs
  bool is_transposed;
  Index input = 0, output = 0;

  PackedMatrix from(Index row, Index col) const {
    if (is_transposed) std::swap(row, col);
    return {data, type, blocks, is_transposed, input + row, output + col};
  }
};

PackedMatrix stored_packed(const void* data, Index type, Index rows, Index cols, bool is_transposed);

// These do what their namesakes do for a matrix of floats.
Packed pack(PackedMatrix b, Index depth, Index cols, float* buffer);
PackedPairs pack_right_pairs(PackedMatrix b, Index depth, Index cols, float* buffer);
Upcoming upcoming(PackedMatrix b, Index rows, Index cols);

}  // namespace fleetx
