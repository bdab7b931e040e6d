// Chooses each token's experts, and adds up its rows from them.
#include <vector>

#include "parallel.h"

namespace fleetx {
namespace {

// The places of the `count` highest values, in order. Of equals the first wins.
void highest(const float* values, Index size, Index count, Index* places) {
  for (Index next = 0; next < size; ++next) {
    Index at = std::min(next, count);
    for (; at > 0 && values[next] > values[places[at - 1]]; --at) {
      if (at < count) places[at] = places[at - 1];
    }
    if (at < count) places[at] = next;
  }
}

// Only the best groups keep their scores. A group counts as the sum of its two best.
void keep_best_groups(float* scores, Index groups, Index size, Index kept, float* sums, Index* order) {
  for (Index group = 0; group < groups; ++group) {
    const float* own = scores + group * size;
    Index best[2] = {};
    highest(own, size, 2, best);
    sums[group] = own[best[0]] + own[best[1]];
  }
  highest(sums, groups, groups, order);
  for (Index place = kept; place < groups; ++place) std::fill_n(scores + order[place] * size, size, -__builtin_inff());
}

}  // namespace

// chosen[tokens, top_k] from scores[tokens, experts] + bias, where the bias may be null.
FLEETX_KERNEL fleetx_choose(const float* scores, const float* bias, Index* chosen, Index tokens, Index experts,
                            Index top_k, Index groups, Index kept_groups) {
  parallel_for(ceil_div(tokens, kRowsPerTask), [&](Index task) {
    std::vector<float> biased(experts), sums(groups);
    std::vector<Index> order(groups);
    for (Index token = task * kRowsPerTask; token < std::min(tokens, (task + 1) * kRowsPerTask); ++token) {
      for (Index i = 0; i < experts; ++i) biased[i] = scores[token * experts + i] + (bias ? bias[i] : 0.0f);
      if (kept_groups < groups) {
        keep_best_groups(biased.data(), groups, experts / groups, kept_groups, sums.data(), order.data());
      }
      highest(biased.data(), experts, top_k, chosen + token * top_k);
    }
  });
}

// places[tokens, chosen] names each row at most once.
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
