// Threads and scratch memory. Sums always run over fixed blocks in a fixed order, so every kernel
// gives the same bits with any number of threads.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "simd.h"

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

namespace fleetx {

extern int thread_count;

// Subnormal numbers cost x86 cores a hundred cycles each, and tiny squared gradients are common.
class FlushSubnormals {
#if defined(__SSE__)
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};

// Each thread starts on its own consecutive share of the tasks, so that one kernel after the other
// finds the same rows in its cache, and then helps with the other shares. OpenMP's loops are no use:
// the runtime that Paddle ships is older than the schedules that compilers now emit.
template <class Body>
void parallel_for(Index tasks, Body body) {
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index stop;
  };
  constexpr int kMostShares = 64;
  Share shares[kMostShares];
  const int count = static_cast<int>(std::min<Index>({tasks, thread_count, kMostShares}));
  for (int i = 0; i < count; ++i) {
    shares[i].next.store(tasks * i / count, std::memory_order_relaxed);
    shares[i].stop = tasks * (i + 1) / count;
  }
#pragma omp parallel num_threads(thread_count) if (count > 1)
  {
    [[maybe_unused]] FlushSubnormals flush;
    for (int i = 0, own = omp_get_thread_num(); i < count; ++i) {
      Share& open = shares[(own + i) % count];
      if (open.next.load(std::memory_order_relaxed) >= open.stop) continue;
      for (Index task; (task = open.next.fetch_add(1, std::memory_order_relaxed)) < open.stop;) body(task);
    }
  }
}

struct Span {
  Index first, count;
};

// One of `shares` nearly equal parts of [0, size), in whole units.
inline Span share(Index size, Index unit, Index number, Index shares) {
  const Index units = ceil_div(size, unit), first = units * number / shares * unit;
  return {first, std::min(size, units * (number + 1) / shares * unit) - first};
}

// An aligned buffer that only grows. Declare it thread_local to reuse it between calls.
class Scratch {
 public:
  float* reserve(Index floats) {
    if (floats > size_) {
      data_.reset(static_cast<float*>(::operator new(floats * sizeof(float), kAlignment)));
      size_ = floats;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<float, Release> data_;
  Index size_ = 0;
};

constexpr Index kRowsPerTask = 32;

template <class Body>
void for_each_row(Index rows, Body body) {
  parallel_for(ceil_div(rows, kRowsPerTask), [&](Index task) {
    const Index stop = std::min(rows, (task + 1) * kRowsPerTask);
    for (Index row = task * kRowsPerTask; row < stop; ++row) body(row);
  });
}

// Calls body(row, partial), which adds to partial[0, width). `sums` receives the total.
template <class Body>
void sum_over_rows(Index rows, Index width, float* sums, Body body) {
  static thread_local Scratch scratch;
  const Index blocks = ceil_div(rows, kRowsPerTask), stride = round_up(width, 16);
  float* partials = scratch.reserve(blocks * stride);
  for_each_row(rows, [&](Index row) {
    float* partial = partials + row / kRowsPerTask * stride;
    if (row % kRowsPerTask == 0) std::fill_n(partial, width, 0.0f);
    body(row, partial);
  });
  for_each_vector(width, [&](Index i, auto count) {
    Vec total{};
    for (Index block = 0; block < blocks; ++block) total += load(partials + block * stride + i, count);
    store(sums + i, total, count);
  });
}

FLEETX_INLINE void add_to(float* sums, Vec v, int count = kLanes) {
  store(sums, load(sums, count) + v, count);
}

}  // namespace fleetx
