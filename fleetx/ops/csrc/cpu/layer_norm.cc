#include <cmath>

#include "parallel.h"

namespace fleetx {

// statistics[rows, 2] receives each row's mean and inverse standard deviation.
FLEETX_KERNEL fleetx_layer_norm_forward(const float* x, const float* weight, const float* bias, float* y,
                                        float* statistics, double epsilon, Index rows, Index width) {
  for_each_row(rows, [&](Index row) {
    const float* in = x + row * width;
    Vec total{}, squares{};
    for_each_vector(width, [&](Index i, auto count) { total += load(in + i, count); });
    const float mean = sum_lanes(total) / width;
    for_each_vector(width, [&](Index i, auto count) {
      const Vec centred = first_lanes(load(in + i, count) - mean, count);
      squares += centred * centred;
    });
    const float inverse_std = 1.0f / std::sqrt(sum_lanes(squares) / width + static_cast<float>(epsilon));
    for_each_vector(width, [&](Index i, auto count) {
      const Vec normed = (load(in + i, count) - mean) * inverse_std;
      store(y + row * width + i, normed * load(weight + i, count) + load(bias + i, count), count);
    });
    statistics[2 * row] = mean;
    statistics[2 * row + 1] = inverse_std;
  });
}

FLEETX_KERNEL fleetx_layer_norm_backward(const float* x, const float* weight, const float* statistics,
                                         const float* dy, float* dx, float* d_weight, float* d_bias,
                                         Index rows, Index width) {
  static thread_local Scratch scratch;
  float* sums = scratch.reserve(2 * width);
  sum_over_rows(rows, 2 * width, sums, [&](Index row, float* partial) {
    const float mean = statistics[2 * row], inverse_std = statistics[2 * row + 1];
    const Index start = row * width;
    Vec total{}, along_normed{};
    for_each_vector(width, [&](Index i, auto count) {
      const Vec normed = (load(x + start + i, count) - mean) * inverse_std;
      const Vec grad = load(dy + start + i, count), weighted = grad * load(weight + i, count);
      total += weighted;
      along_normed += weighted * normed;
      add_to(partial + i, grad * normed, count);
      add_to(partial + width + i, grad, count);
    });
    const float shift = sum_lanes(total) / width, slope = sum_lanes(along_normed) / width;
    for_each_vector(width, [&](Index i, auto count) {
      const Vec normed = (load(x + start + i, count) - mean) * inverse_std;
      const Vec weighted = load(dy + start + i, count) * load(weight + i, count);
      store(dx + start + i, (weighted - shift - normed * slope) * inverse_std, count);
    });
  });
  std::copy_n(sums, width, d_weight);
  std::copy_n(sums + width, width, d_bias);
}

}  // namespace fleetx
