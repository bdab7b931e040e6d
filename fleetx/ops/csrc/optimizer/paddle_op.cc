// Registers the optimizer with Paddle. With PADDLE_WITH_CUDA defined it also serves GPU tensors.
#include "backends.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

namespace fleetx::optimizer {
namespace {

using paddle::DataType;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;

void* address(const Tensor& tensor, const Tensor& beside) {
  PD_CHECK(tensor.place() == beside.place(), "the optimizer's tensors must be on one device");
  PD_CHECK(tensor.is_contiguous(), "the optimizer's tensors must be contiguous");
  return tensor.numel() == 0 ? nullptr : const_cast<void*>(tensor.data());
}

template <class T>
T* typed(const Tensor& tensor, DataType dtype, std::int64_t size, const Tensor& beside) {
  PD_CHECK(tensor.dtype() == dtype, "the optimizer expected ", dtype, " and got ", tensor.dtype());
  PD_CHECK(tensor.numel() == size, "the optimizer expected ", size, " values and got ", tensor.numel());
  return static_cast<T*>(address(tensor, beside));
}

Format format_of(const Tensor& tensor) {
  if (tensor.dtype() == DataType::FLOAT16) return Format::kFloat16;
  if (tensor.dtype() == DataType::BFLOAT16) return Format::kBFloat16;
  PD_CHECK(tensor.dtype() == DataType::FLOAT32, "the optimizer cannot use ", tensor.dtype());
  return Format::kFloat32;
}

std::vector<Gradient> describe(const Tensors& gradients, int replicas) {
  PD_CHECK(!gradients.empty(), "the optimizer needs at least one gradient");
  std::vector<Gradient> described;
  for (const Tensor& gradient : gradients) {
    PD_CHECK(replicas > 0 && gradient.numel() % replicas == 0, "a gradient does not hold ", replicas, " replicas");
    described.push_back(
        {address(gradient, gradients[0]), gradient.numel() / replicas, replicas, format_of(gradient)});
  }
  return described;
}

Tensors sum_squares(const Tensors& gradients, int replicas) {
  const std::vector<Gradient> described = describe(gradients, replicas);
  Tensor result = paddle::experimental::empty({1}, DataType::FLOAT64, gradients[0].place());
#ifdef PADDLE_WITH_CUDA
  if (result.is_gpu()) {
    Tensor workspace =
        paddle::experimental::empty({cuda::workspace_size(described)}, DataType::FLOAT64, result.place());
    cuda::sum_squares(described, result.data<double>(), workspace.data<double>(), result.stream());
    return {result};
  }
#endif
  PD_CHECK(result.is_cpu(), "the optimizer was not built for this device");
  cpu::sum_squares(described, result.data<double>());
  return {result};
}

// `states` holds each weight's state in turn, and `copies` a tensor for each weight marked in `copied`.
void step(Tensors& weights, paddle::optional<Tensors>& states, paddle::optional<Tensors>& copies,
          Tensor& updates, const Tensors& gradients, const Tensor& squares, const Tensor& divisor,
          const std::vector<int>& decays, const std::vector<int>& copied, int replicas, int rule,
          double learning_rate, double beta1, double beta2, double epsilon, double weight_decay,
          double clip_norm) {
  const Hyperparameters h{static_cast<Rule>(rule), learning_rate, beta1, beta2, epsilon, weight_decay, clip_norm};
  const std::size_t count = weights.size(), per_weight = state_count(h.rule);
  PD_CHECK(gradients.size() == count && decays.size() == count && copied.size() == count &&
               (states ? states->size() : 0) == count * per_weight,
           "the optimizer's lists differ in length");
  const std::vector<Gradient> described = describe(gradients, replicas);
  const Tensor& beside = gradients[0];

  std::vector<Parameter> parameters(count);
  for (std::size_t i = 0, next_copy = 0; i < count; ++i) {
    Parameter& parameter = parameters[i];
    const std::int64_t size = described[i].size;
    parameter.gradient = described[i];
    parameter.weight = typed<float>(weights[i], DataType::FLOAT32, size, beside);
    parameter.decays = decays[i];
    for (std::size_t j = 0; j < per_weight; ++j) {
      parameter.state[j] = typed<float>((*states)[i * per_weight + j], DataType::FLOAT32, size, beside);
    }
    if (copied[i]) {
      PD_CHECK(copies && next_copy < copies->size(), "a weight's 16-bit copy is missing");
      const Tensor& copy = (*copies)[next_copy++];
      parameter.copy_format = format_of(copy);
      PD_CHECK(parameter.copy_format != Format::kFloat32, "a weight's copy must have 16 bits");
      parameter.copy = typed<std::uint16_t>(copy, copy.dtype(), size, beside);
    }
  }
  const Scalars scalars{typed<double>(squares, DataType::FLOAT64, 1, beside),
                        typed<double>(divisor, DataType::FLOAT64, 1, beside),
                        typed<std::int64_t>(updates, DataType::INT64, 1, beside)};
#ifdef PADDLE_WITH_CUDA
  if (beside.is_gpu()) return cuda::step(parameters, h, scalars, beside.stream());
#endif
  PD_CHECK(beside.is_cpu(), "the optimizer was not built for this device");
  cpu::step(parameters, h, scalars);
}

std::string optional_list(const std::string& name) { return paddle::Optional(paddle::Vec(name)); }

}  // namespace
}  // namespace fleetx::optimizer

using fleetx::optimizer::optional_list;

PD_BUILD_OP(fleetx_sum_squares)
    .Inputs({paddle::Vec("Gradients")})
    .Attrs({"replicas: int"})
    .Outputs({"Result"})
    .SetKernelFn(PD_KERNEL(fleetx::optimizer::sum_squares));

PD_BUILD_OP(fleetx_optimizer_step)
    .Inputs({paddle::Vec("Weights"), optional_list("States"), optional_list("Copies"), "Updates",
             paddle::Vec("Gradients"), "SumSquares", "Divisor"})
    .Attrs({"decays: std::vector<int>", "copied: std::vector<int>", "replicas: int", "rule: int",
            "learning_rate: double", "beta1: double", "beta2: double", "epsilon: double",
            "weight_decay: double", "clip_norm: double"})
    .Outputs({paddle::Vec("WeightsOut"), optional_list("StatesOut"), optional_list("CopiesOut"), "UpdatesOut"})
    .SetInplaceMap({{paddle::Vec("Weights"), paddle::Vec("WeightsOut")},
                    {optional_list("States"), optional_list("StatesOut")},
                    {optional_list("Copies"), optional_list("CopiesOut")},
                    {"Updates", "UpdatesOut"}})
    .SetKernelFn(PD_KERNEL(fleetx::optimizer::step));
