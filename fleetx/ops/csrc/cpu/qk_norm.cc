// One RMSNorm across all queries of qkv[rows, key heads, group + 2, dim], and one across all keys.
// Each pass has two kernels, since the ranks that divide the heads average the means in between.
// Those are [rows, 2], for the queries and the keys.
#include <cmath>

#include "bfloat16.h"
#include "parallel.h"

namespace fleetx {
namespace {

struct Heads {
  Index key_heads, group, dim;

  Index width() const { return key_heads * (group + 2) * dim; }
  Index channels(bool of_keys) const { return key_heads * (of_keys ? 1 : group) * dim; }

  // Calls body(place in qkv, place in the weight, count) over a row's queries or keys.
  template <class Body>
  FLEETX_INLINE void for_each(Index row, bool of_keys, Body body) const {
    const Index run = of_keys ? dim : group * dim;
    for (Index head = 0; head < key_heads; ++head) {
      const Index first = row * width() + (head * (group + 2) + of_keys * group) * dim;
      for_each_vector(run, [&](Index i, auto count) { body(first + i, head * run + i, count); });
    }
  }

  void copy_values(Index row, const float* from, float* to) const {
    for (Index head = 1; head <= key_heads; ++head) {
      const Index first = row * width() + (head * (group + 2) - 1) * dim;
      std::copy_n(from + first, dim, to + first);
    }
  }
};

float inverse_root(float mean, double epsilon) { return 1.0f / std::sqrt(mean + static_cast<float>(epsilon)); }

}  // namespace

FLEETX_KERNEL fleetx_qk_squares(const float* qkv, float* squares, Index rows, Index key_heads, Index group, Index dim) {
  const Heads heads{key_heads, group, dim};
  for_each_row(rows, [&](Index row) {
    for (bool of_keys : {false, true}) {
      Vec total{};
      heads.for_each(row, of_keys, [&](Index at, Index, auto count) {
        const Vec x = load(qkv + at, count);
        total += x * x;
      });
      squares[2 * row + of_keys] = sum_lanes(total) / heads.channels(of_keys);
    }
  });
}

FLEETX_KERNEL fleetx_qk_norm_forward(const float* qkv, const float* q_weight, const float* k_weight,
                                     const float* squares, float* y, Bf16* rounded_qkv, double epsilon, Index rows,
                                     Index key_heads, Index group, Index dim) {
  const Heads heads{key_heads, group, dim};
  for_each_row(rows, [&](Index row) {
    for (bool of_keys : {false, true}) {
      const float scale = inverse_root(squares[2 * row + of_keys], epsilon), *weight = of_keys ? k_weight : q_weight;
      heads.for_each(row, of_keys, [&](Index at, Index channel, auto count) {
        store(y + at, load(qkv + at, count) * scale * load(weight + channel, count), count);
      });
    }
    heads.copy_values(row, qkv, y);
    keep_rounded(qkv, rounded_qkv, row * heads.width(), heads.width());
  });
}

// `slopes` receives the means of qkv * weight * dy.
FLEETX_KERNEL fleetx_qk_slopes(const void* qkv, Index is_bfloat16, const float* q_weight, const float* k_weight,
                               const float* dy, float* slopes, Index rows, Index key_heads, Index group, Index dim) {
  const Heads heads{key_heads, group, dim};
  with_values(qkv, is_bfloat16, [&](auto values) {
    for_each_row(rows, [&](Index row) {
      for (bool of_keys : {false, true}) {
        const float* weight = of_keys ? k_weight : q_weight;
        Vec total{};
        heads.for_each(row, of_keys, [&](Index at, Index channel, auto count) {
          total += load(values + at, count) * load(weight + channel, count) * load(dy + at, count);
        });
        slopes[2 * row + of_keys] = sum_lanes(total) / heads.channels(of_keys);
      }
    });
  });
}

FLEETX_KERNEL fleetx_qk_norm_backward(const void* qkv, Index is_bfloat16, const float* q_weight, const float* k_weight,
                                      const float* dy, const float* squares, const float* slopes, float* d_qkv,
                                      float* d_q_weight, float* d_k_weight, double epsilon, Index rows, Index key_heads,
                                      Index group, Index dim) {
  const Heads heads{key_heads, group, dim};
  const Index queries = heads.channels(false), keys = heads.channels(true);
  static thread_local Scratch scratch;
  float* sums = scratch.reserve(queries + keys);
  with_values(qkv, is_bfloat16, [&](auto values) {
    sum_over_rows(rows, queries + keys, sums, [&](Index row, float* partial) {
      for (bool of_keys : {false, true}) {
        const float scale = inverse_root(squares[2 * row + of_keys], epsilon), *weight = of_keys ? k_weight : q_weight;
        const float slope = slopes[2 * row + of_keys] * scale;
        heads.for_each(row, of_keys, [&](Index at, Index channel, auto count) {
          const Vec normed = load(values + at, count) * scale, grad = load(dy + at, count);
          store(d_qkv + at, (grad * load(weight + channel, count) - normed * slope) * scale, count);
          add_to(partial + of_keys * queries + channel, grad * normed, count);
        });
      }
      heads.copy_values(row, dy, d_qkv);
    });
  });
  std::copy_n(sums, queries, d_q_weight);
  std::copy_n(sums + queries, keys, d_k_weight);
}

}  // namespace fleetx
