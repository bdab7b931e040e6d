// A frozen linear layer with LoRA's update, in one call for each direction. Its thin matmuls are
// so short that the Python between separate calls would take a large part of their time.
#include "parallel.h"
#include "product.h"

namespace fleetx {

FLEETX_KERNEL fleetx_scale(const float*, double, float*, Index, Index);

namespace {

thread_local Scratch scratch;

}  // namespace

// y = x weight + bias + narrow b, where narrow = factor x a. That is kept unless it is null.
FLEETX_KERNEL fleetx_lora_forward(const void* x, Index x_is_bfloat16, const void* weight, Index weight_type,
                                  const float* bias, const float* a, const float* b, float* narrow, float* y,
                                  double factor, Index rounds, Index rows, Index inputs, Index outputs, Index rank) {
  const Product multiply{rounds != 0};
  if (!narrow) narrow = scratch.reserve(rows * rank);
  multiply({x, x_is_bfloat16}, {a}, narrow, false, rows, rank, inputs);
  fleetx_scale(narrow, factor, narrow, false, rows * rank);
  multiply({x, x_is_bfloat16}, {weight, weight_type}, y, false, rows, outputs, inputs, bias);
  multiply({narrow}, {b}, y, true, rows, outputs, rank);
}

// A gradient that is null is not computed.
FLEETX_KERNEL fleetx_lora_backward(const void* x, Index x_is_bfloat16, const void* weight, Index weight_type,
                                   const float* a, const float* b, const float* narrow, const float* dy, float* dx,
                                   float* d_a, Index adds_a, float* d_b, Index adds_b, double factor, Index rounds,
                                   Index rows, Index inputs, Index outputs, Index rank) {
  const Product multiply{rounds != 0};
  float* d_narrow = scratch.reserve(rows * rank);
  multiply({dy}, Factor{b}.transposed(), d_narrow, false, rows, rank, outputs);
  fleetx_scale(d_narrow, factor, d_narrow, false, rows * rank);
  if (d_b) multiply(Factor{narrow}.transposed(), {dy}, d_b, adds_b, rank, outputs, rows);
  if (dx) {
    multiply({dy}, Factor{weight, weight_type}.transposed(), dx, false, rows, inputs, outputs);
    multiply({d_narrow}, Factor{a}.transposed(), dx, true, rows, inputs, rank);
  }
  if (d_a) multiply(Factor{x, x_is_bfloat16}.transposed(), {d_narrow}, d_a, adds_a, inputs, rank, rows);
}

}  // namespace fleetx
