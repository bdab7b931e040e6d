// Checks the CUDA optimizer against float64 formulas, then times it. Needs no Paddle.
//
// `make gpu-kernels` builds and runs it. With --check-only it times nothing.
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>

#include "../fleetx/ops/csrc/optimizer/backends.h"

namespace {

using namespace fleetx::optimizer;

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Owns device memory for the length of one check.
class Device {
 public:
  // `shift` moves the array off the allocator's alignment.
  template <class T>
  T* zeros(std::size_t count, int shift = 0) {
    void* data = nullptr;
    require(cudaMalloc(&data, (count + shift + 1) * sizeof(T)));
    blocks_.emplace_back(data, cudaFree);
    require(cudaMemset(data, 0, (count + shift + 1) * sizeof(T)));
    return static_cast<T*>(data) + shift;
  }

  template <class T>
  T* upload(const std::vector<T>& values, int shift = 0) {
    T* data = zeros<T>(values.size(), shift);
    if (!values.empty()) require(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
    return data;
  }

 private:
  std::vector<std::shared_ptr<void>> blocks_;
};

template <class T>
std::vector<T> download(const T* data, std::size_t count) {
  std::vector<T> values(count);
  if (count) require(cudaMemcpy(values.data(), data, count * sizeof(T), cudaMemcpyDefault));
  return values;
}

// A norm and an update over a fixed list of parameters.
class Stepper {
 public:
  Stepper(Device& device, std::vector<Parameter> parameters, Hyperparameters h, double divisor)
      : parameters_(std::move(parameters)), h_(h), squares_(device.zeros<double>(1)) {
    for (const Parameter& parameter : parameters_) gradients_.push_back(parameter.gradient);
    workspace_ = device.zeros<double>(cuda::workspace_size(gradients_));
    scalars_ = {squares_, device.upload<double>({divisor}), device.zeros<std::int64_t>(1)};
  }
  void operator()() {
    cuda::sum_squares(gradients_, squares_, workspace_, nullptr);
    cuda::step(parameters_, h_, scalars_, nullptr);
  }
  std::int64_t updates() const { return download(scalars_.updates, 1)[0]; }

 private:
  std::vector<Parameter> parameters_;
  std::vector<Gradient> gradients_;
  Hyperparameters h_;
  double *squares_, *workspace_;
  Scalars scalars_;
};

// The textbook form, written apart from arithmetic.h.
double expected_weight(const Hyperparameters& h, bool decays, double weight, double gradient, int steps) {
  const double decay = decays ? h.weight_decay : 0.0;
  double mean = 0.0, variance = 0.0;
  for (int t = 1; t <= steps; ++t) {
    const double g = gradient + (h.rule == Rule::kAdam ? decay * weight : 0.0);
    if (h.rule != Rule::kAdam) weight *= 1.0 - h.learning_rate * decay;
    if (state_count(h.rule) < 2) {
      mean = (h.rule == Rule::kMomentum ? h.beta1 * mean : 0.0) + g;
      weight -= h.learning_rate * mean;
      continue;
    }
    mean = h.beta1 * mean + (1.0 - h.beta1) * g;
    variance = h.beta2 * variance + (1.0 - h.beta2) * g * g;
    weight -= h.learning_rate * mean / (1.0 - std::pow(h.beta1, t)) /
              (std::sqrt(variance / (1.0 - std::pow(h.beta2, t))) + h.epsilon);
  }
  return weight;
}

bool check(const char* name, Rule rule, Format format, int replicas, bool overflow) {
  constexpr int kSteps = 3;
  constexpr double kDivisor = 8.0;
  const Hyperparameters h{rule, 0.1, 0.9, 0.99, 1e-3, 0.2, 5.0};
  std::vector<std::int64_t> sizes{0, 1, 4, 1023, 32768, 32772, 70001, 40000};
  while (sizes.size() < cuda::kTensorsPerLaunch + 4) sizes.push_back(sizes.size() - 6);

  Device device;
  std::mt19937 engine(1);
  std::normal_distribution<float> normal;
  std::vector<Parameter> parameters;
  std::vector<std::vector<float>> initial;
  std::vector<std::vector<double>> summed;
  double squares = 0.0;
  for (const std::int64_t size : sizes) {
    std::vector<float> weight(size), gradient(size * replicas);
    std::vector<std::uint16_t> short_gradient(gradient.size());
    std::vector<double> sum(size);
    for (float& value : weight) value = normal(engine);
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      gradient[i] = overflow && size == 70001 && i == 70000 ? INFINITY : normal(engine);
      if (format != Format::kFloat32) gradient[i] = widen(short_gradient[i] = narrow(gradient[i], format), format);
      sum[i % size] += gradient[i] / kDivisor;
    }
    for (const double value : sum) squares += value * value;

    const int shift = size == 40000;
    Parameter parameter{};
    parameter.gradient = {device.upload(gradient, shift), size, replicas, format};
    parameter.weight = device.upload(weight, shift);
    for (int i = 0; i < state_count(rule); ++i) parameter.state[i] = device.zeros<float>(size);
    if (format != Format::kFloat32) {
      parameter.gradient.data = device.upload(short_gradient, shift);
      parameter.copy = device.zeros<std::uint16_t>(size);
      parameter.copy_format = format;
    }
    parameter.decays = parameters.size() % 2 == 0;
    parameters.push_back(parameter);
    initial.push_back(weight);
    summed.push_back(sum);
  }

  Stepper step(device, parameters, h, kDivisor);
  for (int i = 0; i < kSteps; ++i) step();

  const int applied = overflow ? 0 : kSteps;
  const double clip = std::min(1.0, h.clip_norm / std::sqrt(squares));
  double worst = 0.0;
  bool passed = step.updates() == applied;
  for (std::size_t t = 0; t < sizes.size(); ++t) {
    const Parameter& parameter = parameters[t];
    const auto weight = download(parameter.weight, sizes[t]);
    const auto copy = download(parameter.copy, parameter.copy && applied ? sizes[t] : 0);
    for (std::size_t i = 0; i < weight.size(); ++i) {
      const double error =
          std::abs(weight[i] - expected_weight(h, parameter.decays, initial[t][i], summed[t][i] * clip, applied));
      passed = passed && error < 5e-6 && (copy.empty() || copy[i] == narrow(weight[i], format));
      worst = std::max(worst, error);
    }
  }
  std::printf("%-4s %-36s largest error %.1e\n", passed ? "ok" : "FAIL", name, worst);
  return passed;
}

template <class Work>
double median_seconds(Work work) {
  std::vector<double> seconds;
  for (int round = 0; round < 11; ++round) {
    require(cudaDeviceSynchronize());
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < 10; ++i) work();
    require(cudaDeviceSynchronize());
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / 10);
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

// Times the clip norm and AdamW over the tensors of GPT-2 small, beside a plain copy.
void time_adamw() {
  constexpr std::int64_t kWidth = 768;
  std::vector<std::int64_t> rows{50304, 1024, 1, 1};
  for (int layer = 0; layer < 12; ++layer) {
    rows.insert(rows.end(), {1, 1, 3 * kWidth, 3, kWidth, 1, 1, 1, 4 * kWidth, 4, 4 * kWidth, 1});
  }
  Device device;
  std::vector<Parameter> parameters;
  std::int64_t total = 0;
  for (const std::int64_t count : rows) {
    const std::int64_t size = count * kWidth;
    Parameter parameter{};
    parameter.gradient = {device.upload(std::vector<float>(size, 0.01f)), size, 1, Format::kFloat32};
    parameter.weight = device.zeros<float>(size);
    for (float*& state : parameter.state) state = device.zeros<float>(size);
    parameters.push_back(parameter);
    total += size;
  }
  const double step = median_seconds(Stepper(device, parameters, {Rule::kAdamW, 1e-4, 0.9, 0.95, 1e-8, 0.1, 1.0}, 1.0));
  float *from = device.zeros<float>(total), *to = device.zeros<float>(total);
  const double copy = median_seconds([&] { require(cudaMemcpy(to, from, total * sizeof(float), cudaMemcpyDefault)); });
  // Per value, the norm reads 4 bytes and the update reads 16 and writes 12. A copy moves 8.
  const double step_rate = 32e-9 * total / step, copy_rate = 8e-9 * total / copy;
  std::printf("AdamW with clipping, %.0fM values: %.3f ms, %.0f GB/s, %.0f%% of a copy's %.0f GB/s\n", total / 1e6,
              step * 1e3, step_rate, 100 * step_rate / copy_rate, copy_rate);
}

}  // namespace

int main(int argc, char** argv) try {
  bool passed = check("AdamW, float32", Rule::kAdamW, Format::kFloat32, 1, false);
  passed &= check("AdamW, bfloat16, 3 replicas", Rule::kAdamW, Format::kBFloat16, 3, false);
  passed &= check("Adam, float16", Rule::kAdam, Format::kFloat16, 1, false);
  passed &= check("SGD, float32, 2 replicas", Rule::kSgd, Format::kFloat32, 2, false);
  passed &= check("SGD with momentum, float16", Rule::kMomentum, Format::kFloat16, 1, false);
  passed &= check("AdamW skips an overflow", Rule::kAdamW, Format::kFloat16, 1, true);
  if (passed && !(argc > 1 && std::string(argv[1]) == "--check-only")) time_adamw();
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
