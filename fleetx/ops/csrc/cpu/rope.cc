// Rotary positions for the queries and keys of qkv[rows, key heads, group + 2, dim], after an
// optional RMSNorm of each. The values are copied.
#include "norm.h"

namespace fleetx {
namespace {

// One token's angles. They serve all its heads.
class Rotation {
 public:
  Rotation(Index position, const float* frequencies, float amplitude, Index dim) : half_(dim / 2) {
    static thread_local Scratch scratch;
    cos_ = scratch.reserve(dim), sin_ = cos_ + half_;
    for (Index i = 0; i < half_; ++i) {
      const float angle = static_cast<float>(position) * frequencies[i];
      cos_[i] = amplitude * std::cos(angle), sin_[i] = amplitude * std::sin(angle);
    }
  }

  // `direction` is 1, or -1 for a gradient. y may be x.
  FLEETX_INLINE void apply(const float* x, float* y, float direction) const {
    for_each_vector(half_, [&](Index i, auto count) {
      const Vec first = load(x + i, count), second = load(x + half_ + i, count);
      const Vec cos = load(cos_ + i, count), sin = load(sin_ + i, count) * direction;
      store(y + i, first * cos - second * sin, count);
      store(y + half_ + i, second * cos + first * sin, count);
    });
  }

 private:
  Index half_;
  float *cos_, *sin_;
};

// Copies a row's values, and calls body(start, is_key) for each of its queries and keys.
template <class Body>
FLEETX_INLINE void for_each_head(const float* from, float* to, Index row, Index key_heads, Index group, Index dim,
                                 Body body) {
  for (Index head = row * key_heads; head < (row + 1) * key_heads; ++head) {
    const Index first = head * (group + 2) * dim, value = first + (group + 1) * dim;
    for (Index member = 0; member <= group; ++member) body(first + member * dim, member == group);
    std::copy_n(from + value, dim, to + value);
  }
}

}  // namespace

// Without `positions`, each `length` rows are a sequence. Without the weights there is no norm.
FLEETX_KERNEL fleetx_rope_forward(const float* qkv, const float* q_weight, const float* k_weight, float* y,
                                  Bf16* rounded_qkv, Bf16* rounded_y, const Index* positions, const float* frequencies,
                                  double amplitude, double epsilon, Index rows, Index length, Index key_heads,
                                  Index group, Index dim) {
  const Index width = key_heads * (group + 2) * dim;
  for_each_row(rows, [&](Index row) {
    const Rotation rotation(positions ? positions[row] : row % length, frequencies, amplitude, dim);
    for_each_head(qkv, y, row, key_heads, group, dim, [&](Index at, bool is_key) {
      if (q_weight) normalize<false>(qkv + at, is_key ? k_weight : q_weight, nullptr, y + at, epsilon, dim);
      rotation.apply(q_weight ? y + at : qkv + at, y + at, 1.0f);
    });
    keep_rounded(qkv, rounded_qkv, row * width, width), keep_rounded(y, rounded_y, row * width, width);
  });
}

// Only the norm needs qkv.
FLEETX_KERNEL fleetx_rope_backward(const void* qkv, Index is_bfloat16, const float* q_weight, const float* k_weight,
                                   const float* dy, float* d_qkv, float* d_q_weight, float* d_k_weight,
                                   const Index* positions, const float* frequencies, double amplitude, double epsilon,
                                   Index rows, Index length, Index key_heads, Index group, Index dim) {
  static thread_local Scratch scratch;
  float* sums = scratch.reserve(2 * dim);
  sum_over_rows(rows, 2 * dim, sums, [&](Index row, float* partial) {
    const Rotation rotation(positions ? positions[row] : row % length, frequencies, amplitude, dim);
    for_each_head(dy, d_qkv, row, key_heads, group, dim, [&](Index at, bool is_key) {
      rotation.apply(dy + at, d_qkv + at, -1.0f);
      if (!q_weight) return;
      with_values(qkv, is_bfloat16, [&](auto values) {
        normalize_backward<false>(values + at, is_key ? k_weight : q_weight, d_qkv + at, nullptr, d_qkv + at,
                                  partial + is_key * dim, epsilon, dim);
      });
    });
  });
  if (!q_weight) return;
  std::copy_n(sums, dim, d_q_weight);
  std::copy_n(sums + dim, dim, d_k_weight);
}

}  // namespace fleetx
