// Paddle's bundled BLAS is from 2019 and runs at under half speed on AMD cores, and attention
// needs products small enough to stay in cache. This one serves both.
#include "matmul.h"

#include <unistd.h>

#include <array>

#include "parallel.h"

namespace fleetx {
namespace {

template <int Rows, int Vectors>
void multiply_tile(const Matrix& a, const float* panel, const Result& c, Index cols, Index depth) {
  const Index row_stride = a.row_stride, col_stride = a.col_stride;
  Vec sums[Rows][Vectors] = {};
  for (int r = 0; r < Rows; ++r) {
    for (int i = 0; i < Vectors * kLanes; i += 16) __builtin_prefetch(c.data + r * c.row_stride + i, 1);
  }

  const float* column = a.data;
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, column += col_stride, panel += kTileCols) {
    Vec right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(panel + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(column[r * row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] += left * right[v];
    }
  }

  const Result out = c;
  const auto finish = [&](Index row, Index col, Vec sum, int count) __attribute__((always_inline)) {
    float* to = out.data + row * out.row_stride + col;
    if (out.accumulate) sum += load(to, count);
    if (out.bias) sum += load(out.bias + col, count);
    store(to, sum, count);
  };
  const int last = static_cast<int>(cols) - (Vectors - 1) * kLanes;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      if (v + 1 < Vectors || last == kLanes) {
        finish(r, v * kLanes, sums[r][v], kLanes);
      } else {
        finish(r, v * kLanes, sums[r][v], last);
      }
    }
  }
}

template <int... Shape>
constexpr auto tile_kernels(std::integer_sequence<int, Shape...>) {
  return std::array{&multiply_tile<Shape / kTileVectors + 1, Shape % kTileVectors + 1>...};
}

constexpr auto kTileKernels = tile_kernels(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

Result offset(Result c, Index row, Index col) {
  return {c.data + row * c.row_stride + col, c.row_stride, c.accumulate, c.bias ? c.bias + col : nullptr};
}

// Where column `col` of the first row lies in a packed matrix.
Index packed_column(Index col, Index depth) {
  return col / kTileCols * depth * kTileCols + col % kTileCols;
}

void pack_rows(Matrix b, Index depth, Index cols, float* buffer) {
  for (Index k = 0; k < depth; ++k) {
    const float* row = b.data + k * b.row_stride;
    for_each_vector(cols, [&](Index col, auto count) {
      __builtin_prefetch(row + 4 * b.row_stride + col);
      store(buffer + packed_column(col, depth) + k * kTileCols, load(row + col, count));
    });
  }
}

void pack_columns(Matrix b, Index depth, Index cols, float* buffer) {
  for_each_vector(cols, [&](Index col, auto width) {
    float* panel = buffer + packed_column(col, depth);
    for_each_vector(depth, [&](Index k, auto height) {
      Vec square[kLanes] = {};
      for (int i = 0; i < width; ++i) square[i] = load(b.from(k, col + i).data, height);
      transpose(square);
      for (int i = 0; i < height; ++i) store(panel + (k + i) * kTileCols, square[i]);
    });
  });
}

constexpr Index kBlockDepth = 384;          // a tile's rows of the left factor stay in L1
constexpr Index kStripRows = 8 * kTileRows;  // rows of a transposed left factor copied at once

// The packed block of the right factor takes under half of L2.
Index widest_block() {
  Index cache = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  const Index cols = std::max<Index>(cache, 512 << 10) * 2 / 5 / (kBlockDepth * sizeof(float));
  return std::min<Index>(cols, 512) / kTileCols * kTileCols;
}

// Reading a transposed left factor in place would touch a new cache line for every product.
void multiply_transposed(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth) {
  static thread_local Scratch scratch;
  float* strip = scratch.reserve(kStripRows * kBlockDepth);
  for (Index first = 0; first < rows; first += kStripRows) {
    const Index height = std::min(kStripRows, rows - first);
    for (Index k = 0; k < depth; ++k) {
      const float* from = a.from(first, k).data;
      for (Index r = 0; r < kStripRows; r += 16) __builtin_prefetch(from + 8 * a.col_stride + r);
      Index r = 0;
      for (; r + kTileRows <= height; r += kTileRows) {
        std::memcpy(strip + r * depth + k * kTileRows, from + r, kTileRows * sizeof(float));
      }
      if (r < height) std::copy(from + r, from + height, strip + r * depth + k * kTileRows);
    }
    for (Index r = 0; r < height; r += kTileRows) {
      multiply({strip + r * depth, 1, kTileRows}, b, offset(c, first + r, 0),
               std::min<Index>(kTileRows, height - r), cols, depth);
    }
  }
}

void multiply_block(Matrix a, Matrix b, Result c, Index rows, Index cols, Index depth) {
  static thread_local Scratch scratch;
  float* buffer = scratch.reserve(packed_size(kBlockDepth, cols));
  const Index step = std::min(kBlockDepth, round_up(ceil_div(depth, ceil_div(depth, kBlockDepth)), 16));
  for (Index k = 0; k < depth; k += step) {
    const Index length = std::min(step, depth - k);
    const Packed packed = pack(b.from(k, 0), length, cols, buffer);
    (a.col_stride == 1 ? multiply : multiply_transposed)(a.from(0, k), packed, c, rows, cols, length);
    c.accumulate = true;
    c.bias = nullptr;
  }
}

}  // namespace

Packed pack(Matrix b, Index depth, Index cols, float* buffer) {
  (b.col_stride == 1 ? pack_rows : pack_columns)(b, depth, cols, buffer);
  return {buffer, depth};
}

void multiply(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth) {
  for (Index row = 0; row < rows; row += kTileRows) {
    const Index height = std::min<Index>(kTileRows, rows - row);
    for (Index col = 0; col < cols; col += kTileCols) {
      const Index width = std::min(kTileCols, cols - col);
      const auto kernel = kTileKernels[(height - 1) * kTileVectors + ceil_div(width, kLanes) - 1];
      kernel(a.from(row, 0), b.data + col * b.depth, offset(c, row, col), width, depth);
    }
  }
}

// c[rows, cols] = a b + bias, added to c if `accumulate`. Each factor is contiguous, and is stored
// transposed if its flag is set.
FLEETX_KERNEL fleetx_matmul(const float* a, Index transpose_a, const float* b, Index transpose_b,
                            const float* bias, float* c, Index accumulate, Index rows, Index cols,
                            Index depth) {
  if (rows == 0 || cols == 0) return;
  if (depth == 0) {
    if (!accumulate) std::fill_n(c, rows * cols, 0.0f);
    return;
  }
  const Matrix left = transpose_a ? Matrix{a, 1, rows} : Matrix{a, depth, 1};
  const Matrix right = transpose_b ? Matrix{b, 1, depth} : Matrix{b, cols, 1};
  const Result result{c, cols, accumulate != 0, bias};

  // Threads share nothing: each packs for its own block of c. Rows are divided only as far as it
  // takes to give all threads equal work, since every division packs b again.
  static const Index widest = widest_block();
  const Index width = round_up(ceil_div(cols, ceil_div(cols, widest)), kTileCols);
  const Index across = ceil_div(cols, width);
  Index down = 1;
  const auto uneven = [&] { return round_up(across * down, thread_count) * 8 > across * down * 9; };
  while (uneven() && rows / (down + 1) >= 4 * kTileRows) ++down;
  const Index height = round_up(ceil_div(rows, down), kTileRows);
  down = ceil_div(rows, height);

  parallel_for(across * down, [&](Index task) {
    const Index row = task % down * height, col = task / down * width;
    multiply_block(left.from(row, 0), right.from(0, col), offset(result, row, col),
                   std::min(height, rows - row), std::min(width, cols - col), depth);
  });
}

}  // namespace fleetx
