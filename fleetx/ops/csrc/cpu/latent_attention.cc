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

  // The whole keys exist only for the head that a thread is at, and so do the values along a path.
  template <class T>
  HeadInputs<T> inputs(const Head& head, const T* queries, const void* expanded, const void* key) const {
    static thread_local Scratch scratch;
    const Index first = head.token * heads + head.number, width = dim() + (head.path ? value_dim : 0);
    const MatrixOf<T> entries{static_cast<const T*>(expanded) + head.number * entry(), heads * entry(), 1};
    T* rows = reinterpret_cast<T*>(scratch.reserve(head.length * width));
    for (Index row = 0; row < head.length; ++row) {
      const Index token = head.token_of(row);
      std::copy_n(entries.from(token, 0).data, own, rows + row * width);
      std::copy_n(static_cast<const T*>(key) + token * shared, shared, rows + row * width + own);
      if (head.path) std::copy_n(entries.from(token, own).data, value_dim, rows + row * width + dim());
    }
    const MatrixOf<T> keys{rows, width, 1}, values = head.path ? keys.from(0, dim()) : entries.from(head.token, own);
    return {{queries + first * dim(), heads * dim(), 1}, keys, values};
  }
};

// Sets to[0, n) to from[0, n), or adds those to it.
void put(float* to, const float* from, Index n, bool adds) {
  for_each_vector(n, [&](Index i, auto count) { Result{to, n, adds}.put(i, load(from + i, count), count); });
}

}  // namespace

// With `rounded_out`, the inputs are bfloat16. A single sequence may start with `past` tokens that
// have no queries.
FLEETX_KERNEL fleetx_latent_attention_forward(const void* queries, const void* expanded, const void* key, float* out,
                                              Bf16* rounded_out, float* log_sums, Index past,
                                              const std::uint64_t* row_keys, double probability, double scale,
                                              const Index* starts, const Index* path_starts, const Index* paths,
                                              Index spans, Index length, Index heads, Index own, Index shared,
                                              Index value_dim) {
  const Shape shape{{starts, spans, length, path_starts, paths}, heads, own, shared, value_dim, scale};
  parallel_for(spans * heads, [&](Index task) {
    with_values(queries, rounded_out != nullptr, [&](auto values) {
      Head head = shape.head(task);
      head.past += past;
      forward_head(head, shape.inputs(head, values, expanded, key), out, rounded_out, log_sums, {row_keys, probability});
    });
  });
}

FLEETX_KERNEL fleetx_latent_attention_backward(const void* queries, const void* expanded, const void* key,
                                               const void* out, Index are_bfloat16, const float* log_sums,
                                               const float* d_out, float* d_queries, float* d_expanded, float* d_key,
                                               const std::uint64_t* row_keys, double probability, double scale,
                                               const Index* starts, const Index* path_starts, const Index* paths,
                                               Index spans, Index length, Index heads, Index own, Index shared,
                                               Index value_dim) {
  static thread_local Scratch of_keys, of_entries;
  const Shape shape{{starts, spans, length, path_starts, paths}, heads, own, shared, value_dim, scale};
  const Index rows = shape.sequences.key_rows(), dim = shape.dim(), width = heads * shape.entry();
  float* terms = of_keys.reserve(heads * rows * shared);  // each head's, of the shared key's gradient
  float* entries = paths ? of_entries.reserve(rows * width) : d_expanded;  // each path's terms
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
      float* entry = entries + (head.key_row + row) * width + head.number * shape.entry();
      std::copy_n(from, own, entry);
      std::copy_n(from + own, shared, terms + (head.number * rows + head.key_row + row) * shared);
      std::copy_n(from + dim, value_dim, entry + own);
    }
  });
  shape.sequences.for_each_key_row([&](Index token, Index row, bool is_first) {
    if (paths) put(d_expanded + token * width, entries + row * width, width, !is_first);
    for_each_vector(shared, [&](Index i, auto count) {
      Vec sum = is_first ? Vec{} : load(d_key + token * shared + i, count);
      for (Index head = 0; head < heads; ++head) sum += load(terms + (head * rows + row) * shared + i, count);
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
