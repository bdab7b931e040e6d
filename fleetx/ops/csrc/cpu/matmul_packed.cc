#include "matmul_packed.h"

#include "parallel.h"
#include "weight_types.h"

namespace fleetx {
namespace {

template <class Type>
const typename Type::Block* block_at(const PackedMatrix& b, Index output) {
  return static_cast<const typename Type::Block*>(b.data) + (b.output + output) / kLanes * b.blocks + b.input / kBlock;
}

// A block has an output in each lane, as a panel has.
template <class Type>
void unpack_rows(const PackedMatrix& b, Index inputs, Index outputs, Packed to) {
  for (Index output = 0; output < outputs; output += kLanes) {
    const auto* block = block_at<Type>(b, output);
    for (Index input = -(b.input % kBlock); input < inputs; input += kBlock, ++block) {
      if (input >= 0 && input + kBlock <= inputs) {
        Type::unpack(*block, to.at(input, output), kTileCols);
        continue;
      }
      alignas(64) float values[kBlock][kLanes];
      Type::unpack(*block, values[0], kLanes);
      for (Index k = std::max<Index>(0, input); k < std::min(inputs, input + kBlock); ++k) {
        store(to.at(k, output), load(values[k - input]));
      }
    }
  }
}

template <class Type>
void unpack_columns(const PackedMatrix& b, Index inputs, Index outputs, Packed to) {
  for_each_vector(outputs, [&](Index output, auto height) {
    const auto* block = block_at<Type>(b, output);
    for (Index input = -(b.input % kBlock); input < inputs; input += kBlock, ++block) {
      alignas(64) float values[kBlock][kLanes];
      Type::unpack(*block, values[0], kLanes);
      for (Index col = std::max<Index>(0, input); col < std::min(inputs, input + kBlock); col += kLanes) {
        Vec square[kLanes];
        load_square(square, values[col - input], kLanes, kLanes, kLanes);
        transpose(square);
        float* panel = to.at(output, col);
        for (int i = 0; i < height; ++i) store(panel + i * kTileCols, square[i]);
      }
    }
  });
}

}  // namespace

PackedMatrix stored_packed(const void* data, Index type, Index rows, Index cols, bool is_transposed) {
  return {data, type, ceil_div(is_transposed ? cols : rows, kBlock), is_transposed};
}

Packed pack(PackedMatrix b, Index depth, Index cols, float* buffer) {
  const Packed to{buffer, depth};
  with_type(b.type, [&](auto kind) {
    using Type = decltype(kind);
    b.is_transposed ? unpack_columns<Type>(b, cols, depth, to) : unpack_rows<Type>(b, depth, cols, to);
  });
  return to;
}

PackedPairs pack_right_pairs(PackedMatrix b, Index depth, Index cols, float* buffer) {
  static thread_local Scratch scratch;
  float* const panel = scratch.reserve(packed_size(depth, kTileCols));
  PackedPairs packed{};
  for (Index col = 0; col < cols; col += kTileCols) {
    const Index width = std::min(kTileCols, cols - col);
    pack(b.from(0, col), depth, width, panel);
    packed = pack_right_pairs(Matrix{panel, kTileCols, 1}, depth, width, buffer + col * padded_pairs(depth));
  }
  packed.data = buffer;
  return packed;
}

Upcoming upcoming(PackedMatrix b, Index rows, Index cols) {
  if (rows <= 0 || cols <= 0) return {};
  const Index inputs = b.is_transposed ? cols : rows, outputs = b.is_transposed ? rows : cols;
  Upcoming next;
  with_type(b.type, [&](auto kind) {
    using Type = decltype(kind);
    constexpr Index kFloats = sizeof(typename Type::Block) / sizeof(float);
    // Blocks do not start on cache lines, so a run of them may reach into one more.
    const Index length = ceil_div(b.input % kBlock + inputs, kBlock) * kFloats + kLineFloats - 1;
    next = {reinterpret_cast<const float*>(block_at<Type>(b, 0)), b.blocks * kFloats, ceil_div(outputs, kLanes), length};
  });
  return next;
}

}  // namespace fleetx
