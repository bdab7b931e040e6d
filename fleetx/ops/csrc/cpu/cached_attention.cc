// Attention of one new token per sequence to the keys and values that a cache holds.
#include <cmath>

#include "parallel.h"

namespace fleetx {

// qkv is [batch, key heads, group + 2, dim] and store [slots, key heads, 2, dim]. Row b of
// table[batch, width] names the slots of that sequence's lengths[b] tokens. The last is the new one,
// written here. A `window` of 0 is none.
FLEETX_KERNEL fleetx_cached_attention(const float* qkv, float* store, const Index* table, const Index* lengths,
                                      float* out, Index batch, Index width, Index key_heads, Index group, Index dim,
                                      Index window) {
  const float scale = 1.0f / std::sqrt(static_cast<float>(dim));
  parallel_for(batch * key_heads, [&](Index number) {
    static thread_local Scratch scratch;
    const Index total = lengths[number / key_heads], length = window ? std::min(window, total) : total;
    const Index* slots = table + number / key_heads * width + total - length;
    const auto key = [&](Index token) { return store + (slots[token] * key_heads + number % key_heads) * 2 * dim; };
    const float* queries = qkv + number * (group + 2) * dim;
    std::copy_n(queries + group * dim, 2 * dim, key(length - 1));

    // The whole group uses each key and value while it is in cache.
    float *weights = scratch.reserve(group * (width + 1)), *totals = weights + group * width;
    for (Index token = 0; token < length; ++token) {
      // Slots lie too far apart for the processor to guess the next.
      const float* ahead = key(std::min(token + 4, length - 1));
      for (Index i = 0; i < 2 * dim; i += 16) __builtin_prefetch(ahead + i);
      for (Index q = 0; q < group; ++q) weights[q * width + token] = dot(queries + q * dim, key(token), dim);
    }
    for (Index q = 0; q < group; ++q) {
      float* row = weights + q * width;
      totals[q] = exponentiate_row(row, length, row_max(row, length), scale);
    }
    std::fill_n(out + number * group * dim, group * dim, 0.0f);
    for (Index token = 0; token < length; ++token) {
      for (Index q = 0; q < group; ++q) {
        const float *value = key(token) + dim, weight = weights[q * width + token] / totals[q];
        float* mixed = out + (number * group + q) * dim;
        for_each_vector(dim, [&](Index i, auto count) { add_to(mixed + i, load(value + i, count) * weight, count); });
      }
    }
  });
}

}  // namespace fleetx
