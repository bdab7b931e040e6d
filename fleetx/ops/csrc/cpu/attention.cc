// Causal attention, a block of queries at a time. Scores exist only for that block, and only for the
// keys that it sees; the backward pass computes them again. If qkv is bfloat16, so are the factors of
// every matmul. The scores and the softmax are float32 either way.
#include <array>
#include <cmath>

#include "bfloat16.h"
#include "dropout.h"
#include "pairs.h"
#include "parallel.h"

namespace fleetx {
namespace {

constexpr Index kMostQueries = 4 * kPairUnit;
constexpr Index kKeyUnit = std::max(kTileCols, 2 * kPairUnit);  // whole panels, and whole tiles of AMX

// The queries of a block fill whole tiles.
template <class T>
Index block_queries() {
  return std::is_same_v<T, Bf16> && uses_amx() ? kMostQueries : 8 * kTileRows;
}

// With `starts`, the batch is one row of `spans` sequences, and sequence i has its tokens from
// starts[i] to starts[i + 1]. `group` queries share a key head. A `window` of 0 is none.
struct Shape {
  const Index* starts;
  Index spans, length, key_heads, group, dim, window;

  Index heads() const { return key_heads * group; }
  Index tokens() const { return starts ? length : spans * length; }
};

// Addresses one query head of one sequence in qkv[batch, length, key heads, group + 2, dim] and
// out[batch, length, heads, dim].
struct Head {
  Index length, window, dim, qkv_stride, out_stride, query_start, key_start, out_start, first_row;

  Head(Index number, const Shape& shape) : dim(shape.dim), out_stride(shape.heads() * shape.dim) {
    const Index span = number / shape.heads(), head = number % shape.heads();
    const Index token = shape.starts ? shape.starts[span] : span * shape.length;
    length = shape.starts ? shape.starts[span + 1] - token : shape.length;
    window = shape.window ? shape.window : length;
    first_row = shape.starts ? head * shape.length + token : number * length;
    out_start = token * out_stride + head * dim;
    qkv_stride = shape.key_heads * (shape.group + 2) * dim;
    const Index group_start = token * qkv_stride + head / shape.group * (shape.group + 2) * dim;
    query_start = group_start + head % shape.group * dim;
    key_start = group_start + shape.group * dim;
  }

  template <class T>
  std::array<MatrixOf<T>, 3> queries_keys_values(const T* qkv) const {
    return {{{qkv + query_start, qkv_stride, 1}, {qkv + key_start, qkv_stride, 1}, {qkv + key_start + dim, qkv_stride, 1}}};
  }

  Index first_key(Index query) const { return std::max<Index>(0, query + 1 - window); }
  // The keys that a block of queries meets.
  Span keys_of(Index first, Index rows) const {
    const Index start = first_key(first) / kKeyUnit * kKeyUnit;
    return {start, first + rows - start};
  }

  float scale() const { return 1.0f / std::sqrt(static_cast<float>(dim)); }
  // The extra cache line keeps a column of scores from falling into one cache set.
  Index score_stride() const { return round_up(std::min(length, window + kMostQueries + kKeyUnit), 32) + 16; }
};

// Zeroes a row of `width` scores around those that for_each_vector has stored for `seen`.
FLEETX_INLINE void zero_unseen(float* row, Span seen, Index width) {
  if (seen.first) std::fill_n(row, seen.first, 0.0f);
  for (Index i = seen.first + round_up(seen.count, kLanes); i < width; i += kLanes) store(row + i, Vec{});
}

// Packs a right-hand factor for matmuls in the type T.
template <class T, class From>
auto pack_as(MatrixOf<From> b, Index depth, Index cols, Scratch& scratch) {
  if constexpr (std::is_same_v<T, float>) {
    return pack(b, depth, cols, scratch.reserve(packed_size(depth, cols)));
  } else {
    return pack_right_pairs(b, depth, cols, scratch.reserve(packed_size(padded_pairs(depth), cols)));
  }
}

using fleetx::multiply;

template <class From>
void multiply(MatrixOf<From> a, PackedPairs b, Result c, Index rows, Index cols, Index depth) {
  static thread_local Scratch scratch;
  multiply_pairs(pack_left_pairs(a, rows, depth, scratch.reserve(left_size(rows, depth))), b, c, rows, cols, depth);
}

// The first `past` tokens have only keys and values, and no row among the queries or in `out`.
template <class T>
void forward_head(const Head& head, std::array<MatrixOf<T>, 3> inputs, Index past, float* out, Bf16* rounded_out,
                  float* log_sums, Dropout dropout) {
  static thread_local Scratch key_buffer, value_buffer, score_buffer;
  const Index length = head.length, dim = head.dim, stride = head.score_stride(), block = block_queries<T>();
  const auto [queries, key_rows, value_rows] = inputs;
  const auto keys = pack_as<T>(key_rows.transposed(), dim, length, key_buffer);
  const auto values = pack_as<T>(value_rows, length, dim, value_buffer);
  float* scores = score_buffer.reserve(block * stride);
  float totals[kMostQueries];

  for (Index first = past; first < length; first += block) {
    const Index rows = std::min(block, length - first);
    const Span met = head.keys_of(first, rows);
    multiply(queries.from(first - past, 0), keys.from(0, met.first), {scores, stride}, rows, met.count, dim);
    for (Index query = first; query < first + rows; ++query) {
      const Index key = head.first_key(query);
      const Span seen{key - met.first, query + 1 - key};
      float* row = scores + (query - first) * stride + seen.first;
      const float top = row_max(row, seen.count), scale = head.scale();
      const RowMask mask = dropout.row(head.first_row + query);
      Vec sums{};
      for_each_vector(seen.count, [&](Index i, auto count) {
        const Vec weights = first_lanes(exp((load(row + i) - top) * scale), count);
        sums += weights;
        store(row + i, mask.apply(weights, key + i));
      });
      zero_unseen(row - seen.first, seen, met.count);
      totals[query - first] = sum_lanes(sums);
      if (log_sums) log_sums[head.first_row + query] = top * scale + std::log(totals[query - first]);
    }
    const Result mixed = Result{out + head.out_start, head.out_stride}.from(first - past, 0);
    multiply(Matrix{scores, stride, 1}, values.from(met.first, 0), mixed, rows, dim, met.count);
    for (Index row = 0; row < rows; ++row) {
      float* to = mixed.from(row, 0).data;
      const float factor = 1.0f / totals[row];
      for_each_vector(dim, [&](Index i, auto count) { store(to + i, load(to + i, count) * factor, count); });
      keep_rounded(out, rounded_out, to - out, dim);
    }
  }
}

// With b rounded as the matmuls round it.
template <class T>
float dot_as(const T* a, const float* b, Index n) {
  Vec total{};
  for_each_vector(n, [&](Index i, auto count) { total += load(a + i, count) * rounded_to<T>(load(b + i, count)); });
  return sum_lanes(total);
}

// A row of d_keys has the gradient of a key, and then that of its value.
template <class T>
void backward_head(const Head& head, const T* qkv, const T* out, const float* log_sums, const float* d_out,
                   Result d_queries, Result d_keys, Dropout dropout) {
  static thread_local Scratch buffers[6];
  const Index length = head.length, dim = head.dim, stride = head.score_stride(), block = block_queries<T>();
  const auto [queries, keys, values] = head.queries_keys_values(qkv);
  const MatrixOf<T> outputs{out + head.out_start, head.out_stride, 1};
  const Matrix d_outputs{d_out + head.out_start, head.out_stride, 1};
  const auto key_rows = pack_as<T>(keys, length, dim, buffers[0]);
  const auto key_columns = pack_as<T>(keys.transposed(), dim, length, buffers[1]);
  const auto value_columns = pack_as<T>(values.transposed(), dim, length, buffers[2]);
  float* weights = buffers[4].reserve(block * stride);
  float* d_scores = buffers[5].reserve(block * stride);
  const float scale = head.scale();

  // Going backwards lets the last block set the gradients of all keys that it meets.
  const Index last = (length - 1) / block * block;
  for (Index key = 0; key < head.keys_of(last, 0).first; ++key) std::fill_n(d_keys.from(key, 0).data, 2 * dim, 0.0f);
  for (Index first = last; first >= 0; first -= block, d_keys.accumulate = true) {
    const Index rows = std::min(block, length - first);
    const Span met = head.keys_of(first, rows);
    multiply(queries.from(first, 0), key_columns.from(0, met.first), {weights, stride}, rows, met.count, dim);
    multiply(d_outputs.from(first, 0), value_columns.from(0, met.first), {d_scores, stride}, rows, met.count, dim);
    for (Index query = first; query < first + rows; ++query) {
      const Index key = head.first_key(query);
      const Span seen{key - met.first, query + 1 - key};
      float* weight = weights + (query - first) * stride + seen.first;
      float* d_score = d_scores + (query - first) * stride + seen.first;
      const float log_sum = log_sums[head.first_row + query];
      const float mean = dot_as(outputs.from(query, 0).data, d_outputs.from(query, 0).data, dim);
      const RowMask mask = dropout.row(head.first_row + query);
      for_each_vector(seen.count, [&](Index i, auto count) {
        const Vec softmax = exp(load(weight + i) * scale - log_sum), kept = mask.apply(softmax, key + i);
        store(weight + i, first_lanes(kept, count));
        store(d_score + i, first_lanes((kept * load(d_score + i) - softmax * mean) * scale, count));
      });
      zero_unseen(weight - seen.first, seen, met.count);
      zero_unseen(d_score - seen.first, seen, met.count);
    }
    multiply(Matrix{d_scores, stride, 1}, key_rows.from(met.first, 0), d_queries.from(first, 0), rows, dim, met.count);
    multiply(Matrix{d_scores, 1, stride}, pack_as<T>(queries.from(first, 0), rows, dim, buffers[3]),
             d_keys.from(met.first, 0), met.count, dim, rows);
    multiply(Matrix{weights, 1, stride}, pack_as<T>(d_outputs.from(first, 0), rows, dim, buffers[3]),
             d_keys.from(met.first, dim), met.count, dim, rows);
  }
}

// Adds up terms[heads, tokens, 2, dim] within each group, in a fixed order.
void sum_groups(const Shape& shape, const float* terms, float* d_qkv) {
  const Index width = 2 * shape.dim, tokens = shape.tokens();
  for_each_row(tokens, [&](Index token) {
    for (Index head = 0; head < shape.key_heads; ++head) {
      const float* first = terms + (head * shape.group * tokens + token) * width;
      float* to = d_qkv + ((token * shape.key_heads + head) * (shape.group + 2) + shape.group) * shape.dim;
      for_each_vector(width, [&](Index i, auto count) {
        Vec sum{};
        for (Index member = 0; member < shape.group; ++member) sum += load(first + member * tokens * width + i, count);
        store(to + i, sum, count);
      });
    }
  });
}

}  // namespace

// log_sums and row_keys are [batch, heads, length]. With `rounded_out`, qkv is bfloat16.
FLEETX_KERNEL fleetx_attention_forward(const void* qkv, float* out, Bf16* rounded_out, float* log_sums,
                                       const std::uint64_t* row_keys, double probability, const Index* starts,
                                       Index spans, Index length, Index key_heads, Index group, Index dim,
                                       Index window) {
  const Shape shape{starts, spans, length, key_heads, group, dim, window};
  parallel_for(spans * shape.heads(), [&](Index number) {
    with_values(qkv, rounded_out != nullptr, [&](auto values) {
      const Head head(number, shape);
      forward_head(head, head.queries_keys_values(values), 0, out, rounded_out, log_sums, {row_keys, probability});
    });
  });
}

// For the new tokens of sequences in a KV cache; see cached_attention.cc for store, table and lengths.
// Sequence i has the rows of qkv from starts[i] to starts[i + 1], whose keys and values are written
// to its last slots. A query's result has the same bits however many tokens came from the cache.
FLEETX_KERNEL fleetx_prefill_attention(const float* qkv, const Index* starts, float* store, const Index* table,
                                       const Index* lengths, float* out, Index spans, Index width, Index key_heads,
                                       Index group, Index dim, Index window) {
  static thread_local Scratch scratch;
  const Index entry = key_heads * 2 * dim, row_size = key_heads * (group + 2) * dim;
  for (Index span = 0; span < spans; ++span) {
    const Shape shape{nullptr, 1, lengths[span], key_heads, group, dim, window};
    const Index past = shape.length - (starts[span + 1] - starts[span]);
    const float* rows = qkv + starts[span] * row_size;
    float* known = scratch.reserve(shape.length * entry);
    for_each_row(shape.length, [&](Index token) {
      float* slot = store + table[span * width + token] * entry;
      for (Index head = 0; token >= past && head < key_heads; ++head) {
        std::copy_n(rows + (token - past) * row_size + (head * (group + 2) + group) * dim, 2 * dim, slot + head * 2 * dim);
      }
      std::copy_n(slot, entry, known + token * entry);
    });
    parallel_for(shape.heads(), [&](Index number) {
      const Head head(number, shape);
      const Matrix keys{known + number / group * 2 * dim, entry, 1};
      forward_head<float>(head, {head.queries_keys_values(rows)[0], keys, keys.from(0, dim)}, past,
                          out + starts[span] * head.out_stride, nullptr, nullptr, {});
    });
  }
}

// Each query head is a task, since there may be fewer key heads than threads. In a group, each
// leaves its term of the keys' and values' gradients in a buffer.
FLEETX_KERNEL fleetx_attention_backward(const void* qkv, const void* out, Index are_bfloat16, const float* log_sums,
                                        const float* d_out, float* d_qkv, const std::uint64_t* row_keys,
                                        double probability, const Index* starts, Index spans, Index length,
                                        Index key_heads, Index group, Index dim, Index window) {
  static thread_local Scratch scratch;
  const Shape shape{starts, spans, length, key_heads, group, dim, window};
  float* terms = group > 1 ? scratch.reserve(shape.heads() * shape.tokens() * 2 * dim) : nullptr;
  parallel_for(spans * shape.heads(), [&](Index number) {
    const Head head(number, shape);
    const Index row = number % shape.heads() * shape.tokens() + head.out_start / head.out_stride;
    const Result d_keys = terms ? Result{terms + row * 2 * dim, 2 * dim} : Result{d_qkv + head.key_start, head.qkv_stride};
    with_values(qkv, are_bfloat16, [&](auto values) {
      backward_head(head, values, static_cast<decltype(values)>(out), log_sums, d_out,
                    {d_qkv + head.query_start, head.qkv_stride}, d_keys, {row_keys, probability});
    });
  });
  if (terms) sum_groups(shape, terms, d_qkv);
}

}  // namespace fleetx
