// Multiplies each head of x[rows, heads, ...] with its own part of weight[inputs, heads, size]: the
// `count` columns from `first` on, or the transpose of those. A row has the same bits in any batch.
#include "parallel.h"
#include "tiles.h"
#include "weight_types.h"

namespace fleetx {
namespace {

struct Product {
  Index rows, inputs, heads, size, first, count, transposed;
};

// columns_from(column, scratch) gives the weight's `count` columns from that one on.
template <class Columns>
void multiply_heads(const float* x, float* y, const Product& p, Columns columns_from) {
  const Index depth = p.transposed ? p.count : p.inputs, cols = p.transposed ? p.inputs : p.count;
  parallel_for(p.heads, [&](Index head) {
    static thread_local Scratch widened, panels;
    const Matrix part = columns_from(head * p.size + p.first, widened);
    const Packed right = pack(p.transposed ? part.transposed() : part, depth, cols, panels.reserve(packed_size(depth, cols)));
    multiply({x + head * depth, p.heads * depth, 1}, right, {y + head * cols, p.heads * cols}, p.rows, cols, depth);
  });
}

}  // namespace

FLEETX_KERNEL fleetx_per_head_matmul(const float* x, const void* weight, Index is_bfloat16, float* y, Index rows,
                                     Index inputs, Index heads, Index size, Index first, Index count, Index transposed) {
  multiply_heads(x, y, {rows, inputs, heads, size, first, count, transposed}, [&](Index column, Scratch& scratch) {
    if (!is_bfloat16) return Matrix{static_cast<const float*>(weight) + column, heads * size, 1};
    float* wide = scratch.reserve(inputs * count);
    for (Index k = 0; k < inputs; ++k) {
      convert(static_cast<const Bf16*>(weight) + k * heads * size + column, wide + k * count, count);
    }
    return Matrix{wide, count, 1};
  });
}

// The same for a weight of packed.cc. It does not round x.
FLEETX_KERNEL fleetx_packed_per_head_matmul(const float* x, const void* packed, Index type, float* y, Index rows,
                                            Index inputs, Index heads, Index size, Index first, Index count,
                                            Index transposed) {
  multiply_heads(x, y, {rows, inputs, heads, size, first, count, transposed}, [&](Index column, Scratch& scratch) {
    const Index blocks = ceil_div(inputs, kBlock), before = column % kLanes, stride = round_up(before + count, kLanes);
    float* wide = scratch.reserve(blocks * kBlock * stride);
    with_type(type, [&](auto kind) {
      using Type = decltype(kind);
      const auto* block = static_cast<const typename Type::Block*>(packed) + column / kLanes * blocks;
      for (Index col = 0; col < stride; col += kLanes) {
        for (Index k = 0; k < inputs; k += kBlock) Type::unpack(*block++, wide + k * stride + col, stride);
      }
    });
    return Matrix{wide + before, stride, 1};
  });
}

}  // namespace fleetx
