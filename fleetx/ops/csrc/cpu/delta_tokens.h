// What the gated delta rule does to each token before and after its recurrence: the convolution,
// the norms and the gates. ops/delta_rule.py describes the op and its layout.
#pragma once

#include <vector>

#include "bfloat16.h"
#include "small_matrices.h"

namespace fleetx {

// Tokens that are taken at once. The work among them grows with the square of this.
constexpr Index kChunk = 4 * kTileRows;

// `_Sizes` of ops/delta_rule.py. The methods count for one key head.
struct DeltaSizes {
  Index key_heads, group, key_size, value_size, taps;

  static DeltaSizes at(const Index* n) { return {n[0], n[1], n[2], n[3], n[4]}; }
  Index value_channel(Index member) const { return 2 * key_size + member * value_size; }
  Index channels() const { return value_channel(group); }  // of the convolution
  Index width() const { return value_channel(2 * group); }
  Index state_rows() const { return group * key_size; }
};

struct DeltaLayer : DeltaSizes {
  const void* qkvz;
  Index is_bfloat16;
  const float *ba, *convolution, *a_log, *dt_bias, *norm;
  double epsilon;
  Bf16* rounded_qkvz = nullptr;  // if given, it receives a copy, and the results come from that
};

// Where backward puts its results. The weights' are one key head's, and are added to.
struct DeltaGradients {
  float *qkvz, *ba;
  Rows convolution;
  float *a_log, *dt_bias, *norm;
};

struct Gate {
  float log_decay, decay, beta;
};

// Up to kChunk consecutive tokens of one key head.
class DeltaTokens {
 public:
  Index count = 0;

  // Fills `qk`, `values` and `gates` for the tokens that follow the convolution's `history`.
  void read(const DeltaLayer& layer, Index head, Span tokens, Rows history, bool for_backward = false);
  Rows history() const { return window_.from(count); }

  Rows qk() const { return qk_; }  // all queries, and then all keys
  Rows keys() const { return qk_.from(count); }
  Rows values(Index member) const { return values_.from(member * kChunk); }
  Rows outputs(Index member) const { return outputs_.from(member * kChunk); }
  const Gate* gates(Index member) const { return &gates_[member * kChunk]; }

  // From the `outputs` to the op's result.
  void write(float* y, Bf16* rounded_y) const;

  // The steps of backward, in their order. Each takes the gradient of what it names.
  void write_backward(Index member, const float* dy, Rows d_outputs, const DeltaGradients& d) const;
  void gates_backward(Index member, const float* d_log_decays, const float* d_log_betas, const DeltaGradients& d) const;
  // `d_values` is laid out as the values are. The gradient of the last history becomes that of the first.
  void read_backward(Rows d_qk, Rows d_values, Rows d_history, const DeltaGradients& d) const;

 private:
  void fetch(Index i);
  void convolve(Index i, float* sums) const;
  void activate(Index i, float* row, float* slopes) const;
  void convolve_backward(Rows d_sums, Rows d_history, const DeltaGradients& d) const;
  Index place(Index i) const { return (first_ + i) * layer_->key_heads + head_; }
  float* inputs(Index i) const { return window_[layer_->taps - 1 + i]; }
  float query_scale() const;
  float inverse_rms(const float* output) const;

  const DeltaLayer* layer_ = nullptr;
  Index head_ = 0, first_ = 0;
  Buffer window_;  // the history, and then the tokens' qkvz, with silu(z) in the place of z
  Buffer slopes_;  // of each SiLU
  Buffer qk_, values_, outputs_;
  float scales_[2 * kChunk];  // that normalized the rows of qk
  std::vector<Gate> gates_;
};

}  // namespace fleetx
