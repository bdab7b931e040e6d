// What attention does with its heads besides attending; see ops/heads.py.
#include "bfloat16.h"
#include "parallel.h"

namespace fleetx {
namespace {

FLEETX_INLINE Vec sigmoid(Vec z) { return 1.0f / (1.0f + exp(-z)); }

}  // namespace

// y[rows, picked, dim] receives these `members` of x[rows, count, dim].
FLEETX_KERNEL fleetx_pick_members(const float* x, float* y, const Index* members, Index rows, Index count, Index picked,
                                  Index dim) {
  for_each_row(rows, [&](Index row) {
    for (Index n = 0; n < picked; ++n) std::copy_n(x + (row * count + members[n]) * dim, dim, y + (row * picked + n) * dim);
  });
}

// Its backward pass. It adds to dx, which it first clears unless it is to `accumulate`.
FLEETX_KERNEL fleetx_add_members(const float* dy, float* dx, Index accumulate, const Index* members, Index rows,
                                 Index count, Index picked, Index dim) {
  for_each_row(rows, [&](Index row) {
    if (!accumulate) std::fill_n(dx + row * count * dim, count * dim, 0.0f);
    for (Index n = 0; n < picked; ++n) {
      const float* from = dy + (row * picked + n) * dim;
      float* to = dx + (row * count + members[n]) * dim;
      for_each_vector(dim, [&](Index i, auto lanes) { add_to(to + i, load(from + i, lanes), lanes); });
    }
  });
}

// y = x sigmoid(gates). The rounded copies may be null.
FLEETX_KERNEL fleetx_sigmoid_gate_forward(const float* x, const float* gates, float* y, Bf16* rounded_gates,
                                          Bf16* rounded_y, Index rows, Index width) {
  for_each_row(rows, [&](Index row) {
    const Index at = row * width;
    for_each_vector(width, [&](Index i, auto count) {
      store(y + at + i, load(x + at + i, count) * sigmoid(load(gates + at + i, count)), count);
    });
    keep_rounded(gates, rounded_gates, at, width), keep_rounded(y, rounded_y, at, width);
  });
}

FLEETX_KERNEL fleetx_sigmoid_gate_backward(const void* x, const void* gates, Index are_bfloat16, const float* dy,
                                           float* dx, float* d_gates, Index rows, Index width) {
  with_values(x, are_bfloat16, [&](auto values) {
    const auto scores = static_cast<decltype(values)>(gates);
    for_each_row(rows, [&](Index row) {
      for_each_vector(width, [&](Index i, auto count) {
        const Index at = row * width + i;
        const Vec open = sigmoid(load(scores + at, count)), passed = load(dy + at, count) * open;
        store(dx + at, passed, count);
        store(d_gates + at, passed * load(values + at, count) * (1.0f - open), count);
      });
    });
  });
}

}  // namespace fleetx
