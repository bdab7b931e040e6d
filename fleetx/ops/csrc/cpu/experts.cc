// All of an MoE's MLPs in one call. It is made of the kernels of a single MLP, and so has their bits.
#include <numeric>
#include <vector>

#include "bfloat16.h"
#include "parallel.h"
#include "product.h"

namespace fleetx {

FLEETX_KERNEL fleetx_embedding_forward(const void*, Index, const Index*, float*, Index, Index, Index);
FLEETX_KERNEL fleetx_packed_matmul(const float*, const void*, const float*, float*, Index, Index, Index, Index);
FLEETX_KERNEL fleetx_activation_forward(const float*, const float*, float*, Bf16*, Bf16*, Index, Index, double, double,
                                        Index, Index);
FLEETX_KERNEL fleetx_activation_backward(const void*, Index, const float*, const float*, float*, float*, void*, Index,
                                         Index, double, double, Index, Index);
FLEETX_KERNEL fleetx_dropout_add_backward(const float*, float*, float*, const std::uint64_t*, double, Index, Index);

// ops/experts.py writes these two as rows of int64. Biases and gradients may be null.
struct Expert {
  Index first, rows;
  const void* up;
  const float* up_bias;
  const void* down;
  const float* down_bias;
  Index up_type, down_type;
};

struct ExpertGradients {
  float* up;
  Index adds_to_up;
  float* up_bias;
  float* down;
  Index adds_to_down;
  float* down_bias;
};

namespace {

// Threads share a matmul of few rows badly, so each takes whole experts, the largest first.
// All work together on an expert that would keep the others waiting.
template <class Body>
void for_each_expert(const Expert* experts, Index count, Body body) {
  std::vector<Index> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](Index a, Index b) { return experts[a].rows > experts[b].rows; });
  Index rows_left = experts[count - 1].first + experts[count - 1].rows, done = 0;
  for (; done < count && 2 * thread_count * experts[order[done]].rows > rows_left; ++done) {
    body(order[done]);
    rows_left -= experts[order[done]].rows;
  }
  std::atomic<Index> next{done};
  parallel_for(std::min<Index>(thread_count, count - done), [&](Index) {
    for (Index place; (place = next.fetch_add(1, std::memory_order_relaxed)) < count;) body(order[place]);
  });
}

thread_local Scratch inputs_scratch, hidden_scratch, active_scratch, gradient_scratch;

}  // namespace

// Row r of y is its expert's MLP of tokens[ids[r]]. `kept` receives the activation's inputs, in
// bfloat16 if the op `rounds`.
FLEETX_KERNEL fleetx_experts_forward(const Expert* experts, Index count, const float* tokens, Index token_count,
                                     const Index* ids, void* kept, Index rounds, float* y, Index function, Index gated,
                                     double alpha, double limit, Index width, Index inner) {
  const Product multiply{rounds != 0};
  const Index wide = inner << gated;
  for_each_expert(experts, count, [&](Index number) {
    const auto [first, rows, up, up_bias, down, down_bias, up_type, down_type] = experts[number];
    float* x = inputs_scratch.reserve(rows * width);
    float* hidden = rounds ? hidden_scratch.reserve(rows * wide) : static_cast<float*>(kept) + first * wide;
    float* active = active_scratch.reserve(rows * inner);
    fleetx_embedding_forward(tokens, false, ids + first, x, rows, token_count, width);
    multiply({x}, {up, up_type}, hidden, false, rows, wide, width);
    if (rounds) {
      fleetx_activation_forward(hidden, up_bias, nullptr, static_cast<Bf16*>(kept) + first * wide,
                                reinterpret_cast<Bf16*>(active), function, gated, alpha, limit, rows, inner);
    } else {
      fleetx_activation_forward(hidden, up_bias, active, nullptr, nullptr, function, gated, alpha, limit, rows, inner);
    }
    multiply({active, rounds}, {down, down_type}, y + first * width, false, rows, width, inner, down_bias);
  });
}

// The same for decoding, with the matmul of packed.cc. It keeps nothing.
FLEETX_KERNEL fleetx_packed_experts(const Expert* experts, Index count, const float* tokens, Index token_count,
                                    const Index* ids, float* y, Index function, Index gated, double alpha, double limit,
                                    Index width, Index inner) {
  const Index wide = inner << gated;
  for_each_expert(experts, count, [&](Index number) {
    const auto [first, rows, up, up_bias, down, down_bias, up_type, down_type] = experts[number];
    float* x = inputs_scratch.reserve(rows * width);
    float* hidden = hidden_scratch.reserve(rows * wide);
    float* active = active_scratch.reserve(rows * inner);
    fleetx_embedding_forward(tokens, false, ids + first, x, rows, token_count, width);
    fleetx_packed_matmul(x, up, nullptr, hidden, up_type - kFirstPacked, rows, wide, width);
    fleetx_activation_forward(hidden, up_bias, active, nullptr, nullptr, function, gated, alpha, limit, rows, inner);
    fleetx_packed_matmul(active, down, down_bias, y + first * width, down_type - kFirstPacked, rows, width, inner);
  });
}

// d_rows, which may be null, receives the gradient of each row's token.
FLEETX_KERNEL fleetx_experts_backward(const Expert* experts, Index count, const float* tokens, Index token_count,
                                      const Index* ids, const void* kept, Index rounds, const float* all_dy,
                                      float* d_rows, const ExpertGradients* gradients, Index function, Index gated,
                                      double alpha, double limit, Index width, Index inner) {
  const Product multiply{rounds != 0};
  const Index wide = inner << gated, row_bytes = wide * (rounds ? sizeof(Bf16) : sizeof(float));
  for_each_expert(experts, count, [&](Index number) {
    const auto [first, rows, up, up_bias, down, down_bias, up_type, down_type] = experts[number];
    const ExpertGradients& d = gradients[number];
    const float* dy = all_dy + first * width;
    float* d_active = gradient_scratch.reserve(rows * inner);
    float* d_hidden = hidden_scratch.reserve(rows * wide);
    float* active = d.down ? active_scratch.reserve(rows * inner) : nullptr;
    multiply({dy}, {down, down_type, true}, d_active, false, rows, inner, width);
    fleetx_activation_backward(static_cast<const char*>(kept) + first * row_bytes, rounds, up_bias, d_active, d_hidden,
                               d.up_bias, active, function, gated, alpha, limit, rows, inner);
    if (d.down) multiply({active, rounds, true}, {dy}, d.down, d.adds_to_down, inner, width, rows);
    if (d.down_bias) fleetx_dropout_add_backward(dy, nullptr, d.down_bias, nullptr, 0.0, rows, width);
    if (d_rows) multiply({d_hidden}, {up, up_type, true}, d_rows + first * width, false, rows, width, wide);
    if (d.up) {
      float* x = inputs_scratch.reserve(rows * width);
      fleetx_embedding_forward(tokens, false, ids + first, x, rows, token_count, width);
      multiply({x, kFloat32, true}, {d_hidden}, d.up, d.adds_to_up, width, wide, rows);
    }
  });
}

}  // namespace fleetx
