// Runs every CPU kernel on odd sizes and prints the results, so that builds for different
// processors can be compared. Exact-size buffers let the sanitizers see any stray access.
#include <cstdio>
#include <vector>

#include "kernels.h"  // test_portability.py writes it
#include "optimizer/backends.h"

using Indices = std::vector<Index>;
using Floats = std::vector<float>;
using Halves = std::vector<std::uint16_t>;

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
  const Floats& floats;
  Index is_16;
  Halves halves = Halves(floats.size());

  void* copy() { return is_16 ? halves.data() : nullptr; }
  void* data() { return is_16 ? copy() : const_cast<float*>(floats.data()); }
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

// An address, as tables of calls and of experts hold it.
template <class T>
Index at(const std::vector<T>& values) {
  return reinterpret_cast<Index>(values.data());
}

template <class T, class Draw>
std::vector<T> drawn(Index count, Draw draw) {
  std::vector<T> values(count);
  for (T& value : values) value = draw();
  return values;
}

// The inputs that several checks share.
const Index rows = 53, width = 77, depth = 401, heads = 2, group = 2, dim = 22, size = rows * width;
const auto keys = drawn<std::uint64_t>(heads * group * rows, next);
const auto ids = drawn<Index>(rows, [] { return static_cast<Index>(next() >> 58) - 4; });
const Floats a = noise(rows * depth), b = noise(depth * width), x = noise(size), dy = noise(size);
const Floats bias = noise(width), gain = noise(width), frequencies = noise(dim / 2);
const Floats qkv = noise(rows * heads * (group + 2) * dim), d_out = noise(rows * heads * group * dim);
const Floats sinks = noise(heads * group);

// One sequence, or a tree in which two branches continue the first token.
struct Sequences {
  const Index *starts = nullptr, *path_starts = nullptr, *paths = nullptr;
  Index count = 1;

  explicit Sequences(bool is_tree) {
    static const Index packed[] = {0, 1, 50, rows}, branch_starts[] = {0, 1, 51, rows + 2};
    for (Index row = 0; row < rows; ++row) branches_.push_back(row);
    for (Index row : {50, 1}) branches_.insert(branches_.begin() + row, 0);
    if (is_tree) starts = packed, path_starts = branch_starts, paths = branches_.data(), count = 3;
  }

 private:
  Indices branches_;
};

Indices page_table() {
  Index slot = 0;
  return drawn<Index>(300, [&] { return slot++ * 7 % 300; });
}

void check_matmul() {
  Floats y(size);
  for (Index flags = 0; flags < 4; ++flags) {
    fleetx_matmul(a.data(), flags & 1, b.data(), flags & 2, bias.data(), y.data(), flags > 0, rows, width, depth);
    print("matmul", y);
  }
  for (Index transposed : {0, 1}) {
    Floats few(5 * width);
    fleetx_matmul(a.data(), 0, b.data(), transposed, bias.data(), few.data(), 0, 5, width, depth);
    print("few_rows", few);
  }
  for (Index flags = 0; flags < 4; ++flags) {  // several blocks of the rows and of the depth on Zen 3
    const Index high = 139, wide = 147, deep = 531;
    Floats left = noise(high * deep), right = noise(deep * wide), product(high * wide);
    fleetx_matmul(left.data(), flags & 1, right.data(), flags & 2, nullptr, product.data(), 0, high, wide, deep);
    print("large_matmul", product);
  }
}

void check_matmul_of_pairs() {
  Floats y(size);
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
}

void check_packed_matmul() {
  for (Index type : {1, 2}) {
    const std::vector<Line> lines = pack(b, type, width, depth), square = pack(b, type, 33, 33);
    Floats some(47 * width), mixed(2 * 33);
    fleetx_packed_matmul(a.data(), lines.data(), bias.data(), some.data(), type, 47, width, depth);
    const Index both = at(square), first_ids[] = {1, 0};
    const Index two[] = {0, 1, both, 0, both, 0, 2 + type, 2 + type, 1, 1, both, 0, both, 0, 2 + type, 2 + type};
    fleetx_packed_experts(two, 2, a.data(), 2, first_ids, mixed.data(), 3, 0, 0.0, 0.0, 33, 33);
    print("packed_matmul", some), print("packed_experts", mixed);
  }
}

void check_dequantized() {
  for (Index type : {0, 1, 2}) {
    const std::vector<Line> lines = pack(b, type, width, depth);
    Floats looked_up(rows * depth), some = noise(47 * width);
    fleetx_packed_embedding(lines.data(), ids.data(), looked_up.data(), type, rows, width, depth);
    print("packed_embedding", looked_up);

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
}

void check_attention() {
  Floats out(d_out.size()), d_qkv(qkv.size()), log_sums(heads * group * rows), d_sinks(sinks.size());
  for (Index flags = 0; flags < 4; ++flags) {
    const Sequences s(flags & 1);
    const Index window = s.starts ? 9 : 0;
    const float* sink = s.starts ? sinks.data() : nullptr;
    Either input{qkv, flags & 2}, output{out, flags & 2};
    fleetx_attention_forward(input.filled(), sink, out.data(), output.copy(), log_sums.data(), keys.data(), 0.2, s.starts,
                             s.path_starts, s.paths, s.count, rows, heads, group, dim, window);
    fleetx_attention_backward(input.data(), output.data(), input.is_16, sink, log_sums.data(), d_out.data(), d_qkv.data(),
                              d_sinks.data(), keys.data(), 0.2, s.starts, s.path_starts, s.paths, s.count, rows, heads,
                              group, dim, window);
    print(input.is_16 ? "rounded_attention" : "attention", out);
    print(input.is_16 ? "rounded_attention_gradient" : "attention_gradient", joined({d_qkv, d_sinks}));
  }
}

void check_latent_attention() {
  const Index own = 13, shared = 6, value_dim = 21;
  Floats log_sums(heads * rows);
  for (Index flags = 0; flags < 4; ++flags) {
    const Sequences s(flags & 1);
    Floats queries = noise(rows * heads * (own + shared)), expanded = noise(rows * heads * (own + value_dim));
    Floats key = noise(rows * shared), result(rows * heads * value_dim), dq = queries, de = expanded, dk = key;
    Either q{queries, flags & 2}, e{expanded, flags & 2}, k{key, flags & 2}, r{result, flags & 2};
    fleetx_latent_attention_forward(q.filled(), e.filled(), k.filled(), result.data(), r.copy(), log_sums.data(), 0,
                                    keys.data(), 0.2, 0.3, s.starts, s.path_starts, s.paths, s.count, rows, heads, own,
                                    shared, value_dim);
    fleetx_latent_attention_backward(q.data(), e.data(), k.data(), r.data(), q.is_16, log_sums.data(), d_out.data(),
                                     dq.data(), de.data(), dk.data(), keys.data(), 0.2, 0.3, s.starts, s.path_starts,
                                     s.paths, s.count, rows, heads, own, shared, value_dim);
    print(q.is_16 ? "rounded_latent_attention" : "latent_attention", joined({result, dq, de, dk}));
  }
}

void check_cached_attention() {
  const Indices table = page_table(), lengths{150, 2};
  Floats store = noise(300 * heads * 2 * dim), mixed(2 * heads * group * dim), out(d_out.size());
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
}

void check_cached_latent_attention() {
  const Index rank = 37, shared = 6;
  const Indices table = page_table(), lengths{150, 2};
  Floats states = noise(300 * (rank + shared)), mixed_latents(2 * 6 * rank), latents(300 * rank), rest(300 * shared);
  fleetx_cached_latent_attention(a.data(), b.data(), states.data(), table.data(), lengths.data(), mixed_latents.data(),
                                 0.3, 2, 150, 6, rank + shared, rank);
  fleetx_split_channels(states.data(), latents.data(), rest.data(), 0, 300, rank, shared);
  fleetx_round_to_int8(latents.data(), latents.data(), 300, rank);
  print("cached_latent_attention", joined({mixed_latents, latents, rest}));
}

void check_rope() {
  const Floats q_gain = noise(dim), k_gain = noise(dim);
  Floats turned(qkv.size()), d_qkv(qkv.size()), d_q_gain(dim), d_k_gain(dim);
  // Through a replay, since this kernel has reals among its integers, and arguments on the stack.
  for (Index is_16 : {0, 1}) {
    Either input{qkv, is_16}, output{turned, is_16};
    const Index options = 3 * is_16, pairs = dim / 2 - is_16;  // interleaved, and with a norm of the values
    const struct {
      decltype(&fleetx_rope_forward) kernel;
      Index integers[20];
      double reals[4];
    } call{fleetx_rope_forward,
           {at(qkv), at(q_gain), at(k_gain), at(turned), is_16 * at(input.halves), is_16 * at(output.halves), at(ids),
            at(ids), at(frequencies), at(q_gain), rows / 2, pairs, options, rows, rows, heads, group, dim},
           {1.1, 0.9, 1e-6}};
    fleetx_run_calls(&call, 1);
    fleetx_rope_backward(input.data(), is_16, q_gain.data(), k_gain.data(), turned.data(), d_qkv.data(), d_q_gain.data(),
                         d_k_gain.data(), nullptr, nullptr, frequencies.data(), nullptr, 0, pairs, options, 1.1, 0.9,
                         1e-6, rows, rows, heads, group, dim);
    print("rope", turned), print("rope_gradient", d_qkv), print("q_gain", d_q_gain), print("k_gain", d_k_gain);
  }
}

void check_rope_last() {
  Floats y(size);
  for (Index interleaved : {0, 1}) {  // the last 6 of 11 channels, in 7 heads
    fleetx_rope_last(x.data(), y.data(), -1.0, ids.data(), nullptr, frequencies.data(), nullptr, 0, 3, interleaved, 1.1,
                     rows, rows, 7, 11);
    print("rope_last", y);
  }
}

void check_qk_norm() {
  Floats normed(qkv.size()), d_qkv(qkv.size());
  for (Index is_16 : {0, 1}) {
    Either input{qkv, is_16};
    const Floats queries = noise(heads * group * dim), key = noise(heads * dim);
    Floats squares(2 * rows), slopes(2 * rows), d_queries(queries.size()), d_key(key.size());
    fleetx_qk_squares(qkv.data(), squares.data(), rows, heads, group, dim);
    fleetx_qk_norm_forward(qkv.data(), queries.data(), key.data(), squares.data(), normed.data(), input.copy(), 1e-6,
                           rows, heads, group, dim);
    fleetx_qk_slopes(input.data(), is_16, queries.data(), key.data(), normed.data(), slopes.data(), rows, heads, group,
                     dim);
    fleetx_qk_norm_backward(input.data(), is_16, queries.data(), key.data(), normed.data(), squares.data(), slopes.data(),
                            d_qkv.data(), d_queries.data(), d_key.data(), 1e-6, rows, heads, group, dim);
    print("qk_norm", normed), print("qk_norm_gradient", d_qkv), print("q_gains", d_queries), print("k_gains", d_key);
  }
}

void check_members() {
  const Index members[] = {3, 0, 0};
  Floats picked(rows * heads * 3 * dim), d_qkv(qkv.size());
  fleetx_pick_members(qkv.data(), picked.data(), members, rows * heads, group + 2, 3, dim);
  fleetx_add_members(picked.data(), d_qkv.data(), 0, members, rows * heads, group + 2, 3, dim);
  print("members", joined({picked, d_qkv}));
}

void check_sigmoid_gate() {
  const Floats gates = noise(size);
  Floats y(size), dx(size), d_gates(size);
  for (Index is_16 : {0, 1}) {
    Either input{x, is_16}, scores{gates, is_16}, output{y, is_16};
    fleetx_sigmoid_gate_forward(x.data(), gates.data(), y.data(), scores.copy(), output.copy(), rows, width);
    fleetx_sigmoid_gate_backward(input.filled(), scores.data(), is_16, dy.data(), dx.data(), d_gates.data(), rows, width);
    print("sigmoid_gate", joined({y, dx, d_gates}));
  }
}

void check_norm() {
  Floats y(size), dx(size), d_bias(width), d_gain(width);
  for (Index flags = 0; flags < 4; ++flags) {
    const bool is_rms = flags & 1;
    Either input{x, flags & 2}, output{y, flags & 2};
    fleetx_norm_forward(x.data(), gain.data(), is_rms ? nullptr : bias.data(), is_rms ? dy.data() : nullptr, y.data(),
                        input.copy(), output.copy(), 1e-5, rows, width);
    fleetx_norm_backward(input.data(), input.is_16, gain.data(), dy.data(), y.data(), dx.data(), d_gain.data(),
                         is_rms ? nullptr : d_bias.data(), 1e-5, rows, width);
    print("norm", y), print("norm_gradient", dx), print("norm_gain", d_gain), print("norm_bias", d_bias);
  }
}

void check_activation() {
  Floats y(size);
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
}

void check_dropout() {
  Floats y(size), dx(size), d_bias(width);
  fleetx_dropout_add_forward(x.data(), bias.data(), dy.data(), y.data(), keys.data(), 0.3, 0.7, rows, width);
  fleetx_dropout_add_backward(dy.data(), dx.data(), d_bias.data(), keys.data(), 0.3, rows, width);
  print("dropout", y), print("dropout_gradient", dx), print("dropout_bias", d_bias);
}

void check_embedding() {
  Floats y(size), dx(size);
  fleetx_embedding_forward(Either{x, 1}.filled(), 1, ids.data(), y.data(), rows, rows, width);
  print("embedding", y);
  fleetx_embedding_forward(x.data(), 0, ids.data(), y.data(), rows, rows, width);
  fleetx_embedding_backward(dy.data(), ids.data(), dx.data(), 0, rows, rows, width);
  print("embedding", y), print("embedding_gradient", dx);
}

void check_choose() {
  Indices chosen(5 * 3);
  const Floats scores = noise(5 * 12), score_bias = noise(12);
  fleetx_choose(scores.data(), score_bias.data(), chosen.data(), 5, 12, 3, 4, 2);
  print("chosen", Floats(chosen.begin(), chosen.end()));
}

void check_combine() {
  const Indices places{4, 0, 2, 5, 1, 3};
  Floats of_experts = noise(6 * width), d_experts(6 * width), shares = noise(6), d_shares(6), combined(3 * width);
  fleetx_combine_forward(of_experts.data(), places.data(), shares.data(), combined.data(), 3, 2, width);
  fleetx_combine_backward(of_experts.data(), places.data(), shares.data(), combined.data(), d_experts.data(),
                          d_shares.data(), 3, 2, width);
  print("combined", combined), print("combined_gradient", d_experts), print("combined_weights", d_shares);
}

void check_experts() {
  Floats y(size), dx(size);
  const Index inner = 19, borders[] = {0, 1, 41, 47, rows}, matrix = width * inner;
  Floats ups = noise(4 * 2 * matrix), downs = noise(4 * matrix), up_biases = noise(4 * 2 * inner);
  Floats d_ups = ups, d_downs = downs, d_up_biases = up_biases, d_down_biases(4 * width), kept(rows * 2 * inner);
  Indices experts, gradients;
  for (Index n = 0; n < 4; ++n) {
    const auto own = [&](const Floats& all) { return reinterpret_cast<Index>(all.data() + n * all.size() / 4); };
    experts.insert(experts.end(), {borders[n], borders[n + 1] - borders[n], own(ups), own(up_biases), own(downs),
                                   at(bias), 0, 0});
    gradients.insert(gradients.end(), {own(d_ups), n % 2, own(d_up_biases), own(d_downs), n / 2, own(d_down_biases)});
  }
  fleetx_experts_forward(experts.data(), 4, x.data(), rows, ids.data(), kept.data(), 0, y.data(), 3, 1, 0.0, 0.0, width,
                         inner);
  fleetx_experts_backward(experts.data(), 4, x.data(), rows, ids.data(), kept.data(), 0, dy.data(), dx.data(),
                          gradients.data(), 3, 1, 0.0, 0.0, width, inner);
  print("experts", y), print("experts_gradient", joined({dx, d_ups, d_downs, d_up_biases, d_down_biases}));
}

void check_orthogonalize() {
  for (const Index height : {7, 53}) {
    Floats matrices = noise(3 * height * 19);
    fleetx_orthogonalize(matrices.data(), 1e-7, 0.5, 3, height, 19);
    print("orthogonal", matrices);
  }
}

void check_fake_quantize() {
  Floats y(size), dx(size), tops(width), d_bound(width);
  fleetx_column_abs_max(x.data(), tops.data(), rows, width);
  fleetx_fake_quantize(x.data(), tops.data(), width, 7, 0.9, y.data(), rows, width);
  fleetx_clip_backward(x.data(), dy.data(), 0.9, dx.data(), d_bound.data(), rows, width);
  print("abs_max", tops), print("quantized", y), print("clip_gradient", dx), print("clip_bound", d_bound);
}

void check_softmax() {
  Floats y(size), three(3 * rows);
  fleetx_scale(x.data(), 9.0, y.data(), 1, size);
  fleetx_softmax_statistics(y.data(), ids.data(), three.data(), rows, width);
  fleetx_softmax_gradient(y.data(), ids.data(), dy.data(), rows, width);
  print("softmax", three), print("softmax_gradient", y);
}

void check_capped_softmax() {
  Floats y(size), three(3 * rows), slopes(rows);
  fleetx_scale_by(x.data(), dy.data(), y.data(), size);
  fleetx_soft_cap(y.data(), 0.8, size);
  print("capped", y);
  fleetx_capped_softmax_statistics(y.data(), ids.data(), three.data(), slopes.data(), 2.0, rows, width);
  print("capped_softmax", three), print("capped_exponentials", y), print("cap_slopes", slopes);
}

void check_adamw() {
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
}

void check_delta_rule() {
  const Index key = 19, value = 69, channels = 2 * key + group * value, matrices = heads * group * key * value;
  const Index stretches[] = {0, 26, -1, 0, 26, 2, 0, 1, 28, 1, 1, -1, 29, 20, 0, -1, 49, 4, -1, -1};
  const Index starts[] = {0, 30, 31, rows}, sources[] = {-1, 0, 0}, targets[] = {0, 1, 0};
  const Floats qkvz = noise(rows * heads * (channels + group * value)), ba = noise(rows * heads * 2 * group);
  const Floats a_log = {-4, -2, 0, 3}, dt_bias = noise(heads * group), norm = noise(value);
  const Floats d_y = noise(rows * heads * group * value);
  for (Index is_16 : {0, 1}) {
    const Index taps = 4 - is_16, sizes[] = {heads, group, key, value, taps}, history = (taps - 1) * heads * channels;
    const Floats filters = noise(taps * heads * channels);
    Floats y = d_y, kept(2 * (history + matrices)), histories(2 * history), states(2 * matrices);
    Floats d_qkvz = qkvz, d_ba = ba, d_filters = filters, d_a_log = a_log, d_dt_bias = dt_bias, d_norm = norm;
    Either input{qkvz, is_16}, output{y, is_16};
    fleetx_delta_rule_forward(qkvz.data(), ba.data(), filters.data(), a_log.data(), dt_bias.data(), norm.data(), y.data(),
                              input.copy(), output.copy(), kept.data(), stretches, 5, sizes, 1e-2);
    fleetx_delta_rule_backward(input.data(), is_16, ba.data(), filters.data(), a_log.data(), dt_bias.data(), norm.data(),
                               kept.data(), d_y.data(), d_qkvz.data(), d_ba.data(), d_filters.data(), d_a_log.data(),
                               d_dt_bias.data(), d_norm.data(), stretches, 5, sizes, 1e-2);
    print("delta_rule", y), print("delta_rule_gradient", d_qkvz), print("delta_rule_filters", d_filters);
    print("delta_rule_gates", joined({d_ba, d_a_log, d_dt_bias, d_norm}));
    fleetx_carried_delta_rule(qkvz.data(), ba.data(), filters.data(), a_log.data(), dt_bias.data(), norm.data(), y.data(),
                              output.copy(), histories.data(), states.data(), starts, sources, targets, 3, sizes, 1e-2);
    print("carried_delta_rule", y), print("delta_rule_states", joined({histories, states}));
  }
}

void check_convolution() {
  const Index taps = 3;
  const Index starts[] = {0, 30, 31, rows}, sources[] = {-1, 0, 0}, targets[] = {0, 1, 0};
  Index token = 0;
  Indices previous = drawn<Index>(rows, [&] { return token++ - 1; });
  previous[20] = 9, previous[21] = 9, previous[40] = -1;
  const Floats gated = noise(3 * size), filters = noise(taps * width);
  Floats y(size), d_gated(3 * size), d_filters(taps * width), d_bias(width), histories(2 * (taps - 1) * width);
  for (Index is_16 : {0, 1}) {
    const float* offset = is_16 ? nullptr : bias.data();
    Either input{gated, is_16}, output{y, is_16};
    fleetx_convolution_forward(gated.data(), filters.data(), offset, y.data(), input.copy(), output.copy(),
                               previous.data(), rows, width, taps);
    fleetx_convolution_backward(input.data(), is_16, filters.data(), offset, dy.data(), d_gated.data(), d_filters.data(),
                                d_bias.data(), previous.data(), rows, width, taps);
    print("convolution", y), print("convolution_gradient", joined({d_gated, d_filters, d_bias}));
    fleetx_carried_convolution(gated.data(), filters.data(), offset, y.data(), output.copy(), histories.data(), starts,
                               sources, targets, 3, width, taps);
    print("carried_convolution", joined({y, histories}));
  }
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
  check_matmul();
  check_matmul_of_pairs();
  check_packed_matmul();
  check_dequantized();
  check_attention();
  check_latent_attention();
  check_cached_attention();
  check_cached_latent_attention();
  check_rope();
  check_rope_last();
  check_qk_norm();
  check_members();
  check_sigmoid_gate();
  check_norm();
  check_activation();
  check_dropout();
  check_embedding();
  check_choose();
  check_combine();
  check_experts();
  check_orthogonalize();
  check_fake_quantize();
  check_softmax();
  check_capped_softmax();
  check_adamw();
  check_delta_rule();
  check_convolution();
  check_draws();
}
