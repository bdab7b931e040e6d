// One vector type, as wide as the target allows. GCC and Clang lower it to AVX-512, AVX2 or NEON.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
#endif

#define FLEETX_INLINE inline __attribute__((always_inline))
#define FLEETX_KERNEL extern "C" __attribute__((visibility("default"))) void

namespace fleetx {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }
constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }

constexpr Index kLineFloats = 16;

// Asks for a cache line in L2. The address need not be valid.
FLEETX_INLINE void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

FLEETX_INLINE Vec splat(float x) { return x - Vec{}; }

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define FLEETX_AVX2_MASKS  // by built-ins, since <immintrin.h> would slow the build
typedef int Mask __attribute__((vector_size(4 * kLanes)));
FLEETX_INLINE Mask mask_of(int count) { return Mask{0, 1, 2, 3, 4, 5, 6, 7} < count; }
#endif

// Lanes from `count` on read as zero, and are not written. Sanitizers cannot see masked moves.
FLEETX_INLINE Vec load(const float* from, int count = kLanes) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if (!__builtin_constant_p(count)) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(FLEETX_AVX2_MASKS)
  if (count != kLanes) return __builtin_ia32_maskloadps256(reinterpret_cast<const Vec*>(from), mask_of(count));
#endif
  Vec v{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

FLEETX_INLINE void store(float* to, Vec v, int count = kLanes) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if (!__builtin_constant_p(count)) return _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#elif defined(FLEETX_AVX2_MASKS)
  if (count != kLanes) return __builtin_ia32_maskstoreps256(reinterpret_cast<Vec*>(to), mask_of(count), v);
#endif
  // Unlike memcpy, a store of floats does not make the compiler reload every pointer and size.
  typedef Vec Unaligned __attribute__((aligned(4)));
  if (count == kLanes) {
    *reinterpret_cast<Unaligned*>(to) = v;
  } else {
    std::memcpy(to, &v, count * sizeof(float));
  }
}

// Calls body(start, count) over [0, n). Only the last call can have count < kLanes.
template <class Body>
FLEETX_INLINE void for_each_vector(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, std::integral_constant<int, kLanes>{});
  if (i < n) body(i, static_cast<int>(n - i));
}

template <int... Lane>
FLEETX_INLINE Bits lane_numbers(std::integer_sequence<int, Lane...>) {
  return Bits{Lane...};
}

FLEETX_INLINE Bits lane_numbers() { return lane_numbers(Lanes{}); }

// Keeps the first `count` lanes of v and sets the others to `rest`.
FLEETX_INLINE Vec first_lanes(Vec v, int count, float rest = 0.0f) {
  if (count == kLanes) return v;
  return lane_numbers() < static_cast<std::uint32_t>(count) ? v : splat(rest);
}

// The lanes of b count from kLanes on.
template <int... Lane>
FLEETX_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Bits{Lane...});
#endif
}

// Interleaves kLanes / 2 lanes of a and of b, from lane `First` on.
template <int First, int... Lane>
FLEETX_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return shuffle<(First + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
}

template <int First, int... Lane>
FLEETX_INLINE Vec every_other(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return shuffle<(First + 2 * Lane)...>(a, b);
}

FLEETX_INLINE Vec interleave_low(Vec a, Vec b) { return interleave<0>(a, b, Lanes{}); }
FLEETX_INLINE Vec interleave_high(Vec a, Vec b) { return interleave<kLanes / 2>(a, b, Lanes{}); }

// Reads `runs` runs of `length` values, and fills the rest with zeros.
template <class Runs, class Length>
FLEETX_INLINE void load_square(Vec (&square)[kLanes], const float* from, Index stride, Runs runs, Length length) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = i < runs ? load(from + i * stride, length) : Vec{};
}

FLEETX_INLINE void transpose(Vec (&rows)[kLanes]) {
#if defined(__AVX__) && !defined(__AVX512F__)
  // AVX interleaves within the halves of a vector. Only the last round crosses them.
  Vec pairs[kLanes], fours[kLanes];
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = shuffle<0, 8, 1, 9, 4, 12, 5, 13>(rows[i], rows[i + 1]);
    pairs[i + 1] = shuffle<2, 10, 3, 11, 6, 14, 7, 15>(rows[i], rows[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    fours[i] = shuffle<0, 1, 8, 9, 4, 5, 12, 13>(pairs[from], pairs[from + 2]);
    fours[i + 1] = shuffle<2, 3, 10, 11, 6, 7, 14, 15>(pairs[from], pairs[from + 2]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kLanes / 2; ++i) {
    rows[i] = shuffle<0, 1, 2, 3, 8, 9, 10, 11>(fours[i], fours[i + 4]);
    rows[i + 4] = shuffle<4, 5, 6, 7, 12, 13, 14, 15>(fours[i], fours[i + 4]);
  }
#else
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave_low(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = interleave_high(rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#endif
}

FLEETX_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Combines the two halves of the lanes, then the halves of the result, and so on.
template <int Half = kLanes / 2, class Combine, int... Lane>
FLEETX_INLINE float fold_lanes(Vec v, Combine combine, std::integer_sequence<int, Lane...> lanes) {
  v = combine(v, shuffle<(Lane ^ Half)...>(v, v));
  if constexpr (Half > 1) return fold_lanes<Half / 2>(v, combine, lanes);
  return v[0];
}

FLEETX_INLINE float sum_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return a + b; }, Lanes{});
}

// Lane i of the result is sum_lanes(rows[i]). It overwrites the rows.
FLEETX_INLINE Vec sum_lanes_of_each(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      rows[i] = interleave_low(rows[i], rows[i + half]) + interleave_high(rows[i], rows[i + half]);
    }
  }
  return rows[0];
}

FLEETX_INLINE float max_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return larger(a, b); }, Lanes{});
}

// e^x within 3e-7 relative. It is 0 below -87, stops growing at 87, and keeps NaN.
FLEETX_INLINE Vec exp(Vec x) {
  constexpr float kLimit = 87.0f;
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const Vec clamped = x > kLimit ? splat(kLimit) : x;
  const Vec shifted = clamped * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = clamped - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  const Vec two_to_n = (Vec)(((Bits)shifted + 127u) << 23);
  return x < -kLimit ? Vec{} : series * two_to_n;
}

inline float dot(const float* a, const float* b, Index n) {
  Vec total{};
  for_each_vector(n, [&](Index i, auto count) { total += load(a + i, count) * load(b + i, count); });
  return sum_lanes(total);
}

// The largest of x[0, n).
inline float row_max(const float* x, Index n) {
  Vec top = splat(-__builtin_inff());
  for_each_vector(n, [&](Index i, auto count) {
    top = larger(top, first_lanes(load(x + i, count), count, -__builtin_inff()));
  });
  return max_lanes(top);
}

// Replaces x[0, n) by exp(scale * (x - top)) and returns the sum.
inline float exponentiate_row(float* x, Index n, float top, float scale = 1.0f) {
  Vec total{};
  for_each_vector(n, [&](Index i, auto count) {
    const Vec e = first_lanes(exp((load(x + i, count) - top) * scale), count);
    store(x + i, e, count);
    total += e;
  });
  return sum_lanes(total);
}

}  // namespace fleetx
