// A Paddle device plug-in whose memory is the host's. Every call has finished when it returns.
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "paddle/phi/common/memory_utils.h"
#include "simulated.h"
// Paddle's own example fills in what has nothing to do here: streams, events and start-up.
#include "paddle/phi/backends/custom/fake_cpu_device.h"

// For tests to read.
extern "C" {
std::int64_t simulated_uploads = 0, simulated_downloads = 0, simulated_downloaded_bytes = 0;
}

namespace {

constexpr size_t kDevices = 4, kMemory = size_t{16} << 30, kAlignment = 256;
int current_device = 0;

// Fresh memory reads as NaN in every type, so that a use before the first write shows.
C_Status allocate(const C_Device, void** data, size_t size) {
  size = (size / kAlignment + 1) * kAlignment;
  *data = std::aligned_alloc(kAlignment, size);
  if (*data) std::memset(*data, 0xFF, size);
  return *data ? C_SUCCESS : C_FAILED;
}

C_Status release(const C_Device, void* data, size_t) {
  std::free(data);
  return C_SUCCESS;
}

C_Status upload(const C_Device, void* to, const void* from, size_t size) {
  ++simulated_uploads;
  std::memcpy(to, from, size);
  return C_SUCCESS;
}

C_Status download(const C_Device, void* to, const void* from, size_t size) {
  ++simulated_downloads;
  simulated_downloaded_bytes += size;
  std::memcpy(to, from, size);
  return C_SUCCESS;
}

template <auto copy>
C_Status on_stream(const C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return copy(device, to, from, size);
}

// Autograd adds gradients with this.
C_Status axpby(const C_Device, C_Stream, C_DataType type, size_t count, float a, void* x, float b, void* y) {
  return simulated::with_type(type, [&](auto zero) {
    using T = decltype(zero);
    for (size_t i = 0; i < count; ++i) {
      T& sum = static_cast<T*>(y)[i];
      sum = simulated::rounded<T>(a * simulated::exact(static_cast<T*>(x)[i]) + b * simulated::exact(sum));
    }
  });
}

}  // namespace

// Paddle starts a thread for each of these copies, and concat and split copy row by row.
void simulated::copy_without_threads() {
  auto& copy = phi::MemoryUtils::Instance().memory_method_->copy;
  copy = [](phi::Place to_place, void* to, phi::Place from_place, const void* from, size_t size) {
    if (size == 0) return;
    if (to_place.GetType() == from_place.GetType()) std::memmove(to, from, size);
    else (to_place == phi::CPUPlace() ? download : upload)(nullptr, to, from, size);
  };
}

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  InitFakeCPUDevice(params);
  params->device_type = const_cast<char*>(simulated::kName);
  params->pir_default_passes = new std::vector<std::string>;
  C_DeviceInterface& device = *params->interface;
  device.get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) {
    for (size_t id = 0; id < kDevices; ++id) ids[id] = id;
    return C_SUCCESS;
  };
  device.set_device = [](const C_Device chosen) { return current_device = chosen->id, C_SUCCESS; };
  device.get_device = [](const C_Device chosen) { return chosen->id = current_device, C_SUCCESS; };
  device.query_event = [](const C_Device, C_Event) { return C_SUCCESS; };

  device.device_memory_allocate = device.host_memory_allocate = allocate;
  device.device_memory_deallocate = device.host_memory_deallocate = release;
  device.device_memory_stats = [](const C_Device, size_t* all, size_t* free) {
    return *all = *free = kMemory, C_SUCCESS;
  };
  device.device_max_alloc_size = device.device_max_chunk_size = [](const C_Device, size_t* size) {
    return *size = kMemory, C_SUCCESS;
  };
  device.device_min_chunk_size = [](const C_Device, size_t* size) { return *size = kAlignment, C_SUCCESS; };
  device.memory_copy_h2d = upload;
  device.memory_copy_d2h = download;
  device.async_memory_copy_h2d = on_stream<upload>;
  device.async_memory_copy_d2h = on_stream<download>;
  device.blas_axpby = axpby;
  simulated::add_collectives(device);
}
