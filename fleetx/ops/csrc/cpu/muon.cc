// Muon's Newton-Schulz iteration. ops/optimizer.py has its formula.
#include <cmath>

#include "parallel.h"

namespace fleetx {

FLEETX_KERNEL fleetx_matmul(const float*, Index, const float*, Index, const float*, float*, Index, Index, Index, Index);
FLEETX_KERNEL fleetx_scale(const float*, double, float*, Index, Index);

namespace {

constexpr int kSteps = 5;
constexpr double kA = 3.4445, kB = -4.7750, kC = 2.0315;
constexpr Index kSmall = 1 << 18;  // values; one thread takes such a matrix whole

void orthogonalize(float* matrix, Index rows, Index cols, double epsilon, double gain) {
  static thread_local Scratch scratch;
  const bool is_tall = rows > cols;
  const Index side = std::min(rows, cols), other = std::max(rows, cols), size = rows * cols;
  const Index square = round_up(side * side, kLineFloats);
  float *gram = scratch.reserve(2 * square + size), *factor = gram + square, *x = factor + square, *next = matrix;

  double squares = 0;
  for (Index row = 0; row < rows; ++row) {
    Vec sums{};
    for_each_vector(cols, [&](Index i, auto count) {
      const Vec value = load(matrix + row * cols + i, count);
      sums += value * value;
    });
    squares += sum_lanes(sums);
  }
  fleetx_scale(matrix, 1 / std::max(std::sqrt(squares), epsilon), x, false, size);
  static_assert(kSteps % 2 == 1, "the last step must write to `matrix`");
  for (int step = 0; step < kSteps; ++step, std::swap(x, next)) {
    const double last = step + 1 == kSteps ? gain : 1;
    fleetx_matmul(x, is_tall, x, !is_tall, nullptr, gram, false, side, side, other);
    fleetx_matmul(gram, false, gram, false, nullptr, factor, false, side, side, side);
    const float b = last * kB, c = last * kC;
    for_each_row(side, [&](Index row) {
      for_each_vector(side, [&](Index i, auto count) {
        const Index at = row * side + i;
        store(factor + at, b * load(gram + at, count) + c * load(factor + at, count), count);
      });
      factor[row * side + row] += last * kA;
    });
    fleetx_matmul(is_tall ? x : factor, false, is_tall ? factor : x, false, nullptr, next, false, rows, cols, side);
  }
}

}  // namespace

// In place, for each of matrices[count, rows, cols]. The results are multiplied by `gain`.
FLEETX_KERNEL fleetx_orthogonalize(float* matrices, double epsilon, double gain, Index count, Index rows, Index cols) {
  const auto run = [&](Index number) { orthogonalize(matrices + number * rows * cols, rows, cols, epsilon, gain); };
  if (rows * cols <= kSmall && count >= thread_count) return parallel_for(count, run);
  for (Index number = 0; number < count; ++number) run(number);
}

}  // namespace fleetx
