// Softmax cross entropy in place, in two passes, so that ranks that each hold a part of the
// vocabulary can combine their sums in between.
#include "parallel.h"

namespace fleetx {
namespace {

// Near 0 the exponential would cancel, so Taylor's series serves there.
FLEETX_INLINE Vec tanh(Vec x) {
  const Vec size = larger(x, -x), e = exp(-2.0f * size), far = (1.0f - e) / (1.0f + e);
  Vec series = splat(62.0f / 2835);
  for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3}) series = series * (x * x) + term;
  return size < 0.25f ? x + x * (x * x) * series : x < 0.0f ? -far : far;
}

}  // namespace

// logits = cap tanh(logits / cap).
FLEETX_KERNEL fleetx_soft_cap(float* logits, double cap, Index size) {
  constexpr Index kChunk = 1 << 14;
  const float limit = cap, inverse = 1 / cap;
  parallel_for(ceil_div(size, kChunk), [&](Index chunk) {
    float* values = logits + chunk * kChunk;
    for_each_vector(std::min(kChunk, size - chunk * kChunk), [&](Index i, auto count) {
      store(values + i, limit * tanh(load(values + i, count) * inverse), count);
    });
  });
}

// Turns logits into exp(logit - row maximum). statistics[3, rows] receives each row's maximum, the
// sum of its exponentials, and its target's logit (0 for a target outside [0, width)).
FLEETX_KERNEL fleetx_softmax_statistics(float* logits, const Index* targets, float* statistics,
                                        Index rows, Index width) {
  parallel_for(rows, [&](Index row) {
    float* values = logits + row * width;
    const Index target = targets[row];
    statistics[2 * rows + row] = target >= 0 && target < width ? values[target] : 0.0f;
    statistics[row] = row_max(values, width);
    statistics[rows + row] = exponentiate_row(values, width, statistics[row]);
  });
}

// The same for capped logits. Each exponential that it leaves is multiplied by the cap's slope, so that
// the gradient needs no second buffer. target_slopes[rows] receives the slope at each target.
FLEETX_KERNEL fleetx_capped_softmax_statistics(float* logits, const Index* targets, float* statistics,
                                               float* target_slopes, double cap, Index rows, Index width) {
  const float limit = cap, inverse = 1 / cap;
  parallel_for(rows, [&](Index row) {
    float* values = logits + row * width;
    const Index target = targets[row];
    const float picked = tanh(splat(target >= 0 && target < width ? values[target] * inverse : 0.0f))[0];
    const float top = limit * tanh(splat(row_max(values, width) * inverse))[0];
    Vec total{};
    for_each_vector(width, [&](Index i, auto count) {
      const Vec t = tanh(load(values + i, count) * inverse), e = first_lanes(exp(limit * t - top), count);
      store(values + i, e * (1.0f - t * t), count);
      total += e;
    });
    statistics[row] = top, statistics[rows + row] = sum_lanes(total), statistics[2 * rows + row] = limit * picked;
    target_slopes[row] = 1.0f - picked * picked;
  });
}

// Turns those exponentials into the logits' gradient: factors[0] x exponential, less factors[1]
// at the target. factors is [2, rows].
FLEETX_KERNEL fleetx_softmax_gradient(float* exponentials, const Index* targets, const float* factors,
                                      Index rows, Index width) {
  parallel_for(rows, [&](Index row) {
    float* values = exponentials + row * width;
    const float factor = factors[row];
    for_each_vector(width, [&](Index i, auto count) { store(values + i, load(values + i, count) * factor, count); });
    if (targets[row] >= 0 && targets[row] < width) values[targets[row]] -= factors[rows + row];
  });
}

}  // namespace fleetx
