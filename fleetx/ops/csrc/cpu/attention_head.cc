// Attention takes a block of queries at a time. Scores exist only for that block, and only for the
// keys that it sees; the backward pass computes them again. They and the softmax are always float32.
#include "attention_head.h"

#include "pairs.h"

namespace fleetx {
namespace {

constexpr Index kMostQueries = 4 * kPairUnit;
constexpr Index kKeyUnit = std::max(kTileCols, 2 * kPairUnit);  // whole panels, and whole tiles of AMX

// The queries of a block fill whole tiles.
template <class T>
Index block_queries() {
  return std::is_same_v<T, Bf16> && uses_amx() ? kMostQueries : 8 * kTileRows;
}

// A query sees the keys from this one to its own.
Index first_key(const Head& head, Index query) { return std::max<Index>(0, query + 1 - head.window); }

// The keys that a block of queries meets.
Span keys_of(const Head& head, Index first, Index rows) {
  const Index start = first_key(head, first) / kKeyUnit * kKeyUnit;
  return {start, first + rows - start};
}

// The extra cache line keeps a column of scores from falling into one cache set.
Index score_stride(const Head& head) {
  return round_up(std::min(head.length, head.window + kMostQueries + kKeyUnit), 32) + 16;
}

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

// With b rounded as the matmuls round it.
template <class T>
float dot_as(const T* a, const float* b, Index n) {
  Vec total{};
  for_each_vector(n, [&](Index i, auto count) { total += load(a + i, count) * rounded_to<T>(load(b + i, count)); });
  return sum_lanes(total);
}

}  // namespace

template <class T>
void forward_head(const Head& head, HeadInputs<T> inputs, float* out, Bf16* rounded_out, float* log_sums,
                  Dropout dropout) {
  static thread_local Scratch key_buffer, value_buffer, score_buffer;
  const Index length = head.length, past = head.past, dim = head.dim, value_dim = head.value_dim;
  const Index stride = score_stride(head), block = block_queries<T>();
  const auto [queries, key_rows, value_rows] = inputs;
  const auto keys = pack_as<T>(key_rows.transposed(), dim, length, key_buffer);
  const auto values = pack_as<T>(value_rows, length, value_dim, value_buffer);
  float* scores = score_buffer.reserve(block * stride);
  const float scale = head.scale;
  float totals[kMostQueries];

  for (Index first = past; first < length; first += block) {
    const Index rows = std::min(block, length - first);
    const Span met = keys_of(head, first, rows);
    multiply(queries.from(first - past, 0), keys.from(0, met.first), {scores, stride}, rows, met.count, dim);
    for (Index query = first; query < first + rows; ++query) {
      const Index key = first_key(head, query);
      const Span seen{key - met.first, query + 1 - key};
      float* row = scores + (query - first) * stride + seen.first;
      float top = row_max(row, seen.count);
      if (head.sink) top = std::max(top, *head.sink / scale);
      const RowMask mask = dropout.row(head.first_row + query);
      Vec sums{};
      for_each_vector(seen.count, [&](Index i, auto count) {
        const Vec weights = first_lanes(exp((load(row + i) - top) * scale), count);
        sums += weights;
        store(row + i, mask.apply(weights, key + i));
      });
      zero_unseen(row - seen.first, seen, met.count);
      totals[query - first] = sum_lanes(sums);
      if (head.sink) totals[query - first] += std::exp(*head.sink - top * scale);
      if (log_sums) log_sums[head.first_row + query] = top * scale + std::log(totals[query - first]);
    }
    const Result mixed = Result{out + head.out_start, head.out_stride}.from(first - past, 0);
    multiply(Matrix{scores, stride, 1}, values.from(met.first, 0), mixed, rows, value_dim, met.count);
    for (Index row = 0; row < rows; ++row) {
      float* to = mixed.from(row, 0).data;
      const float factor = 1.0f / totals[row];
      for_each_vector(value_dim, [&](Index i, auto count) { store(to + i, load(to + i, count) * factor, count); });
      keep_rounded(out, rounded_out, to - out, value_dim);
    }
  }
}

template <class T>
float backward_head(const Head& head, HeadInputs<T> inputs, const T* out, const float* log_sums, const float* d_out,
                    Result d_queries, Result d_keys, Dropout dropout) {
  static thread_local Scratch buffers[6];
  const Index length = head.length, past = head.past, dim = head.dim, value_dim = head.value_dim;
  const Index stride = score_stride(head), block = block_queries<T>();
  const auto [queries, keys, values] = inputs;
  const MatrixOf<T> outputs{out + head.out_start, head.out_stride, 1};
  const Matrix d_outputs{d_out + head.out_start, head.out_stride, 1};
  const auto key_rows = pack_as<T>(keys, length, dim, buffers[0]);
  const auto key_columns = pack_as<T>(keys.transposed(), dim, length, buffers[1]);
  const auto value_columns = pack_as<T>(values.transposed(), value_dim, length, buffers[2]);
  float* weights = buffers[4].reserve(block * stride);
  float* d_scores = buffers[5].reserve(block * stride);
  const float scale = head.scale;
  double d_sink = 0;

  // Going backwards lets the last block set the gradients of all keys that it meets.
  const Index last = past + (length - 1 - past) / block * block, unmet = keys_of(head, last, 0).first;
  for (Index key = 0; key < unmet; ++key) std::fill_n(d_keys.from(key, 0).data, dim + value_dim, 0.0f);
  for (Index first = last; first >= past; first -= block, d_keys.accumulate = true) {
    const Index rows = std::min(block, length - first), own = first - past;
    const Span met = keys_of(head, first, rows);
    multiply(queries.from(own, 0), key_columns.from(0, met.first), {weights, stride}, rows, met.count, dim);
    multiply(d_outputs.from(own, 0), value_columns.from(0, met.first), {d_scores, stride}, rows, met.count, value_dim);
    for (Index query = first; query < first + rows; ++query) {
      const Index key = first_key(head, query);
      const Span seen{key - met.first, query + 1 - key};
      float* weight = weights + (query - first) * stride + seen.first;
      float* d_score = d_scores + (query - first) * stride + seen.first;
      const float log_sum = log_sums[head.first_row + query];
      const float mean = dot_as(outputs.from(query - past, 0).data, d_outputs.from(query - past, 0).data, value_dim);
      if (head.sink) d_sink -= std::exp(*head.sink - log_sum) * mean;
      const RowMask mask = dropout.row(head.first_row + query);
      for_each_vector(seen.count, [&](Index i, auto count) {
        const Vec softmax = exp(load(weight + i) * scale - log_sum), kept = mask.apply(softmax, key + i);
        store(weight + i, first_lanes(kept, count));
        store(d_score + i, first_lanes((kept * load(d_score + i) - softmax * mean) * scale, count));
      });
      zero_unseen(weight - seen.first, seen, met.count);
      zero_unseen(d_score - seen.first, seen, met.count);
    }
    multiply(Matrix{d_scores, stride, 1}, key_rows.from(met.first, 0), d_queries.from(own, 0), rows, dim, met.count);
    multiply(Matrix{d_scores, 1, stride}, pack_as<T>(queries.from(own, 0), rows, dim, buffers[3]),
             d_keys.from(met.first, 0), met.count, dim, rows);
    multiply(Matrix{weights, 1, stride}, pack_as<T>(d_outputs.from(own, 0), rows, value_dim, buffers[3]),
             d_keys.from(met.first, dim), met.count, value_dim, rows);
  }
  return static_cast<float>(d_sink);
}

template void forward_head(const Head&, HeadInputs<float>, float*, Bf16*, float*, Dropout);
template void forward_head(const Head&, HeadInputs<Bf16>, float*, Bf16*, float*, Dropout);
template float backward_head(const Head&, HeadInputs<float>, const float*, const float*, const float*, Result, Result,
                             Dropout);
template float backward_head(const Head&, HeadInputs<Bf16>, const Bf16*, const float*, const float*, Result, Result,
                             Dropout);

}  // namespace fleetx
