// AVX-VNNI's dot product in plain C++, after Intel's manual, so that its int8 and int4 run on AVX2.
#pragma once

#include <immintrin.h>

inline __m256i simulated_dpbusd(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
  __v8si lanes = (__v8si)sums;
  for (int i = 0; i < 32; ++i) lanes[i / 4] += ((__v32qu)unsigned_bytes)[i] * ((__v32qs)signed_bytes)[i];
  return (__m256i)lanes;
}

#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 simulated_dpbusd
