// The work between matmuls, each in one pass. A backward pass also sums the bias gradient.
#include "bfloat16.h"
#include "dropout.h"
#include "parallel.h"

namespace fleetx {

// y = residual + dropout(scale (x + bias)), where bias and residual may be null.
FLEETX_KERNEL fleetx_dropout_add_forward(const float* x, const float* bias, const float* residual,
                                         float* y, const std::uint64_t* row_keys, double probability,
                                         double scale, Index rows, Index width) {
  for_each_row(rows, [&](Index row) {
    const RowMask mask = Dropout{row_keys, probability}.row(row);
    for_each_vector(width, [&](Index i, auto count) {
      Vec value = load(x + row * width + i, count);
      if (bias) value += load(bias + i, count);
      value = mask.apply(value * static_cast<float>(scale), i);
      if (residual) value += load(residual + row * width + i, count);
      store(y + row * width + i, value, count);
    });
  });
}

// d_bias may be null, and dx may be dy. With null for dx and row_keys, this is a plain sum over the rows.
FLEETX_KERNEL fleetx_dropout_add_backward(const float* dy, float* dx, float* d_bias,
                                          const std::uint64_t* row_keys, double probability,
                                          Index rows, Index width) {
  sum_over_rows(rows, d_bias ? width : 0, d_bias, [&](Index row, float* partial) {
    const RowMask mask = Dropout{row_keys, probability}.row(row);
    for_each_vector(width, [&](Index i, auto count) {
      const Vec grad = mask.apply(load(dy + row * width + i, count), i);
      if (dx) store(dx + row * width + i, grad, count);
      if (d_bias) add_to(partial + i, grad, count);
    });
  });
}

// y = scale x, added to y if `accumulate`. x may be y.
FLEETX_KERNEL fleetx_scale(const float* x, double scale, float* y, Index accumulate, Index size) {
  constexpr Index kChunk = 1 << 15;
  parallel_for(ceil_div(size, kChunk), [&](Index chunk) {
    const Index start = chunk * kChunk;
    for_each_vector(std::min(kChunk, size - start), [&](Index i, auto count) {
      Vec value = load(x + start + i, count) * static_cast<float>(scale);
      if (accumulate) value += load(y + start + i, count);
      store(y + start + i, value, count);
    });
  });
}

// The same with a factor that a replay must read anew.
FLEETX_KERNEL fleetx_scale_by(const float* x, const float* factor, float* y, Index size) {
  fleetx_scale(x, *factor, y, false, size);
}

FLEETX_KERNEL fleetx_round(const float* x, Bf16* y, Index rows, Index width) {
  for_each_row(rows, [&](Index row) { keep_rounded(x, y, row * width, width); });
}

}  // namespace fleetx
