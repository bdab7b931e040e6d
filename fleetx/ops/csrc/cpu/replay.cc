// Runs the kernel calls that ops/runtime/native.py has listed.
#include "simd.h"

namespace fleetx {
namespace {

// `_ROW` of ops/runtime/native.py. Pointers count as integers.
struct Call {
  void (*kernel)();
  Index integers[20];
  double reals[4];
};

// Linux on x86-64 and on AArch64 passes integers and reals in separate sequences, and the caller
// owns the stack. So this one signature reaches any kernel, which ignores the surplus.
template <std::size_t... I>
void run(const Call& call, std::index_sequence<I...>) {
  using Kernel = void (*)(decltype(Index{I})..., double, double, double, double);
  const double* reals = call.reals;
  reinterpret_cast<Kernel>(call.kernel)(call.integers[I]..., reals[0], reals[1], reals[2], reals[3]);
}

}  // namespace

FLEETX_KERNEL fleetx_run_calls(const void* calls, Index count) {
  for (Index i = 0; i < count; ++i) run(static_cast<const Call*>(calls)[i], std::make_index_sequence<20>{});
}

}  // namespace fleetx
