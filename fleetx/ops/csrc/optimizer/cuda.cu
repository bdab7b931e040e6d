// A block works on one chunk of one tensor. The list of tensors travels in the kernel's arguments,
// so nothing is copied to the device and nothing waits for it.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "backends.h"

namespace fleetx::optimizer::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;  // values per access
constexpr std::int64_t kChunk = 1 << 15;

template <class Item>
struct Table {
  Item items[kTensorsPerLaunch];
  unsigned first_block[kTensorsPerLaunch + 1];
  int count;
};

static_assert(sizeof(Table<Parameter>) + sizeof(Hyperparameters) + sizeof(Scalars) <= kArgumentBytes);

template <class T>
struct alignas(sizeof(T) * kWidth) Pack {
  T values[kWidth];
};

template <class T>
__device__ __forceinline__ Pack<T>& pack_at(const T* data, std::int64_t index) {
  return *reinterpret_cast<Pack<T>*>(const_cast<T*>(data) + index);
}

template <class T>
__device__ __forceinline__ bool is_aligned(const T* data) {
  return reinterpret_cast<std::uintptr_t>(data) % sizeof(Pack<T>) == 0;
}

__device__ __forceinline__ bool is_aligned(const Gradient& gradient) {
  if (gradient.replicas > 1 && gradient.size % kWidth != 0) return false;
  return gradient.format == Format::kFloat32 ? is_aligned(static_cast<const float*>(gradient.data))
                                             : is_aligned(static_cast<const std::uint16_t*>(gradient.data));
}

__device__ __forceinline__ Pack<float> read_gradients(const Gradient& gradient, std::int64_t index) {
  Pack<float> sum{};
  for (int replica = 0; replica < gradient.replicas; ++replica, index += gradient.size) {
    if (gradient.format == Format::kFloat32) {
      const Pack<float> part = pack_at(static_cast<const float*>(gradient.data), index);
      for (int i = 0; i < kWidth; ++i) sum.values[i] += part.values[i];
    } else {
      const Pack<std::uint16_t> part = pack_at(static_cast<const std::uint16_t*>(gradient.data), index);
      for (int i = 0; i < kWidth; ++i) sum.values[i] += widen(part.values[i], gradient.format);
    }
  }
  return sum;
}

template <class Item>
__device__ __forceinline__ int find_tensor(const Table<Item>& table) {
  int low = 0, high = table.count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (table.first_block[middle] <= blockIdx.x ? low : high) = middle;
  }
  return low;
}

// Covers this block's chunk with wide(index) where alignment allows, and with single(index) elsewhere.
template <class Wide, class Single>
__device__ __forceinline__ void cover_chunk(unsigned first_block, std::int64_t size, bool aligned, Wide wide,
                                            Single single) {
  const std::int64_t start = (blockIdx.x - first_block) * kChunk;
  const std::int64_t stop = start + kChunk < size ? start + kChunk : size;
  const std::int64_t wide_stop = aligned ? stop / kWidth * kWidth : start;
  for (std::int64_t i = start + threadIdx.x * kWidth; i < wide_stop; i += kThreads * kWidth) wide(i);
  for (std::int64_t i = wide_stop + threadIdx.x; i < stop; i += kThreads) single(i);
}

// A fixed tree, because atomic additions would make the norm differ from run to run.
__device__ __forceinline__ void write_block_sum(double value, double* result) {
  __shared__ double sums[kThreads];
  sums[threadIdx.x] = value;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) *result = sums[0];
}

__global__ void square_chunks(const __grid_constant__ Table<Gradient> table, double* sums) {
  const int tensor = find_tensor(table);
  const Gradient gradient = table.items[tensor];
  float total = 0.0f;
  cover_chunk(
      table.first_block[tensor], gradient.size, is_aligned(gradient),
      [&](std::int64_t index) {
        const Pack<float> pack = read_gradients(gradient, index);
        for (int i = 0; i < kWidth; ++i) total += pack.values[i] * pack.values[i];
      },
      [&](std::int64_t index) {
        const float value = read_gradient(gradient, index);
        total += value * value;
      });
  write_block_sum(total, sums + blockIdx.x);
}

__global__ void add_chunks(const double* sums, std::int64_t count, double* result) {
  double total = 0.0;
  for (std::int64_t i = threadIdx.x; i < count; i += kThreads) total += sums[i];
  write_block_sum(total, result);
}

template <int States>
__global__ void update_chunks(const __grid_constant__ Table<Parameter> table, Hyperparameters h,
                              Scalars scalars) {
  if (!is_applied(scalars)) return;
  const int tensor = find_tensor(table);
  const Parameter p = table.items[tensor];
  __shared__ Coefficients shared;
  if (threadIdx.x == 0) shared = coefficients(h, scalars, p.decays);
  __syncthreads();
  const Coefficients c = shared;
  const bool aligned = is_aligned(p.gradient) && is_aligned(p.weight) && is_aligned(p.state[0]) &&
                       is_aligned(p.state[1]) && is_aligned(p.copy);
  cover_chunk(
      table.first_block[tensor], p.gradient.size, aligned,
      [&](std::int64_t index) {
        const Pack<float> gradient = read_gradients(p.gradient, index);
        Pack<float> weight = pack_at(p.weight, index), first{}, second{};
        if (States > 0) first = pack_at(p.state[0], index);
        if (States > 1) second = pack_at(p.state[1], index);
        for (int i = 0; i < kWidth; ++i) {
          update<States>(c, gradient.values[i], weight.values[i], first.values[i], second.values[i]);
        }
        pack_at(p.weight, index) = weight;
        if (States > 0) pack_at(p.state[0], index) = first;
        if (States > 1) pack_at(p.state[1], index) = second;
        if (p.copy) {
          Pack<std::uint16_t> copy;
          for (int i = 0; i < kWidth; ++i) copy.values[i] = narrow(weight.values[i], p.copy_format);
          pack_at(p.copy, index) = copy;
        }
      },
      [&](std::int64_t index) {
        float unused = 0.0f;
        update<States>(c, read_gradient(p.gradient, index), p.weight[index],
                       States > 0 ? p.state[0][index] : unused, States > 1 ? p.state[1][index] : unused);
        if (p.copy) p.copy[index] = narrow(p.weight[index], p.copy_format);
      });
}

__global__ void count_update(Scalars scalars) {
  if (threadIdx.x == 0 && is_applied(scalars)) ++*scalars.updates;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), unsigned blocks, void* stream, Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("fleetx optimizer kernel: ") + cudaGetErrorString(status));
  }
}

std::int64_t chunk_count(const Gradient& gradient) { return (gradient.size + kChunk - 1) / kChunk; }
std::int64_t chunk_count(const Parameter& parameter) { return chunk_count(parameter.gradient); }

// Calls run(table, blocks) for each tableful of items.
template <class Item, class Run>
void for_each_table(const std::vector<Item>& items, Run run) {
  for (std::size_t next = 0; next < items.size();) {
    Table<Item> table{};
    for (; next < items.size() && table.count < kTensorsPerLaunch; ++next, ++table.count) {
      table.items[table.count] = items[next];
      table.first_block[table.count + 1] = table.first_block[table.count] + chunk_count(items[next]);
    }
    if (const unsigned blocks = table.first_block[table.count]) run(table, blocks);
  }
}

}  // namespace

std::int64_t workspace_size(const std::vector<Gradient>& gradients) {
  std::int64_t chunks = 1;  // never empty
  for (const Gradient& gradient : gradients) chunks += chunk_count(gradient);
  return chunks;
}

void sum_squares(const std::vector<Gradient>& gradients, double* result, double* workspace, void* stream) {
  std::int64_t done = 0;
  for_each_table(gradients, [&](const Table<Gradient>& table, unsigned blocks) {
    launch(square_chunks, blocks, stream, table, workspace + done);
    done += blocks;
  });
  launch(add_chunks, 1, stream, workspace, done, result);
}

void step(const std::vector<Parameter>& parameters, const Hyperparameters& h, const Scalars& scalars,
          void* stream) {
  const int states = state_count(h.rule);
  const auto kernel = states == 0 ? update_chunks<0> : states == 1 ? update_chunks<1> : update_chunks<2>;
  for_each_table(parameters, [&](const Table<Parameter>& table, unsigned blocks) {
    launch(kernel, blocks, stream, table, h, scalars);
  });
  launch(count_update, 1, stream, scalars);
}

}  // namespace fleetx::optimizer::cuda
