// Single-threaded building blocks of a matmul, shared by the linear layers and attention.
#pragma once

#include <algorithm>

#include "simd.h"

namespace fleetx {

// A tile of the result stays in registers while the whole depth is summed.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr Index kTileCols = kTileVectors * kLanes;

// A matrix with one stride of 1.
template <class T>
struct MatrixOf {
  const T* data;
  Index row_stride, col_stride;

  MatrixOf from(Index row, Index col) const {
    return {data + row * row_stride + col * col_stride, row_stride, col_stride};
  }
  MatrixOf transposed() const { return {data, col_stride, row_stride}; }
};
using Matrix = MatrixOf<float>;

// A contiguous [rows, cols], or one that lies in memory as [cols, rows].
template <class T>
MatrixOf<T> stored(const T* data, Index rows, Index cols, bool is_transposed) {
  return is_transposed ? MatrixOf<T>{data, 1, rows} : MatrixOf<T>{data, cols, 1};
}

// A right-hand factor, copied into contiguous panels of [depth, kTileCols].
struct Packed {
  float* data;
  Index depth;

  float* at(Index k, Index col) const {
    return data + (col / kTileCols * depth + k) * kTileCols + col % kTileCols;
  }
  // `col` is a multiple of kTileCols.
  Packed from(Index k, Index col) const { return {at(k, col), depth}; }
};

struct Result {
  float* data;
  Index row_stride;
  bool accumulate = false;
  const float* bias = nullptr;  // added to every row

  Result from(Index row, Index col) const {
    return {data + row * row_stride + col, row_stride, accumulate, bias ? bias + col : nullptr};
  }
  // The blocks of the depth after the first add to it.
  Result for_block_at(Index k) const { return k == 0 ? *this : Result{data, row_stride, true}; }
  // Stores `sum` from column `col` of the first row on.
  FLEETX_INLINE void put(Index col, Vec sum, int count = kLanes) const {
    if (accumulate) sum += load(data + col, count);
    if (bias) sum += load(bias + col, count);
    store(data + col, sum, count);
  }
};

// Rows of a matrix that will be read next. A multiplication fetches them into L2 as it goes.
struct Upcoming {
  const float* row = nullptr;
  Index row_stride = 0, rows = 0, cols = 0, col = 0;

  FLEETX_INLINE void fetch_line() {
    prefetch(row + col);
    if ((col += kLineFloats) >= cols) col = 0, row += row_stride, --rows;
  }
};

constexpr Index packed_size(Index depth, Index cols) { return depth * round_up(cols, kTileCols); }

// Packs b[depth, cols] into `buffer`, which holds packed_size(depth, cols) floats.
Packed pack(Matrix b, Index depth, Index cols, float* buffer);

// c[rows, cols] = a[rows, depth] b[depth, cols]. It may use fewer rows and columns than were packed.
// With `Pairs`, each float stands for a pair of bfloat16 values, and `depth` counts those.
template <bool Pairs = false>
void multiply(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth, Upcoming& next);

// The same for an `a` whose rows are contiguous, and which it prefetches.
template <bool Pairs = false>
void multiply_in_place(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth) {
  for (Index row = 0; row < rows; row += kTileRows) {
    const Index height = std::min<Index>(kTileRows, rows - row), after = row + height;
    Upcoming next{a.from(after, 0).data, a.row_stride, std::min<Index>(kTileRows, rows - after), depth};
    multiply<Pairs>(a.from(row, 0), b, c.from(row, 0), height, cols, depth, next);
  }
}

inline void multiply(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth) {
  Upcoming none;
  multiply(a, b, c, rows, cols, depth, none);
}

}  // namespace fleetx
