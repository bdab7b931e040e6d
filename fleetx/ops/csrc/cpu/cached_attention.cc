// Attention of one new token per sequence to the keys and values that a cache holds.
#include <cmath>

#include "parallel.h"

namespace fleetx {

// qkv is [batch, heads, 3, dim] and store [slots, heads, 2, dim]. Row b of table[batch, width]
// names the slots of that sequence's lengths[b] tokens. The last is the new one, written here.
FLEETX_KERNEL fleetx_cached_attention(const float* qkv, float* store, const Index* table,
                                      const Index* lengths, float* out, Index batch, Index width,
                                      Index heads, Index dim) {
  const float scale = 1.0f / std::sqrt(static_cast<float>(dim));
  parallel_for(batch * heads, [&](Index number) {
    static thread_local Scratch scratch;
    const Index* slots = table + number / heads * width;
    const Index length = lengths[number / heads];
    const auto key = [&](Index token) { return store + (slots[token] * heads + number % heads) * 2 * dim; };
    const float* query = qkv + number * 3 * dim;
    std::copy_n(query + dim, 2 * dim, key(length - 1));

    float* weights = scratch.reserve(width);
    for (Index token = 0; token < length; ++token) {
      // Slots lie too far apart for the processor to guess the next.
      const float* ahead = key(std::min(token + 4, length - 1));
      for (Index i = 0; i < 2 * dim; i += 16) __builtin_prefetch(ahead + i);
      weights[token] = dot(query, key(token), dim);
    }
    const float total = exponentiate_row(weights, length, row_max(weights, length), scale);
    float* mixed = out + number * dim;
    std::fill_n(mixed, dim, 0.0f);
    for (Index token = 0; token < length; ++token) {
      const float *value = key(token) + dim, weight = weights[token] / total;
      for_each_vector(dim, [&](Index i, auto count) { add_to(mixed + i, load(value + i, count) * weight, count); });
    }
  });
}

}  // namespace fleetx
