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
struct Sequences {
  const Index* starts;
  Index spans, length;

  Index tokens() const { return starts ? length : spans * length; }
};

// Its result lies in out[tokens, heads, value_dim].
struct Head {
  Index number, token, length;  // among the heads; the sequence's first token; its tokens
  Index first_row;              // in log_sums and among the rows of dropout
  Index dim, value_dim, out_start, out_stride;
  Index window;  // a query sees so many keys, its own included
  float scale;
  const float* sink = nullptr;  // one more score of every softmax, which has no value

  // `task` counts the heads of one sequence after the other.
  Head(Index task, const Sequences& all, Index heads, Index dim, Index value_dim)
      : number(task % heads), dim(dim), value_dim(value_dim), out_stride(heads * value_dim) {
    const Index span = task / heads;
    token = all.starts ? all.starts[span] : span * all.length;
    window = length = all.starts ? all.starts[span + 1] - token : all.length;
    first_row = all.starts ? number * all.length + token : task * length;
    out_start = token * out_stride + number * value_dim;
    scale = 1.0f / std::sqrt(static_cast<float>(dim));
  }
};

// Each has a row per token. If T is bfloat16, so are the factors of every matmul.
template <class T>
struct HeadInputs {
  MatrixOf<T> queries, keys, values;
};

// The first `past` tokens have only keys and values, and no row among the queries or in `out`.
// `rounded_out` and `log_sums` may be null.
template <class T>
void forward_head(const Head& head, HeadInputs<T> inputs, Index past, float* out, Bf16* rounded_out, float* log_sums,
                  Dropout dropout);

// A row of d_keys has the gradient of a key, and then that of its value. Returns that of the sink.
template <class T>
float backward_head(const Head& head, HeadInputs<T> inputs, const T* out, const float* log_sums, const float* d_out,
                    Result d_queries, Result d_keys, Dropout dropout);

}  // namespace fleetx
