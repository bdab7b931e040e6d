// Adds up each token's rows from its experts. places[tokens, chosen] names each row at most once.
#include "parallel.h"

namespace fleetx {

FLEETX_KERNEL fleetx_combine_forward(const float* rows, const Index* places, const float* weights, float* y,
                                     Index tokens, Index chosen, Index width) {
  for_each_row(tokens, [&](Index token) {
    for_each_vector(width, [&](Index i, auto count) {
      Vec sum{};
      for (Index at = token * chosen; at < (token + 1) * chosen; ++at) {
        sum += weights[at] * load(rows + places[at] * width + i, count);
      }
      store(y + token * width + i, sum, count);
    });
  });
}

// It leaves the rows of d_rows that no token has.
FLEETX_KERNEL fleetx_combine_backward(const float* rows, const Index* places, const float* weights, const float* dy,
                                      float* d_rows, float* d_weights, Index tokens, Index chosen, Index width) {
  for_each_row(tokens * chosen, [&](Index at) {
    Vec product{};
    for_each_vector(width, [&](Index i, auto count) {
      const Vec gradient = load(dy + at / chosen * width + i, count);
      product += gradient * load(rows + places[at] * width + i, count);
      store(d_rows + places[at] * width + i, weights[at] * gradient, count);
    });
    d_weights[at] = sum_lanes(product);
  });
}

}  // namespace fleetx
