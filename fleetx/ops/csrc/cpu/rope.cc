// Rotary positions for the queries and keys of qkv[rows, key heads, group + 2, dim], after an
// optional RMSNorm of each. The values are copied, or get an RMSNorm without weights.
#include <vector>

#include "norm.h"

namespace fleetx {
namespace {

// The flags of `Rotation` in ops/rope.py. They share one argument, since a replay has room for few.
enum Option : Index { kInterleaved = 1, kNormsValues = 2, kOnlyQueries = 4 };

template <int... Lane>
FLEETX_INLINE Vec swap_neighbours(Vec v, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane ^ 1)...>(v, v);
}

// What ops/rope.py calls `Rotation`, and where the tokens lie. Without `positions`, each `length`
// rows are a sequence. Without `lasts`, each sequence ends with those rows.
struct Settings {
  const Index *positions, *lasts;
  const float *frequencies, *long_frequencies;
  Index border, length, dim, pairs;
  bool interleaved;
  float amplitude, gain;
};

// One token's angles. They serve all its heads.
class Rotation {
 public:
  Rotation(const Settings& s, Index row) : s_(s) {
    static thread_local Scratch scratch;
    cos_ = scratch.reserve(4 * s.pairs), sin_ = cos_ + 2 * s.pairs;
    const Index position = s.positions ? s.positions[row] : row % s.length;
    const bool is_long = s.long_frequencies && (s.lasts ? s.lasts[row] : s.length - 1) >= s.border;
    const float* frequencies = is_long ? s.long_frequencies : s.frequencies;
    for (Index i = 0; i < s.pairs; ++i) {
      const float angle = static_cast<float>(position) * frequencies[i];
      const float cos = s.amplitude * std::cos(angle), sin = s.amplitude * std::sin(angle);
      if (s.interleaved) {
        cos_[2 * i] = cos_[2 * i + 1] = cos, sin_[2 * i] = -sin, sin_[2 * i + 1] = sin;
      } else {
        cos_[i] = cos, sin_[i] = sin;
      }
    }
  }

  // `direction` is 1, or -1 for a gradient. y may be x.
  FLEETX_INLINE void apply(const float* x, float* y, float direction) const {
    const Index half = s_.pairs, size = 2 * half;
    if (s_.interleaved) {
      for_each_vector(size, [&](Index i, auto count) {
        const Vec own = load(x + i, count), sin = load(sin_ + i, count) * direction;
        store(y + i, own * load(cos_ + i, count) + swap_neighbours(own, Lanes{}) * sin, count);
      });
    } else {
      for_each_vector(half, [&](Index i, auto count) {
        const Vec first = load(x + i, count), second = load(x + half + i, count);
        const Vec cos = load(cos_ + i, count), sin = load(sin_ + i, count) * direction;
        store(y + i, first * cos - second * sin, count);
        store(y + half + i, second * cos + first * sin, count);
      });
    }
    for_each_vector(s_.dim - size,
                    [&](Index i, auto count) { store(y + size + i, load(x + size + i, count) * s_.gain, count); });
  }

 private:
  const Settings& s_;
  float *cos_, *sin_;
};

// Calls turn(start, is_key) for a row's queries and keys, and norm(start) for its values, as far as
// the options ask for that. It copies the others.
template <class Turn, class Norm>
FLEETX_INLINE void for_each_head(const float* from, float* to, Index row, Index key_heads, Index group, Index dim,
                                 Index options, Turn turn, Norm norm) {
  const Index turned = options & kOnlyQueries ? group : group + 1;
  for (Index head = row * key_heads; head < (row + 1) * key_heads; ++head) {
    const Index first = head * (group + 2) * dim, rest = first + turned * dim;
    for (Index member = 0; member < turned; ++member) turn(first + member * dim, member == group);
    if (turned > group && options & kNormsValues) {
      norm(rest);
    } else {
      std::copy_n(from + rest, (group + 2 - turned) * dim, to + rest);
    }
  }
}

// The weights of the values' norm, if there is one.
std::vector<float> ones_for(Index options, Index dim) { return std::vector<float>(options & kNormsValues ? dim : 0, 1.0f); }

}  // namespace

// Without the weights there is no norm.
FLEETX_KERNEL fleetx_rope_forward(const float* qkv, const float* q_weight, const float* k_weight, float* y,
                                  Bf16* rounded_qkv, Bf16* rounded_y, const Index* positions, const Index* lasts,
                                  const float* frequencies, const float* long_frequencies, Index border, Index pairs,
                                  Index options, double amplitude, double gain, double epsilon, Index rows,
                                  Index length, Index key_heads, Index group, Index dim) {
  const bool interleaved = options & kInterleaved;
  const Settings settings{positions, lasts, frequencies, long_frequencies, border,     length,
                          dim,       pairs, interleaved, float(amplitude), float(gain)};
  const Index width = key_heads * (group + 2) * dim;
  const std::vector<float> ones = ones_for(options, dim);
  for_each_row(rows, [&](Index row) {
    const Rotation rotation(settings, row);
    const auto turn = [&](Index at, bool is_key) {
      if (q_weight) normalize<false>(qkv + at, is_key ? k_weight : q_weight, nullptr, y + at, epsilon, dim);
      rotation.apply(q_weight ? y + at : qkv + at, y + at, 1.0f);
    };
    const auto norm = [&](Index at) { normalize<false>(qkv + at, ones.data(), nullptr, y + at, epsilon, dim); };
    for_each_head(qkv, y, row, key_heads, group, dim, options, turn, norm);
    keep_rounded(qkv, rounded_qkv, row * width, width), keep_rounded(y, rounded_y, row * width, width);
  });
}

// Only the norms need qkv.
FLEETX_KERNEL fleetx_rope_backward(const void* qkv, Index is_bfloat16, const float* q_weight, const float* k_weight,
                                   const float* dy, float* d_qkv, float* d_q_weight, float* d_k_weight,
                                   const Index* positions, const Index* lasts, const float* frequencies,
                                   const float* long_frequencies, Index border, Index pairs, Index options,
                                   double amplitude, double gain, double epsilon, Index rows, Index length,
                                   Index key_heads, Index group, Index dim) {
  const bool interleaved = options & kInterleaved;
  const Settings settings{positions, lasts, frequencies, long_frequencies, border,     length,
                          dim,       pairs, interleaved, float(amplitude), float(gain)};
  const std::vector<float> ones = ones_for(options, dim);
  const Index weights = 2 * dim + ones.size();  // the gradient of the ones is not used
  static thread_local Scratch scratch;
  float* sums = scratch.reserve(weights);
  sum_over_rows(rows, weights, sums, [&](Index row, float* partial) {
    const Rotation rotation(settings, row);
    const auto through_norm = [&](Index at, const float* weight, const float* gradient, float* d_weight) {
      with_values(qkv, is_bfloat16, [&](auto values) {
        normalize_backward<false>(values + at, weight, gradient + at, nullptr, d_qkv + at, d_weight, epsilon, dim);
      });
    };
    const auto turn = [&](Index at, bool is_key) {
      rotation.apply(dy + at, d_qkv + at, -1.0f);
      if (q_weight) through_norm(at, is_key ? k_weight : q_weight, d_qkv, partial + is_key * dim);
    };
    const auto norm = [&](Index at) { through_norm(at, ones.data(), dy, partial + 2 * dim); };
    for_each_head(dy, d_qkv, row, key_heads, group, dim, options, turn, norm);
  });
  if (q_weight) std::copy_n(sums, dim, d_q_weight);
  if (k_weight) std::copy_n(sums + dim, dim, d_k_weight);
}

// Turns the last channels of each head of x[rows, heads, dim]. With a `direction` of -1, this is its
// own backward pass.
FLEETX_KERNEL fleetx_rope_last(const float* x, float* y, double direction, const Index* positions, const Index* lasts,
                               const float* frequencies, const float* long_frequencies, Index border, Index pairs,
                               Index options, double amplitude, Index rows, Index length, Index heads, Index dim) {
  const bool interleaved = options & kInterleaved;
  const Settings settings{positions, lasts, frequencies, long_frequencies, border, length,
                          2 * pairs, pairs, interleaved, float(amplitude), 1.0f};
  const Index rest = dim - 2 * pairs;
  for_each_row(rows, [&](Index row) {
    const Rotation rotation(settings, row);
    for (Index at = row * heads * dim; at < (row + 1) * heads * dim; at += dim) {
      std::copy_n(x + at, rest, y + at);
      rotation.apply(x + at + rest, y + at + rest, direction);
    }
  });
}

}  // namespace fleetx
