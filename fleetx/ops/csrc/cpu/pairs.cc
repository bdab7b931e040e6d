#include "pairs.h"

#include <algorithm>

#include "bfloat16.h"

namespace fleetx {
namespace {

FLEETX_INLINE Vec paired(Vec even, Vec odd) {
#if defined(__AVX512BF16__)
  const Bits in_turns = lane_numbers() * 0x10001u + 0x100000u;
  return (Vec)_mm512_permutexvar_epi16((__m512i)in_turns, (__m512i)_mm512_cvtne2ps_pbh(odd, even));
#else
  return (Vec)(round_high(even) >> 16 | (round_high(odd) & kHighHalf));
#endif
}

// Up to kLanes values. A `count` beyond that, or below 0, is for a vector that passes the edge.
template <class T>
FLEETX_INLINE Vec load_some(const T* from, Index offset, Index count) {
  return count >= kLanes ? load(from + offset) : count > 0 ? load(from + offset, count) : Vec{};
}

// The pairs of `count` neighbouring values.
FLEETX_INLINE Vec pairs_along(const float* from, Index count) {
  const Vec first = load_some(from, 0, count), second = load_some(from, kLanes, count - kLanes);
#if defined(__AVX512BF16__)
  return (Vec)_mm512_cvtne2ps_pbh(second, first);  // it flushes subnormals, as the matmuls would
#else
  return paired(every_other<0>(first, second, Lanes{}), every_other<1>(first, second, Lanes{}));
#endif
}

FLEETX_INLINE Vec pairs_along(const Bf16* from, Index count) {
  Vec pairs{};
  count >= 2 * kLanes ? std::memcpy(&pairs, from, sizeof pairs) : std::memcpy(&pairs, from, count * sizeof(Bf16));
  return pairs;
}

// The pairs of two runs of values, of which there may be only `runs`.
template <class T>
FLEETX_INLINE Vec pairs_across(const T* from, Index stride, Index runs, Index count) {
  const Vec even = load_some(from, 0, count), odd = runs > 1 ? load_some(from, stride, count) : Vec{};
  return sizeof(T) == sizeof(Bf16) ? (Vec)((Bits)even >> 16 | (Bits)odd) : paired(even, odd);
}

// Packs m[lines, depth] in squares of kLanes lines and kLanes pairs. A vector of a square is one line
// if ByLine, and else one pair of each line. place(line, pair) is where a square starts.
template <bool ByLine, class T, class Place>
FLEETX_INLINE void pack_squares(MatrixOf<T> m, Index lines, Index depth, Index stride, Place place) {
  constexpr Index kAhead = 256 / sizeof(T), kPerLine = 64 / sizeof(T);
  const Index all_lines = round_up(lines, std::min(kPairUnit, kTileCols)), all_pairs = padded_pairs(depth);
  const auto put = [&](Vec(&square)[kLanes], bool is_by_line, float* to) __attribute__((always_inline)) {
    if (is_by_line != ByLine) transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) store(to + i * stride, square[i]);
  };
  // `height` and `width` are constants for the squares that lie wholly inside the matrix.
  const auto along = [&](Index line, Index pair, auto height, auto width) __attribute__((always_inline)) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const T* from = m.from(line + i, 2 * pair).data;
      for (Index k = 0; k < 2 * kLanes; k += kPerLine) prefetch(from + kLanes * m.row_stride + k);
      square[i] = i < height && width > 0 ? pairs_along(from, width) : Vec{};
    }
    put(square, true, place(line, pair));
  };
  const auto across = [&](Index line, Index pair, auto height, auto width) __attribute__((always_inline)) {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const T* from = m.from(line, 2 * (pair + i)).data;
      const Index ahead = line + kAhead < lines ? kAhead : kAhead - lines + 2 * kLanes * m.col_stride;
      prefetch(from + ahead), prefetch(from + m.col_stride + ahead);
      if (ByLine) prefetch(place(line, pair + kLanes) + i * stride);  // no processor foresees these writes
      square[i] = 2 * i < width ? pairs_across(from, m.col_stride, width - 2 * i, height) : Vec{};
    }
    put(square, false, place(line, pair));
  };
  const auto visit = [&](auto square, Index line, Index pair) __attribute__((always_inline)) {
    if (line + kLanes <= lines && 2 * (pair + kLanes) <= depth) {
      square(line, pair, std::integral_constant<Index, kLanes>{}, std::integral_constant<Index, 2 * kLanes>{});
    } else {
      square(line, pair, lines - line, depth - 2 * pair);
    }
  };

  // In the order of the source's memory.
  if (m.col_stride == 1) {
    for (Index line = 0; line < all_lines; line += kLanes) {
      for (Index pair = 0; pair < all_pairs; pair += kLanes) visit(along, line, pair);
    }
  } else {
    for (Index pair = 0; pair < all_pairs; pair += kLanes) {
      for (Index line = 0; line < all_lines; line += kLanes) visit(across, line, pair);
    }
  }
}

}  // namespace

template <class T>
const float* pack_left_pairs(MatrixOf<T> a, Index rows, Index depth, float* buffer) {
  const Index pairs = padded_pairs(depth);
  if (uses_amx()) {
    pack_squares<true>(a, rows, depth, kPairUnit, [=](Index row, Index pair) {
      const Index down = row % kPairUnit, along = pair % kPairUnit;
      return buffer + (row - down) * pairs + (pair - along + down) * kPairUnit + along;
    });
  } else {
    pack_squares<true>(a, rows, depth, pairs, [=](Index row, Index pair) { return buffer + row * pairs + pair; });
  }
  return buffer;
}

template <class T>
PackedPairs pack_right_pairs(MatrixOf<T> b, Index depth, Index cols, float* buffer) {
  const Index pairs = padded_pairs(depth), width = uses_amx() ? kPairUnit : kTileCols;
  pack_squares<false>(b.transposed(), cols, depth, width, [=](Index col, Index pair) {
    const Index along = col & (width - 1);
    return buffer + (col - along) * pairs + pair * width + along;
  });
  return {buffer, pairs, width};
}

template const float* pack_left_pairs(MatrixOf<float>, Index, Index, float*);
template const float* pack_left_pairs(MatrixOf<Bf16>, Index, Index, float*);
template PackedPairs pack_right_pairs(MatrixOf<float>, Index, Index, float*);
template PackedPairs pack_right_pairs(MatrixOf<Bf16>, Index, Index, float*);

void multiply_pairs(const float* a, PackedPairs b, Result c, Index rows, Index cols, Index depth) {
  const Index pairs = padded_pairs(depth);
  if (uses_amx()) return multiply_on_amx(a, b, c, rows, cols, pairs, {});
  multiply_in_place<true>({a, pairs, 1}, {b.data, b.pairs}, c, rows, cols, ceil_div(depth, 2));
}

}  // namespace fleetx
