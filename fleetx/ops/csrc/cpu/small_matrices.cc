#include "small_matrices.h"

#include <array>

#include "bfloat16.h"

namespace fleetx {
namespace {

template <int Height, int Vectors>
void multiply_tile(const Matrix& a, const Rows& b, const Rows& c, const Addend& addend, Index depth) {
  const Index row_stride = a.row_stride, col_stride = a.col_stride, b_stride = b.stride;
  const float *column = a.data, *row = b.data;
  const Rows result = c, start = addend.rows;
  Vec sums[Height][Vectors] = {};
#pragma GCC unroll 6
  for (int r = 0; r < Height; ++r) {
    for (int i = 0; i < Vectors * kLanes; i += kLineFloats) {
      __builtin_prefetch(result[r] + i, 1);
      if (start) __builtin_prefetch(start[r] + i);
    }
  }
#pragma GCC unroll 2
  for (; depth > 0; --depth, column += col_stride, row += b_stride) {
    Vec right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(row + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Height; ++r) {
      const Vec left = splat(column[r * row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] += left * right[v];
    }
  }
  if (start) {
    const Vec scale = splat(addend.scale);
#pragma GCC unroll 24
    for (int i = 0; i < Height * Vectors; ++i) {
      sums[i / Vectors][i % Vectors] += scale * load(start[i / Vectors] + i % Vectors * kLanes);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Height * Vectors; ++i) {
    store(result[i / Vectors] + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
  }
}

template <int... Shape>
constexpr auto tiles_of(std::integer_sequence<int, Shape...>) {
  return std::array{&multiply_tile<Shape / kTileVectors + 1, Shape % kTileVectors + 1>...};
}

constexpr auto kTiles = tiles_of(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

}  // namespace

void multiply_small(Matrix a, Rows b, Rows c, Index rows, Index cols, Index depth, Addend addend, Triangle triangle) {
  for (Index col = 0; col < cols; col += kTileCols) {
    for (Index row = 0; row < rows; row += kTileRows) {
      const Index stop = std::min(rows, row + kTileRows);
      const Index width = std::min(kTileCols, (triangle == Triangle::kLowerResult ? stop : cols) - col);
      if (width <= 0) continue;
      const Index first = triangle == Triangle::kUpperFactor ? row : 0;
      const Index last = triangle == Triangle::kLowerFactor ? stop : depth;
      const auto tile = kTiles[(stop - row - 1) * kTileVectors + ceil_div(width, kLanes) - 1];
      tile(a.from(row, first), b.from(first, col), c.from(row, col), {addend.rows.from(row, col), addend.scale},
           last - first);
    }
  }
}

void substitute(Matrix m, Rows x, Index rows, Index cols) {
  for (Index row = 0; row < rows; row += kTileRows) {
    const Index height = std::min<Index>(kTileRows, rows - row);
    const Rows tile = x.from(row);
    if (row) multiply_small(m.from(row, 0), x, tile, height, cols, row, {tile});
    for (Index col = 0; col < cols; col += kLanes) {
      Vec solved[kTileRows];
#pragma GCC unroll 6
      for (int i = 0; i < kTileRows; ++i) {
        if (i == height) break;
        solved[i] = load(tile[i] + col);
#pragma GCC unroll 6
        for (int j = 0; j < i; ++j) solved[i] += *m.from(row + i, row + j).data * solved[j];
        store(tile[i] + col, solved[i]);
      }
    }
  }
}

void transpose_rows(Rows from, Rows to, Index rows, Index cols) {
  for_each_vector(rows, [&](Index row, auto height) {
    for_each_vector(cols, [&](Index col, auto width) {
      Vec square[kLanes];
      load_square(square, from[row] + col, from.stride, height, width);
      transpose(square);
      for (int i = 0; i < width; ++i) store(to[col + i] + row, square[i]);
    });
  });
}

void copy_rows(Rows from, Rows to, Index rows, Index cols) {
  for (Index row = 0; row < rows; ++row) {
    from ? convert(from[row], to[row], cols) : void(std::fill_n(to[row], cols, 0.0f));
  }
}

}  // namespace fleetx
