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
static_assert(kTileCols % kSide == 0);

// A constant, since GCC 12 would drop stores to a configuration on the stack.
alignas(64) const struct {
  std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
} kConfiguration;

// Linux gives a process the tiles' state only on request.
bool is_permitted() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return permitted;
}

// Compilers do not all know that tile loads and stores touch memory.
FLEETX_INLINE void memory_barrier() { asm volatile("" ::: "memory"); }

template <bool IsTall, bool IsWide>
void multiply_block(Matrix a, const float* first, const float* second, Index pairs, float (&sums)[kBlock][kBlock]) {
  const Index a_bytes = a.row_stride * kBytes, b_bytes = kTileCols * kBytes, c_bytes = kBlock * kBytes;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (Index k = 0; k < pairs; k += kSide) {
    // The right factor streams from L2, past the left one in L1.
    _tile_loadd(4, a.from(0, k).data, a_bytes);
    _tile_stream_loadd(6, first + k * kTileCols, b_bytes);
    _tile_dpbf16ps(0, 4, 6);
    if (IsWide) _tile_stream_loadd(7, second + k * kTileCols, b_bytes);
    if (IsWide) _tile_dpbf16ps(1, 4, 7);
    if (IsTall) _tile_loadd(5, a.from(kSide, k).data, a_bytes);
    if (IsTall) _tile_dpbf16ps(2, 5, 6);
    if (IsTall && IsWide) _tile_dpbf16ps(3, 5, 7);
  }
  memory_barrier();
  _tile_stored(0, &sums[0][0], c_bytes);
  _tile_stored(1, &sums[0][kSide], c_bytes);
  _tile_stored(2, &sums[kSide][0], c_bytes);
  _tile_stored(3, &sums[kSide][kSide], c_bytes);
  memory_barrier();
}

constexpr decltype(&multiply_block<true, true>) kBlockKernels[2][2] = {
    {multiply_block<false, false>, multiply_block<false, true>},
    {multiply_block<true, false>, multiply_block<true, true>}};

}  // namespace

bool multiply_on_amx(Matrix a, Packed b, Result c, Index rows, Index cols, Index pairs) {
  if (!is_permitted()) return false;
  alignas(64) float sums[kBlock][kBlock];
  memory_barrier();
  _tile_loadconfig(&kConfiguration);  // each time, since oneDNN may use this thread's tiles too
  for (Index row = 0; row < rows; row += kBlock) {
    const Index height = std::min(kBlock, rows - row);
    for (Index col = 0; col < cols; col += kBlock) {
      const Index width = std::min(kBlock, cols - col);
      for (Index r = 0; r < height; ++r) {
        for (Index i = 0; i < width; i += kLineFloats) prefetch(c.from(row + r, col + i).data);
      }
      kBlockKernels[height > kSide][width > kSide](a.from(row, 0), b.at(0, col), b.at(0, col + kSide), pairs, sums);
      for (Index r = 0; r < height; ++r) {
        const Result out = c.from(row + r, col);
        for_each_vector(width, [&](Index i, auto count) { out.put(i, load(sums[r] + i), count); });
      }
    }
  }
  _tile_release();
  return true;
}

}  // namespace fleetx

#else

bool fleetx::multiply_on_amx(Matrix, Packed, Result, Index, Index, Index) { return false; }

#endif
