// Causal attention for qkv[batch, length, key heads, group + 2, dim].
#include <vector>

#include "attention_head.h"

namespace fleetx {
namespace {

// `group` queries share a key head. A `window` of 0 is none, and `sinks` is null or [heads].
struct Shape {
  Sequences sequences;
  Index key_heads, group, dim, window;
  const float* sinks;

  Index heads() const { return key_heads * group; }
  Index stride() const { return key_heads * (group + 2) * dim; }

  Head head(Index task) const {
    Head head(task, sequences, heads(), dim, dim);
    if (window) head.window = window;
    if (sinks) head.sink = sinks + head.number;
    return head;
  }

  Index group_start(const Head& head, Index token) const {
    return token * stride() + head.number / group * (group + 2) * dim;
  }
  Index query_start(const Head& head) const { return group_start(head, head.token) + head.number % group * dim; }
  Index key_start(const Head& head, Index key) const { return group_start(head, head.token_of(key)) + group * dim; }

  // The keys and values along a path are copied together for the head that a thread is at.
  template <class T>
  HeadInputs<T> inputs(const Head& head, const T* qkv) const {
    static thread_local Scratch scratch;
    MatrixOf<T> keys{qkv + key_start(head, 0), stride(), 1};
    if (head.path) {
      T* rows = reinterpret_cast<T*>(scratch.reserve(head.length * 2 * dim));
      for (Index key = 0; key < head.length; ++key) std::copy_n(qkv + key_start(head, key), 2 * dim, rows + key * 2 * dim);
      keys = {rows, 2 * dim, 1};
    }
    return {{qkv + query_start(head), stride(), 1}, keys, keys.from(0, dim)};
  }
};

// Adds up terms[heads, key rows, 2, dim] within each group and for each token, in a fixed order.
void sum_terms(const Shape& shape, const float* terms, float* d_qkv) {
  const Index width = 2 * shape.dim, rows = shape.sequences.key_rows();
  shape.sequences.for_each_key_row([&](Index token, Index row, bool is_first) {
    for (Index head = 0; head < shape.key_heads; ++head) {
      const float* first = terms + (head * shape.group * rows + row) * width;
      float* to = d_qkv + ((token * shape.key_heads + head) * (shape.group + 2) + shape.group) * shape.dim;
      for_each_vector(width, [&](Index i, auto count) {
        Vec sum = is_first ? Vec{} : load(to + i, count);
        for (Index member = 0; member < shape.group; ++member) sum += load(first + member * rows * width + i, count);
        store(to + i, sum, count);
      });
    }
  });
}

}  // namespace

// log_sums and row_keys are [batch, heads, length]. With `rounded_out`, qkv is bfloat16.
FLEETX_KERNEL fleetx_attention_forward(const void* qkv, const float* sinks, float* out, Bf16* rounded_out,
                                       float* log_sums, const std::uint64_t* row_keys, double probability,
                                       const Index* starts, const Index* path_starts, const Index* paths, Index spans,
                                       Index length, Index key_heads, Index group, Index dim, Index window) {
  const Shape shape{{starts, spans, length, path_starts, paths}, key_heads, group, dim, window, sinks};
  parallel_for(spans * shape.heads(), [&](Index task) {
    with_values(qkv, rounded_out != nullptr, [&](auto values) {
      const Head head = shape.head(task);
      forward_head(head, shape.inputs(head, values), out, rounded_out, log_sums, {row_keys, probability});
    });
  });
}

// For the new tokens of sequences in a KV cache; see cached_attention.cc for store, table and lengths.
// Sequence i has the rows of qkv from starts[i] to starts[i + 1], whose keys and values are written
// to its last slots. A query's result has the same bits however many tokens came from the cache.
FLEETX_KERNEL fleetx_prefill_attention(const float* qkv, const Index* starts, const float* sinks, float* store,
                                       const Index* table, const Index* lengths, float* out, Index spans, Index width,
                                       Index key_heads, Index group, Index dim, Index window) {
  static thread_local Scratch scratch;
  const Index entry = key_heads * 2 * dim;
  for (Index span = 0; span < spans; ++span) {
    const Shape shape{{nullptr, 1, lengths[span]}, key_heads, group, dim, window, sinks};
    const Index past = lengths[span] - (starts[span + 1] - starts[span]), row_size = shape.stride();
    const float* rows = qkv + starts[span] * row_size;
    float* known = scratch.reserve(lengths[span] * entry);
    for_each_row(lengths[span], [&](Index token) {
      float* slot = store + table[span * width + token] * entry;
      for (Index head = 0; token >= past && head < key_heads; ++head) {
        std::copy_n(rows + (token - past) * row_size + (head * (group + 2) + group) * dim, 2 * dim, slot + head * 2 * dim);
      }
      std::copy_n(slot, entry, known + token * entry);
    });
    parallel_for(shape.heads(), [&](Index number) {
      Head head = shape.head(number);
      head.past = past;
      const Matrix keys{known + number / group * 2 * dim, entry, 1};
      forward_head<float>(head, {shape.inputs(head, rows).queries, keys, keys.from(0, dim)},
                          out + starts[span] * head.out_stride, nullptr, nullptr, {});
    });
  }
}

// Each query head is a task, since there may be fewer key heads than threads. In a group or a tree,
// each leaves its term of the keys' and values' gradients in a buffer.
FLEETX_KERNEL fleetx_attention_backward(const void* qkv, const void* out, Index are_bfloat16, const float* sinks,
                                        const float* log_sums, const float* d_out, float* d_qkv, float* d_sinks,
                                        const std::uint64_t* row_keys, double probability, const Index* starts,
                                        const Index* path_starts, const Index* paths, Index spans, Index length,
                                        Index key_heads, Index group, Index dim, Index window) {
  static thread_local Scratch scratch;
  const Shape shape{{starts, spans, length, path_starts, paths}, key_heads, group, dim, window, sinks};
  const Index heads = shape.heads(), rows = shape.sequences.key_rows();
  float* terms = group > 1 || paths ? scratch.reserve(heads * rows * 2 * dim) : nullptr;
  std::vector<float> sink_terms(sinks ? spans * heads : 0);
  parallel_for(spans * heads, [&](Index task) {
    const Head head = shape.head(task);
    const Result d_queries{d_qkv + shape.query_start(head), shape.stride()};
    const Result d_keys = terms ? Result{terms + (head.number * rows + head.key_row) * 2 * dim, 2 * dim}
                                : Result{d_qkv + shape.key_start(head, 0), shape.stride()};
    with_values(qkv, are_bfloat16, [&](auto values) {
      const float d_sink = backward_head(head, shape.inputs(head, values), static_cast<decltype(values)>(out), log_sums,
                                         d_out, d_queries, d_keys, {row_keys, probability});
      if (sinks) sink_terms[task] = d_sink;
    });
  });
  if (terms) sum_terms(shape, terms, d_qkv);
  if (!sinks) return;
  std::fill_n(d_sinks, heads, 0.0f);
  for (Index task = 0; task < spans * heads; ++task) d_sinks[task % heads] += sink_terms[task];
}

}  // namespace fleetx
