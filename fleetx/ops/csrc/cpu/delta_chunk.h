// The gated delta rule over a chunk of tokens, as matmuls. With S the state before the chunk,
// D[i, j] the decay from token j to token i, and G[i] that from S to token i:
//
//   u[i] = beta[i] (v[i] - G[i] k[i] S - sum over j < i of D[i, j] (k[i] . k[j]) u[j])
//   o[i] = G[i] q[i] S + sum over j <= i of D[i, j] (q[i] . k[j]) u[j]
//   next S = G[last] S + sum over j of D[last, j] outer(k[j], u[j])
//
// Nothing is divided by a decay, and no sums of their logarithms are subtracted from each other.
// So strong decay neither overflows nor costs precision.
#pragma once

#include "delta_tokens.h"

namespace fleetx {

// A state is a buffer with a key head's matrices, one below the other. One without data is zero.
class DeltaChunk : public DeltaTokens {
 public:
  // Follows `read`, and turns the values into u. `next` may be `state`, or have no data if it is not needed.
  void forward(const DeltaSizes& sizes, Rows state, Rows next);

  // If `is_continued`, d_state comes with the next state's gradient. It leaves with that of `state`, if any.
  void backward(const DeltaSizes& sizes, Rows state, const float* dy, Rows d_state, bool is_continued, Rows d_history,
                const DeltaGradients& d) const;

 private:
  Buffer products_;  // of `qk` with the keys
};

}  // namespace fleetx
