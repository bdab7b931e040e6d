// Causal attention whose keys end in channels that all heads share. It takes
//   queries[tokens, heads, own + shared], expanded[tokens, heads, own + value_dim], key[tokens, shared],
// where `expanded` has a head's own channels of the key, and then its value.
#include "attention_head.h"

namespace fleetx {
namespace {

struct Shape {
  Sequences sequences;
  Index heads, own, shared, value_dim;
  double scale;

  Index dim() const { return own + shared; }
  Index entry() const { return own + value_dim; }

  Head head(Index task) const {
    Head head(task, sequences, heads, dim(), value_dim);
    head.scale = static_cast<float>(scale);
    return head;
  }

  // The whole keys exist only for the head that a thread is at.
  template <class T>
  HeadInputs<T> inputs(const Head& head, const T* queries, const void* expanded, const void* key) const {
    static thread_local Scratch scratch;
    T* keys = reinterpret_cast<T*>(scratch.reserve(head.length * dim()));
    const Index first = head.token * heads + head.number;
    const MatrixOf<T> entries{static_cast<const T*>(expanded) + first * entry(), heads * entry(), 1};
    for (Index row = 0; row < head.length; ++row) {
      std::copy_n(entries.from(row, 0).data, own, keys + row * dim());
      std::copy_n(static_cast<const T*>(key) + (head.token + row) * shared, shared, keys + row * dim() + own);
    }
    return {{queries + first * dim(), heads * dim(), 1}, {keys, dim(), 1}, entries.from(0, own)};
  }
};

}  // namespace

// With `rounded_out`, the inputs are bfloat16. A single sequence may start with `past` tokens that
// have no queries.
FLEETX_KERNEL fleetx_latent_attention_forward(const void* queries, const void* expanded, const void* key, float* out,
                                              Bf16* rounded_out, float* log_sums, Index past,
                                              const std::uint64_t* row_keys, double probability, double scale,
                                              const Index* starts, Index spans, Index length, Index heads, Index own,
                                              Index shared, Index value_dim) {
  const Shape shape{{starts, spans, length}, heads, own, shared, value_dim, scale};
  parallel_for(spans * heads, [&](Index task) {
    with_values(queries, rounded_out != nullptr, [&](auto values) {
      const Head head = shape.head(task);
      forward_head(head, shape.inputs(head, values, expanded, key), past, out, rounded_out, log_sums,
                   {row_keys, probability});
    });
  });
}

FLEETX_KERNEL fleetx_latent_attention_backward(const void* queries, const void* expanded, const void* key,
                                               const void* out, Index are_bfloat16, const float* log_sums,
                                               const float* d_out, float* d_queries, float* d_expanded, float* d_key,
                                               const std::uint64_t* row_keys, double probability, double scale,
                                               const Index* starts, Index spans, Index length, Index heads, Index own,
                                               Index shared, Index value_dim) {
  static thread_local Scratch of_all;
  const Shape shape{{starts, spans, length}, heads, own, shared, value_dim, scale};
  const Index tokens = shape.sequences.tokens(), dim = shape.dim();
  float* terms = of_all.reserve(heads * tokens * shared);  // each head's, of the shared key's gradient
  parallel_for(spans * heads, [&](Index task) {
    static thread_local Scratch of_head;
    const Head head = shape.head(task);
    const Index first = head.token * heads + head.number;
    const Result d_keys{of_head.reserve(head.length * (dim + value_dim)), dim + value_dim};
    with_values(queries, are_bfloat16, [&](auto values) {
      backward_head(head, shape.inputs(head, values, expanded, key), static_cast<decltype(values)>(out), log_sums, d_out,
                    {d_queries + first * dim, heads * dim}, d_keys, {row_keys, probability});
    });
    for (Index row = 0; row < head.length; ++row) {
      const float* from = d_keys.from(row, 0).data;
      float* entry = d_expanded + (first + row * heads) * shape.entry();
      std::copy_n(from, own, entry);
      std::copy_n(from + own, shared, terms + (head.number * tokens + head.token + row) * shared);
      std::copy_n(from + dim, value_dim, entry + own);
    }
  });
  for_each_row(tokens, [&](Index token) {
    for_each_vector(shared, [&](Index i, auto count) {
      Vec sum{};
      for (Index head = 0; head < heads; ++head) sum += load(terms + (head * tokens + token) * shared + i, count);
      store(d_key + token * shared + i, sum, count);
    });
  });
}

// From x[rows, first + second] to left[rows, first] and right[rows, second], or back if it `joins`.
FLEETX_KERNEL fleetx_split_channels(float* x, float* left, float* right, Index joins, Index rows, Index first,
                                    Index second) {
  const auto move = [&](float* whole, float* part, Index n) {
    joins ? std::copy_n(part, n, whole) : std::copy_n(whole, n, part);
  };
  for_each_row(rows, [&](Index row) {
    move(x + row * (first + second), left + row * first, first);
    move(x + row * (first + second) + first, right + row * second, second);
  });
}

}  // namespace fleetx
