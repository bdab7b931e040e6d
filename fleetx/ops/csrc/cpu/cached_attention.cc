// Attention of one new token per sequence to the keys and values that a cache holds. As in
// flash-decoding, threads take chunks of tokens, so that few key heads keep all of them busy.
#include <cmath>

#include "parallel.h"

namespace fleetx {
namespace {

constexpr Index kChunk = 64;

// One head's keys of a chunk, each followed by its value. The last repeats to fill the array.
using Entries = const float* [kChunk];

FLEETX_INLINE void fetch(const float* values, Index count) {
  for (Index i = 0; i < count; i += kLineFloats) __builtin_prefetch(values + i);
}

// Fills scores[group, kChunk]. Slots lie too far apart for the processor to guess the next.
void score(const float* queries, const Entries& entries, float* scores, Index tokens, Index group, Index dim) {
  for (Index first = 0; first < tokens; first += kLanes) {
    for (Index q = 0; q < group; ++q) {
      for (Index t = first + q; t < first + kLanes; t += group) {
        fetch(entries[t] + dim, dim);
        if (t + kLanes < tokens) fetch(entries[t + kLanes], dim);
      }
      Vec products[kLanes] = {};
      for_each_vector(dim, [&](Index i, auto count) {
        const Vec query = load(queries + q * dim + i, count);
#pragma GCC unroll 16
        for (int t = 0; t < kLanes; ++t) products[t] += query * load(entries[first + t] + i, count);
      });
      store(scores + q * kChunk + first, sum_lanes_of_each(products));
    }
  }
}

// out[0, dim) = the sum of weights[t] x value t. The weights are zero from `tokens` on.
void mix(const float* weights, const Entries& entries, float* out, Index tokens, Index dim) {
  for_each_vector(dim, [&](Index i, auto count) {
    Vec sums[4] = {};
    for (Index first = 0; first < tokens; first += 4) {
#pragma GCC unroll 4
      for (int t = 0; t < 4; ++t) sums[t] += weights[first + t] * load(entries[first + t] + dim + i, count);
    }
    store(out + i, sums[0] + sums[1] + sums[2] + sums[3], count);
  });
}

}  // namespace

// qkv is [batch, key heads, group + 2, dim] and store [slots, key heads, 2, dim]. Row b of
// table[batch, width] names the slots of that sequence's lengths[b] tokens. The last is the new one,
// written here. A `window` of 0 is none.
FLEETX_KERNEL fleetx_cached_attention(const float* qkv, float* store, const Index* table, const Index* lengths,
                                      float* out, Index batch, Index width, Index key_heads, Index group, Index dim,
                                      Index window) {
  const float scale = 1.0f / std::sqrt(static_cast<float>(dim));
  const auto seen = [&](Index length) { return window ? std::min(window, length) : length; };
  const Index chunks = ceil_div(seen(*std::max_element(lengths, lengths + batch)), kChunk);
  // [batch, heads, chunks]: the mixed values before their division, the largest score, and the sum of weights.
  static thread_local Scratch shared;
  const Index stride = round_up(dim + 2, kLineFloats);
  float* partials = shared.reserve(batch * key_heads * group * chunks * stride);

  parallel_for(batch * chunks * key_heads, [&](Index task) {
    const Index head = task % key_heads, chunk = task / key_heads % chunks, row = task / key_heads / chunks;
    const Index left = seen(lengths[row]) - chunk * kChunk, tokens = std::min(left, kChunk);
    if (tokens <= 0) return;
    const Index* slots = table + row * width + lengths[row] - left;
    const auto entry = [&](Index token) { return store + (slots[token] * key_heads + head) * 2 * dim; };
    const float* queries = qkv + (row * key_heads + head) * (group + 2) * dim;
    if (left == tokens) std::copy_n(queries + group * dim, 2 * dim, entry(tokens - 1));
    Entries entries;
    for (Index t = 0; t < kChunk; ++t) entries[t] = entry(std::min(t, tokens - 1));

    static thread_local Scratch own;
    float* weights = own.reserve(group * kChunk);
    score(queries, entries, weights, tokens, group, dim);
    for (Index q = 0; q < group; ++q, weights += kChunk) {
      float* partial = partials + (((row * key_heads + head) * group + q) * chunks + chunk) * stride;
      partial[dim] = row_max(weights, tokens);
      partial[dim + 1] = exponentiate_row(weights, tokens, partial[dim], scale);
      std::fill(weights + tokens, weights + round_up(tokens, 4), 0.0f);
      mix(weights, entries, partial, tokens, dim);
    }
  });

  for_each_row(batch * key_heads * group, [&](Index query) {
    float *first = partials + query * chunks * stride, top = first[dim], total = 0;
    const float* stop = first + ceil_div(seen(lengths[query / group / key_heads]), kChunk) * stride;
    for (float* partial = first; partial < stop; partial += stride) top = std::max(top, partial[dim]);
    for (float* partial = first; partial < stop; partial += stride) {
      partial[dim] = std::exp((partial[dim] - top) * scale);
      total += partial[dim] * partial[dim + 1];
    }
    for_each_vector(dim, [&](Index i, auto count) {
      Vec sum{};
      for (float* partial = first; partial < stop; partial += stride) sum += partial[dim] * load(partial + i, count);
      fleetx::store(out + query * dim + i, sum / total, count);
    });
  });
}

}  // namespace fleetx
