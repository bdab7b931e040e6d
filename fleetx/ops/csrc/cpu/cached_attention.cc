// Attention of one new token per sequence to the keys and values that a cache holds. As in
// flash-decoding, threads take chunks of tokens, so that few key heads keep all of them busy.
#include <cmath>
#include <numeric>

#include "parallel.h"

namespace fleetx {
namespace {

constexpr Index kChunk = 64;

// Each token's entry for a key head has a key of `dim` channels, and a value from `value_start` on.
struct EntryShape {
  Index dim, value_start, value_dim;

  Index size() const { return std::max(dim, value_start + value_dim); }
};

// One head's entries of a chunk. The last repeats to fill the array.
using Entries = const float* [kChunk];

FLEETX_INLINE void fetch(const float* values, Index count) {
  for (Index i = 0; i < count; i += kLineFloats) __builtin_prefetch(values + i);
}

// Fills scores[group, kChunk]. Slots lie too far apart for the processor to guess the next.
void score(const float* queries, const Entries& entries, float* scores, Index tokens, Index group, EntryShape shape) {
  const Index dim = shape.dim;
  for (Index first = 0; first < tokens; first += kLanes) {
    for (Index q = 0; q < group; ++q) {
      for (Index t = first + q; t < first + kLanes; t += group) {
        fetch(entries[t] + dim, shape.size() - dim);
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

// The channels from `first` on of several queries' results, which stay in registers meanwhile.
template <int Queries, int Vectors, class Count>
FLEETX_INLINE void mix_tile(const float* weights, const Entries& entries, Index first, Count count, float* out,
                            Index out_stride, Index tokens) {
  Vec sums[Queries][Vectors] = {};
  for (Index t = 0; t < tokens; ++t) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Vec value = load(entries[t] + first + v * kLanes, count);
#pragma GCC unroll 4
      for (int q = 0; q < Queries; ++q) sums[q][v] += weights[q * kChunk + t] * value;
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Queries * Vectors; ++i) {
    store(out + i / Vectors * out_stride + i % Vectors * kLanes, sums[i / Vectors][i % Vectors], count);
  }
}

// Each query's row of out = the sum of its weights[t] x value t. In a batch, a sequence's slots lie
// at a fixed distance and so push each other out of L1. That is why queries share each value's load.
template <int Queries>
void mix(const float* weights, const Entries& entries, float* out, Index out_stride, Index tokens, EntryShape shape) {
  constexpr int kVectors = 4;
  Index done = 0;
  for (; done + kVectors * kLanes <= shape.value_dim; done += kVectors * kLanes) {
    mix_tile<Queries, kVectors>(weights, entries, shape.value_start + done, kLanes, out + done, out_stride, tokens);
  }
  for_each_vector(shape.value_dim - done, [&](Index i, auto count) {
    mix_tile<Queries, 1>(weights, entries, shape.value_start + done + i, count, out + done + i, out_stride, tokens);
  });
}

// Row b of table[batch, width] names the slots of that sequence's lengths[b] tokens. The last is the
// new one. A `window` of 0 is none.
struct Pages {
  const Index *table, *lengths;
  Index batch, width, window;

  Index seen(Index row) const { return window ? std::min(window, lengths[row]) : lengths[row]; }
  const Index* end(Index row) const { return table + row * width + lengths[row]; }
};

// Each row has `groups` groups of queries. The `group` queries at queries_of(row, number) share the
// entries entry_of(slot, number). `sinks` is null, or has a score for each query of a row.
template <class Queries, class Entry>
void attend(const Pages& pages, Queries queries_of, Entry entry_of, const float* sinks, float* out, Index groups,
            Index group, EntryShape shape, float scale) {
  Index chunks = 0;
  for (Index row = 0; row < pages.batch; ++row) chunks = std::max(chunks, ceil_div(pages.seen(row), kChunk));
  // [batch, heads, chunks]: the mixed values before their division, the largest score, and the sum of weights.
  static thread_local Scratch shared;
  const Index dim = shape.value_dim, heads = groups * group, stride = round_up(dim + 2, kLineFloats);
  float* partials = shared.reserve(pages.batch * heads * chunks * stride);

  parallel_for(pages.batch * chunks * groups, [&](Index task) {
    const Index number = task % groups, chunk = task / groups % chunks, row = task / groups / chunks;
    const Index left = pages.seen(row) - chunk * kChunk, tokens = std::min(left, kChunk);
    if (tokens <= 0) return;
    const Index* slots = pages.end(row) - left;
    Entries entries;
    for (Index t = 0; t < kChunk; ++t) entries[t] = entry_of(slots[std::min(t, tokens - 1)], number);

    static thread_local Scratch own;
    float* weights = own.reserve(group * kChunk);
    score(queries_of(row, number), entries, weights, tokens, group, shape);
    float* const first = partials + ((row * heads + number * group) * chunks + chunk) * stride;
    for (Index q = 0; q < group; ++q) {
      float* partial = first + q * chunks * stride;
      partial[dim] = row_max(weights + q * kChunk, tokens);
      partial[dim + 1] = exponentiate_row(weights + q * kChunk, tokens, partial[dim], scale);
    }
    for (Index q = 0, count; q < group; q += count) {
      count = group - q == 4 ? 2 : std::min<Index>(3, group - q);
      const auto run = count == 3 ? mix<3> : count == 2 ? mix<2> : mix<1>;
      run(weights + q * kChunk, entries, first + q * chunks * stride, chunks * stride, tokens, shape);
    }
  });

  for_each_row(pages.batch * heads, [&](Index query) {
    float *first = partials + query * chunks * stride, top = sinks ? sinks[query % heads] / scale : first[dim];
    const float* stop = first + ceil_div(pages.seen(query / heads), kChunk) * stride;
    for (float* partial = first; partial < stop; partial += stride) top = std::max(top, partial[dim]);
    float total = sinks ? std::exp(sinks[query % heads] - top * scale) : 0;
    for (float* partial = first; partial < stop; partial += stride) {
      partial[dim] = std::exp((partial[dim] - top) * scale);
      total += partial[dim] * partial[dim + 1];
    }
    for_each_vector(dim, [&](Index i, auto count) {
      Vec sum{};
      for (float* partial = first; partial < stop; partial += stride) sum += partial[dim] * load(partial + i, count);
      store(out + query * dim + i, sum / total, count);
    });
  });
}

}  // namespace

// qkv is [batch, key heads, group + 2, dim] and store [slots, key heads, 2, dim], which receives the
// new keys and values.
FLEETX_KERNEL fleetx_cached_attention(const float* qkv, const float* sinks, float* store, const Index* table,
                                      const Index* lengths, float* out, Index batch, Index width, Index key_heads,
                                      Index group, Index dim, Index window) {
  const Pages pages{table, lengths, batch, width, window};
  const auto queries_of = [&](Index row, Index head) { return qkv + (row * key_heads + head) * (group + 2) * dim; };
  const auto entry_of = [&](Index slot, Index head) { return store + (slot * key_heads + head) * 2 * dim; };
  for (Index row = 0; row < batch; ++row) {
    for (Index head = 0; head < key_heads; ++head) {
      std::copy_n(queries_of(row, head) + group * dim, 2 * dim, entry_of(pages.end(row)[-1], head));
    }
  }
  attend(pages, queries_of, entry_of, sinks, out, key_heads, group, {dim, dim, dim},
         1.0f / std::sqrt(static_cast<float>(dim)));
}

// All of queries[batch, heads, dim] share the keys store[slots, dim], whose first `rank` channels are
// also the values. The store receives states[batch, dim].
FLEETX_KERNEL fleetx_cached_latent_attention(const float* queries, const float* states, float* store, const Index* table,
                                             const Index* lengths, float* out, double scale, Index batch, Index width,
                                             Index heads, Index dim, Index rank) {
  const Pages pages{table, lengths, batch, width, 0};
  const Index group = std::gcd(heads, 4);  // so that one short sequence has tasks for several threads
  for (Index row = 0; row < batch; ++row) std::copy_n(states + row * dim, dim, store + pages.end(row)[-1] * dim);
  const auto queries_of = [&](Index row, Index number) { return queries + (row * heads + number * group) * dim; };
  const auto entry_of = [&](Index slot, Index) { return store + slot * dim; };
  attend(pages, queries_of, entry_of, nullptr, out, heads / group, group, {dim, 0, rank}, static_cast<float>(scale));
}

}  // namespace fleetx
