// The gated delta rule token by token, from and to the states of a cache; see ops/carry.py.
// A sequence gets the same bits wherever it is cut into calls.
#include "delta_tokens.h"

namespace fleetx {
namespace {

constexpr int kStripVectors = 4;

// One value head's way through a chunk of tokens. The columns of its matrix do not depend on each
// other, so a strip of them goes through all tokens while it is in L1.
struct Recurrence {
  const DeltaTokens& tokens;
  Index member, key_size;
  Rows source, between, target;  // the matrix before, among and after these tokens
  const float* overlaps;         // q . k of each token
  const float* upcoming;         // a contiguous matrix that will be read next, if any

  template <int Vectors, class Count>
  FLEETX_INLINE void run_strip(Index col, Count lanes) const {
    for (Index i = 0; i < tokens.count; ++i) {
      const Rows from = (i == 0 ? source : between).from(0, col);
      const Rows to = (i + 1 == tokens.count ? target : between).from(0, col);
      const float *query = tokens.qk()[i], *key = tokens.keys()[i], *value = tokens.values(member)[i] + col;
      const float* ahead = upcoming && i == 0 ? upcoming + col * key_size : nullptr;
      const Gate gate = tokens.gates(member)[i];

      Vec answers[Vectors] = {}, updates[Vectors] = {};
      for (Index row = 0; row < key_size; ++row) {
        for (int c = 0; ahead && c < Vectors * kLanes; c += kLineFloats) prefetch(ahead + row * Vectors * kLanes + c);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          const Vec state = load(from[row] + v * kLanes, lanes);
          answers[v] += query[row] * state, updates[v] += key[row] * state;
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        updates[v] = gate.beta * (load(value + v * kLanes, lanes) - gate.decay * updates[v]);
        store(tokens.outputs(member)[i] + col + v * kLanes, gate.decay * answers[v] + overlaps[i] * updates[v], lanes);
      }
      for (Index row = 0; row < key_size; ++row) {
        const Vec strength = splat(key[row]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          store(to[row] + v * kLanes, gate.decay * load(from[row] + v * kLanes, lanes) + strength * updates[v], lanes);
        }
      }
    }
  }

  void run(Index cols) const {
    Index col = 0;
    for (; col + kStripVectors * kLanes <= cols; col += kStripVectors * kLanes) {
      run_strip<kStripVectors>(col, std::integral_constant<int, kLanes>{});
    }
    for (; col < cols; col += kLanes) run_strip<1>(col, static_cast<int>(std::min<Index>(kLanes, cols - col)));
  }
};

// A slot of -1 has zeros.
struct Stores {
  const DeltaSizes& sizes;
  float *histories, *all_matrices;

  Rows history(Index slot, Index head) const {
    const Index stride = sizes.key_heads * sizes.channels();
    return slot < 0 ? Rows{} : Rows{histories + slot * (sizes.taps - 1) * stride + head * sizes.channels(), stride};
  }
  Rows matrices(Index slot, Index head) const {
    const Index floats = sizes.state_rows() * sizes.value_size;
    return slot < 0 ? Rows{} : Rows{all_matrices + (slot * sizes.key_heads + head) * floats, sizes.value_size};
  }
};

struct Segment {
  Index start, stop, source, target;
};

void run_segment(const DeltaLayer& layer, const Stores& stores, Index head, Segment segment, Rows upcoming, float* y,
                 Bf16* rounded_y) {
  static thread_local DeltaTokens own_tokens;
  static thread_local Buffer buffer;
  DeltaTokens& tokens = own_tokens;
  const Index key_size = layer.key_size;
  const Rows between = buffer.reserve(layer.state_rows(), layer.value_size);
  Rows history = stores.history(segment.source, head), source = stores.matrices(segment.source, head);
  if (!source) copy_rows({}, source = between, layer.state_rows(), layer.value_size);

  for (Index first = segment.start; first < segment.stop; first += kChunk) {
    const bool is_last = first + kChunk >= segment.stop;
    const Rows target = is_last ? stores.matrices(segment.target, head) : between;
    tokens.read(layer, head, {first, std::min(kChunk, segment.stop - first)}, history);
    float overlaps[kChunk];
    for (Index i = 0; i < tokens.count; ++i) overlaps[i] = dot(tokens.qk()[i], tokens.keys()[i], key_size);
    for (Index member = 0; member < layer.group; ++member) {
      const Index row = member * key_size;
      const float* next = is_last ? upcoming.from(row).data : nullptr;
      const Recurrence recurrence{tokens, member, key_size, source.from(row), between.from(row), target.from(row), overlaps, next};
      recurrence.run(layer.value_size);
    }
    tokens.write(y, rounded_y);
    history = tokens.history(), source = between;
  }
  copy_rows(history, stores.history(segment.target, head), layer.taps - 1, layer.channels());
}

}  // namespace

FLEETX_KERNEL fleetx_carried_delta_rule(const float* qkvz, const float* ba, const float* convolution, const float* a_log,
                                        const float* dt_bias, const float* norm, float* y, Bf16* rounded_y,
                                        float* histories, float* matrices, const Index* starts, const Index* sources,
                                        const Index* targets, Index segments, const Index* sizes, double epsilon) {
  const DeltaLayer layer{DeltaSizes::at(sizes), qkvz, false, ba, convolution, a_log, dt_bias, norm, epsilon};
  const Stores stores{layer, histories, matrices};
  parallel_for(layer.key_heads, [&](Index head) {
    for (Index i = 0; i < segments; ++i) {
      // A thread's next task is usually the next head.
      const Index next = (i + 1) % segments, next_head = head + (next == 0);
      const Rows upcoming = next_head < layer.key_heads ? stores.matrices(sources[next], next_head) : Rows{};
      run_segment(layer, stores, head, {starts[i], starts[i + 1], sources[i], targets[i]}, upcoming, y, rounded_y);
    }
  });
}

}  // namespace fleetx
