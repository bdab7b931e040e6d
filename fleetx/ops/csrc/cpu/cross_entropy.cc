// Softmax cross entropy in place, in two passes, so that ranks that each hold a part of the
// vocabulary can combine their sums in between.
#include "parallel.h"

namespace fleetx {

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
