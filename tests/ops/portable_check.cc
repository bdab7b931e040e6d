// Runs every CPU kernel on odd sizes and prints the results, so that builds for different
// processors can be compared. Exact-size buffers let the sanitizers see any stray access.
#include <cstdio>
#include <vector>

#include "optimizer/backends.h"

using Index = std::int64_t;
using Floats = std::vector<float>;
using Halves = std::vector<std::uint16_t>;
using Keys = const std::uint64_t*;

extern "C" {
void fleetx_set_threads(Index);
void fleetx_matmul(const float*, Index, const float*, Index, const float*, float*, Index, Index, Index, Index);
void fleetx_matmul_bfloat16(const void*, Index, const void*, Index, const float*, float*, Index, Index, Index, Index,
                            Index, Index);
void fleetx_matmul_dequantized(const float*, const void*, Index, Index, const float*, float*, Index, Index, Index, Index);
void fleetx_draw_tokens(const void*, float*, Index, Index, Index);
void fleetx_choose(const float*, const float*, Index*, Index, Index, Index, Index, Index);
void fleetx_combine_forward(const float*, const Index*, const float*, float*, Index, Index, Index);
void fleetx_combine_backward(const float*, const Index*, const float*, const float*, float*, float*, Index, Index, Index);
void fleetx_experts_forward(const Index*, Index, const float*, Index, const Index*, void*, Index, float*, Index,
                            Index, double, double, Index, Index);
void fleetx_experts_backward(const Index*, Index, const float*, Index, const Index*, const void*, Index,
                             const float*, float*, const Index*, Index, Index, double, double, Index, Index);
void fleetx_orthogonalize(float*, double, double, Index, Index, Index);
void fleetx_round(const float*, void*, Index, Index);
void fleetx_pack(const float*, Index, void*, Index, Index, Index);
void fleetx_pack_blocks(const void*, void*, Index, Index, Index);
void fleetx_unpack_blocks(const void*, void*, Index, Index, Index, Index);
void fleetx_packed_experts(const Index*, Index, const float*, Index, const Index*, float*, Index, Index, double, double,
                           Index, Index);
void fleetx_packed_matmul(const float*, const void*, const float*, float*, Index, Index, Index, Index);
void fleetx_packed_embedding(const void*, const Index*, float*, Index, Index, Index, Index);
void fleetx_round_to_int8(const float*, float*, Index, Index);
void fleetx_per_head_matmul(const float*, const void*, Index, float*, Index, Index, Index, Index, Index, Index, Index);
void fleetx_packed_per_head_matmul(const float*, const void*, Index, float*, Index, Index, Index, Index, Index, Index,
                                   Index);
void fleetx_attention_forward(const void*, const float*, float*, void*, float*, Keys, double, const Index*,
                              const Index*, const Index*, Index, Index, Index, Index, Index, Index);
void fleetx_attention_backward(const void*, const void*, Index, const float*, const float*, const float*, float*, float*,
                               Keys, double, const Index*, const Index*, const Index*, Index, Index, Index, Index, Index,
                               Index);
void fleetx_cached_attention(const float*, const float*, float*, const Index*, const Index*, float*, Index, Index, Index,
                             Index, Index, Index);
void fleetx_prefill_attention(const float*, const Index*, const float*, float*, const Index*, const Index*, float*, Index,
                              Index, Index, Index, Index, Index);
void fleetx_latent_attention_forward(const void*, const void*, const void*, float*, void*, float*, Index, Keys, double,
                                     double, const Index*, const Index*, const Index*, Index, Index, Index, Index, Index,
                                     Index);
void fleetx_latent_attention_backward(const void*, const void*, const void*, const void*, Index, const float*,
                                      const float*, float*, float*, float*, Keys, double, double, const Index*,
                                      const Index*, const Index*, Index, Index, Index, Index, Index, Index);
void fleetx_cached_latent_attention(const float*, const float*, float*, const Index*, const Index*, float*, double, Index,
                                    Index, Index, Index, Index);
void fleetx_split_channels(float*, float*, float*, Index, Index, Index, Index);
void fleetx_rope_forward(const float*, const float*, const float*, float*, void*, void*, const Index*, const Index*,
                         const float*, const float*, Index, Index, Index, double, double, double, Index, Index, Index,
                         Index, Index);
void fleetx_rope_backward(const void*, Index, const float*, const float*, const float*, float*, float*, float*,
                          const Index*, const Index*, const float*, const float*, Index, Index, Index, double, double,
                          double, Index, Index, Index, Index, Index);
void fleetx_rope_last(const float*, float*, double, const Index*, const Index*, const float*, const float*, Index, Index,
                      Index, double, Index, Index, Index, Index);
void fleetx_qk_squares(const float*, float*, Index, Index, Index, Index);
void fleetx_qk_norm_forward(const float*, const float*, const float*, const float*, float*, void*, double, Index, Index,
                            Index, Index);
void fleetx_qk_slopes(const void*, Index, const float*, const float*, const float*, float*, Index, Index, Index, Index);
void fleetx_qk_norm_backward(const void*, Index, const float*, const float*, const float*, const float*, const float*,
                             float*, float*, float*, double, Index, Index, Index, Index);
void fleetx_norm_forward(const float*, const float*, const float*, const float*, float*, void*, void*, double, Index,
                         Index);
void fleetx_norm_backward(const void*, Index, const float*, const float*, const float*, float*, float*, float*, double,
                          Index, Index);
void fleetx_activation_forward(const float*, const float*, float*, void*, void*, Index, Index, double, double, Index,
                               Index);
void fleetx_activation_backward(const void*, Index, const float*, const float*, float*, float*, void*, Index, Index,
                                double, double, Index, Index);
void fleetx_dropout_add_forward(const float*, const float*, const float*, float*, Keys, double, double, Index, Index);
void fleetx_dropout_add_backward(const float*, float*, float*, Keys, double, Index, Index);
void fleetx_embedding_forward(const void*, Index, const Index*, float*, Index, Index, Index);
void fleetx_embedding_backward(const float*, const Index*, float*, Index, Index, Index, Index);
void fleetx_softmax_statistics(float*, const Index*, float*, Index, Index);
void fleetx_softmax_gradient(float*, const Index*, const float*, Index, Index);
void fleetx_column_abs_max(const float*, float*, Index, Index);
void fleetx_fake_quantize(const float*, const float*, Index, double, double, float*, Index, Index);
void fleetx_clip_backward(const float*, const float*, double, float*, float*, Index, Index);
void fleetx_run_calls(const void*, Index);
void fleetx_scale(const float*, double, float*, Index, Index);
}

std::uint64_t next() {
  static std::uint64_t state = 1;
  return state = state * 6364136223846793005u + 1442695040888963407u;
}

Floats noise(Index count) {
  Floats values(count);
  for (float& value : values) value = (next() >> 40) / 8388608.0f - 1.0f;
  return values;
}

void print(const char* name, const Floats& values) {
  std::printf("%s", name);
  for (float value : values) std::printf(" %.8g", value);
  std::printf("\n");
}

Floats joined(std::initializer_list<Floats> parts) {
  Floats all;
  for (const Floats& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// An input in either type, with room for a kernel's rounded copy.
struct Either {
  Floats& floats;
  Index is_16;
  Halves halves = Halves(floats.size());

  void* copy() { return is_16 ? halves.data() : nullptr; }
  void* data() { return is_16 ? copy() : floats.data(); }
  void* filled() { return fleetx_round(floats.data(), halves.data(), 1, floats.size()), data(); }
};

struct alignas(64) Line {
  char bytes[64];
};

// Integer types also go through GGUF's blocks. Those of int4 have scales of both signs.
std::vector<Line> pack(const Floats& values, Index type, Index outputs, Index depth) {
  const Index blocks = (depth + 31) / 32, bytes = type == 0 ? 64 : type == 1 ? 34 : 18;
  std::vector<Line> lines((outputs + 63) / 64 * blocks * bytes);
  Halves stored(outputs * blocks * bytes / 2);
  if (type == 2) {
    for (std::size_t i = 0; i < stored.size(); ++i) {
      const auto bits = static_cast<std::uint16_t>((values[i] + 1) * 32767);
      stored[i] = i % 9 ? bits : 0x2C00 | (bits & 0x83FF);
    }
  } else {
    fleetx_pack(values.data(), type, lines.data(), type, outputs, depth);
  }
  if (type == 1) fleetx_unpack_blocks(lines.data(), stored.data(), type, 0, outputs, depth);
  if (type > 0) fleetx_pack_blocks(stored.data(), lines.data(), type, outputs, depth);
  return lines;
}

void check_draws() {
  struct Draw {
    const float *logits, *adjusted;
    std::uint64_t key;
    double temperature;
    Index is_greedy, top_k;
    double top_p;
  };
  const Floats logits = noise(1003), adjusted = noise(997);
  std::vector<Draw> draws;
  for (Index n = 0; n < 60; ++n) {
    const float* values = n % 7 ? logits.data() : adjusted.data();
    draws.push_back({logits.data(), values, next(), n % 2 ? 1 : 0.2, n == 3, n % 3 * 40, n % 5 ? 1 : 0.6});
  }
  Floats results(4 * draws.size());
  fleetx_draw_tokens(draws.data(), results.data(), draws.size(), adjusted.size(), logits.size());
  print("draws", results);
}

int main() {
  fleetx_set_threads(3);
  const Index rows = 53, width = 77, depth = 401, heads = 2, group = 2, dim = 22, size = rows * width;
  std::vector<std::uint64_t> keys(heads * group * rows);
  for (auto& key : keys) key = next();
  std::vector<Index> ids(rows);
  for (Index& id : ids) id = static_cast<Index>(next() >> 58) - 4;
  Floats a = noise(rows * depth), b = noise(depth * width), x = noise(size), dy = noise(size);
  const Floats bias = noise(width), gain = noise(width);
  Floats y(size), dx(size), d_bias(width), d_gain(width), three(3 * rows);

  for (Index flags = 0; flags < 4; ++flags) {
    fleetx_matmul(a.data(), flags & 1, b.data(), flags & 2, bias.data(), y.data(), flags > 0, rows, width, depth);
    print("matmul", y);
  }
  for (Index flags = 0; flags < 16; ++flags) {
    Either left{a, flags / 4 % 2}, right{b, flags / 8};
    fleetx_matmul_bfloat16(left.filled(), flags & 1, right.filled(), flags & 2, bias.data(), y.data(), flags % 3, rows,
                           width, depth, left.is_16, right.is_16);
    print("matmul_of_pairs", y);
  }
  for (Index cols : {77, 1030}) {  // several blocks of the depth, in both of AMX's loops
    const Index deep = 1201;
    Floats left = noise(rows * deep), right = noise(deep * cols), product(rows * cols);
    fleetx_matmul_bfloat16(left.data(), 0, right.data(), 0, nullptr, product.data(), 0, rows, cols, deep, 0, 0);
    print("deep_matmul_of_pairs", product);
  }
  for (Index transposed : {0, 1}) {
    Floats few(5 * width);
    fleetx_matmul(a.data(), 0, b.data(), transposed, bias.data(), few.data(), 0, 5, width, depth);
    print("few_rows", few);
  }

  for (Index type : {0, 1, 2}) {
    const std::vector<Line> lines = pack(b, type, width, depth), square = pack(b, type, 33, 33);
    Floats looked_up(rows * depth), some(47 * width);
    fleetx_packed_matmul(a.data(), lines.data(), bias.data(), some.data(), type, 47, width, depth);
    fleetx_packed_embedding(lines.data(), ids.data(), looked_up.data(), type, rows, width, depth);
    print("packed_matmul", some), print("packed_embedding", looked_up);

    const Index both = reinterpret_cast<Index>(square.data()), first_ids[] = {1, 0};
    const Index two[] = {0, 1, both, 0, both, 0, 2 + type, 2 + type, 1, 1, both, 0, both, 0, 2 + type, 2 + type};
    Floats mixed(2 * 33);
    fleetx_packed_experts(two, 2, a.data(), 2, first_ids, mixed.data(), 3, 0, 0.0, 0.0, 33, 33);
    print("packed_experts", mixed);

    Floats back(47 * depth);
    fleetx_matmul_dequantized(some.data(), lines.data(), 2 + type, 1, nullptr, back.data(), 0, 47, depth, width);
    fleetx_matmul_dequantized(a.data(), lines.data(), 2 + type, 0, bias.data(), some.data(), 0, 47, width, depth);
    print("dequantized", joined({some, back}));
    fleetx_matmul_bfloat16(b.data(), 0, lines.data(), 1, nullptr, back.data(), 0, 47, depth, width, 0, 2 + type);
    fleetx_matmul_bfloat16(a.data(), 0, lines.data(), 0, bias.data(), some.data(), 0, 47, width, depth, 0, 2 + type);
    print("dequantized_pairs", joined({some, back}));

    Floats narrow(7 * 7 * 9), wide(7 * 7 * depth);  // 7 rows of 7 heads, with 9 of their 11 columns
    fleetx_packed_per_head_matmul(a.data(), lines.data(), type, narrow.data(), 7, depth, 7, 11, 2, 9, 0);
    fleetx_per_head_matmul(narrow.data(), Either{b, type}.filled(), type, wide.data(), 7, depth, 7, 11, 2, 9, 1);
    print("per_head_matmul", wide);
  }

  Floats qkv = noise(rows * heads * (group + 2) * dim), d_out = noise(rows * heads * group * dim);
  Floats out(d_out.size()), d_qkv(qkv.size()), log_sums(heads * group * rows);
  const Floats sinks = noise(heads * group);
  Floats d_sinks(sinks.size());
  const Index packed[] = {0, 1, 50, rows}, own = 13, shared = 6, value_dim = 21, rank = 37;
  std::vector<Index> branches(rows);  // the last two sequences both continue the first token
  for (Index row = 0; row < rows; ++row) branches[row] = row;
  for (Index row : {50, 1}) branches.insert(branches.begin() + row, 0);
  const Index branch_starts[] = {0, 1, 51, rows + 2};
  for (Index flags = 0; flags < 4; ++flags) {
    const Index *path_starts = flags & 1 ? branch_starts : nullptr, *paths = flags & 1 ? branches.data() : nullptr;
    const Index *starts = flags & 1 ? packed : nullptr, spans = starts ? 3 : 1, window = starts ? 9 : 0;
    const float* sink = starts ? sinks.data() : nullptr;
    Either input{qkv, flags & 2}, output{out, flags & 2};
    fleetx_attention_forward(input.filled(), sink, out.data(), output.copy(), log_sums.data(), keys.data(), 0.2, starts,
                             path_starts, paths, spans, rows, heads, group, dim, window);
    fleetx_attention_backward(input.data(), output.data(), input.is_16, sink, log_sums.data(), d_out.data(), d_qkv.data(),
                              d_sinks.data(), keys.data(), 0.2, starts, path_starts, paths, spans, rows, heads, group,
                              dim, window);
    print(input.is_16 ? "rounded_attention" : "attention", out);
    print(input.is_16 ? "rounded_attention_gradient" : "attention_gradient", joined({d_qkv, d_sinks}));

    Floats queries = noise(rows * heads * (own + shared)), expanded = noise(rows * heads * (own + value_dim));
    Floats key = noise(rows * shared), result(rows * heads * value_dim), dq = queries, de = expanded, dk = key;
    Either q{queries, flags & 2}, e{expanded, flags & 2}, k{key, flags & 2}, r{result, flags & 2};
    fleetx_latent_attention_forward(q.filled(), e.filled(), k.filled(), result.data(), r.copy(), log_sums.data(), 0,
                                    keys.data(), 0.2, 0.3, starts, path_starts, paths, spans, rows, heads, own, shared,
                                    value_dim);
    fleetx_latent_attention_backward(q.data(), e.data(), k.data(), r.data(), q.is_16, log_sums.data(), d_out.data(),
                                     dq.data(), de.data(), dk.data(), keys.data(), 0.2, 0.3, starts, path_starts, paths,
                                     spans, rows, heads, own, shared, value_dim);
    print(q.is_16 ? "rounded_latent_attention" : "latent_attention", joined({result, dq, de, dk}));
  }

  Floats store = noise(300 * heads * 2 * dim), mixed(2 * heads * group * dim);
  std::vector<Index> table(300), lengths{150, 2};
  for (Index slot = 0; slot < 300; ++slot) table[slot] = slot * 7 % 300;
  for (Index window : {0, 70}) {
    const float* sink = window ? sinks.data() : nullptr;
    fleetx_cached_attention(qkv.data(), sink, store.data(), table.data(), lengths.data(), mixed.data(), 2, 150, heads,
                            group, dim, window);
    print("cached_attention", mixed), print("cache", store);
    const Index starts[] = {0, rows - 2, rows};
    fleetx_prefill_attention(qkv.data(), starts, sink, store.data(), table.data(), lengths.data(), out.data(), 2, 150,
                             heads, group, dim, window);
    print("prefill_attention", out);
  }

  Floats states = noise(300 * (rank + shared)), mixed_latents(2 * 6 * rank), latents(300 * rank), rest(300 * shared);
  fleetx_cached_latent_attention(a.data(), b.data(), states.data(), table.data(), lengths.data(), mixed_latents.data(),
                                 0.3, 2, 150, 6, rank + shared, rank);
  fleetx_split_channels(states.data(), latents.data(), rest.data(), 0, 300, rank, shared);
  fleetx_round_to_int8(latents.data(), latents.data(), 300, rank);
  print("cached_latent_attention", joined({mixed_latents, latents, rest}));

  const Floats frequencies = noise(dim / 2), q_gain = noise(dim), k_gain = noise(dim);
  Floats turned(qkv.size()), d_q_gain(dim), d_k_gain(dim);
  // Through a replay, since this kernel has reals among its integers, and arguments on the stack.
  const auto at = [](const auto& values) { return reinterpret_cast<Index>(values.data()); };
  for (Index is_16 : {0, 1}) {
    Either input{qkv, is_16}, output{turned, is_16};
    const Index interleaved = is_16, pairs = dim / 2 - is_16;
    const struct {
      decltype(&fleetx_rope_forward) kernel;
      Index integers[20];
      double reals[4];
    } call{fleetx_rope_forward,
           {at(qkv), at(q_gain), at(k_gain), at(turned), is_16 * at(input.halves), is_16 * at(output.halves), at(ids),
            at(ids), at(frequencies), at(q_gain), rows / 2, pairs, interleaved, rows, rows, heads, group, dim},
           {1.1, 0.9, 1e-6}};
    fleetx_run_calls(&call, 1);
    fleetx_rope_backward(input.data(), is_16, q_gain.data(), k_gain.data(), turned.data(), d_qkv.data(), d_q_gain.data(),
                         d_k_gain.data(), nullptr, nullptr, frequencies.data(), nullptr, 0, pairs, interleaved, 1.1, 0.9,
                         1e-6, rows, rows, heads, group, dim);
    print("rope", turned), print("rope_gradient", d_qkv), print("q_gain", d_q_gain), print("k_gain", d_k_gain);

    const Floats queries = noise(heads * group * dim), key = noise(heads * dim);
    Floats squares(2 * rows), slopes(2 * rows), d_queries(queries.size()), d_key(key.size());
    fleetx_qk_squares(qkv.data(), squares.data(), rows, heads, group, dim);
    fleetx_qk_norm_forward(qkv.data(), queries.data(), key.data(), squares.data(), turned.data(), input.copy(), 1e-6,
                           rows, heads, group, dim);
    fleetx_qk_slopes(input.data(), is_16, queries.data(), key.data(), turned.data(), slopes.data(), rows, heads, group,
                     dim);
    fleetx_qk_norm_backward(input.data(), is_16, queries.data(), key.data(), turned.data(), squares.data(), slopes.data(),
                            d_qkv.data(), d_queries.data(), d_key.data(), 1e-6, rows, heads, group, dim);
    print("qk_norm", turned), print("qk_norm_gradient", d_qkv), print("q_gains", d_queries), print("k_gains", d_key);
  }

  for (Index flags = 0; flags < 4; ++flags) {
    const bool is_rms = flags & 1;
    Either input{x, flags & 2}, output{y, flags & 2};
    fleetx_norm_forward(x.data(), gain.data(), is_rms ? nullptr : bias.data(), is_rms ? dy.data() : nullptr, y.data(),
                        input.copy(), output.copy(), 1e-5, rows, width);
    fleetx_norm_backward(input.data(), input.is_16, gain.data(), dy.data(), y.data(), dx.data(), d_gain.data(),
                         is_rms ? nullptr : d_bias.data(), 1e-5, rows, width);
    print("norm", y), print("norm_gradient", dx), print("norm_gain", d_gain), print("norm_bias", d_bias);
  }

  for (Index flags = 0; flags < 10; ++flags) {
    const Index function = flags % 5, gated = function >= 2;
    Floats values = noise(size << gated), offset = noise(width << gated);
    Floats d_input(values.size()), d_offset(offset.size());
    Either input{values, flags / 5}, output{y, flags / 5};
    fleetx_activation_forward(values.data(), offset.data(), y.data(), input.copy(), output.copy(), function, gated, 1.7,
                              0.8, rows, width);
    fleetx_activation_backward(input.data(), input.is_16, offset.data(), dy.data(), d_input.data(), d_offset.data(),
                               output.data(), function, gated, 1.7, 0.8, rows, width);
    print("activation", y), print("activation_gradient", d_input), print("activation_bias", d_offset);
  }

  fleetx_dropout_add_forward(x.data(), bias.data(), dy.data(), y.data(), keys.data(), 0.3, 0.7, rows, width);
  fleetx_dropout_add_backward(dy.data(), dx.data(), d_bias.data(), keys.data(), 0.3, rows, width);
  print("dropout", y), print("dropout_gradient", dx), print("dropout_bias", d_bias);

  fleetx_embedding_forward(Either{x, 1}.filled(), 1, ids.data(), y.data(), rows, rows, width);
  print("embedding", y);
  fleetx_embedding_forward(x.data(), 0, ids.data(), y.data(), rows, rows, width);
  fleetx_embedding_backward(dy.data(), ids.data(), dx.data(), 0, rows, rows, width);
  print("embedding", y), print("embedding_gradient", dx);

  std::vector<Index> chosen(5 * 3);
  const Floats scores = noise(5 * 12), score_bias = noise(12);
  fleetx_choose(scores.data(), score_bias.data(), chosen.data(), 5, 12, 3, 4, 2);
  print("chosen", Floats(chosen.begin(), chosen.end()));

  const std::vector<Index> places{4, 0, 2, 5, 1, 3};
  Floats of_experts = noise(6 * width), d_experts(6 * width), shares = noise(6), d_shares(6), combined(3 * width);
  fleetx_combine_forward(of_experts.data(), places.data(), shares.data(), combined.data(), 3, 2, width);
  fleetx_combine_backward(of_experts.data(), places.data(), shares.data(), combined.data(), d_experts.data(),
                          d_shares.data(), 3, 2, width);
  print("combined", combined), print("combined_gradient", d_experts), print("combined_weights", d_shares);

  for (const Index height : {7, 53}) {
    Floats matrices = noise(3 * height * 19);
    fleetx_orthogonalize(matrices.data(), 1e-7, 0.5, 3, height, 19);
    print("orthogonal", matrices);
  }

  fleetx_column_abs_max(x.data(), d_gain.data(), rows, width);
  fleetx_fake_quantize(x.data(), d_gain.data(), width, 7, 0.9, y.data(), rows, width);
  fleetx_clip_backward(x.data(), dy.data(), 0.9, dx.data(), d_bias.data(), rows, width);
  print("abs_max", d_gain), print("quantized", y), print("clip_gradient", dx), print("clip_bound", d_bias);

  fleetx_scale(x.data(), 9.0, y.data(), 1, size);
  fleetx_softmax_statistics(y.data(), ids.data(), three.data(), rows, width);
  fleetx_softmax_gradient(y.data(), ids.data(), dy.data(), rows, width);
  print("softmax", three), print("softmax_gradient", y);

  using namespace fleetx::optimizer;
  Floats weight = x, mean(size), variance(size);
  std::vector<std::uint16_t> copy(size);
  const Gradient gradient{dy.data(), size, 1, Format::kFloat32};
  double squares, divisor = 2.0;
  std::int64_t updates = 0;
  cpu::sum_squares({gradient}, &squares);
  cpu::step({{gradient, weight.data(), {mean.data(), variance.data()}, copy.data(), Format::kFloat16, true}},
            {Rule::kAdamW, 0.1, 0.9, 0.95, 1e-3, 0.1, 1.0}, {&squares, &divisor, &updates});
  print("adamw", weight);

  for (Index interleaved : {0, 1}) {  // the last 6 of 11 channels, in 7 heads
    fleetx_rope_last(x.data(), y.data(), -1.0, ids.data(), nullptr, frequencies.data(), nullptr, 0, 3, interleaved, 1.1,
                     rows, rows, 7, 11);
    print("rope_last", y);
  }

  const Index inner = 19, borders[] = {0, 1, 41, 47, rows}, matrix = width * inner;
  Floats ups = noise(4 * 2 * matrix), downs = noise(4 * matrix), up_biases = noise(4 * 2 * inner);
  Floats d_ups = ups, d_downs = downs, d_up_biases = up_biases, d_down_biases(4 * width), kept(rows * 2 * inner);
  std::vector<Index> experts, gradients;
  for (Index n = 0; n < 4; ++n) {
    const auto own = [&](const Floats& all) { return reinterpret_cast<Index>(all.data() + n * all.size() / 4); };
    experts.insert(experts.end(), {borders[n], borders[n + 1] - borders[n], own(ups), own(up_biases), own(downs), at(bias), 0, 0});
    gradients.insert(gradients.end(), {own(d_ups), n % 2, own(d_up_biases), own(d_downs), n / 2, own(d_down_biases)});
  }
  fleetx_experts_forward(experts.data(), 4, x.data(), rows, ids.data(), kept.data(), 0, y.data(), 3, 1, 0.0, 0.0, width,
                         inner);
  fleetx_experts_backward(experts.data(), 4, x.data(), rows, ids.data(), kept.data(), 0, dy.data(), dx.data(),
                          gradients.data(), 3, 1, 0.0, 0.0, width, inner);
  print("experts", y), print("experts_gradient", joined({dx, d_ups, d_downs, d_up_biases, d_down_biases}));

  for (Index flags = 0; flags < 4; ++flags) {  // several blocks of the rows and of the depth on Zen 3
    const Index high = 139, wide = 147, deep = 531;
    Floats left = noise(high * deep), right = noise(deep * wide), product(high * wide);
    fleetx_matmul(left.data(), flags & 1, right.data(), flags & 2, nullptr, product.data(), 0, high, wide, deep);
    print("large_matmul", product);
  }
  check_draws();
}
