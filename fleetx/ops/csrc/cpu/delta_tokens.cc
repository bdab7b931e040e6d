#include "delta_tokens.h"

#include <cmath>

namespace fleetx {
namespace {

constexpr float kL2Epsilon = 1e-6f;
constexpr Index kTokensAhead = 2;  // a head's rows lie too far apart for the processor's own prefetching

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Lets the compiler unroll the loops over the taps that all published models have.
template <class Body>
FLEETX_INLINE void with_taps(Index taps, Body body) {
  taps == 4 ? body(std::integral_constant<Index, 4>{}) : body(taps);
}

}  // namespace

float DeltaTokens::query_scale() const { return 1 / std::sqrt(static_cast<float>(layer_->key_size)); }

float DeltaTokens::inverse_rms(const float* output) const {
  const Index size = layer_->value_size;
  return 1 / std::sqrt(dot(output, output, size) / size + static_cast<float>(layer_->epsilon));
}

void DeltaTokens::fetch(Index i) {
  const DeltaLayer& layer = *layer_;
  const Index width = layer.width(), start = place(i) * width;
  if (layer.rounded_qkvz) {
    keep_rounded(static_cast<const float*>(layer.qkvz), layer.rounded_qkvz, start, width);
    return convert(layer.rounded_qkvz + start, inputs(i), width);
  }
  with_values(layer.qkvz, layer.is_bfloat16, [&](auto qkvz) { convert(qkvz + start, inputs(i), width); });
}

void DeltaTokens::convolve(Index i, float* sums) const {
  const Index channels = layer_->channels(), weight_stride = layer_->key_heads * channels;
  const float* weights = layer_->convolution + head_ * channels;
  const Rows window = window_.from(i);
  with_taps(layer_->taps, [&](auto taps) {
    for_each_vector(channels, [&](Index c, auto lanes) {
      Vec sum{};
      for (Index tap = 0; tap < taps; ++tap) {
        sum += load(window[tap] + c, lanes) * load(weights + tap * weight_stride + c, lanes);
      }
      store(sums + c, sum, lanes);
    });
  });
}

void DeltaTokens::activate(Index i, float* row, float* slopes) const {
  const Index width = layer_->width(), bytes = layer_->is_bfloat16 ? sizeof(Bf16) : sizeof(float);
  const char* upcoming = static_cast<const char*>(layer_->qkvz) + place(i + kTokensAhead) * width * bytes;
  for_each_vector(width, [&](Index c, auto lanes) {
    prefetch(upcoming + c * bytes);
    const Vec x = load(row + c, lanes), gate = 1.0f / (1.0f + exp(-x)), active = x * gate;
    store(row + c, active, lanes);
    if (slopes) store(slopes + c, gate + active * (1.0f - gate), lanes);
  });
}

void DeltaTokens::read(const DeltaLayer& layer, Index head, Span tokens, Rows history, bool for_backward) {
  layer_ = &layer, head_ = head, first_ = tokens.first, count = tokens.count;
  const Index group = layer.group, key_size = layer.key_size;
  copy_rows(history, window_.reserve(layer.taps - 1 + kChunk, layer.width()), layer.taps - 1, layer.channels());
  const Index channels = layer.channels(), z_channels = layer.width() - channels;
  static thread_local Scratch scratch;
  float* row = scratch.reserve(layer.width());
  if (for_backward) slopes_.reserve(kChunk, layer.width());
  qk_.reserve(2 * kChunk, key_size);
  values_.reserve(group * kChunk, layer.value_size), outputs_.reserve(group * kChunk, layer.value_size);
  gates_.resize(group * kChunk);

  for (Index i = 0; i < count; ++i) {
    prefetch(layer.ba + place(i) * 2 * group);
    fetch(i);
    convolve(i, row);
    convert(inputs(i) + channels, row + channels, z_channels);
    activate(i, row, for_backward ? slopes_[i] : nullptr);
    for (Index is_key : {0, 1}) {
      const float *active = row + is_key * key_size, length = is_key ? 1 : query_scale();
      const float inverse = 1 / std::sqrt(dot(active, active, key_size) + kL2Epsilon);
      scale_row(active, scales_[is_key * count + i] = length * inverse, qk_[is_key * count + i], key_size);
    }
    for (Index member = 0; member < group; ++member) {
      convert(row + layer.value_channel(member), values(member)[i], layer.value_size);
    }
    convert(row + channels, inputs(i) + channels, z_channels);
  }
  for (Index member = 0; member < group; ++member) {
    const float rate = std::exp(layer.a_log[head * group + member]), bias = layer.dt_bias[head * group + member];
    for (Index i = 0; i < count; ++i) {
      const float* ba = layer.ba + place(i) * 2 * group + member;
      const float log_decay = -rate * softplus(ba[group] + bias);
      gates_[member * kChunk + i] = {log_decay, std::exp(log_decay), sigmoid(ba[0])};
    }
  }
}

void DeltaTokens::write(float* y, Bf16* rounded_y) const {
  const Index group = layer_->group, size = layer_->value_size, ahead = kTokensAhead * layer_->key_heads * group * size;
  const float* norm = layer_->norm;
  for (Index i = 0; i < count; ++i) {
    for (Index member = 0; member < group; ++member) {
      const float *output = outputs(member)[i], *gate = inputs(i) + layer_->value_channel(group + member);
      const float scale = inverse_rms(output);
      const Index start = (place(i) * group + member) * size;
      for_each_vector(size, [&](Index c, auto lanes) {
        prefetch(y + start + ahead + c);
        store(y + start + c, load(output + c, lanes) * scale * load(norm + c, lanes) * load(gate + c, lanes), lanes);
      });
      keep_rounded(y, rounded_y, start, size);
    }
  }
}

void DeltaTokens::write_backward(Index member, const float* dy, Rows d_outputs, const DeltaGradients& d) const {
  const DeltaLayer& layer = *layer_;
  const Index size = layer.value_size, z_channel = layer.value_channel(layer.group + member);
  const Index ahead = kTokensAhead * layer.key_heads;
  const float* norm = layer.norm;
  for (Index i = 0; i < count; ++i) {
    const float *output = outputs(member)[i], *gate = inputs(i) + z_channel, *slopes = slopes_[i] + z_channel;
    const float *d_result = dy + (place(i) * layer.group + member) * size, scale = inverse_rms(output);
    float *dz = d.qkvz + place(i) * layer.width() + z_channel, *d_output = d_outputs[i], *d_norm = d.norm;
    const float *next_dy = d_result + ahead * layer.group * size, *next_dz = dz + ahead * layer.width();
    Vec along{};
    for_each_vector(size, [&](Index c, auto lanes) {
      prefetch(next_dy + c), prefetch(next_dz + c);
      const Vec normed = load(output + c, lanes) * scale, grad = load(d_result + c, lanes);
      const Vec weight = load(norm + c, lanes), gated = grad * load(gate + c, lanes), d_normed = gated * weight;
      store(dz + c, grad * normed * weight * load(slopes + c, lanes), lanes);
      add_to(d_norm + c, gated * normed, lanes);
      store(d_output + c, d_normed * scale, lanes);
      along += d_normed * normed;
    });
    add_row(output, -sum_lanes(along) / size * scale * scale, d_output, size);
  }
}

void DeltaTokens::gates_backward(Index member, const float* d_log_decays, const float* d_log_betas,
                                 const DeltaGradients& d) const {
  const Index group = layer_->group, value_head = head_ * group + member;
  const float rate = std::exp(layer_->a_log[value_head]), bias = layer_->dt_bias[value_head];
  float d_a_log = 0, d_bias = 0;
  for (Index i = 0; i < count; ++i) {
    const Index b = place(i) * 2 * group + member, a = b + group;
    d.ba[b] = d_log_betas[i] * sigmoid(-layer_->ba[b]);
    d.ba[a] = -d_log_decays[i] * rate * sigmoid(layer_->ba[a] + bias);
    d_a_log += d_log_decays[i] * gates(member)[i].log_decay;
    d_bias += d.ba[a];
  }
  d.a_log[member] += d_a_log, d.dt_bias[member] += d_bias;
}

void DeltaTokens::read_backward(Rows d_qk, Rows d_values, Rows d_history, const DeltaGradients& d) const {
  const DeltaLayer& layer = *layer_;
  const Index key_size = layer.key_size, margin = layer.taps - 1;
  static thread_local Buffer buffer;
  const Rows d_sums = buffer.reserve(count + 2 * margin, layer.channels()).from(margin);  // between rows of zeros
  copy_rows({}, d_sums.from(-margin), margin, layer.channels());
  copy_rows({}, d_sums.from(count), margin, layer.channels());

  const auto through_silu = [&](Index i, Index channel, Index size, const float* d_active, float scale) {
    const float *slopes = slopes_[i] + channel, *upcoming = d.qkvz + place(i) * layer.width() + channel;
    float* d_sum = d_sums[i] + channel;
    for_each_vector(size, [&](Index c, auto lanes) {
      prefetch(upcoming + c);
      store(d_sum + c, load(d_active + c, lanes) * scale * load(slopes + c, lanes), lanes);
    });
  };
  for (Index i = 0; i < count; ++i) {
    for (Index is_key : {0, 1}) {
      const Index row = is_key * count + i;
      const float length = is_key ? 1 : query_scale();
      add_row(qk_[row], -dot(qk_[row], d_qk[row], key_size) / (length * length), d_qk[row], key_size);
      through_silu(i, is_key * key_size, key_size, d_qk[row], scales_[row]);
    }
    for (Index member = 0; member < layer.group; ++member) {
      through_silu(i, layer.value_channel(member), layer.value_size, d_values[member * kChunk + i], 1);
    }
  }
  convolve_backward(d_sums, d_history, d);
}

void DeltaTokens::convolve_backward(Rows d_sums, Rows d_history, const DeltaGradients& d) const {
  const DeltaLayer& layer = *layer_;
  const Index channels = layer.channels(), weight_stride = layer.key_heads * channels, margin = layer.taps - 1;
  const float* weights = layer.convolution + head_ * channels;
  const Rows d_weights = d.convolution;
  // From the last row on, since d_history is read at earlier rows than it is written.
  for (Index row = margin + count - 1; row >= 0; --row) {
    const float *input = window_[row], *from_later = row >= count ? d_history[row - count] : nullptr;
    float* d_input = row < margin ? d_history[row] : d.qkvz + place(row - margin) * layer.width();
    with_taps(layer.taps, [&](auto taps) {
      for_each_vector(channels, [&](Index c, auto lanes) {
        const Vec x = load(input + c, lanes);
        Vec sum = from_later ? load(from_later + c, lanes) : Vec{};
        for (Index tap = 0; tap < taps; ++tap) {
          const Vec d_sum = load(d_sums[row - tap] + c, lanes);
          sum += d_sum * load(weights + tap * weight_stride + c, lanes);
          add_to(d_weights[tap] + c, d_sum * x, lanes);
        }
        store(d_input + c, sum, lanes);
      });
    });
  }
}

}  // namespace fleetx
