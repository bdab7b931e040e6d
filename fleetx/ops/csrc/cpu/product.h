// The matmul for factors of any type, for the kernels that are made of matmuls.
#pragma once

#include "simd.h"

namespace fleetx {

// The types of factors, as `kernel_factor` in ops/linear.py numbers them. Packed types follow these.
constexpr Index kFloat32 = 0, kBfloat16 = 1, kFirstPacked = 2;

FLEETX_KERNEL fleetx_matmul(const float*, Index, const float*, Index, const float*, float*, Index, Index, Index, Index);
FLEETX_KERNEL fleetx_matmul_bfloat16(const void*, Index, const void*, Index, const float*, float*, Index, Index, Index,
                                     Index, Index, Index);
FLEETX_KERNEL fleetx_matmul_dequantized(const float*, const void*, Index, Index, const float*, float*, Index, Index,
                                        Index, Index);

// A contiguous matrix. Only a right factor may be packed, and the left one is then not transposed.
struct Factor {
  const void* data;
  Index type = kFloat32;
  bool is_transposed = false;

  Factor transposed() const { return {data, type, true}; }
};

struct Product {
  bool rounds;  // to bfloat16, even if neither factor has that type

  // c[rows, cols] = a b + bias, added to c if `add`.
  void operator()(Factor a, Factor b, float* c, Index add, Index rows, Index cols, Index depth,
                  const float* bias = nullptr) const {
    if (rounds || a.type == kBfloat16 || b.type == kBfloat16) {
      return fleetx_matmul_bfloat16(a.data, a.is_transposed, b.data, b.is_transposed, bias, c, add, rows, cols, depth,
                                    a.type, b.type);
    }
    const float* left = static_cast<const float*>(a.data);
    if (b.type >= kFirstPacked) {
      return fleetx_matmul_dequantized(left, b.data, b.type, b.is_transposed, bias, c, add, rows, cols, depth);
    }
    fleetx_matmul(left, a.is_transposed, static_cast<const float*>(b.data), b.is_transposed, bias, c, add, rows, cols, depth);
  }
};

}  // namespace fleetx
