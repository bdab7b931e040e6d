// Integer dot products: each 32-bit lane multiplies four weights with four inputs from -127 to 127.
#pragma once

#include "simd.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace fleetx {

typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::int16_t Shorts __attribute__((vector_size(4 * kLanes)));

// In each 16-bit half of a lane, the sum of two products.
FLEETX_INLINE Shorts dots_of_pairs(Ints weights, Ints inputs) {
  typedef std::uint16_t Unsigned __attribute__((vector_size(4 * kLanes)));
  const auto low = [](Ints bytes) { return (Shorts)((Unsigned)bytes << 8) >> 8; };
  return low(weights) * low(inputs) + ((Shorts)weights >> 8) * ((Shorts)inputs >> 8);
}

FLEETX_INLINE Ints sum_halves(Shorts halves) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)halves, _mm512_set1_epi16(1));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Ints)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1));
#else
  return ((Ints)((Bits)halves << 16) >> 16) + ((Ints)halves >> 16);
#endif
}

// VNNI takes one unsigned factor, so it stores weights with this added. The caller takes it out again.
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
constexpr int kWeightOffset = 128;
#else
constexpr int kWeightOffset = 0;
#endif

FLEETX_INLINE Ints add_dots(Ints sums, Ints weights, Ints inputs) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
#elif defined(__AVX512BW__)
  // Moving the weights' signs to the inputs keeps the 16-bit sums of pairs from saturating.
  const __m512i w = (__m512i)weights, x = (__m512i)inputs;
  const __m512i signed_x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
  return sums + sum_halves((Shorts)_mm512_maddubs_epi16(_mm512_abs_epi8(w), signed_x));
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i w = (__m256i)weights, signed_x = _mm256_sign_epi8((__m256i)inputs, w);
  return sums + sum_halves((Shorts)_mm256_maddubs_epi16(_mm256_abs_epi8(w), signed_x));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#else
  return sums + sum_halves(dots_of_pairs(weights, inputs));
#endif
}

#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasDots = true;
#else
constexpr bool kHasDots = kWeightOffset != 0;
#endif

// The same for weights from 0 to 15, at most eight times in a row. Without an instruction for whole
// dot products, their sums can then stay in the halves of a lane: 16 x 15 x 127 < 2^15.
FLEETX_INLINE Ints add_small_dots(Ints partial, Ints codes, Ints inputs) {
#if defined(__AVX512BW__)
  const Shorts pairs = (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  const Shorts pairs = (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#else
  const Shorts pairs = dots_of_pairs(codes, inputs);
#endif
  partial = kHasDots ? add_dots(partial, codes, inputs) : (Ints)((Shorts)partial + pairs);
  // Without these, GCC reorders the sums until they no longer fit in registers.
#if defined(__AVX2__)
  if constexpr (!kHasDots) asm("" : "+v"(partial));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(partial));
#endif
  return partial;
}

FLEETX_INLINE Ints total_of_small_dots(Ints partial) { return kHasDots ? partial : sum_halves((Shorts)partial); }

}  // namespace fleetx
