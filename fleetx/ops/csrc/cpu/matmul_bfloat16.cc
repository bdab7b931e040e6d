// The matmul of mixed precision: both factors are rounded to bfloat16, and the sums are float32.
// A row's result has the same bits in a batch of any size.
#include "bfloat16.h"
#include "matmul.h"
#include "pairs.h"
#include "product.h"

namespace fleetx {
namespace {

constexpr Index kLongestBlock = 768;     // of the depth
constexpr Index kLongestOnAmx = 576;     // at which 32 rows of the left factor stay in L1
constexpr Index kSlabRows = 4096;        // of the left factor, which all threads read from one packed copy
constexpr Index kRowUnit = 48;           // whole tiles both for AMX and for vectors
constexpr Index kWidestByStrips = 1024;  // a wider result has many parts, which would each pack the strips

// For one block of the depth, and one slab of the rows.
template <class A, class B>
void multiply_block(MatrixOf<A> a, B b, Result c, Index rows, Index cols, Index depth) {
  constexpr Index kStrip = 128;
  static thread_local Scratch left_scratch;
  const Index pairs = padded_pairs(depth);
  float* const left = left_scratch.reserve(left_size(rows, depth));
  parallel_for(ceil_div(rows, kStrip), [&](Index strip) {
    const Index row = strip * kStrip;
    pack_left_pairs(a.from(row, 0), std::min(kStrip, rows - row), depth, left + row * pairs);
  });
  for_each_part(rows, cols, pairs, kRowUnit, [&](Span down, Span across) {
    static thread_local Scratch scratch;
    float* buffer = scratch.reserve(packed_size(pairs, across.count));
    multiply_pairs(left + down.first * pairs,
                   pack_right_pairs(b.from(0, across.first), depth, across.count, buffer),
                   c.from(down.first, across.first), down.count, across.count, depth);
  });
}

// AMX outruns L3, so each thread packs a strip of the left factor just before it needs it, and fetches
// the next one meanwhile.
template <class A, class B>
void multiply_by_strips(MatrixOf<A> a, B b, Result c, Index rows, Index cols, Index depth, Index k_block) {
  constexpr Index kStrip = 2 * kPairUnit, kPerFloat = sizeof(float) / sizeof(A);
  for_each_part(rows, cols, k_block / 2, kStrip, [&](Span down, Span across) {
    static thread_local Scratch left_scratch, right_scratch;
    float* left = left_scratch.reserve(left_size(kStrip, k_block));
    float* buffer = right_scratch.reserve(packed_size(k_block / 2, across.count));
    for (Index k = 0; k < depth; k += k_block) {
      const Index length = std::min(k_block, depth - k), stop = down.first + down.count;
      const PackedPairs right = pack_right_pairs(b.from(k, across.first), length, across.count, buffer);
      for (Index row = down.first; row < stop; row += kStrip) {
        const Index height = std::min(kStrip, stop - row);
        const Upcoming next{reinterpret_cast<const float*>(a.from(row + height, k).data), a.row_stride / kPerFloat,
                            std::min(kStrip, stop - row - height), length / kPerFloat};
        multiply_on_amx(pack_left_pairs(a.from(row, k), height, length, left), right,
                        c.for_block_at(k).from(row, across.first), height, across.count, padded_pairs(length), next);
      }
    }
  });
}

template <class A, class B>
void multiply_rounded(MatrixOf<A> a, B b, Result c, Index rows, Index cols, Index depth) {
  const Index longest = uses_amx() ? kLongestOnAmx : kLongestBlock;
  const Index k_block = round_up(ceil_div(depth, ceil_div(depth, longest)), 2 * kPairUnit);
  if (uses_amx() && a.col_stride == 1 && cols <= kWidestByStrips) {
    return multiply_by_strips(a, b, c, rows, cols, depth, k_block);
  }
  for (Index row = 0; row < rows; row += kSlabRows) {
    for (Index k = 0; k < depth; k += k_block) {
      multiply_block(a.from(row, k), b.from(k, 0), c.for_block_at(k).from(row, 0), std::min(kSlabRows, rows - row),
                     cols, std::min(k_block, depth - k));
    }
  }
}

}  // namespace

// As fleetx_matmul. Each factor is float32, or else bfloat16 already. The right one may also be packed.
FLEETX_KERNEL fleetx_matmul_bfloat16(const void* a, Index transpose_a, const void* b, Index transpose_b,
                                     const float* bias, float* c, Index accumulate, Index rows, Index cols,
                                     Index depth, Index a_is_bfloat16, Index b_type) {
  const Result result{c, cols, accumulate != 0, bias};
  if (is_trivial(result, rows, cols, depth)) return;
  with_values(a, a_is_bfloat16, [&](auto left) {
    const auto multiply_by = [&](auto right) {
      multiply_rounded(stored(left, rows, depth, transpose_a), right, result, rows, cols, depth);
    };
    if (b_type >= kFirstPacked) return multiply_by(stored_packed(b, b_type - kFirstPacked, depth, cols, transpose_b));
    with_values(b, b_type, [&](auto right) { multiply_by(stored(right, depth, cols, transpose_b)); });
  });
}

}  // namespace fleetx
