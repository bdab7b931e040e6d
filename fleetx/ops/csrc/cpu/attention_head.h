// Causal attention of one query head of one sequence, wherever its queries, keys and values lie.
#pragma once

#include <cmath>

#include "bfloat16.h"
#include "dropout.h"
#include "parallel.h"
#include "tiles.h"

namespace fleetx {

// The `spans` sequences of a batch, each of `length` tokens. With `starts`, the batch is one row of
// that length instead, in which sequence i has the tokens from starts[i] to starts[i + 1].
//
// With `paths` too, that row is a tree. paths[path_starts[i], path_starts[i + 1]) are then the tokens
// whose keys sequence i meets: its ancestors, which earlier sequences own, and then its own.
struct Sequences {
  const Index* starts;
  Index spans, length;
  const Index *path_starts = nullptr, *paths = nullptr;

  Index tokens() const { return starts ? length : spans * length; }
  Index key_rows() const { return paths ? path_starts[spans] : tokens(); }

  // Calls body(token, row, is_first) for each of the key rows. One thread takes all of a token's, in order.
  template <class Body>
  void for_each_key_row(Body body) const {
    if (!paths) return for_each_row(tokens(), [&](Index token) { body(token, token, true); });
    constexpr Index kStripe = 16;  // a trunk has many more rows than a branch, so the threads take turns
    const Index tasks = thread_count;
    parallel_for(tasks, [&](Index task) {
      for (Index span = 0; span < spans; ++span) {
        for (Index row = path_starts[span]; row < path_starts[span + 1]; ++row) {
          if (paths[row] / kStripe % tasks == task) body(paths[row], row, paths[row] >= starts[span]);
        }
      }
    });
  }
};

// Its result lies in out[tokens, heads, value_dim].
struct Head {
  Index number, token, length;  // among the heads; the first query's token; the count of keys
  Index past = 0;               // so many of the first keys have no query, and no row in `out`
  const Index* path = nullptr;  // each key's token, unless they are the queries'
  Index key_row;                // the first key's, among `key_rows`
  Index first_row;              // the first key's, in log_sums and among the rows of dropout
  Index dim, value_dim, out_start, out_stride;
  Index window;  // a query sees so many keys, its own included
  float scale;
  const float* sink = nullptr;  // one more score of every softmax, which has no value

  // `task` counts the heads of one sequence after the other.
  Head(Index task, const Sequences& all, Index heads, Index dim, Index value_dim)
      : number(task % heads), dim(dim), value_dim(value_dim), out_stride(heads * value_dim) {
    const Index span = task / heads;
    token = all.starts ? all.starts[span] : span * all.length;
    length = all.starts ? all.starts[span + 1] - token : all.length;
    key_row = all.paths ? all.path_starts[span] : token;
    if (all.paths) past = all.path_starts[span + 1] - key_row - length;
    if (past) path = all.paths + key_row;
    window = length += past;
    first_row = all.starts ? number * all.length + token - past : task * length;
    out_start = token * out_stride + number * value_dim;
    scale = 1.0f / std::sqrt(static_cast<float>(dim));
  }

  Index token_of(Index key) const { return path ? path[key] : token + key; }
};

// If T is bfloat16, so are the factors of every matmul.
template <class T>
struct HeadInputs {
  MatrixOf<T> queries, keys, values;
};

// `rounded_out` and `log_sums` may be null.
template <class T>
void forward_head(const Head& head, HeadInputs<T> inputs, float* out, Bf16* rounded_out, float* log_sums,
                  Dropout dropout);

// A row of d_keys has the gradient of a key, and then that of its value. Returns that of the sink.
template <class T>
float backward_head(const Head& head, HeadInputs<T> inputs, const T* out, const float* log_sums, const float* d_out,
                    Result d_queries, Result d_keys, Dropout dropout);

}  // namespace fleetx
