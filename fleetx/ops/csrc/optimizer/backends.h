// The two operations, for each kind of device. Free of Paddle.
#pragma once

#include <vector>

#include "arithmetic.h"

namespace fleetx::optimizer {

namespace cpu {

void sum_squares(const std::vector<Gradient>& gradients, double* result);
void step(const std::vector<Parameter>& parameters, const Hyperparameters& h, const Scalars& scalars);

}  // namespace cpu

// These only enqueue work on `stream`, a cudaStream_t, and throw if a launch fails.
namespace cuda {

std::int64_t workspace_size(const std::vector<Gradient>& gradients);
void sum_squares(const std::vector<Gradient>& gradients, double* result, double* workspace, void* stream);
void step(const std::vector<Parameter>& parameters, const Hyperparameters& h, const Scalars& scalars,
          void* stream);

}  // namespace cuda

}  // namespace fleetx::optimizer
