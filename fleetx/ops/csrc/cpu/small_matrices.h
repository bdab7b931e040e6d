// Matrices in one thread's cache, which are too small and too short-lived to be worth packing.
#pragma once

#include "parallel.h"
#include "tiles.h"

namespace fleetx {

// A matrix whose rows are contiguous. One without data stands for zeros.
struct Rows {
  float* data = nullptr;
  Index stride = 0;

  explicit operator bool() const { return data != nullptr; }
  operator Matrix() const { return {data, stride, 1}; }
  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index col = 0) const { return data ? Rows{data + row * stride + col, stride} : Rows{}; }
  Matrix transposed() const { return {data, 1, stride}; }
};

// Rows with room for whole vectors. What lies beyond their columns never reaches those.
class Buffer : public Rows {
 public:
  Rows reserve(Index rows, Index cols) {
    stride = (ceil_div(cols, kLineFloats) | 1) * kLineFloats;  // an odd number of lines uses all sets of a cache
    data = memory_.reserve(rows * stride);
    return *this;
  }

 private:
  Scratch memory_;
};

// A term that a product is added to. It may be the result itself.
struct Addend {
  Rows rows = {};
  float scale = 1;
};

// Where a product may skip work. The other triangle of a factor holds zeros; that of a result is undefined.
enum class Triangle { kNone, kLowerFactor, kUpperFactor, kLowerResult };

// c[rows, cols] = a[rows, depth] b[depth, cols] + addend. All but `a` lie in buffers.
void multiply_small(Matrix a, Rows b, Rows c, Index rows, Index cols, Index depth, Addend addend = {},
                    Triangle triangle = Triangle::kNone);

// For each i in turn, x[i] += m[i, j] x[j] over all j < i. This solves (1 - m) y = x without an
// inverse, whose entries would cancel each other.
void substitute(Matrix m, Rows x, Index rows, Index cols);

// The same from the last row on, with the transpose of m.
inline void substitute_back(Rows m, Rows x, Index rows, Index cols) {
  substitute({m[rows - 1] + rows - 1, -1, -m.stride}, {x[rows - 1], -x.stride}, rows, cols);
}

// to[cols, rows], which lies in a buffer.
void transpose_rows(Rows from, Rows to, Index rows, Index cols);

// Row by row from the first, so `from` may be later rows of `to`.
void copy_rows(Rows from, Rows to, Index rows, Index cols);

FLEETX_INLINE void scale_row(const float* from, float scale, float* to, Index n) {
  for_each_vector(n, [&](Index i, auto count) { store(to + i, load(from + i, count) * scale, count); });
}

FLEETX_INLINE void add_row(const float* from, float scale, float* to, Index n) {
  for_each_vector(n, [&](Index i, auto count) { add_to(to + i, load(from + i, count) * scale, count); });
}

}  // namespace fleetx
