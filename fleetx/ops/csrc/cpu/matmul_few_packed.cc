// Decoding's matmul for a packed weight in bfloat16. It reads the weight once and in place.
#include "matmul.h"
#include "weight_types.h"

namespace fleetx {
namespace {

constexpr Index kColsPerTask = 64;  // a packed weight has a multiple of this many
constexpr Index kBytesAhead = 4096;  // over all the panels of a tile
constexpr int kPairsPerLine = std::max<int>(1, 64 / sizeof(Bits));

// Adds the products of input k, which is in the high or the low half of each pair.
template <bool High, int Rows, int Panels>
FLEETX_INLINE void add_input(Vec (&sums)[Rows][Panels], Matrix a, Index k, const Bits* pairs, Index stride) {
#pragma GCC unroll 4
  for (int panel = 0; panel < Panels; ++panel) {
    const Bits pair = pairs[panel * stride];
    const Vec weights = (Vec)(High ? pair & kHighHalf : pair << 16);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) sums[row][panel] += splat(a.data[row * a.row_stride + k]) * weights;
  }
}

template <int Rows>
void multiply_tile(const MatmulOf<PackedMatrix>& p, Index row, Index first, Index last) {
  constexpr int kPanels = Rows <= kPackedRows / 2 ? 4 : 2;
  constexpr Index kAhead = kBytesAhead / kPanels / sizeof(Bits);
  const Index stride = p.b.blocks * kBlock / 2, k_block = p.k_block();  // a panel has `stride` pairs
  const Matrix a = p.a.from(row, 0);
  for (Index col = first; col < last; col += kPanels * kLanes) {
    const Bits* panels = static_cast<const Bits*>(p.b.data) + col / kLanes * stride;
    for (Index start = 0; start < p.depth; start += k_block) {
      const Index stop = std::min(p.depth, start + k_block);
      Vec sums[Rows][kPanels] = {};
      Index k = start;
      for (; k + 2 * kPairsPerLine <= stop; k += 2 * kPairsPerLine) {
        // Past the end of a panel, the one that takes its place comes next.
        const Index ahead = k / 2 + kAhead + (k / 2 + kAhead < stride ? 0 : (kPanels - 1) * stride);
        for (int panel = 0; panel < kPanels; ++panel) __builtin_prefetch(panels + panel * stride + ahead);
#pragma GCC unroll 4
        for (int i = 0; i < kPairsPerLine; ++i) {
          add_input<false>(sums, a, k + 2 * i, panels + k / 2 + i, stride);
          add_input<true>(sums, a, k + 2 * i + 1, panels + k / 2 + i, stride);
        }
      }
      for (; k < stop; ++k) {
        k % 2 ? add_input<true>(sums, a, k, panels + k / 2, stride) : add_input<false>(sums, a, k, panels + k / 2, stride);
      }
      const Result c = p.c.for_block_at(start).from(row, 0);
#pragma GCC unroll 4
      for (int panel = 0; panel < kPanels; ++panel) {
        const Index own = col + panel * kLanes;
        if (own >= last) break;
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) c.from(i, 0).put(own, sums[i][panel], std::min<Index>(kLanes, last - own));
      }
    }
  }
}

// Whole tiles of rows, and then the rest in powers of two.
template <int Rows = kPackedRows>
void multiply_rows(const MatmulOf<PackedMatrix>& p, Index row, Index first, Index last) {
  for (; row + Rows <= p.rows; row += Rows) multiply_tile<Rows>(p, row, first, last);
  if constexpr (Rows > 1) multiply_rows<Rows / 2>(p, row, first, last);
}

}  // namespace

void multiply_few_rows(const MatmulOf<PackedMatrix>& matmul) {
  parallel_for(ceil_div(matmul.cols, kColsPerTask), [&](Index task) {
    multiply_rows(matmul, 0, task * kColsPerTask, std::min(matmul.cols, (task + 1) * kColsPerTask));
  });
}

}  // namespace fleetx
