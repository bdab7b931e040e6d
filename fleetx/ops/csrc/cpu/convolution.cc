// y = C * (convolve(B * u) + bias) for x[tokens, 3, channels]; see ops/convolution.py. The bias may be null.
#include <vector>

#include "bfloat16.h"
#include "small_matrices.h"

namespace fleetx {
namespace {

constexpr Index kStripChannels = 256;

// A token that the convolution joins with another, and the tap between them.
struct Link {
  Index token, tap;
};

// Tokens in trees. `previous` has the one that each follows, or -1.
class Lineage {
 public:
  Lineage(const Index* previous, Index taps) : previous_(previous), taps_(taps) {}

  // The token and those that its sum reads.
  void ancestors(Index token, std::vector<Link>& links) const {
    links.clear();
    for (Index tap = taps_ - 1; tap >= 0 && token >= 0; --tap, token = previous_[token]) links.push_back({token, tap});
  }

  void find_children(Index tokens) {
    first_child_.assign(tokens, -1), next_sibling_.assign(tokens, -1);
    for (Index token = tokens - 1; token >= 0; --token) {
      if (previous_[token] >= 0) next_sibling_[token] = std::exchange(first_child_[previous_[token]], token);
    }
  }

  // The token and those whose sums read it. It needs `find_children`.
  void descendants(Index token, std::vector<Link>& links) const {
    links.assign(1, {token, taps_ - 1});
    for (std::size_t i = 0; i < links.size() && links[i].tap > 0; ++i) {
      for (Index child = first_child_[links[i].token]; child >= 0; child = next_sibling_[child]) {
        links.push_back({child, links[i].tap - 1});
      }
    }
  }

 private:
  const Index* previous_;
  Index taps_;
  std::vector<Index> first_child_, next_sibling_;
};

template <class T>
struct Inputs {
  const T* x;
  Index channels;

  FLEETX_INLINE Vec part(Index token, Index which, Index c, int count) const {
    return load(x + (3 * token + which) * channels + c, count);
  }
  FLEETX_INLINE Vec before(Index token, Index c, int count) const { return part(token, 0, c, count); }
  FLEETX_INLINE Vec after(Index token, Index c, int count) const { return part(token, 1, c, count); }
  FLEETX_INLINE Vec u(Index token, Index c, int count) const { return part(token, 2, c, count); }
  FLEETX_INLINE Vec gated(Index token, Index c, int count) const { return before(token, c, count) * u(token, c, count); }
};

template <class T>
Inputs(const T*, Index) -> Inputs<T>;

}  // namespace

FLEETX_KERNEL fleetx_convolution_forward(const float* x, const float* weight, const float* bias, float* y, Bf16* rounded_x,
                                         Bf16* rounded_y, const Index* previous, Index tokens, Index channels, Index taps) {
  const Lineage lineage(previous, taps);
  const Inputs inputs{x, channels};
  for_each_row(tokens, [&](Index token) {
    static thread_local std::vector<Link> own_links;
    std::vector<Link>& read = own_links;
    lineage.ancestors(token, read);
    for_each_vector(channels, [&](Index c, auto count) {
      Vec sum = bias ? load(bias + c, count) : Vec{};
      for (Link link : read) sum += inputs.gated(link.token, c, count) * load(weight + link.tap * channels + c, count);
      store(y + token * channels + c, inputs.after(token, c, count) * sum, count);
    });
    keep_rounded(x, rounded_x, token * 3 * channels, 3 * channels);
    keep_rounded(y, rounded_y, token * channels, channels);
  });
}

FLEETX_KERNEL fleetx_convolution_backward(const void* x, Index is_bfloat16, const float* weight, const float* bias,
                                          const float* dy, float* dx, float* d_weight, float* d_bias,
                                          const Index* previous, Index tokens, Index channels, Index taps) {
  Lineage lineage(previous, taps);
  lineage.find_children(tokens);
  const Index weights = taps * channels;
  static thread_local Scratch scratch;
  float* sums = scratch.reserve(weights + channels);
  with_values(x, is_bfloat16, [&](auto values) {
    const Inputs inputs{values, channels};
    sum_over_rows(tokens, weights + channels, sums, [&](Index token, float* partial) {
      static thread_local std::vector<Link> own_links[2];
      std::vector<Link> &read = own_links[0], &readers = own_links[1];
      lineage.ancestors(token, read), lineage.descendants(token, readers);
      float* d_own = dx + token * 3 * channels;
      for_each_vector(channels, [&](Index c, auto count) {
        const Vec grad = load(dy + token * channels + c, count), d_sum = grad * inputs.after(token, c, count);
        Vec sum = bias ? load(bias + c, count) : Vec{}, d_gated{};
        for (Link link : read) {
          const Vec gated = inputs.gated(link.token, c, count);
          sum += gated * load(weight + link.tap * channels + c, count);
          add_to(partial + link.tap * channels + c, d_sum * gated, count);
        }
        for (Link link : readers) {
          const Vec d_later = load(dy + link.token * channels + c, count) * inputs.after(link.token, c, count);
          d_gated += d_later * load(weight + link.tap * channels + c, count);
        }
        add_to(partial + weights + c, d_sum, count);
        store(d_own + c, d_gated * inputs.u(token, c, count), count);
        store(d_own + channels + c, grad * sum, count);
        store(d_own + 2 * channels + c, d_gated * inputs.before(token, c, count), count);
      });
    });
  });
  std::copy_n(sums, weights, d_weight);
  if (bias) std::copy_n(sums + weights, channels, d_bias);
}

// From and to histories[slots, taps - 1, channels]; see ops/carry.py.
FLEETX_KERNEL fleetx_carried_convolution(const float* x, const float* weight, const float* bias, float* y, Bf16* rounded_y,
                                         float* histories, const Index* starts, const Index* sources,
                                         const Index* targets, Index segments, Index channels, Index taps) {
  const Inputs inputs{x, channels};
  parallel_for(ceil_div(channels, kStripChannels), [&](Index strip) {
    const Index first = strip * kStripChannels, width = std::min(kStripChannels, channels - first), last = taps - 1;
    const auto history_in = [&](Index slot) {
      return slot < 0 ? Rows{} : Rows{histories + slot * last * channels + first, channels};
    };
    for (Index i = 0; i < segments; ++i) {
      const Rows history = history_in(targets[i]);
      if (sources[i] != targets[i]) copy_rows(history_in(sources[i]), history, last, width);
      for (Index token = starts[i]; token < starts[i + 1]; ++token) {
        for_each_vector(width, [&](Index at, auto count) {
          const Index c = first + at;
          Vec moving = inputs.gated(token, c, count), sum = bias ? load(bias + c, count) : Vec{};
          sum += moving * load(weight + last * channels + c, count);
          for (Index tap = last - 1; tap >= 0; --tap) {
            const Vec earlier = load(history[tap] + at, count);
            store(history[tap] + at, std::exchange(moving, earlier), count);
            sum += earlier * load(weight + tap * channels + c, count);
          }
          store(y + token * channels + c, inputs.after(token, c, count) * sum, count);
        });
        keep_rounded(y, rounded_y, token * channels + first, width);
      }
    }
  });
}

}  // namespace fleetx
