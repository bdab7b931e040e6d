// Just enough of CUDA to run the optimizer's kernels on CPU threads, one block at a time. This
// checks indexing, alignment and launch logic where there is no GPU. It says nothing about speed.
#pragma once

#include <pthread.h>

#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ static

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyDefault };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline thread_local dim3 threadIdx, blockIdx;
inline pthread_barrier_t block_barrier;

inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Arguments... arguments) {
  if (config->gridDim.x == 0) return cudaErrorInvalidConfiguration;
  pthread_barrier_init(&block_barrier, nullptr, config->blockDim.x);
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < config->blockDim.x; ++thread) {
    threads.emplace_back([=] {
      threadIdx = thread;
      for (blockIdx = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) {
        kernel(arguments...);
        __syncthreads();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  pthread_barrier_destroy(&block_barrier);
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaMalloc(void** data, std::size_t size) { return *data = std::malloc(size), cudaSuccess; }
inline cudaError_t cudaFree(void* data) { return std::free(data), cudaSuccess; }
inline cudaError_t cudaMemset(void* data, int byte, std::size_t size) { return std::memset(data, byte, size), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, std::size_t size, cudaMemcpyKind) {
  return std::memcpy(to, from, size), cudaSuccess;
}
