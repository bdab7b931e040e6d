#include "tiles.h"

#include <array>

#include "bfloat16.h"

namespace fleetx {
namespace {

constexpr int kStepsPerFetch = 4, kStepsPerUpcoming = 4;

FLEETX_INLINE Bits splat_bits(const float* from) {
  std::uint32_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits + Bits{};
}

// Adds term(sum, left, right) for each row of `column` and each vector of `panel`.
template <int Rows, int Vectors, class Term>
FLEETX_INLINE void add_outer_product(Vec (&sums)[Rows][Vectors], const float* column, Index row_stride,
                                     const float* panel, Term term) {
  Bits right[Vectors];
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) right[v] = (Bits)load(panel + v * kLanes);
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    const Bits left = splat_bits(column + r * row_stride);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = term(sums[r][v], left, right[v]);
  }
}

template <bool Pairs, int Rows, int Vectors>
void tile_kernel(const Matrix& a, const float* panel, const Result& c, Index cols, Index depth, Upcoming& next) {
  const Index row_stride = a.row_stride, col_stride = a.col_stride;
  const float* column = a.data;
  Vec sums[Rows][Vectors] = {};
  const auto add = [&](auto term) __attribute__((always_inline)) {
    add_outer_product(sums, column, row_stride, panel, term);
  };
  const auto add_next_term = [&]() __attribute__((always_inline)) {
    if constexpr (!Pairs) {
      add([](Vec sum, Bits x, Bits y) { return sum + (Vec)x * (Vec)y; });
    } else {
#if defined(__AVX512BF16__)
      add([](Vec sum, Bits x, Bits y) { return (Vec)_mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y); });
#else
      // As that instruction is defined: the odd values first, and a rounding after each sum.
      add([](Vec sum, Bits x, Bits y) { return sum + (Vec)(x & kHighHalf) * (Vec)(y & kHighHalf); });
      asm volatile("" ::: "memory");  // loading the factors again keeps the sums in registers
      add([](Vec sum, Bits x, Bits y) { return sum + (Vec)(x << 16) * (Vec)(y << 16); });
#endif
    }
    column += col_stride, panel += kTileCols;
  };

  // The result's lines are fetched one by one, since all at once would stall the multiply-adds.
  for (int r = 0; r < Rows && depth >= kStepsPerFetch * Vectors; ++r, depth -= kStepsPerFetch * Vectors) {
#pragma GCC unroll 1
    for (int v = 0; v < Vectors; ++v) {
      __builtin_prefetch(c.data + r * c.row_stride + v * kLanes, 1);
#pragma GCC unroll 4
      for (int i = 0; i < kStepsPerFetch; ++i) add_next_term();
    }
  }
  Upcoming upcoming = next;
  for (; upcoming.rows > 0 && depth >= kStepsPerUpcoming; depth -= kStepsPerUpcoming) {
    upcoming.fetch_line();
#pragma GCC unroll 2
    for (int i = 0; i < kStepsPerUpcoming; ++i) add_next_term();
  }
  next = upcoming;
#pragma GCC unroll 2
  for (; depth > 0; --depth) add_next_term();

  const int last = static_cast<int>(cols) - (Vectors - 1) * kLanes;
  Result out = c;
  if (last == kLanes) {
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r, out.data += out.row_stride) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) out.put(v * kLanes, sums[r][v]);
    }
    return;
  }
  Vec spilled[Rows][Vectors];  // indexing `sums` itself would move it out of the registers
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) spilled[i / Vectors][i % Vectors] = sums[i / Vectors][i % Vectors];
#pragma GCC unroll 1
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int r = i / Vectors, v = i % Vectors;
    out.from(r, 0).put(v * kLanes, spilled[r][v], v + 1 < Vectors ? kLanes : last);
  }
}

template <bool Pairs, int... Shape>
constexpr auto tile_kernels(std::integer_sequence<int, Shape...>) {
  return std::array{&tile_kernel<Pairs, Shape / kTileVectors + 1, Shape % kTileVectors + 1>...};
}

template <bool Pairs>
constexpr auto kTileKernels = tile_kernels<Pairs>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

void pack_rows(Matrix b, Index depth, Index cols, Packed to) {
  constexpr Index kRun = 4;  // rows read side by side
  for (Index k = 0; k < depth; k += kRun) {
    const Index height = std::min<Index>(kRun, depth - k);
    for_each_vector(cols, [&](Index col, auto width) {
      const float* from = b.from(k, col).data;
      float* panel = to.at(k, col);
      for (Index i = 0; i < height; ++i, from += b.row_stride) {
        prefetch(from + kRun * b.row_stride);
        store(panel + i * kTileCols, load(from, width));
      }
    });
  }
}

void pack_columns(Matrix b, Index depth, Index cols, Packed to) {
  for_each_vector(cols, [&](Index col, auto width) {
    for_each_vector(depth, [&](Index k, auto height) {
      Vec square[kLanes];
      if (col + kLanes < cols) {
        for (int i = 0; i < kLanes; ++i) prefetch(b.from(k, col + kLanes + i).data);
      }
      load_square(square, b.from(k, col).data, b.col_stride, width, height);
      transpose(square);
      float* panel = to.at(k, col);
      for (int i = 0; i < height; ++i) store(panel + i * kTileCols, square[i]);
    });
  });
}

}  // namespace

Packed pack(Matrix b, Index depth, Index cols, float* buffer) {
  (b.col_stride == 1 ? pack_rows : pack_columns)(b, depth, cols, {buffer, depth});
  return {buffer, depth};
}

template <bool Pairs>
void multiply(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth, Upcoming& next) {
  for (Index row = 0; row < rows; row += kTileRows) {
    const Index height = std::min<Index>(kTileRows, rows - row);
    for (Index col = 0; col < cols; col += kTileCols) {
      const Index width = std::min(kTileCols, cols - col);
      const auto kernel = kTileKernels<Pairs>[(height - 1) * kTileVectors + ceil_div(width, kLanes) - 1];
      kernel(a.from(row, 0), b.data + col * b.depth, c.from(row, col), width, depth, next);
    }
  }
}

template void multiply<false>(Matrix, Packed, Result, Index, Index, Index, Upcoming&);
template void multiply<true>(Matrix, Packed, Result, Index, Index, Index, Upcoming&);

}  // namespace fleetx
