// Fake quantization, and the maxima that set its scales.
#include "parallel.h"

namespace fleetx {
namespace {

FLEETX_INLINE Vec clamp(Vec x, float limit) {  // keeps NaN
  return x > limit ? splat(limit) : x < -limit ? splat(-limit) : x;
}

FLEETX_INLINE Vec nearest_integer(Vec x) {
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23
  return (x + kRounder) - kRounder;
}

}  // namespace

FLEETX_KERNEL fleetx_column_abs_max(const float* x, float* tops, Index rows, Index width) {
  constexpr Index kStrip = 256;
  parallel_for(ceil_div(width, kStrip), [&](Index strip) {
    const Index first = strip * kStrip, columns = std::min(kStrip, width - first);
    std::fill_n(tops + first, columns, 0.0f);
    for (Index row = 0; row < rows; ++row) {
      for_each_vector(columns, [&](Index i, auto count) {
        const Vec value = load(x + row * width + first + i, count);
        store(tops + first + i, larger(larger(value, -value), load(tops + first + i, count)), count);
      });
    }
  });
}

// There is one scale, or one per column. A scale of 0 only clips at `bound`.
FLEETX_KERNEL fleetx_fake_quantize(const float* x, const float* scales, Index scale_count, double levels,
                                   double bound, float* y, Index rows, Index width) {
  for_each_row(rows, [&](Index row) {
    for_each_vector(width, [&](Index i, auto count) {
      const Vec scale = scale_count == 1 ? splat(scales[0]) : load(scales + i, count);
      const Vec step = scale / static_cast<float>(levels);
      const Vec value = clamp(load(x + row * width + i, count), bound);
      const Vec rounded = nearest_integer(clamp(value / step, levels)) * step;
      store(y + row * width + i, scale > 0.0f ? rounded : value, count);
    });
  });
}

// The gradients of a clip at `bound`. That of the bound is the sum of d_bound[0, width).
FLEETX_KERNEL fleetx_clip_backward(const float* x, const float* dy, double bound, float* dx, float* d_bound,
                                   Index rows, Index width) {
  const float limit = bound;
  sum_over_rows(rows, width, d_bound, [&](Index row, float* partial) {
    for_each_vector(width, [&](Index i, auto count) {
      const Vec value = load(x + row * width + i, count), grad = load(dy + row * width + i, count);
      const Vec above = value > limit ? grad : Vec{}, below = value < -limit ? grad : Vec{};
      store(dx + row * width + i, grad - above - below, count);
      add_to(partial + i, above - below, count);
    });
  });
}

}  // namespace fleetx
