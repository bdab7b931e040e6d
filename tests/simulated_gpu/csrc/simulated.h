#pragma once

#include <cstdint>
#include <type_traits>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"

namespace simulated {

constexpr const char* kName = "simulated";

void add_collectives(C_DeviceInterface& device);
void copy_without_threads();

template <class T>
double exact(T value) {
  if constexpr (std::is_arithmetic_v<T>) return value;
  else return static_cast<float>(value);
}

template <class T>
T rounded(double value) {
  if constexpr (std::is_arithmetic_v<T>) return static_cast<T>(value);
  else return T(static_cast<float>(value));
}

// Calls `work` with a value of the C++ type.
template <class Work>
C_Status with_type(C_DataType type, Work work) {
  switch (type) {
    case C_DataType::FLOAT16: return work(phi::dtype::float16{}), C_SUCCESS;
    case C_DataType::BFLOAT16: return work(phi::dtype::bfloat16{}), C_SUCCESS;
    case C_DataType::FLOAT32: return work(float{}), C_SUCCESS;
    case C_DataType::FLOAT64: return work(double{}), C_SUCCESS;
    case C_DataType::INT32: return work(std::int32_t{}), C_SUCCESS;
    case C_DataType::INT64: return work(std::int64_t{}), C_SUCCESS;
    default: return C_FAILED;
  }
}

}  // namespace simulated
