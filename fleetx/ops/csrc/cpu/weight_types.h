// The types of packed weights. A `Block` holds 32 inputs of kLanes outputs, an output in each lane,
// so a matmul needs no sums across lanes. Its layout depends on the build, and is never stored.
#pragma once

#include "../optimizer/arithmetic.h"
#include "bfloat16.h"
#include "int8.h"

namespace fleetx {

constexpr int kBlock = 32;
constexpr int kPackedRows = kRegisters / 4;  // in one tile of a left factor that stays in floats

using BlockValues = float[kBlock];
using BlockWeights = Vec[kBlock];  // an output in each lane

struct BFloat16 {
  struct Block {
    Bits pairs[kBlock / 2];
  };

  static void put(Block& block, const BlockWeights& weights) {
    for (int k = 0; k < kBlock; k += 2) {
      block.pairs[k / 2] = round_high(weights[k]) >> 16 | (round_high(weights[k + 1]) & kHighHalf);
    }
  }
  static float get(const Block& block, int lane, int k) {
    return widen(block.pairs[k / 2][lane] >> k % 2 * 16, optimizer::Format::kBFloat16);
  }
  // rows[k x stride] gets input k of all the block's outputs.
  static void unpack(const Block& block, float* rows, Index stride) {
    for (int k = 0; k < kBlock; k += 2) {
      store(rows + k * stride, (Vec)(block.pairs[k / 2] << 16));
      store(rows + (k + 1) * stride, (Vec)(block.pairs[k / 2] & kHighHalf));
    }
  }
};

// Blocks of GGUF, turned so that each output has a lane: four bytes of its codes in each word.
template <int Words>
struct __attribute__((packed, aligned(2 * kLanes))) ScaledBlock {
  Ints words[Words];
  Halves scales;
};

template <int Words>
FLEETX_INLINE Vec scales_of(const ScaledBlock<Words>& block) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)block.scales);
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)block.scales);
#elif defined(__aarch64__)
  return (Vec)vcvt_f32_f16((float16x4_t)block.scales);
#else
  const Bits both = __builtin_convertvector(block.scales, Bits);
  const Ints bits = (Ints)(both & 0x7FFFu);
  const Vec normal = (Vec)((bits << 13) + (bits >= 0x7C00 ? 224 << 23 : 112 << 23));
  const Vec magnitude = bits < 0x0400 ? __builtin_convertvector(bits, Vec) * 0x1p-24f : normal;
  return (Vec)((Bits)magnitude | both >> 15 << 31);
#endif
}

// The values of GGUF's Q8_0: 32 integers with a float16 scale. Inputs are rounded in such blocks too.
struct Int8 {
  static constexpr int kRows = 8, kQuads = kBlock / 4;
  static constexpr std::uint32_t kFlipped = kWeightOffset * 0x01010101u;  // the bits that differ from GGUF's

  using Block = ScaledBlock<kQuads>;
  struct Input {
    std::int32_t quads[kQuads], offset;
    float scale;
  };

  // To the nearest integer. Halves round away from zero.
  FLEETX_INLINE static Ints halved(Vec doubled) {
    const Ints twice = __builtin_convertvector(doubled, Ints);
    return (twice + (twice >= 0 ? 1 : 0)) >> 1;
  }

  // The scale is NaN if any value is not finite.
  FLEETX_INLINE static float quantize(const BlockValues& values, std::int8_t (&levels)[kBlock]) {
    typedef std::int8_t Bytes __attribute__((vector_size(kLanes)));
    Vec top{}, zeros{};
    for (int k = 0; k < kBlock; k += kLanes) {
      const Vec v = load(values + k);
      top = larger(top, larger(v, -v)), zeros += v * 0.0f;
    }
    const float scale = max_lanes(top) / 127 + sum_lanes(zeros), factor = scale > 1e-30f ? 2 / scale : 0;
    for (int k = 0; k < kBlock; k += kLanes) {
      const Bytes rounded = __builtin_convertvector(factor ? halved(load(values + k) * factor) : Ints{}, Bytes);
      std::memcpy(levels + k, &rounded, kLanes);
    }
    return scale;
  }

  // Rounds each lane as `quantize` would.
  static void put(Block& block, const BlockWeights& weights) {
    Vec top{}, zeros{};
    for (const Vec v : weights) top = larger(top, larger(v, -v)), zeros += v * 0.0f;
    const Vec scales = top / 127 + zeros, factors = 2 / scales;
    for (int lane = 0; lane < kLanes; ++lane) block.scales[lane] = narrow(scales[lane], optimizer::Format::kFloat16);
    for (int quad = 0; quad < kQuads; ++quad) {
      Bits bytes{};
      for (int i = 0; i < 4; ++i) {
        const Ints levels = halved(scales > 1e-30f ? weights[4 * quad + i] * factors : Vec{});
        bytes |= ((Bits)levels & 0xFFu) << 8 * i;
      }
      block.words[quad] = (Ints)(bytes ^ kFlipped);
    }
  }
  static float get(const Block& block, int lane, int k) {
    const auto level = static_cast<std::int8_t>(block.words[k / 4][lane] >> k % 4 * 8 ^ kWeightOffset);
    return level * widen(block.scales[lane], optimizer::Format::kFloat16);
  }
  static void unpack(const Block& block, float* rows, Index stride) {
    const Vec scales = scales_of(block);
#pragma GCC unroll 32
    for (int k = 0; k < kBlock; ++k) {
      const Bits quad = (Bits)block.words[k / 4] ^ kFlipped;
      store(rows + k * stride, __builtin_convertvector((Ints)(quad << (24 - k % 4 * 8)) >> 24, Vec) * scales);
    }
  }
  static void prepare(Input& input, const BlockValues& values) {
    std::int8_t levels[kBlock];
    input.scale = quantize(values, levels), input.offset = 0;
    std::memcpy(input.quads, levels, kBlock);
    for (int level : levels) input.offset -= kWeightOffset * level;
  }

  template <int Rows, int Panels>
  FLEETX_INLINE static void add(Vec (&sums)[Rows][Panels], const Input* inputs, const Block* blocks, Index stride) {
    Ints dots[Rows][Panels];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      for (Ints& dot : dots[row]) dot = Ints{} + (kWeightOffset ? inputs[row].offset : 0);
    }
    // Unrolled further, GCC reorders the sums until they no longer fit in registers.
#pragma GCC unroll 1
    for (int quad = 0; quad < kQuads; ++quad) {
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Ints input = Ints{} + inputs[row].quads[quad];
#pragma GCC unroll 4
        for (int panel = 0; panel < Panels; ++panel) {
          dots[row][panel] = add_dots(dots[row][panel], blocks[panel * stride].words[quad], input);
        }
      }
    }
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) {
      const Vec scales = scales_of(blocks[panel * stride]);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        sums[row][panel] += __builtin_convertvector(dots[row][panel], Vec) * (scales * inputs[row].scale);
      }
    }
  }
};

// The values of GGUF's Q4_0: 32 codes from 0 to 15, less 8, with a float16 scale. A byte holds the
// code of input k and, above it, that of input k + 16. common/quantized.py chooses them.
struct Int4 {
  static constexpr int kRows = 8, kWords = kBlock / 8;
  static constexpr std::uint32_t kFlipped = 0;

  using Block = ScaledBlock<kWords>;
  struct Input {
    std::int32_t quads[2 * kWords];
    float scale, offset;  // the offset takes 8 from every code
  };

  static constexpr int word_of(int k) { return k / 4 % kWords; }
  static constexpr int shift_of(int k) { return k % 4 * 8 + k / 16 * 4; }

  static float get(const Block& block, int lane, int k) {
    const int code = block.words[word_of(k)][lane] >> shift_of(k) & 15;
    return (code - 8) * widen(block.scales[lane], optimizer::Format::kFloat16);
  }
  static void unpack(const Block& block, float* rows, Index stride) {
    const Vec scales = scales_of(block);
#pragma GCC unroll 32
    for (int k = 0; k < kBlock; ++k) {
      const Ints codes = block.words[word_of(k)] >> shift_of(k) & 15;
      store(rows + k * stride, __builtin_convertvector(codes - 8, Vec) * scales);
    }
  }
  static void prepare(Input& input, const BlockValues& values) {
    std::int8_t levels[kBlock];
    input.scale = Int8::quantize(values, levels);
    std::memcpy(input.quads, levels, kBlock);
    int sum = 0;
    for (int level : levels) sum += level;
    input.offset = -8 * sum * input.scale;
  }

  template <int Rows, int Panels>
  FLEETX_INLINE static void add(Vec (&sums)[Rows][Panels], const Input* inputs, const Block* blocks, Index stride) {
    Ints dots[Rows][Panels];
#pragma GCC unroll 8
    for (int step = 0; step < 2 * kWords; ++step) {
      const int word = step / 2, half = step % 2;
      Ints codes[Panels];
#pragma GCC unroll 4
      for (int panel = 0; panel < Panels; ++panel) codes[panel] = blocks[panel * stride].words[word] >> 4 * half & 0x0F0F0F0F;
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Ints input = Ints{} + inputs[row].quads[half * kWords + word];
#pragma GCC unroll 4
        for (int panel = 0; panel < Panels; ++panel) {
          dots[row][panel] = add_small_dots(step ? dots[row][panel] : Ints{}, codes[panel], input);
        }
      }
    }
#pragma GCC unroll 4
    for (int panel = 0; panel < Panels; ++panel) {
      const Vec scales = scales_of(blocks[panel * stride]);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Vec dot = __builtin_convertvector(total_of_small_dots(dots[row][panel]), Vec);
        sums[row][panel] += (dot * inputs[row].scale + inputs[row].offset) * scales;
      }
    }
  }
};

// The numbers are the places in BLOCK_BYTES of common/quantized.py.
template <class Body>
void with_integer_type(Index number, Body body) {
  static_assert(sizeof(Int8::Block) == 34 * kLanes && sizeof(Int4::Block) == 18 * kLanes);
  number == 1 ? body(Int8{}) : body(Int4{});
}

template <class Body>
void with_type(Index number, Body body) {
  static_assert(sizeof(BFloat16::Block) == 64 * kLanes);
  number == 0 ? body(BFloat16{}) : with_integer_type(number, body);
}

}  // namespace fleetx
