// LayerNorm, or RMSNorm where the bias is null.
#include "norm.h"

namespace fleetx {

// Unless `residual` is null, it is added to the result.
FLEETX_KERNEL fleetx_norm_forward(const float* x, const float* weight, const float* bias, const float* residual,
                                  float* y, Bf16* rounded_x, Bf16* rounded_y, double epsilon, Index rows, Index width) {
  for_each_row(rows, [&](Index row) {
    const Index start = row * width;
    if (bias) {
      normalize<true>(x + start, weight, bias, y + start, epsilon, width);
    } else {
      normalize<false>(x + start, weight, bias, y + start, epsilon, width);
    }
    if (residual) {
      for_each_vector(width,
                      [&](Index i, auto count) { add_to(y + start + i, load(residual + start + i, count), count); });
    }
    keep_rounded(x, rounded_x, start, width), keep_rounded(y, rounded_y, start, width);
  });
}

// `other` is null, or a further gradient of x to add.
FLEETX_KERNEL fleetx_norm_backward(const void* x, Index is_bfloat16, const float* weight, const float* dy,
                                   const float* other, float* dx, float* d_weight, float* d_bias, double epsilon,
                                   Index rows, Index width) {
  static thread_local Scratch scratch;
  float* sums = scratch.reserve(2 * width);
  sum_over_rows(rows, (d_bias ? 2 : 1) * width, sums, [&](Index row, float* partial) {
    const Index start = row * width;
    const float* further = other ? other + start : nullptr;
    with_values(x, is_bfloat16, [&](auto values) {
      if (d_bias) {
        normalize_backward<true>(values + start, weight, dy + start, further, dx + start, partial, epsilon, width);
      } else {
        normalize_backward<false>(values + start, weight, dy + start, further, dx + start, partial, epsilon, width);
      }
    });
  });
  std::copy_n(sums, width, d_weight);
  if (d_bias) std::copy_n(sums + width, width, d_bias);
}

}  // namespace fleetx
