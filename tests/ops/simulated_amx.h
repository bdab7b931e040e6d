// AMX's instructions in plain C++, after Intel's manual, so that csrc/cpu/amx.cc runs on any x86.
// Where the hardware would fault, this aborts.
#pragma once

#include <immintrin.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace simulated_amx {

inline bool is_permitted = false;
inline thread_local bool is_configured = false;
inline thread_local std::uint32_t tiles[8][16][16];

inline long request(long, long code, long feature) { return (is_permitted = code == 0x1023 && feature == 18) ? 0 : -1; }

// Only eight tiles of 16 rows and 64 bytes are simulated.
inline void configure(const void* configuration) {
  std::uint8_t expected[64] = {1};
  for (int tile = 0; tile < 8; ++tile) expected[16 + 2 * tile] = 64, expected[48 + tile] = 16;
  is_configured = std::memcmp(configuration, expected, 64) == 0;
}

inline auto& tile(int number) {
  if (!is_permitted || !is_configured) std::abort();
  return tiles[number];
}

inline void load(int to, const void* from, long stride) {
  for (int row = 0; row < 16; ++row) std::memcpy(tile(to)[row], static_cast<const char*>(from) + row * stride, 64);
}

inline void store(int from, void* to, long stride) {
  for (int row = 0; row < 16; ++row) std::memcpy(static_cast<char*>(to) + row * stride, tile(from)[row], 64);
}

inline float value(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline void multiply(int sums, int left, int right) {
  if (sums == left || sums == right || left == right) std::abort();
  auto &c = tile(sums), &a = tile(left), &b = tile(right);
  for (int row = 0; row < 16; ++row) {
    for (int col = 0; col < 16; ++col) {
      float even = 0, odd = 0;
      for (int k = 0; k < 16; ++k) {
        even += value(a[row][k] << 16) * value(b[k][col] << 16);
        odd += value(a[row][k] >> 16 << 16) * value(b[k][col] >> 16 << 16);
      }
      c[row][col] = __builtin_bit_cast(std::uint32_t, value(c[row][col]) + (even + odd));
    }
  }
}

}  // namespace simulated_amx

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define __AMX_BF16__ 1
#define syscall simulated_amx::request
#define _tile_loadconfig simulated_amx::configure
#define _tile_release() simulated_amx::is_configured = false
#define _tile_zero(number) std::memset(simulated_amx::tile(number), 0, 1024)
#define _tile_loadd simulated_amx::load
#define _tile_stream_loadd simulated_amx::load
#define _tile_stored simulated_amx::store
#define _tile_dpbf16ps simulated_amx::multiply
