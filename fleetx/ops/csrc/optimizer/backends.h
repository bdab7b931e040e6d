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

// A step takes four launches for as many tensors as a kernel's arguments can list.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
constexpr int kArgumentBytes = 32764, kTensorsPerLaunch = 448;
#else
constexpr int kArgumentBytes = 4096, kTensorsPerLaunch = 56;
#endif

std::int64_t workspace_size(const std::vector<Gradient>& gradients);
void sum_squares(const std::vector<Gradient>& gradients, double* result, double* workspace, void* stream);
void step(const std::vector<Parameter>& parameters, const Hyperparameters& h, const Scalars& scalars,
          void* stream);

}  // namespace cuda

}  // namespace fleetx::optimizer
