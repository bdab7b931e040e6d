// The device's kernels are the CPU's. A 16-bit one computes in float32, and rounds its results.
// This rests on the private C++ layout of one version of Paddle.
#include <deque>
#include <tuple>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_factory.h"
#include "simulated.h"

namespace {

using phi::CPUContext;
using phi::DataType;
using phi::DenseTensor;
using In = const DenseTensor&;
using Optional = const paddle::optional<DenseTensor>&;
using Ins = const std::vector<const DenseTensor*>&;
using Out = DenseTensor*;
using Outs = std::vector<DenseTensor*>;
using Number = const phi::Scalar&;
using Axes = const phi::IntArray&;
using Text = const std::string&;

bool is_16_bit(DataType type) { return type == DataType::FLOAT16 || type == DataType::BFLOAT16; }

template <class Work>
void with_16_bit_type(DataType type, Work work) {
  type == DataType::FLOAT16 ? work(phi::dtype::float16{}) : work(phi::dtype::bfloat16{});
}

// The float32 stand-ins of one call's arguments.
class Widened {
 public:
  explicit Widened(const CPUContext& context) : context_(context) {}

  template <class Argument>
  Argument operator()(Argument argument) {
    if constexpr (std::is_same_v<Argument, In>) {
      return *input(&argument);
    } else if constexpr (std::is_same_v<Argument, Optional>) {
      return argument ? optionals_.emplace_back(*input(argument.get_ptr())) : argument;
    } else if constexpr (std::is_same_v<Argument, Ins>) {
      auto& list = lists_.emplace_back();
      for (const DenseTensor* tensor : argument) list.push_back(input(tensor));
      return list;
    } else if constexpr (std::is_same_v<Argument, Out>) {
      return output(argument);
    } else if constexpr (std::is_same_v<Argument, Outs>) {
      for (Out& tensor : argument) tensor = output(tensor);
      return argument;
    } else if constexpr (std::is_same_v<Argument, DataType>) {
      return is_16_bit(argument) ? DataType::FLOAT32 : argument;
    } else {
      return argument;
    }
  }

  void round_outputs() {
    for (const auto& pair : outputs_) {
      const Out out = pair.first, wide = pair.second;
      if (!wide->initialized()) continue;
      out->Resize(wide->dims());
      with_16_bit_type(out->dtype(), [&](auto zero) {
        auto* values = static_cast<decltype(zero)*>(context_.Alloc(out, out->dtype()));
        const float* exact = wide->data<float>();
        for (std::int64_t i = 0, count = wide->numel(); i < count; ++i) values[i] = decltype(zero)(exact[i]);
      });
    }
  }

 private:
  Out like(const DenseTensor& tensor) {
    Out wide = &tensors_.emplace_back();
    const phi::DenseTensorMeta meta(DataType::FLOAT32, tensor.dims());
    wide->set_meta(meta);
    return wide;
  }

  const DenseTensor* input(const DenseTensor* tensor) {
    if (!is_16_bit(tensor->dtype())) return tensor;
    const Out wide = like(*tensor);
    if (!tensor->has_allocation() || !tensor->initialized()) return wide;  // only its shape counts
    with_16_bit_type(tensor->dtype(), [&](auto zero) {
      float* values = context_.Alloc<float>(wide);
      const auto* narrow = tensor->data<decltype(zero)>();
      for (std::int64_t i = 0, count = tensor->numel(); i < count; ++i) values[i] = static_cast<float>(narrow[i]);
    });
    return wide;
  }

  Out output(Out tensor) {
    if (!tensor || !is_16_bit(tensor->dtype())) return tensor;
    return outputs_.emplace_back(tensor, like(*tensor)).second;
  }

  const CPUContext& context_;
  std::deque<DenseTensor> tensors_;
  std::deque<paddle::optional<DenseTensor>> optionals_;
  std::deque<std::vector<const DenseTensor*>> lists_;
  std::vector<std::pair<Out, Out>> outputs_;
};

phi::Backend backend;

// `function` is what Python's calls reach. A static graph calls the kernel's boxed function.
phi::Kernel on_device(const phi::Kernel& kernel, void* function, DataType type) {
  phi::Kernel moved([kernel](phi::KernelContext* context) { kernel(context); }, function);
  *moved.mutable_args_def() = kernel.args_def();
  for (auto* arguments : {&moved.mutable_args_def()->input_defs(), &moved.mutable_args_def()->output_defs()}) {
    for (phi::TensorArgDef& argument : *arguments) {
      if (argument.backend == phi::Backend::CPU) argument.backend = backend;
      if (is_16_bit(type) && argument.dtype == DataType::FLOAT32) argument.dtype = type;
    }
  }
  return moved;
}

// `Line` gives each kernel a function of its own.
template <int Line, class... Arguments>
void add_16_bit(const char* name) {
  using Function = void (*)(const CPUContext&, Arguments...);
  auto& kernels = phi::KernelFactory::Instance().kernels().at(name);
  const phi::Kernel kernel = kernels.at({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32});
  const phi::KernelArgsDef& declared = kernel.args_def();
  PD_CHECK(declared.input_defs().size() + declared.attribute_defs().size() + declared.output_defs().size() ==
               sizeof...(Arguments),
           "this Paddle has other arguments for ", name);
  static const Function in_float32 = kernel.GetVariadicKernelFn<Function>();
  const Function in_16_bits = [](const CPUContext& context, Arguments... arguments) {
    Widened widened(context);
    in_float32(context, widened.operator()<Arguments>(arguments)...);
    widened.round_outputs();
  };
  for (const DataType type : {DataType::FLOAT16, DataType::BFLOAT16}) {
    kernels[{backend, phi::DataLayout::ALL_LAYOUT, type}] = on_device(kernel, reinterpret_cast<void*>(in_16_bits), type);
  }
}

}  // namespace

#define ADD(name, ...) add_16_bit<__LINE__, __VA_ARGS__>(#name)

// Call it once Paddle is loaded.
extern "C" void simulated_add_kernels() {
  simulated::copy_without_threads();
  backend = phi::TransToPhiBackend(phi::CustomPlace(simulated::kName, 0));
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    for (const auto& [key, kernel] : phi::KernelKeyMap(kernels)) {
      if (key.backend() != phi::Backend::CPU) continue;
      if (kernel.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION) continue;
      void* function = reinterpret_cast<void*>(kernel.GetVariadicKernelFn<void (*)()>());
      kernels.emplace(phi::KernelKey(backend, key.layout(), key.dtype()), on_device(kernel, function, DataType::UNDEFINED));
    }
  }
  // Paddle's CUDA build has each of these in both types.
  ADD(matmul, In, In, bool, bool, Out);
  ADD(matmul_grad, In, In, In, bool, bool, Out, Out);
  ADD(linear_v2, In, In, In, bool, Out);
  ADD(linear_v2_grad, In, In, In, In, bool, Out, Out, Out);
  ADD(add, In, In, Out);
  ADD(add_grad, In, In, In, int, Out, Out);
  ADD(subtract, In, In, Out);
  ADD(subtract_grad, In, In, In, int, Out, Out);
  ADD(multiply, In, In, Out);
  ADD(multiply_grad, In, In, In, int, Out, Out);
  ADD(scale, In, Number, Number, bool, Out);
  ADD(abs, In, Out);
  ADD(max, In, Axes, bool, Out);
  ADD(sum, In, Axes, DataType, bool, Out);
  ADD(sum_grad, In, In, Axes, bool, bool, Out);
  ADD(layer_norm, In, Optional, Optional, float, int, Out, Out, Out);
  ADD(layer_norm_grad, In, Optional, Optional, In, In, In, float, int, Out, Out, Out);
  ADD(batch_norm, In, In, In, Optional, Optional, bool, float, float, Text, bool, bool, Out, Out, Out, Out, Out, Out);
  ADD(batch_norm_grad, In, Optional, Optional, Optional, Optional, In, In, Optional, In, float, float, Text, bool, bool,
      bool, Out, Out, Out);
  ADD(gelu, In, bool, Out);
  ADD(gelu_grad, In, In, bool, Out);
  ADD(silu, In, Out);
  ADD(silu_grad, In, In, In, Out);
  ADD(sigmoid, In, Out);
  ADD(sigmoid_grad, In, In, Out);
  ADD(clip, In, Number, Number, Out);
  ADD(clip_grad, In, In, Number, Number, Out);
  ADD(softmax, In, int, Out);
  ADD(softmax_grad, In, In, int, Out);
  ADD(gather, In, In, Number, Out);
  ADD(gather_grad, In, In, In, Number, Out);
  ADD(scatter, In, In, In, bool, Out);
  ADD(triu, In, int, Out);
  ADD(tril, In, int, Out);
  ADD(concat_grad, Ins, In, Number, Outs);
  ADD(expand, In, Axes, Out);
}
