// Rounds blocks of 32 weights to int4, with the bits of the reference in quantized.py. It is a
// library of its own, since `convert` runs without Paddle, which the kernels are linked with.
#include <cstdint>

namespace {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kBlock = 32;
constexpr float kTargets[] = {-8, -8.9f, -8.6f, -8.3f, -7.7f, -7.4f, -7, 7, 7.4f};

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));

inline Vec magnitude(Vec v) { return (Vec)((Ints)v & 0x7FFFFFFF); }

// Unlike constants, bounds in variables let GCC use the instructions for minimum and maximum.
struct Levels {
  volatile float bounds[2] = {-8, 7};
  const Vec lowest = Vec{} + bounds[0], highest = Vec{} + bounds[1];

  Vec nearest(Vec steps) const {
    constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23
    steps = steps > lowest ? steps : lowest;
    steps = steps < highest ? steps : highest;
    return (steps + kRounder) - kRounder;
  }
};

// Each lane has a block of its own, so its sums have the same order with any number of lanes.
Vec least_error_scales(const Vec (&values)[kBlock]) {
  Vec tops = values[0], zeros{};
  for (const Vec v : values) tops = magnitude(v) > magnitude(tops) ? v : tops, zeros += v * 0.0f;
  Vec shares[kBlock], importance[kBlock];
  for (int k = 0; k < kBlock; ++k) {
    shares[k] = values[k] / (tops == 0 ? Vec{} + 1 : tops);
    importance[k] = shares[k] * shares[k];
  }
  const Levels levels;
  Vec best_fits{}, best_steps{};
  for (const float target : kTargets) {
    Vec products{}, squares{};
    for (int k = 0; k < kBlock; ++k) {
      const Vec level = levels.nearest(shares[k] * target), weighted = importance[k] * level;
      products += weighted * shares[k], squares += weighted * level;
    }
    const Vec steps = products / squares, fits = steps * products;
    best_steps = fits > best_fits ? steps : best_steps;
    best_fits = fits > best_fits ? fits : best_fits;
  }
  return zeros == 0 ? best_steps * tops : Vec{} + __builtin_nanf("");
}

}  // namespace

extern "C" void fleetx_int4_scales(const float* values, float* scales, Index blocks) {
  for (Index first = 0; first < blocks; first += kLanes) {
    const int count = blocks - first < kLanes ? blocks - first : kLanes;
    Vec turned[kBlock];
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* block = values + (first + (lane < count ? lane : 0)) * kBlock;
      for (int k = 0; k < kBlock; ++k) turned[k][lane] = block[k];
    }
    const Vec found = least_error_scales(turned);
    for (int lane = 0; lane < count; ++lane) scales[first + lane] = found[lane];
  }
}

// A byte holds the codes of input k and, above it, of input k + 16.
extern "C" void fleetx_int4_codes(const float* values, const float* scales, std::uint8_t* codes, Index blocks) {
  const Levels levels;
  for (Index block = 0; block < blocks; ++block, values += kBlock, codes += kBlock / 2) {
    const float scale = scales[block];
    const auto codes_from = [&](int k) {
      const Vec steps = __builtin_fabsf(scale) > 0 ? *reinterpret_cast<const UnalignedVec*>(values + k) / scale : Vec{};
      return __builtin_convertvector(levels.nearest(steps), Ints) + 8;
    };
    Ints pairs[kBlock / 2 / kLanes];
    for (int k = 0; k < kBlock / 2; k += kLanes) pairs[k / kLanes] = codes_from(k) | codes_from(k + kBlock / 2) << 4;
    for (int k = 0; k < kBlock / 2; ++k) codes[k] = pairs[k / kLanes][k % kLanes];
  }
}
