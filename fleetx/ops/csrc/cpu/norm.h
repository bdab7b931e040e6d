// One row of LayerNorm, or of RMSNorm, which neither centres nor has a bias.
#pragma once

#include <cmath>

#include "bfloat16.h"
#include "parallel.h"

namespace fleetx {

struct Statistics {
  float mean, inverse_std;
};

template <bool Centred, class T>
FLEETX_INLINE Statistics statistics_of(const T* row, Index width, double epsilon) {
  Vec total{}, squares{};
  if (Centred) for_each_vector(width, [&](Index i, auto count) { total += load(row + i, count); });
  const float mean = Centred ? sum_lanes(total) / width : 0.0f;
  for_each_vector(width, [&](Index i, auto count) {
    const Vec centred = first_lanes(load(row + i, count) - mean, count);
    squares += centred * centred;
  });
  return {mean, 1.0f / std::sqrt(sum_lanes(squares) / width + static_cast<float>(epsilon))};
}

template <bool Centred>
FLEETX_INLINE void normalize(const float* x, const float* weight, const float* bias, float* y, double epsilon,
                             Index width) {
  const Statistics s = statistics_of<Centred>(x, width, epsilon);
  for_each_vector(width, [&](Index i, auto count) {
    const Vec normed = (load(x + i, count) - s.mean) * s.inverse_std, gain = load(weight + i, count);
    store(y + i, Centred ? normed * gain + load(bias + i, count) : normed * gain, count);
  });
}

// Adds to sums[0, width) for the weight, and if Centred to the next `width` for the bias. dx may be
// dy. `other` is null, or a further gradient of x to add.
template <bool Centred, class T>
FLEETX_INLINE void normalize_backward(const T* x, const float* weight, const float* dy, const float* other,
                                      float* dx, float* sums, double epsilon, Index width) {
  const Statistics s = statistics_of<Centred>(x, width, epsilon);
  Vec total{}, along_normed{};
  for_each_vector(width, [&](Index i, auto count) {
    const Vec normed = (load(x + i, count) - s.mean) * s.inverse_std;
    const Vec grad = load(dy + i, count), weighted = grad * load(weight + i, count);
    total += weighted;
    along_normed += weighted * normed;
    add_to(sums + i, grad * normed, count);
    if (Centred) add_to(sums + width + i, grad, count);
  });
  const float shift = Centred ? sum_lanes(total) / width : 0.0f, slope = sum_lanes(along_normed) / width;
  for_each_vector(width, [&](Index i, auto count) {
    const Vec normed = (load(x + i, count) - s.mean) * s.inverse_std;
    const Vec weighted = load(dy + i, count) * load(weight + i, count);
    const Vec grad = (weighted - shift - normed * slope) * s.inverse_std;
    store(dx + i, other ? grad + load(other + i, count) : grad, count);
  });
}

}  // namespace fleetx
