// Single-threaded building blocks of a matmul, shared by the linear layers and attention.
#pragma once

#include "simd.h"

namespace fleetx {

// A tile of the result stays in registers while the whole depth is summed.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr Index kTileCols = kTileVectors * kLanes;

// A matrix with one stride of 1.
struct Matrix {
  const float* data;
  Index row_stride, col_stride;

  Matrix from(Index row, Index col) const {
    return {data + row * row_stride + col * col_stride, row_stride, col_stride};
  }
  Matrix transposed() const { return {data, col_stride, row_stride}; }
};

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
void multiply(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth, Upcoming& next);

inline void multiply(Matrix a, Packed b, Result c, Index rows, Index cols, Index depth) {
  Upcoming none;
  multiply(a, b, c, rows, cols, depth, none);
}

}  // namespace fleetx
