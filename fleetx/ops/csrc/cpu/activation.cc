// The MLP's activation of x + bias, where the bias may be null. In a gated MLP a row of x is the
// gate and then the up projection, and the result is activation(gate) x up.
#include "bfloat16.h"
#include "parallel.h"

namespace fleetx {
namespace {

struct Point {
  Vec value, slope;
};

// The tanh GELU is z sigmoid(z (kLinear + kCubic z^2)).
struct TanhGelu {
  static constexpr float kLinear = 1.5957691216f;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715f;

  FLEETX_INLINE Point operator()(Vec z) const {
    const Vec gate = 1.0f / (1.0f + exp(-z * (kLinear + kCubic * z * z)));
    return {z * gate, gate + z * gate * (1.0f - gate) * (kLinear + 3 * kCubic * z * z)};
  }
};

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, within 1e-7.
struct Gelu {
  FLEETX_INLINE Point operator()(Vec z) const {
    const Vec density = 0.39894228f * exp(-0.5f * z * z), t = 1.0f / (1.0f + 0.2316419f * larger(z, -z));
    Vec tail{};
    for (float term : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
      tail = (tail + term) * t;
    }
    const Vec below = z < 0.0f ? tail * density : 1.0f - tail * density;
    return {z * below, below + z * density};
  }
};

struct Relu {
  FLEETX_INLINE Point operator()(Vec z) const { return {z < 0.0f ? Vec{} : z, z > 0.0f ? splat(1.0f) : Vec{}}; }
};

struct Silu {
  FLEETX_INLINE Point operator()(Vec z) const {
    const Vec gate = 1.0f / (1.0f + exp(-z));
    return {z * gate, gate + z * gate * (1.0f - gate)};
  }
};

// gpt-oss's. It also changes the up projection.
struct ClampedGlu {
  float alpha, limit;

  FLEETX_INLINE Point operator()(Vec z) const {
    const Vec cut = z > limit ? splat(limit) : z, gate = 1.0f / (1.0f + exp(-alpha * cut));
    return {cut * gate, z > limit ? Vec{} : gate + alpha * cut * gate * (1.0f - gate)};
  }
};

template <class Function>
FLEETX_INLINE Point up_factor(Function, Vec up) {
  return {up, splat(1.0f)};
}

FLEETX_INLINE Point up_factor(ClampedGlu glu, Vec up) {
  const Vec cut = up > glu.limit ? splat(glu.limit) : up < -glu.limit ? splat(-glu.limit) : up;
  return {cut + 1.0f, cut == up ? splat(1.0f) : Vec{}};
}

// The numbers are the places in FUNCTIONS of ops/activation.py, and the next is the clamped GLU.
template <class Body>
void with_function(Index number, float alpha, float limit, Body body) {
  switch (number) {
    case 0: return body(TanhGelu{});
    case 1: return body(Gelu{});
    case 2: return body(Relu{});
    case 3: return body(Silu{});
    default: return body(ClampedGlu{alpha, limit});
  }
}

template <class T>
FLEETX_INLINE Vec biased(const T* row, const float* bias, Index i, int count) {
  return bias ? load(row + i, count) + load(bias + i, count) : load(row + i, count);
}

template <class Function, class T>
void backward(Function at, const T* x, const float* bias, const float* dy, float* dx, float* d_bias, T* y, Index gated,
              Index rows, Index width) {
  sum_over_rows(rows, bias ? width << gated : 0, d_bias, [&](Index row, float* partial) {
    const Index start = row * (width << gated);
    for_each_vector(width, [&](Index i, auto count) {
      const auto put = [&](Index col, Vec grad) {
        store(dx + start + col, grad, count);
        if (bias) add_to(partial + col, grad, count);
      };
      Point point = at(biased(x + start, bias, i, count));
      Vec grad = load(dy + row * width + i, count);
      if (gated) {
        const Point up = up_factor(at, biased(x + start, bias, width + i, count));
        put(width + i, grad * point.value * up.slope);
        grad *= up.value, point.value *= up.value;
      }
      put(i, grad * point.slope);
      if (y) store(y + row * width + i, point.value, count);
    });
  });
}

}  // namespace

// `width` is that of y. With `rounded_x` the result comes from that copy of x, as it will in backward.
// It goes to y and to rounded_y, of which either may be null.
FLEETX_KERNEL fleetx_activation_forward(const float* x, const float* bias, float* y, Bf16* rounded_x, Bf16* rounded_y,
                                        Index function, Index gated, double alpha, double limit, Index rows, Index width) {
  const void* source = rounded_x ? static_cast<const void*>(rounded_x) : x;
  with_function(function, alpha, limit, [&](auto at) {
    with_values(source, rounded_x != nullptr, [&](auto values) {
      for_each_row(rows, [&](Index row) {
        const auto* inputs = values + row * (width << gated);
        keep_rounded(x, rounded_x, inputs - values, width << gated);
        for_each_vector(width, [&](Index i, auto count) {
          Vec value = at(biased(inputs, bias, i, count)).value;
          if (gated) value *= up_factor(at, biased(inputs, bias, width + i, count)).value;
          if (y) store(y + row * width + i, value, count);
          if (rounded_y) store(rounded_y + row * width + i, value, count);
        });
      });
    });
  });
}

// Unless it is null, y receives the forward result again, in the type of x. Either dx or y may be dy.
FLEETX_KERNEL fleetx_activation_backward(const void* x, Index is_bfloat16, const float* bias, const float* dy, float* dx,
                                         float* d_bias, void* y, Index function, Index gated, double alpha, double limit,
                                         Index rows, Index width) {
  with_function(function, alpha, limit, [&](auto at) {
    if (is_bfloat16) {
      backward(at, static_cast<const Bf16*>(x), bias, dy, dx, d_bias, static_cast<Bf16*>(y), gated, rows, width);
    } else {
      backward(at, static_cast<const float*>(x), bias, dy, dx, d_bias, static_cast<float*>(y), gated, rows, width);
    }
  });
}

}  // namespace fleetx
