// Sampling by the Gumbel-max trick; inference/draws.py holds the reference. Vectors only rule tokens
// out. The few that are left compete in doubles, so every instruction set finds the same winner.
#include <cmath>
#include <functional>
#include <iterator>
#include <vector>

#include "hashing.h"
#include "parallel.h"

namespace fleetx {
namespace {

constexpr Index kBlock = 128;  // tokens
constexpr float kInfinity = __builtin_inff(), kLeastExponent = -87.0f;

typedef std::int32_t Integers __attribute__((vector_size(4 * kLanes)));

struct Draw {
  const float *logits, *adjusted;
  std::uint64_t key;
  double temperature;
  Index is_greedy, top_k;
  double top_p;
};

struct Drawn {
  float token, log_probability, tempered, entropy;
};

// A token's weight is the exponential of (value - top) / temperature.
struct Row {
  const float* values;
  Index size;
  float top;
  double temperature;

  double exponent(Index token) const { return (static_cast<double>(values[token]) - top) / temperature; }

  // Those of the tokens from `first` on. It is minus infinity below `floor`.
  FLEETX_INLINE Vec exponents(Index first, int count, float scale, float floor) const {
    const Vec own = first_lanes(load(values + first, count), count, -kInfinity);
    return own < floor ? splat(-kInfinity) : (own - top) * scale;
  }
};

struct Sums {
  double weight, weighted_exponent;
};

// Over the tokens from `floor` up. A float sum over the whole row would lose the small weights.
Sums sums_from(const Row& row, float floor) {
  const float scale = static_cast<float>(1 / row.temperature);
  Sums sums{};
  for (Index first = 0; first < row.size; first += kBlock) {
    Vec weights{}, products{};
    for_each_vector(std::min(kBlock, row.size - first), [&](Index i, auto count) {
      const Vec exponents = row.exponents(first + i, count, scale, floor), own = exp(exponents);
      weights += own;
      products += own * larger(exponents, splat(kLeastExponent));
    });
    sums.weight += sum_lanes(weights), sums.weighted_exponent += sum_lanes(products);
  }
  return sums;
}

// The first of the likeliest tokens.
Index likeliest(const float* values, Index size) {
  Index best = 0;
  float top = -kInfinity;
  for (Index first = 0; first < size; first += kBlock) {
    const float own = row_max(values + first, std::min(kBlock, size - first));
    if (own > top) top = own, best = first;
  }
  const float *stop = values + std::min(size, best + kBlock), *found = std::find(values + best, stop, top);
  return found == stop ? 0 : found - values;  // a NaN hides it
}

float kth_largest(const Row& row, Index k) {
  static thread_local std::vector<float> largest;
  largest.clear();
  float floor = -kInfinity;
  const auto keep_k = [&] {
    std::nth_element(largest.begin(), largest.begin() + k - 1, largest.end(), std::greater<float>());
    largest.resize(k);
    floor = largest.back();
  };
  for (Index first = 0; first < row.size; first += kBlock) {
    const float* block = row.values + first;
    const Index size = std::min(kBlock, row.size - first);
    if (row_max(block, size) <= floor) continue;
    std::copy_if(block, block + size, std::back_inserter(largest), [&](float value) { return value > floor; });
    if (static_cast<Index>(largest.size()) >= 2 * k) keep_k();
  }
  if (static_cast<Index>(largest.size()) >= k) keep_k();
  return floor;
}

double score(const Row& row, std::uint64_t key, Index token) {
  const double uniform = (column_bits(key, token)[0] + 0.5) * 0x1p-32;
  return row.exponent(token) - std::log(-std::log1p(-uniform));
}

// Among the tokens from `floor` up, one of which is `best`. Noise is at most -log(uniform), so a
// token can win only if its weight is above uniform x exp(best score).
Index winner(const Row& row, std::uint64_t key, float floor, Index best) {
  const float scale = static_cast<float>(1 / row.temperature);
  const auto bar_of = [](double score) { return static_cast<float>(0.999 * std::exp(score) * 0x1p-31); };
  double best_score = score(row, key, best);
  float bar = bar_of(best_score), leads[kBlock];
  for (Index first = 0; first < row.size; first += kBlock) {
    const Index size = std::min(kBlock, row.size - first);
    Vec most{};
    for_each_vector(size, [&](Index i, auto count) {
      const Vec halved_bits = __builtin_convertvector((Integers)(column_bits(key, first + i) >> 1), Vec);
      const Vec lead = exp(row.exponents(first + i, count, scale, floor)) - halved_bits * bar;
      store(leads + i, lead);
      most = larger(most, lead);
    });
    if (max_lanes(most) <= 0) continue;
    for (Index i = 0; i < size; ++i) {
      const double own = leads[i] > 0 ? score(row, key, first + i) : best_score;
      if (own > best_score) best = first + i, best_score = own, bar = bar_of(own);
    }
  }
  return best;
}

// Top-p needs no sort. If too much weight lies above the winner, then it and all below it are out,
// and the rest compete again with the same noise. That leaves half of the weight on average.
Index sampled(const Row& row, const Draw& draw, Index top_token) {
  float floor = 0 < draw.top_k && draw.top_k < row.size ? kth_largest(row, draw.top_k) : -kInfinity;
  Index token = winner(row, draw.key, floor, top_token);
  if (draw.top_p == 1 || token == top_token) return token;
  const double most_above = draw.top_p * sums_from(row, floor).weight;
  while (row.values[token] < row.top) {
    const float value = row.values[token];
    floor = std::max(std::nextafter(value, kInfinity), value + __FLT_MIN__);  // subnormals count as zero
    if (sums_from(row, floor).weight < most_above) break;
    token = winner(row, draw.key, floor, top_token);
  }
  return token;
}

Drawn drawn(const Draw& draw, Index size, Index model_size) {
  Index token = likeliest(draw.logits, size);
  const Row plain{draw.logits, size, draw.logits[token], 1};
  const Sums plain_sums = sums_from(plain, -kInfinity);
  if (!std::isfinite(plain_sums.weight)) return {0, NAN, NAN, NAN};
  const float top = std::max(plain.top, row_max(draw.logits + size, model_size - size));
  const Row tempered{draw.logits, model_size, top, draw.temperature};
  const Sums sums = draw.temperature == 1 && model_size == size ? plain_sums : sums_from(tempered, -kInfinity);

  if (draw.adjusted != draw.logits) token = likeliest(draw.adjusted, size);
  const Row adjusted{draw.adjusted, size, draw.adjusted[token], draw.temperature};
  if (!draw.is_greedy && std::isfinite(adjusted.top)) token = sampled(adjusted, draw, token);
  return {static_cast<float>(token), static_cast<float>(plain.exponent(token) - std::log(plain_sums.weight)),
          static_cast<float>(tempered.exponent(token) - std::log(sums.weight)),
          static_cast<float>(std::log(sums.weight) - sums.weighted_exponent / sums.weight)};
}

}  // namespace

// Each draw has `model_size` logits, and takes one of the first `size` tokens.
FLEETX_KERNEL fleetx_draw_tokens(const void* draws, float* results, Index count, Index size, Index model_size) {
  parallel_for(count, [&](Index number) {
    const Drawn result = drawn(static_cast<const Draw*>(draws)[number], size, model_size);
    std::memcpy(results + 4 * number, &result, sizeof result);
  });
}

}  // namespace fleetx
