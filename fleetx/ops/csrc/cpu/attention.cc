// Causal attention, a block of queries at a time. Scores exist only for that block, and only up to
// its last query; the backward pass computes them again.
#include <cmath>

#include "dropout.h"
#include "parallel.h"
#include "tiles.h"

namespace fleetx {
namespace {

constexpr Index kBlockQueries = 8 * kTileRows;

// With `starts`, the batch is one row of `spans` sequences, and sequence i has its tokens from
// starts[i] to starts[i + 1].
struct Shape {
  const Index* starts;
  Index spans, length, heads, dim;
};

// Addresses one head of one sequence in qkv[batch, length, heads, 3, dim] and
// out[batch, length, heads, dim].
struct Head {
  Index length, dim, qkv_stride, out_stride, qkv_start, out_start, first_row;

  Head(Index number, const Shape& shape) : dim(shape.dim), out_stride(shape.heads * shape.dim) {
    const Index span = number / shape.heads, head = number % shape.heads;
    const Index token = shape.starts ? shape.starts[span] : span * shape.length;
    length = shape.starts ? shape.starts[span + 1] - token : shape.length;
    first_row = shape.starts ? head * shape.length + token : number * length;
    out_start = token * out_stride + head * dim;
    qkv_stride = 3 * out_stride;
    qkv_start = 3 * out_start;
  }

  enum Part { kQuery, kKey, kValue };
  Matrix read(const float* qkv, Part part) const { return {qkv + qkv_start + part * dim, qkv_stride, 1}; }
  Result write(float* qkv, Part part, Index row, bool accumulate) const {
    return {qkv + qkv_start + part * dim + row * qkv_stride, qkv_stride, accumulate};
  }
  float scale() const { return 1.0f / std::sqrt(static_cast<float>(dim)); }
  // The extra cache line keeps a column of scores from falling into one cache set.
  Index score_stride() const { return round_up(length, 32) + 16; }
};

void forward_head(const Head& head, const float* qkv, float* out, float* log_sums, Dropout dropout) {
  static thread_local Scratch key_buffer, value_buffer, score_buffer;
  const Index length = head.length, dim = head.dim, stride = head.score_stride();
  const Packed keys = pack(head.read(qkv, Head::kKey).transposed(), dim, length,
                           key_buffer.reserve(packed_size(dim, length)));
  const Packed values = pack(head.read(qkv, Head::kValue), length, dim,
                             value_buffer.reserve(packed_size(length, dim)));
  float* scores = score_buffer.reserve(kBlockQueries * stride);
  float totals[kBlockQueries];

  for (Index first = 0; first < length; first += kBlockQueries) {
    const Index rows = std::min(kBlockQueries, length - first), reach = first + rows;
    multiply(head.read(qkv, Head::kQuery).from(first, 0), keys, {scores, stride}, rows, reach, dim);
    for (Index query = first; query < reach; ++query) {
      float* row = scores + (query - first) * stride;
      const float top = row_max(row, query + 1), scale = head.scale();
      const RowMask mask = dropout.row(head.first_row + query);
      Vec sums{};
      for_each_vector(query + 1, [&](Index i, auto count) {
        const Vec weights = first_lanes(exp((load(row + i) - top) * scale), count);
        sums += weights;
        store(row + i, mask.apply(weights, i));
      });
      for (Index i = round_up(query + 1, kLanes); i < reach; i += kLanes) store(row + i, Vec{});
      totals[query - first] = sum_lanes(sums);
      log_sums[head.first_row + query] = top * scale + std::log(totals[query - first]);
    }
    const Result mixed = Result{out + head.out_start, head.out_stride}.from(first, 0);
    multiply({scores, stride, 1}, values, mixed, rows, dim, reach);
    for (Index row = 0; row < rows; ++row) {
      float* to = mixed.from(row, 0).data;
      const float factor = 1.0f / totals[row];
      for_each_vector(dim, [&](Index i, auto count) { store(to + i, load(to + i, count) * factor, count); });
    }
  }
}

void backward_head(const Head& head, const float* qkv, const float* out, const float* log_sums,
                   const float* d_out, float* d_qkv, Dropout dropout) {
  static thread_local Scratch buffers[6];
  const Index length = head.length, dim = head.dim, stride = head.score_stride();
  const Matrix queries = head.read(qkv, Head::kQuery), keys = head.read(qkv, Head::kKey);
  const Matrix outputs{out + head.out_start, head.out_stride, 1};
  const Matrix d_outputs{d_out + head.out_start, head.out_stride, 1};
  const Packed key_rows = pack(keys, length, dim, buffers[0].reserve(packed_size(length, dim)));
  const Packed key_columns =
      pack(keys.transposed(), dim, length, buffers[1].reserve(packed_size(dim, length)));
  const Packed value_columns = pack(head.read(qkv, Head::kValue).transposed(), dim, length,
                                    buffers[2].reserve(packed_size(dim, length)));
  float* block = buffers[3].reserve(packed_size(kBlockQueries, dim));
  float* weights = buffers[4].reserve(kBlockQueries * stride);
  float* d_scores = buffers[5].reserve(kBlockQueries * stride);
  const float scale = head.scale();

  // The last block reaches every key, so going backwards lets it set d_key and d_value.
  for (Index first = (length - 1) / kBlockQueries * kBlockQueries; first >= 0; first -= kBlockQueries) {
    const Index rows = std::min(kBlockQueries, length - first), reach = first + rows;
    multiply(queries.from(first, 0), key_columns, {weights, stride}, rows, reach, dim);
    multiply(d_outputs.from(first, 0), value_columns, {d_scores, stride}, rows, reach, dim);
    for (Index query = first; query < reach; ++query) {
      float* weight = weights + (query - first) * stride;
      float* d_score = d_scores + (query - first) * stride;
      const float log_sum = log_sums[head.first_row + query];
      const float mean = dot(outputs.from(query, 0).data, d_outputs.from(query, 0).data, dim);
      const RowMask mask = dropout.row(head.first_row + query);
      for_each_vector(query + 1, [&](Index i, auto count) {
        const Vec softmax = exp(load(weight + i) * scale - log_sum), kept = mask.apply(softmax, i);
        store(weight + i, first_lanes(kept, count));
        store(d_score + i, first_lanes((kept * load(d_score + i) - softmax * mean) * scale, count));
      });
      for (Index i = round_up(query + 1, kLanes); i < reach; i += kLanes) {
        store(weight + i, Vec{});
        store(d_score + i, Vec{});
      }
    }
    const bool accumulate = reach < length;
    multiply({d_scores, stride, 1}, key_rows, head.write(d_qkv, Head::kQuery, first, false), rows, dim, reach);
    multiply({d_scores, 1, stride}, pack(queries.from(first, 0), rows, dim, block),
             head.write(d_qkv, Head::kKey, 0, accumulate), reach, dim, rows);
    multiply({weights, 1, stride}, pack(d_outputs.from(first, 0), rows, dim, block),
             head.write(d_qkv, Head::kValue, 0, accumulate), reach, dim, rows);
  }
}

}  // namespace

// log_sums and row_keys are [batch, heads, length].
FLEETX_KERNEL fleetx_attention_forward(const float* qkv, float* out, float* log_sums,
                                       const std::uint64_t* row_keys, double probability,
                                       const Index* starts, Index spans, Index length, Index heads,
                                       Index dim) {
  const Shape shape{starts, spans, length, heads, dim};
  parallel_for(spans * heads, [&](Index number) {
    forward_head({number, shape}, qkv, out, log_sums, {row_keys, probability});
  });
}

FLEETX_KERNEL fleetx_attention_backward(const float* qkv, const float* out, const float* log_sums,
                                        const float* d_out, float* d_qkv, const std::uint64_t* row_keys,
                                        double probability, const Index* starts, Index spans, Index length,
                                        Index heads, Index dim) {
  const Shape shape{starts, spans, length, heads, dim};
  parallel_for(spans * heads, [&](Index number) {
    backward_head({number, shape}, qkv, out, log_sums, d_out, d_qkv, {row_keys, probability});
  });
}

}  // namespace fleetx
