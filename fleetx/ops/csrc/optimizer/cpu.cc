#include <numeric>

#include "../cpu/parallel.h"
#include "backends.h"

namespace fleetx::optimizer::cpu {
namespace {

constexpr Index kChunk = 1 << 14;

struct Chunk {
  std::size_t tensor;
  Index start, size;
};

void append_chunks(std::vector<Chunk>& chunks, std::size_t tensor, Index size) {
  for (Index start = 0; start < size; start += kChunk) {
    chunks.push_back({tensor, start, std::min(kChunk, size - start)});
  }
}

const float* as_float32(const Gradient& gradient, const Chunk& chunk) {
  if (gradient.format == Format::kFloat32 && gradient.replicas == 1) {
    return static_cast<const float*>(gradient.data) + chunk.start;
  }
  static thread_local Scratch scratch;
  float* values = scratch.reserve(kChunk);
  for (Index i = 0; i < chunk.size; ++i) values[i] = read_gradient(gradient, chunk.start + i);
  return values;
}

template <int States>
void update_chunk(const Parameter& parameter, const Chunk& chunk, const Coefficients c) {
  const float* gradient = as_float32(parameter.gradient, chunk);
  float* weight = parameter.weight + chunk.start;
  float* first = States > 0 ? parameter.state[0] + chunk.start : nullptr;
  float* second = States > 1 ? parameter.state[1] + chunk.start : nullptr;
  const Index size = chunk.size;
  float unused = 0.0f;
#pragma omp simd
  for (Index i = 0; i < size; ++i) {
    update<States>(c, gradient[i], weight[i], States > 0 ? first[i] : unused, States > 1 ? second[i] : unused);
  }
  if (parameter.copy) {
    for (Index i = 0; i < size; ++i) parameter.copy[chunk.start + i] = narrow(weight[i], parameter.copy_format);
  }
}

}  // namespace

void sum_squares(const std::vector<Gradient>& gradients, double* result) {
  std::vector<Chunk> chunks;
  for (std::size_t i = 0; i < gradients.size(); ++i) append_chunks(chunks, i, gradients[i].size);
  std::vector<double> sums(chunks.size());
  parallel_for(chunks.size(), [&](Index task) {
    const float* values = as_float32(gradients[chunks[task].tensor], chunks[task]);
    Vec total{};
    for_each_vector(chunks[task].size, [&](Index i, auto count) {
      const Vec value = load(values + i, count);
      total += value * value;
    });
    sums[task] = sum_lanes(total);
  });
  *result = std::accumulate(sums.begin(), sums.end(), 0.0);
}

void step(const std::vector<Parameter>& parameters, const Hyperparameters& h, const Scalars& scalars) {
  if (!is_applied(scalars)) return;
  std::vector<Chunk> chunks;
  for (std::size_t i = 0; i < parameters.size(); ++i) append_chunks(chunks, i, parameters[i].gradient.size);
  const Coefficients by_decay[] = {coefficients(h, scalars, false), coefficients(h, scalars, true)};
  constexpr decltype(&update_chunk<0>) kernels[] = {update_chunk<0>, update_chunk<1>, update_chunk<2>};
  parallel_for(chunks.size(), [&](Index task) {
    const Parameter& parameter = parameters[chunks[task].tensor];
    kernels[state_count(h.rule)](parameter, chunks[task], by_decay[parameter.decays]);
  });
  ++*scalars.updates;
}

}  // namespace fleetx::optimizer::cpu
