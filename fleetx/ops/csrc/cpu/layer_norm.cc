#include <cmath>

#include "parallel.h"

namespace fleetx {
namespace {

struct Statistics {
  float mean, inverse_std;
};

FLEETX_INLINE Statistics statistics_of(const float* row, Index width, double epsilon) {
  Vec total{}, squares{};
  for_each_vector(width, [&](Index i, auto count) { total += load(row + i, count); });
  const float mean = sum_lanes(total) / width;
  for_each_vector(width, [&](Index i, auto count) {
    const Vec centred = first_lanes(load(row + i, count) - mean, count);
    squares += centred * centred;
  });
  return {mean, 1.0f / std::sqrt(sum_lanes(squares) / width + static_cast<float>(epsilon))};
}

}  // namespace

FLEETX_KERNEL fleetx_layer_norm_forward(const float* x, const float* weight, const float* bias, float* y,
                                        double epsilon, Index rows, Index width) {
  for_each_row(rows, [&](Index row) {
    const Statistics s = statistics_of(x + row * width, width, epsilon);
    for_each_vector(width, [&](Index i, auto count) {
      const Vec normed = (load(x + row * width + i, count) - s.mean) * s.inverse_std;
      store(y + row * width + i, normed * load(weight + i, count) + load(bias + i, count), count);
    });
  });
}

// `other` is null, or a further gradient of x to add.
FLEETX_KERNEL fleetx_layer_norm_backward(const float* x, const float* weight, const float* dy, const float* other,
                                         float* dx, float* d_weight, float* d_bias, double epsilon, Index rows,
                                         Index width) {
  static thread_local Scratch scratch;
  float* sums = scratch.reserve(2 * width);
  sum_over_rows(rows, 2 * width, sums, [&](Index row, float* partial) {
    const Index start = row * width;
    const Statistics s = statistics_of(x + start, width, epsilon);
    Vec total{}, along_normed{};
    for_each_vector(width, [&](Index i, auto count) {
      const Vec normed = (load(x + start + i, count) - s.mean) * s.inverse_std;
      const Vec grad = load(dy + start + i, count), weighted = grad * load(weight + i, count);
      total += weighted;
      along_normed += weighted * normed;
      add_to(partial + i, grad * normed, count);
      add_to(partial + width + i, grad, count);
    });
    const float shift = sum_lanes(total) / width, slope = sum_lanes(along_normed) / width;
    for_each_vector(width, [&](Index i, auto count) {
      const Vec normed = (load(x + start + i, count) - s.mean) * s.inverse_std;
      const Vec weighted = load(dy + start + i, count) * load(weight + i, count);
      const Vec grad = (weighted - shift - normed * slope) * s.inverse_std;
      store(dx + start + i, other ? grad + load(other + start + i, count) : grad, count);
    });
  });
  std::copy_n(sums, width, d_weight);
  std::copy_n(sums + width, width, d_bias);
}

}  // namespace fleetx
