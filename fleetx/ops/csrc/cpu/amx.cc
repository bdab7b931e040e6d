// The bfloat16 matmul on Intel's AMX. Tiles 0 to 3 hold up to 32 x 32 sums, 4 and 5 rows of the left
// factor, and 6 and 7 columns of the right one.
#include "pairs.h"

#if defined(__AMX_BF16__) && defined(__linux__)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace fleetx {
namespace {

constexpr Index kSide = kPairUnit, kBlock = 2 * kSide, kBytes = sizeof(float);
constexpr Index kMostLinesPerStep = 8;  // of prefetches, which share buffers with the loads of tiles
static_assert(kTileCols % kSide == 0);

// A constant, since GCC 12 would drop stores to a configuration on the stack.
alignas(64) const struct {
  std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
} kConfiguration;

// Compilers do not all know that tile loads and stores touch memory.
FLEETX_INLINE void memory_barrier() { asm volatile("" ::: "memory"); }

// A finished block. Its rows go to the result a few at a time, while the next block is multiplied.
struct Finished {
  const float* sums;
  Result to;
  Index rows, cols;

  FLEETX_INLINE void put_rows(Index count) {
    for (; count > 0 && rows > 0; --count, --rows, sums += kBlock, to.data += to.row_stride) {
      if (cols == kBlock) {
        for (Index i = 0; i < kBlock; i += kLanes) to.put(i, load(sums + i));
      } else {
        for_each_vector(cols, [&](Index i, auto lanes) { to.put(i, load(sums + i), lanes); });
      }
    }
  }
};

// It calls between() after each step of the depth, and only then writes sums[kBlock, kBlock].
template <class Between>
FLEETX_INLINE void multiply_block(const float* a, PackedPairs b, Index pairs, bool is_tall, bool is_wide,
                                  Between between, float* sums) {
  constexpr Index kRowBytes = kSide * kBytes;
  const float *lower = a + kSide * pairs, *second = b.from(0, kSide).data;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (Index at = 0; at < pairs * kSide; at += kSide * kSide) {
    // The right factor streams from L2, past the left one in L1.
    _tile_loadd(4, a + at, kRowBytes);
    _tile_stream_loadd(6, b.data + at, kRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    if (is_wide) _tile_stream_loadd(7, second + at, kRowBytes);
    if (is_wide) _tile_dpbf16ps(1, 4, 7);
    if (is_tall) _tile_loadd(5, lower + at, kRowBytes);
    if (is_tall) _tile_dpbf16ps(2, 5, 6);
    if (is_tall && is_wide) _tile_dpbf16ps(3, 5, 7);
    between();
  }
  memory_barrier();
  _tile_stored(0, sums, kBlock * kBytes);
  _tile_stored(1, sums + kSide, kBlock * kBytes);
  _tile_stored(2, sums + kSide * kBlock, kBlock * kBytes);
  _tile_stored(3, sums + kSide * kBlock + kSide, kBlock * kBytes);
  memory_barrier();
}

}  // namespace

// Linux gives a process the tiles' state only on request.
bool uses_amx() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return permitted;
}

void multiply_on_amx(const float* a, PackedPairs b, Result c, Index rows, Index cols, Index pairs, Upcoming after) {
  alignas(64) float sums[kBlock * kBlock];
  const Index steps = pairs / kSide, rows_per_step = ceil_div(kBlock, steps);
  Finished last{};
  memory_barrier();
  _tile_loadconfig(&kConfiguration);  // each time, since oneDNN may use this thread's tiles too
  for (Index row = 0; row < rows; row += kBlock) {
    const Index height = std::min(kBlock, rows - row);
    const float* left = a + row * pairs;
    Upcoming next = row + kBlock < rows ? Upcoming{left + kBlock * pairs, 0, 1, kBlock * pairs} : after;
    const Index lines = next.rows * ceil_div(next.cols, kLineFloats);
    const Index lines_per_step = std::min(kMostLinesPerStep, ceil_div(lines, steps * ceil_div(cols, kBlock)));
    for (Index col = 0; col < cols; col += kBlock) {
      const Index width = std::min(kBlock, cols - col);
      const float* ahead = c.from(row, col).data;
      const auto between = [&]() __attribute__((always_inline)) {
        last.put_rows(rows_per_step);
        for (Index r = 0; r < rows_per_step; ++r, ahead += c.row_stride) prefetch(ahead), prefetch(ahead + kLineFloats);
        for (Index i = 0; i < lines_per_step && next.rows > 0; ++i) next.fetch_line();
      };
      multiply_block(left, b.from(0, col), pairs, height > kSide, width > kSide, between, sums);
      last = {sums, c.from(row, col), height, width};
    }
  }
  last.put_rows(kBlock);
  _tile_release();
}

}  // namespace fleetx

#else

bool fleetx::uses_amx() { return false; }
void fleetx::multiply_on_amx(const float*, PackedPairs, Result, Index, Index, Index, Upcoming) {}

#endif
