// A frozen linear layer with LoRA's update, in one call for each direction. Its thin matmuls are
// so short that the Python between separate calls would take a large part of their time.
#include "parallel.h"

namespace fleetx {

FLEETX_KERNEL fleetx_matmul(const float*, Index, const float*, Index, const float*, float*, Index, Index, Index, Index);
FLEETX_KERNEL fleetx_matmul_bfloat16(const void*, Index, const void*, Index, const float*, float*, Index, Index, Index,
                                     Index, Index, Index);
FLEETX_KERNEL fleetx_scale(const float*, double, float*, Index, Index);

namespace {

struct Stored {
  const void* data;
  Index is_bfloat16 = false, is_transposed = false;

  Stored transposed() const { return {data, is_bfloat16, true}; }
};

struct Product {
  bool rounds;  // even factors that are both float32

  void operator()(Stored a, Stored b, float* c, Index add, Index rows, Index cols, Index depth,
                  const float* bias = nullptr) const {
    if (rounds || a.is_bfloat16 || b.is_bfloat16) {
      return fleetx_matmul_bfloat16(a.data, a.is_transposed, b.data, b.is_transposed, bias, c, add, rows, cols, depth,
                                    a.is_bfloat16, b.is_bfloat16);
    }
    const float *left = static_cast<const float*>(a.data), *right = static_cast<const float*>(b.data);
    fleetx_matmul(left, a.is_transposed, right, b.is_transposed, bias, c, add, rows, cols, depth);
  }
};

thread_local Scratch scratch;

}  // namespace

// y = x weight + bias + narrow b, where narrow = factor x a. That is kept unless it is null.
FLEETX_KERNEL fleetx_lora_forward(const void* x, Index x_is_bfloat16, const void* weight, Index weight_is_bfloat16,
                                  const float* bias, const float* a, const float* b, float* narrow, float* y,
                                  double factor, Index rounds, Index rows, Index inputs, Index outputs, Index rank) {
  const Product multiply{rounds != 0};
  if (!narrow) narrow = scratch.reserve(rows * rank);
  multiply({x, x_is_bfloat16}, {a}, narrow, false, rows, rank, inputs);
  fleetx_scale(narrow, factor, narrow, false, rows * rank);
  multiply({x, x_is_bfloat16}, {weight, weight_is_bfloat16}, y, false, rows, outputs, inputs, bias);
  multiply({narrow}, {b}, y, true, rows, outputs, rank);
}

// A gradient that is null is not computed.
FLEETX_KERNEL fleetx_lora_backward(const void* x, Index x_is_bfloat16, const void* weight, Index weight_is_bfloat16,
                                   const float* a, const float* b, const float* narrow, const float* dy, float* dx,
                                   float* d_a, Index adds_a, float* d_b, Index adds_b, double factor, Index rounds,
                                   Index rows, Index inputs, Index outputs, Index rank) {
  const Product multiply{rounds != 0};
  float* d_narrow = scratch.reserve(rows * rank);
  multiply({dy}, Stored{b}.transposed(), d_narrow, false, rows, rank, outputs);
  fleetx_scale(d_narrow, factor, d_narrow, false, rows * rank);
  if (d_b) multiply(Stored{narrow}.transposed(), {dy}, d_b, adds_b, rank, outputs, rows);
  if (dx) {
    multiply({dy}, Stored{weight, weight_is_bfloat16}.transposed(), dx, false, rows, inputs, outputs);
    multiply({d_narrow}, Stored{a}.transposed(), dx, true, rows, inputs, rank);
  }
  if (d_a) multiply(Stored{x, x_is_bfloat16}.transposed(), {d_narrow}, d_a, adds_a, inputs, rank, rows);
}

}  // namespace fleetx
