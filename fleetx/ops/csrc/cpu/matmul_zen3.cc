// Zen 3 has a small L2 and a fast L3. A block of the left factor stays in L2, while the panels of
// the right one pass by from L3. What is needed next is fetched among the multiply-adds.
#include <array>

#include "matmul.h"

#if defined(FLEETX_ZEN_3)

namespace fleetx {
namespace {

constexpr Index kBlockRows = 96, kMostRows = 132;  // a single block may have more, to spare a second
constexpr Index kRowStride = kLongestInL3 + kLineFloats;  // so that rows fall into different sets of L1
constexpr int kSteps = 4;                                 // of the depth, for each fetched line
constexpr Index kLastCols = 16 * kTileCols;               // during which the next block is fetched

// A tile's copy of the left factor keeps the order of the original. Its strides are constants, which
// leaves the innermost loop almost no work on addresses.
template <bool Transposed>
constexpr Index place_in_tile(Index row, Index k) {
  return Transposed ? k * kTileRows + row : row * kRowStride + k;
}

// Left to itself, GCC moves the sums between registers and loads the factors several times.
FLEETX_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// Fetches at most `lines` of `next`.
template <bool Transposed, int Rows, int Vectors>
void tile_kernel(const float* tile, const float* panel, const Result& c, Index cols, Index depth, Upcoming& next,
                 Index lines) {
  Vec sums[Rows][Vectors] = {};
  const auto add_terms = [&](auto steps) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int k = 0; k < steps; ++k) {
      Vec right[Vectors];
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) right[v] = load(panel + k * kTileCols + v * kLanes);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const Vec left = splat(tile[place_in_tile<Transposed>(r, k)]);
#pragma GCC unroll 2
        for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(left, right[v], sums[r][v]);
      }
    }
    tile += place_in_tile<Transposed>(0, steps), panel += steps * kTileCols, depth -= steps;
    asm("" : "+r"(tile), "+r"(panel));  // or each row would get a pointer of its own
  };
  constexpr std::integral_constant<int, kSteps> several;

  const float* row = c.data;
#pragma GCC unroll 1
  for (int r = 0; r < Rows && depth >= kSteps; ++r, row += c.row_stride) {
    __builtin_prefetch(row, 1), __builtin_prefetch(row + kTileCols - 1, 1);
    add_terms(several);
  }
  Upcoming upcoming = next;
  for (lines = std::min(lines, depth / kSteps); lines > 0 && upcoming.rows > 0; --lines) {
    upcoming.fetch_line();
    add_terms(several);
  }
  next = upcoming;
  while (depth >= kSteps) add_terms(several);
#pragma GCC unroll 1
  while (depth > 0) add_terms(std::integral_constant<int, 1>{});

  const auto put_sums = [&](auto last) __attribute__((always_inline)) {
    Result out = c;
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r, out.data += out.row_stride) {
      if constexpr (Vectors == 2) out.put(0, sums[r][0]);
      out.put((Vectors - 1) * kLanes, sums[r][Vectors - 1], last);
    }
  };
  const int last = static_cast<int>(cols) - (Vectors - 1) * kLanes;
  last == kLanes ? put_sums(std::integral_constant<int, kLanes>{}) : put_sums(last);
}

template <bool Transposed, int... Shape>
constexpr auto tile_kernels(std::integer_sequence<int, Shape...>) {
  return std::array{&tile_kernel<Transposed, Shape / kTileVectors + 1, Shape % kTileVectors + 1>...};
}

void copy_rows(Matrix a, Index rows, Index depth, float* block) {
  for (Index row = 0; row < rows; ++row) {
    const float* from = a.from(row, 0).data;
    for_each_vector(depth, [&](Index k, auto count) {
      prefetch(from + 2 * a.row_stride + k);
      store(block + row * kRowStride + k, load(from + k, count));
    });
  }
}

// A vector is longer than a tile is high. The next store overwrites what is too much.
void copy_columns(Matrix a, Index rows, Index depth, float* block) {
  for_each_vector(depth, [&](Index first, auto count) {
    for (Index row = 0; row < rows; row += kTileRows) {
      const float* from = a.from(row, first).data;
      float* to = block + row * kRowStride + first * kTileRows;
      const auto copy = [&](auto height) __attribute__((always_inline)) {
        for (int k = 0; k < count; ++k, from += a.col_stride) {
          prefetch(from + kLanes * a.col_stride);
          store(to + k * kTileRows, load(from, height));
        }
      };
      rows - row >= kLanes ? copy(std::integral_constant<int, kLanes>{}) : copy(static_cast<int>(rows - row));
    }
  });
}

Upcoming upcoming(Matrix m, Index rows, Index cols) {
  if (rows <= 0 || cols <= 0) return {};
  if (m.col_stride == 1) return {m.data, m.row_stride, rows, cols};
  return {m.data, m.col_stride, cols, rows};
}

Index lines_of(const Upcoming& next) { return next.rows * ceil_div(next.cols, kLineFloats); }

// A block of a transposed packed weight spans two panels, and is dequantized once for both.
constexpr Index cols_packed_at_once(const Matrix&) { return kTileCols; }
Index cols_packed_at_once(const PackedMatrix& b) { return b.is_transposed ? 2 * kTileCols : kTileCols; }

// The first block of rows packs each panel just before it needs it, and leaves it for the others.
template <bool Transposed, class Right>
void multiply_block_of_depth(const MatmulOf<Right>& p, Index k, Index depth, float* block, float* panels) {
  static constexpr auto kKernels = tile_kernels<Transposed>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
  const Index blocks = p.rows <= kMostRows ? 1 : ceil_div(p.rows, kBlockRows);
  const Index next_depth = std::min(depth, p.depth - k - depth);
  const Index at_once = cols_packed_at_once(p.b);
  const Result c = p.c.for_block_at(k);
  for (Index number = 0; number < blocks; ++number) {
    const auto [first, rows] = share(p.rows, kTileRows, number, blocks);
    const bool is_last = number + 1 == blocks;
    const Index tiles = ceil_div(rows, kTileRows);
    (Transposed ? copy_columns : copy_rows)(p.a.from(first, k), rows, depth, block);
    const Span after = share(p.rows, kTileRows, is_last ? 0 : number + 1, blocks);
    Upcoming next_block = is_last ? upcoming(p.a.from(0, k + depth), after.count, next_depth)
                                  : upcoming(p.a.from(after.first, k), after.count, depth);

    for (Index col = 0; col < p.cols; col += kTileCols) {
      const Index width = std::min(kTileCols, p.cols - col), rest = p.cols - col - width;
      float* panel = panels + (blocks > 1 ? col : col % at_once) * depth;
      Upcoming next_panel;
      if (number == 0 && col % at_once == 0) pack(p.b.from(k, col), depth, std::min(at_once, width + rest), panel);
      if (number == 0 && rest > 0) {
        if ((col + width) % at_once == 0) next_panel = upcoming(p.b.from(k, col + width), depth, std::min(at_once, rest));
      } else if (rest > 0 || !is_last) {
        next_panel = {rest > 0 ? panel + depth * kTileCols : panels, 0, 1, depth * kTileCols};
      } else {
        next_panel = upcoming(p.b.from(k + depth, 0), next_depth, std::min(at_once, p.cols));
      }
      const Index block_lines = rest < kLastCols ? lines_of(next_block) * width / (width + rest) : 0;
      const Index lines = ceil_div(lines_of(next_panel) + block_lines, std::max<Index>(1, tiles - 2));
      for (Index row = 0; row < rows; row += kTileRows) {
        const Index height = std::min<Index>(kTileRows, rows - row);
        const auto kernel = kKernels[(height - 1) * kTileVectors + (width > kLanes)];
        Upcoming& next = next_panel.rows > 0 || block_lines == 0 ? next_panel : next_block;
        kernel(block + row * kRowStride, panel, c.from(first + row, col), width, depth, next, lines);
      }
    }
  }
}

}  // namespace

template <class Right>
void multiply_on_zen_3(const MatmulOf<Right>& p) {
  static thread_local Scratch scratch;
  const Index k_block = p.k_block();
  float* block = scratch.reserve(kMostRows * kRowStride + packed_size(k_block, p.cols));
  const auto run = p.a.col_stride == 1 ? multiply_block_of_depth<false, Right> : multiply_block_of_depth<true, Right>;
  for (Index k = 0; k < p.depth; k += k_block) {
    run(p, k, std::min(k_block, p.depth - k), block, block + kMostRows * kRowStride);
  }
}

template void multiply_on_zen_3(const MatmulOf<Matrix>&);
template void multiply_on_zen_3(const MatmulOf<PackedMatrix>&);

}  // namespace fleetx

#endif
