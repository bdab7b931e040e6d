// The work between matmuls, each in one pass. A backward pass also sums the bias gradient.
#include "dropout.h"
#include "parallel.h"

namespace fleetx {
namespace {

// The tanh GELU is x sigmoid(x (kLinear + kCubic x^2)).
constexpr float kLinear = 1.5957691216f;  // 2 sqrt(2 / pi)
constexpr float kCubic = kLinear * 0.044715f;

FLEETX_INLINE Vec gelu_gate(Vec x) { return 1.0f / (1.0f + exp(-x * (kLinear + kCubic * x * x))); }

}  // namespace

FLEETX_KERNEL fleetx_bias_gelu_forward(const float* x, const float* bias, float* y, Index rows,
                                       Index width) {
  for_each_row(rows, [&](Index row) {
    for_each_vector(width, [&](Index i, auto count) {
      const Vec z = load(x + row * width + i, count) + load(bias + i, count);
      store(y + row * width + i, z * gelu_gate(z), count);
    });
  });
}

// dx may be dy. Unless it is null, y receives the forward result again.
FLEETX_KERNEL fleetx_bias_gelu_backward(const float* x, const float* bias, const float* dy, float* dx,
                                        float* d_bias, float* y, Index rows, Index width) {
  sum_over_rows(rows, width, d_bias, [&](Index row, float* partial) {
    for_each_vector(width, [&](Index i, auto count) {
      const Vec z = load(x + row * width + i, count) + load(bias + i, count), gate = gelu_gate(z);
      const Vec slope = gate + z * gate * (1.0f - gate) * (kLinear + 3 * kCubic * z * z);
      const Vec grad = load(dy + row * width + i, count) * slope;
      store(dx + row * width + i, grad, count);
      if (y) store(y + row * width + i, z * gate, count);
      add_to(partial + i, grad, count);
    });
  });
}

// y = residual + dropout(x + bias), where bias and residual may be null.
FLEETX_KERNEL fleetx_dropout_add_forward(const float* x, const float* bias, const float* residual,
                                         float* y, const std::uint64_t* row_keys, double probability,
                                         Index rows, Index width) {
  for_each_row(rows, [&](Index row) {
    const RowMask mask = Dropout{row_keys, probability}.row(row);
    for_each_vector(width, [&](Index i, auto count) {
      Vec value = load(x + row * width + i, count);
      if (bias) value += load(bias + i, count);
      value = mask.apply(value, i);
      if (residual) value += load(residual + row * width + i, count);
      store(y + row * width + i, value, count);
    });
  });
}

// With null for dx and row_keys, this is a plain sum over the rows.
FLEETX_KERNEL fleetx_dropout_add_backward(const float* dy, float* dx, float* d_bias,
                                          const std::uint64_t* row_keys, double probability,
                                          Index rows, Index width) {
  sum_over_rows(rows, width, d_bias, [&](Index row, float* partial) {
    const RowMask mask = Dropout{row_keys, probability}.row(row);
    for_each_vector(width, [&](Index i, auto count) {
      const Vec grad = mask.apply(load(dy + row * width + i, count), i);
      if (dx) store(dx + row * width + i, grad, count);
      add_to(partial + i, grad, count);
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

}  // namespace fleetx
