// bfloat16 in memory. In registers it is float32, or a pair of values in each 32-bit lane.
#pragma once

#include "simd.h"

namespace fleetx {

enum class Bf16 : std::uint16_t {};
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr std::uint32_t kHighHalf = 0xFFFF0000u;

// To the nearest, and ties to even. The result is the high half of each lane.
FLEETX_INLINE Bits round_high(Vec v) {
  const Bits bits = (Bits)v;
  return v == v ? bits + 0x7FFFu + (bits >> 16 & 1u) : Bits{} + 0x7FC00000u;
}

FLEETX_INLINE Vec load(const Bf16* from, int count = kLanes) {
  Halves halves{};
  std::memcpy(&halves, from, count * sizeof(Bf16));
#if defined(__AVX512F__)
  return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);  // GCC would take it in two halves
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

FLEETX_INLINE void store(Bf16* to, Vec v, int count = kLanes) {
#if defined(__AVX512F__)
  const Halves halves = (Halves)_mm512_cvtepi32_epi16((__m512i)(round_high(v) >> 16));
#else
  const Halves halves = __builtin_convertvector(round_high(v) >> 16, Halves);
#endif
  std::memcpy(to, &halves, count * sizeof(Bf16));
}

// What is left of v once it is stored as a T.
template <class T>
FLEETX_INLINE Vec rounded_to(Vec v) {
  return sizeof(T) == sizeof(float) ? v : (Vec)(round_high(v) & kHighHalf);
}

template <class From, class To>
FLEETX_INLINE void convert(const From* from, To* to, Index n) {
  for_each_vector(n, [&](Index i, auto count) { store(to + i, load(from + i, count), count); });
}

// Unless `copy` is null, it receives values[start, start + n) in bfloat16. A kernel calls this for a
// row that is still in L1, which spares the cast a pass of its own.
FLEETX_INLINE void keep_rounded(const float* values, Bf16* copy, Index start, Index n) {
  if (copy) convert(values + start, copy + start, n);
}

// Calls body with `data` as a pointer to its type.
template <class Body>
void with_values(const void* data, Index is_bfloat16, Body body) {
  is_bfloat16 ? body(static_cast<const Bf16*>(data)) : body(static_cast<const float*>(data));
}

}  // namespace fleetx
