// The optimizer's arithmetic, compiled unchanged for the CPU and for CUDA. Free of Paddle.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define FLEETX_SHARED __host__ __device__ __forceinline__
#else
#define FLEETX_SHARED inline __attribute__((always_inline))
#endif

namespace fleetx::optimizer {

enum class Rule : int { kAdamW, kAdam, kSgd, kMomentum };
enum class Format : std::uint8_t { kFloat32, kFloat16, kBFloat16 };

constexpr int state_count(Rule rule) { return rule == Rule::kSgd ? 0 : rule == Rule::kMomentum ? 1 : 2; }

struct Hyperparameters {
  Rule rule;
  double learning_rate, beta1, beta2, epsilon, weight_decay;  // SGD's momentum is beta1
  double clip_norm;                                           // 0 for no clipping
};

// Values that stay on the device, so that the host never waits for them.
struct Scalars {
  const double* sum_squares;  // of all gradients as stored; the step is skipped unless it is finite
  const double* divisor;      // true gradient = stored gradient / divisor
  std::int64_t* updates;      // applied so far
};

// The sum of `replicas` arrays of `size` values that lie one after the other.
struct Gradient {
  const void* data;
  std::int64_t size;
  std::int32_t replicas;
  Format format;
};

struct Parameter {
  Gradient gradient;
  float* weight;
  float* state[2];
  std::uint16_t* copy;  // a 16-bit copy of the weight, or null
  Format copy_format;
  bool decays;
};

template <class To, class From>
FLEETX_SHARED To reinterpret_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FLEETX_SHARED float widen(std::uint16_t bits, Format format) {
  if (format == Format::kBFloat16) return reinterpret_bits<float>(std::uint32_t{bits} << 16);
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const std::uint32_t magnitude = bits & 0x7FFFu;
  const std::uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7C00u ? 224u : 112u) << 23);
  const float value = magnitude < 0x0400u ? magnitude * 0x1p-24f : reinterpret_bits<float>(rebiased);
  return bits & 0x8000u ? -value : value;
#endif
}

// Rounds to nearest, ties to even.
FLEETX_SHARED std::uint16_t narrow(float value, Format format) {
  const std::uint32_t bits = reinterpret_bits<std::uint32_t>(value), magnitude = bits & 0x7FFFFFFFu;
  if (magnitude > 0x7F800000u) return 0x7FFFu;  // NaN in both formats
  if (format == Format::kBFloat16) return (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const std::uint32_t sign = bits >> 16 & 0x8000u;
  if (magnitude >= 0x47800000u) return sign | 0x7C00u;
  // Below 2^-14, adding 0.5 makes the hardware round to float16's subnormal spacing.
  if (magnitude < 0x38800000u) return sign | (reinterpret_bits<std::uint32_t>(fabsf(value) + 0.5f) & 0x7FFu);
  return sign | (magnitude - (112u << 23) + 0xFFFu + (magnitude >> 13 & 1u)) >> 13;
#endif
}

FLEETX_SHARED float read_gradient(const Gradient& gradient, std::int64_t index) {
  float sum = 0.0f;
  for (int replica = 0; replica < gradient.replicas; ++replica, index += gradient.size) {
    sum += gradient.format == Format::kFloat32
               ? static_cast<const float*>(gradient.data)[index]
               : widen(static_cast<const std::uint16_t*>(gradient.data)[index], gradient.format);
  }
  return sum;
}

// False for NaN as well.
FLEETX_SHARED bool is_applied(const Scalars& scalars) { return *scalars.sum_squares < INFINITY; }

// All that one step's elements share.
struct Coefficients {
  float gradient_factor, l2, shrink, beta1, beta2, rest1, rest2, step_size, root_correction, epsilon;
};

// Works in double and from the step number, so that the powers of beta cannot drift.
FLEETX_SHARED Coefficients coefficients(const Hyperparameters& h, const Scalars& scalars, bool decays) {
  const double norm = sqrt(*scalars.sum_squares) / *scalars.divisor;
  const double clip = h.clip_norm > 0 && norm > h.clip_norm ? h.clip_norm / norm : 1.0;
  const double step = static_cast<double>(*scalars.updates + 1), decay = decays ? h.weight_decay : 0.0;
  const bool adam = h.rule == Rule::kAdamW || h.rule == Rule::kAdam, coupled = h.rule == Rule::kAdam;
  Coefficients c;
  c.gradient_factor = clip / *scalars.divisor;
  c.l2 = coupled ? decay : 0.0;
  c.shrink = coupled ? 0.0 : h.learning_rate * decay;
  c.beta1 = h.beta1;
  c.beta2 = h.beta2;
  c.rest1 = 1.0 - h.beta1;
  c.rest2 = 1.0 - h.beta2;
  c.step_size = adam ? h.learning_rate / (1.0 - pow(h.beta1, step)) : h.learning_rate;
  c.root_correction = 1.0 / sqrt(1.0 - pow(h.beta2, step));
  c.epsilon = h.epsilon;
  return c;
}

// Updates one weight and its first `States` state values.
template <int States>
FLEETX_SHARED void update(const Coefficients& c, float gradient, float& weight, float& first, float& second) {
  float direction = gradient * c.gradient_factor + c.l2 * weight;
  if constexpr (States == 1) {
    direction = first = c.beta1 * first + direction;
  } else if constexpr (States == 2) {
    first = c.beta1 * first + c.rest1 * direction;
    second = c.beta2 * second + c.rest2 * direction * direction;
    direction = first / (sqrtf(second) * c.root_correction + c.epsilon);
  }
  // One subtraction, because a factor of 1 - shrink would round a small decay away.
  weight -= c.shrink * weight + c.step_size * direction;
}

}  // namespace fleetx::optimizer
