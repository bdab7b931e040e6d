// Inference with weights that were packed once, as panels of kLanes outputs that run through all
// inputs. Zeros fill the last block of a panel, and the outputs up to a multiple of kOutputUnit.
#include "parallel.h"
#include "tiles.h"
#include "weight_types.h"

namespace fleetx {
namespace {

constexpr Index kOutputUnit = 64;              // OUTPUT_UNIT of ops/packed.py
constexpr Index kRowsAtOnce = 4 * kRegisters;  // whose inputs stay in L2 while the weights pass
// A tile's panels are so many streams from memory. With AVX2, fewer and shorter prefetches read faster.
constexpr int kMostPanels = kRegisters / 8;
constexpr Index kBytesAhead = 1024 * kMostPanels;  // over all the panels of a tile

template <class Type, int Rows>
void multiply_tile(const typename Type::Input* inputs, const typename Type::Block* weights, Index blocks, Result y,
                   Index cols) {
  constexpr int kPanels = std::min(kMostPanels, kRegisters / 2 / Rows);  // half of the registers hold sums
  constexpr Index kBytes = sizeof *weights, kAhead = kBytesAhead / kPanels;
  // From this block on, prefetches pass the end of a panel, and go to the one that takes its place.
  const Index turn = std::max<Index>(0, blocks - kAhead / kBytes), panel_bytes = blocks * kBytes;
  for (Index col = 0; col < cols; col += kPanels * kLanes, weights += kPanels * blocks) {
    Vec sums[Rows][kPanels] = {};
    const char* ahead = reinterpret_cast<const char*>(weights) + kAhead;
    for (Index block = 0; block < blocks; ++block, ahead += kBytes) {
      if (block == turn) ahead += (kPanels - 1) * panel_bytes;
      for (int panel = 0; panel < kPanels; ++panel) {
        for (Index line = 0; line < kBytes; line += 64) __builtin_prefetch(ahead + panel * panel_bytes + line);
      }
      Type::add(sums, inputs + block * Type::kRows, weights + block, blocks);
    }
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
      const Index first = col + panel * kLanes;
      if (first >= cols) break;
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        y.from(row, 0).put(first, sums[row][panel], std::min<Index>(kLanes, cols - first));
      }
    }
  }
}

// Fewer rows than a whole tile has are taken in powers of two.
template <class Type, int Rows = Type::kRows>
void multiply_rows(const typename Type::Input* inputs, const typename Type::Block* weights, Index blocks, Result y,
                   Index rows, Index cols) {
  const Index taken = rows & Rows;
  if (taken) multiply_tile<Type, Rows>(inputs, weights, blocks, y, cols);
  if constexpr (Rows > 1) {
    if (rows > taken) multiply_rows<Type, Rows / 2>(inputs + taken, weights, blocks, y.from(taken, 0), rows - taken, cols);
  }
}

template <class Type>
void multiply(const float* x, const typename Type::Block* weights, Result y, Index rows, Index outputs, Index depth) {
  using Input = typename Type::Input;
  static thread_local Scratch scratch;
  const Index blocks = ceil_div(depth, kBlock), units = ceil_div(outputs, kOutputUnit);
  // [tiles, blocks, kRows]
  Input* inputs = reinterpret_cast<Input*>(scratch.reserve(round_up(rows, Type::kRows) * blocks * sizeof(Input) / 4));
  for_each_row(rows, [&](Index row) {
    Input* own = inputs + (row - row % Type::kRows) * blocks + row % Type::kRows;
    for (Index k = 0; k < depth; k += kBlock) {
      BlockValues values;
      for (int i = 0; i < kBlock; i += kLanes) {
        const int count = std::clamp<Index>(depth - k - i, 0, kLanes);
        store(values + i, count ? load(x + row * depth + k + i, count) : Vec{});
      }
      Type::prepare(own[k / kBlock * Type::kRows], values);
    }
  });
  parallel_for(ceil_div(rows, kRowsAtOnce) * units, [&](Index task) {
    const Index first = task / units * kRowsAtOnce, col = task % units * kOutputUnit;
    for (Index row = first; row < std::min(rows, first + kRowsAtOnce); row += Type::kRows) {
      multiply_rows<Type>(inputs + row * blocks, weights + col / kLanes * blocks, blocks, y.from(row, col),
                          std::min<Index>(Type::kRows, rows - row), std::min(kOutputUnit, outputs - col));
    }
  });
}

// A square of matrix[rows, cols], with zeros beyond its edges.
FLEETX_INLINE void load_tile(Vec (&tile)[kLanes], const float* matrix, Index row, Index col, Index rows, Index cols) {
  if (row + kLanes <= rows && col + kLanes <= cols) {
    for (int i = 0; i < kLanes; ++i) tile[i] = load(matrix + (row + i) * cols + col);
    return;
  }
  const int width = std::clamp<Index>(cols - col, 0, kLanes);
  for (int i = 0; i < kLanes; ++i) tile[i] = row + i < rows && width ? load(matrix + (row + i) * cols + col, width) : Vec{};
}

// As a file has it.
template <class Type>
struct __attribute__((packed)) StoredBlock {
  static constexpr int kWords = sizeof(Type::Block::words) / sizeof(Ints);
  std::uint16_t scale;
  std::uint32_t words[kWords];
};

// Calls body(block, lane, place) for `count` outputs from `first` on. The places follow a file's order.
template <class Block, class Body>
void for_each_block(Block* packed, Index first, Index count, Index depth, Body body) {
  const Index blocks = ceil_div(depth, kBlock);
  for_each_row(count, [&](Index row) {
    const Index output = first + row;
    for (Index k = 0; k < blocks; ++k) body(packed[output / kLanes * blocks + k], output % kLanes, row * blocks + k);
  });
}

}  // namespace

// Packs weight[outputs, depth] in bfloat16 or int8. It is stored as [depth, outputs] if `transposed`.
FLEETX_KERNEL fleetx_pack(const float* weight, Index transposed, void* packed, Index type, Index outputs,
                          Index depth) {
  const Index blocks = ceil_div(depth, kBlock);
  const auto pack_as = [&](auto kind) {
    using Type = decltype(kind);
    parallel_for(round_up(outputs, kOutputUnit) / kLanes, [&](Index panel) {
      for (Index block = 0; block < blocks; ++block) {
        BlockWeights weights;
        for (Index k = 0; k < kBlock; k += kLanes) {
          const Index output = panel * kLanes, input = block * kBlock + k;
          Vec tile[kLanes];
          if (transposed) {
            load_tile(tile, weight, input, output, depth, outputs);
          } else {
            load_tile(tile, weight, output, input, outputs, depth);
            transpose(tile);
          }
          std::copy_n(tile, kLanes, weights + k);
        }
        Type::put(static_cast<typename Type::Block*>(packed)[panel * blocks + block], weights);
      }
    });
  };
  type == 0 ? pack_as(BFloat16{}) : pack_as(Int8{});
}

// Packs GGUF's blocks of weight[outputs, depth] as they are.
FLEETX_KERNEL fleetx_pack_blocks(const char* stored, void* packed, Index type, Index outputs, Index depth) {
  with_integer_type(type, [&](auto kind) {
    using Type = decltype(kind);
    for_each_block(static_cast<typename Type::Block*>(packed), 0, outputs, depth, [&](auto& block, int lane, Index place) {
      StoredBlock<Type> own;
      std::memcpy(&own, stored + place * sizeof own, sizeof own);
      block.scales[lane] = own.scale;
      for (int word = 0; word < own.kWords; ++word) block.words[word][lane] = own.words[word] ^ Type::kFlipped;
    });
  });
}

// The reverse, for `count` outputs from `first` on.
FLEETX_KERNEL fleetx_unpack_blocks(const void* packed, char* stored, Index type, Index first, Index count, Index depth) {
  with_integer_type(type, [&](auto kind) {
    using Type = decltype(kind);
    for_each_block(static_cast<const typename Type::Block*>(packed), first, count, depth, [&](auto& block, int lane, Index place) {
      StoredBlock<Type> own;
      own.scale = block.scales[lane];
      for (int word = 0; word < own.kWords; ++word) own.words[word] = block.words[word][lane] ^ Type::kFlipped;
      std::memcpy(stored + place * sizeof own, &own, sizeof own);
    });
  });
}

// to[rows, cols] = from[cols, rows]^T, for weights that a file stores the other way round.
FLEETX_KERNEL fleetx_copy_transposed(const float* from, float* to, Index rows, Index cols) {
  constexpr Index kSide = 64;
  // A thread takes whole rows, so that no two fault in the same page.
  parallel_for(ceil_div(rows, kSide), [&](Index band) {
    const Index row = band * kSide, height = std::min(kSide, rows - row);
    alignas(64) float turned[kSide][kSide];  // in L1, whatever the strides
    for (Index col = 0; col < cols; col += kSide) {
      const Index width = std::min(kSide, cols - col);
      for (Index across = 0; across < width; across += kLanes) {
        for (Index down = 0; down < height; down += kLanes) {
          Vec tile[kLanes];
          load_tile(tile, from, col + across, row + down, cols, rows);
          transpose(tile);
          for (int i = 0; i < kLanes; ++i) store(&turned[down + i][across], tile[i]);
        }
      }
      for (Index i = 0; i < height; ++i) convert(turned[i], to + (row + i) * cols + col, width);
    }
  });
}

// y[rows, outputs] = x[rows, depth] weight^T + bias, in int8 or int4. A row has the same bits in any batch.
FLEETX_KERNEL fleetx_packed_matmul(const float* x, const void* packed, const float* bias, float* y, Index type,
                                   Index rows, Index outputs, Index depth) {
  with_integer_type(type, [&](auto kind) {
    using Type = decltype(kind);
    multiply<Type>(x, static_cast<const typename Type::Block*>(packed), {y, outputs, false, bias}, rows, outputs,
                   depth);
  });
}

// x[rows, depth] as a matmul with int8 or int4 weights rounds it.
FLEETX_KERNEL fleetx_round_to_int8(const float* x, float* y, Index rows, Index depth) {
  for_each_row(rows, [&](Index row) {
    for (Index k = 0; k < depth; k += kBlock) {
      const Index first = row * depth + k, count = std::min<Index>(kBlock, depth - k);
      BlockValues values = {};
      std::int8_t levels[kBlock];
      std::copy_n(x + first, count, values);
      const float scale = Int8::quantize(values, levels);
      for (Index i = 0; i < count; ++i) y[first + i] = levels[i] * scale;
    }
  });
}

// The rows `ids` of weight[outputs, depth]. An id outside it belongs to another rank, and reads as zeros.
FLEETX_KERNEL fleetx_packed_embedding(const void* packed, const Index* ids, float* y, Index type, Index rows,
                                      Index outputs, Index depth) {
  with_type(type, [&](auto kind) {
    using Type = decltype(kind);
    for_each_row(rows, [&](Index row) {
      const Index id = ids[row];
      if (id < 0 || id >= outputs) return void(std::fill_n(y + row * depth, depth, 0.0f));
      const auto* panel = static_cast<const typename Type::Block*>(packed) + id / kLanes * ceil_div(depth, kBlock);
      for (Index k = 0; k < depth; ++k) y[row * depth + k] = Type::get(panel[k / kBlock], id % kLanes, k % kBlock);
    });
  });
}

}  // namespace fleetx
