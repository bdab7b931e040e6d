// The gated delta rule over trees of tokens, forward and backward. Forward keeps only the state at
// the end of each stretch that others continue. Backward computes a stretch's chunks again from there,
// so what it works on stays in the cache however long the sequence is.
#include "delta_chunk.h"

namespace fleetx {
namespace {

constexpr Index kLeastTaskTokens = 256;

// A row of `Tree.stretches`.
struct Stretch {
  Index first, count, parent, slot;

  Index chunks() const { return ceil_div(count, kChunk); }
  Span chunk(Index number) const { return {first + number * kChunk, std::min(kChunk, count - number * kChunk)}; }
};

// Runs of stretches that make whole trees. A task takes one run for one key head.
std::vector<Span> runs_of(const Stretch* stretches, Index count) {
  std::vector<Span> runs;
  for (Index p = 0; p < count; ++p) {
    const bool is_full = p == 0 || stretches[p].first - stretches[runs.back().first].first >= kLeastTaskTokens;
    if (is_full && stretches[p].parent < 0) runs.push_back({p, 0});
    ++runs.back().count;
  }
  return runs;
}

struct State {
  Rows history, matrices;
};

// `kept` is [slots, key heads, floats of a state].
State kept_state(const DeltaSizes& sizes, float* kept, Index slot, Index head) {
  const Index history = (sizes.taps - 1) * sizes.channels();
  float* own = kept + (slot * sizes.key_heads + head) * (history + sizes.state_rows() * sizes.value_size);
  return {{own, sizes.channels()}, {own + history, sizes.value_size}};
}

void forward_run(const DeltaLayer& layer, Index head, const Stretch* stretches, Span run, float* kept, float* y,
                 Bf16* rounded_y) {
  static thread_local DeltaChunk chunk;
  static thread_local Buffer buffer;
  const Rows matrices = buffer.reserve(layer.state_rows(), layer.value_size);
  for (Index p = run.first; p < run.first + run.count; ++p) {
    const Stretch& stretch = stretches[p];
    State state;
    if (stretch.parent >= 0) {
      const State start = kept_state(layer, kept, stretches[stretch.parent].slot, head);
      if (stretch.parent != p - 1) copy_rows(start.matrices, matrices, layer.state_rows(), layer.value_size);
      state = {start.history, matrices};
    }
    for (Index c = 0; c < stretch.chunks(); ++c) {
      const bool is_continued = c + 1 < stretch.chunks() || stretch.slot >= 0;
      chunk.read(layer, head, stretch.chunk(c), state.history);
      chunk.forward(layer, state.matrices, is_continued ? matrices : Rows{});
      chunk.write(y, rounded_y);
      state = {chunk.history(), matrices};
    }
    if (stretch.slot >= 0) {
      const State end = kept_state(layer, kept, stretch.slot, head);
      copy_rows(state.history, end.history, layer.taps - 1, layer.channels());
      copy_rows(matrices, end.matrices, layer.state_rows(), layer.value_size);
    }
  }
}

// `d_state` comes with the gradient of the stretch's last state, if it is continued, and leaves with that of `start`.
void backward_stretch(const DeltaLayer& layer, Index head, const Stretch& stretch, State start, const float* dy,
                    State d_state, const DeltaGradients& d) {
  struct Step {
    DeltaChunk chunk;
    Buffer matrices;  // before it
  };
  static thread_local std::vector<Step> own_steps;
  std::vector<Step>& steps = own_steps;
  const Index count = stretch.chunks();
  if (static_cast<Index>(steps.size()) < count) steps.resize(count);
  for (Index c = 0; c < count; ++c) steps[c].matrices.reserve(layer.state_rows(), layer.value_size);
  if (start.matrices) copy_rows(start.matrices, steps[0].matrices, layer.state_rows(), layer.value_size);
  const auto before = [&](Index c) { return c < count && (c > 0 || start.matrices) ? Rows{steps[c].matrices} : Rows{}; };

  for (Index c = 0; c < count; ++c) {
    steps[c].chunk.read(layer, head, stretch.chunk(c), c ? steps[c - 1].chunk.history() : start.history, true);
    steps[c].chunk.forward(layer, before(c), before(c + 1));
  }
  if (stretch.slot < 0) copy_rows({}, d_state.history, layer.taps - 1, layer.channels());
  for (Index c = count - 1; c >= 0; --c) {
    const bool is_continued = c + 1 < count || stretch.slot >= 0;
    steps[c].chunk.backward(layer, before(c), dy, d_state.matrices, is_continued, d_state.history, d);
  }
}

// Against the depth-first order, the gradients of the states that still wait for branches form a stack.
void backward_run(const DeltaLayer& layer, Index head, const Stretch* stretches, Span run, float* kept, const float* dy,
                  const DeltaGradients& d) {
  struct Waiting {
    Index stretch;
    Buffer history, matrices;
  };
  static thread_local std::vector<Waiting> stack;
  Index top = -1;
  for (Index p = run.first + run.count - 1; p >= run.first; --p) {
    const Stretch& stretch = stretches[p];
    if (stretch.slot < 0 && ++top == static_cast<Index>(stack.size())) stack.emplace_back();
    const State d_state{stack[top].history.reserve(layer.taps - 1, layer.channels()),
                        stack[top].matrices.reserve(layer.state_rows(), layer.value_size)};
    const State start = stretch.parent < 0 ? State{} : kept_state(layer, kept, stretches[stretch.parent].slot, head);
    backward_stretch(layer, head, stretch, start, dy, d_state, d);

    if (stretch.parent < 0) {
      --top;
    } else if (top > 0 && stack[top - 1].stretch == stretch.parent) {
      const Waiting& sum = stack[--top];
      for (Index i = 0; i < layer.taps - 1; ++i) add_row(d_state.history[i], 1, sum.history[i], layer.channels());
      for (Index i = 0; i < layer.state_rows(); ++i) add_row(d_state.matrices[i], 1, sum.matrices[i], layer.value_size);
    } else {
      stack[top].stretch = stretch.parent;
    }
  }
}

}  // namespace

FLEETX_KERNEL fleetx_delta_rule_forward(const float* qkvz, const float* ba, const float* convolution, const float* a_log,
                                        const float* dt_bias, const float* norm, float* y, Bf16* rounded_qkvz,
                                        Bf16* rounded_y, float* kept, const Index* stretches, Index stretch_count,
                                        const Index* sizes, double epsilon) {
  const DeltaLayer layer{DeltaSizes::at(sizes), qkvz, false, ba, convolution, a_log, dt_bias, norm, epsilon, rounded_qkvz};
  const Stretch* all = reinterpret_cast<const Stretch*>(stretches);
  const std::vector<Span> runs = runs_of(all, stretch_count);
  parallel_for(runs.size() * layer.key_heads, [&](Index task) {
    forward_run(layer, task % layer.key_heads, all, runs[task / layer.key_heads], kept, y, rounded_y);
  });
}

FLEETX_KERNEL fleetx_delta_rule_backward(const void* qkvz, Index is_bfloat16, const float* ba, const float* convolution,
                                         const float* a_log, const float* dt_bias, const float* norm, float* kept,
                                         const float* dy, float* d_qkvz, float* d_ba, float* d_convolution,
                                         float* d_a_log, float* d_dt_bias, float* d_norm, const Index* stretches,
                                         Index stretch_count, const Index* sizes, double epsilon) {
  const DeltaLayer layer{DeltaSizes::at(sizes), qkvz, is_bfloat16, ba, convolution, a_log, dt_bias, norm, epsilon};
  const Stretch* all = reinterpret_cast<const Stretch*>(stretches);
  const std::vector<Span> runs = runs_of(all, stretch_count);
  const Index heads = layer.key_heads, group = layer.group, channels = layer.channels(), tasks = runs.size() * heads;

  // Each task has sums of its own for the weights, which are then added up in a fixed order.
  static thread_local Buffer buffer;
  const Index gates_from = layer.taps * channels, floats = gates_from + 2 * group + layer.value_size;
  const Rows partials = buffer.reserve(tasks, floats);
  const auto gradients_of = [&](Index task) {
    float* gates = partials[task] + gates_from;
    return DeltaGradients{d_qkvz, d_ba, {partials[task], channels}, gates, gates + group, gates + 2 * group};
  };
  parallel_for(tasks, [&](Index task) {
    std::fill_n(partials[task], floats, 0.0f);
    backward_run(layer, task % heads, all, runs[task / heads], kept, dy, gradients_of(task));
  });
  parallel_for(heads, [&](Index head) {
    for (Index task = head + heads; task < tasks; task += heads) add_row(partials[task], 1, partials[head], floats);
    const DeltaGradients sums = gradients_of(head);
    copy_rows(sums.convolution, {d_convolution + head * channels, heads * channels}, layer.taps, channels);
    std::copy_n(sums.a_log, group, d_a_log + head * group);
    std::copy_n(sums.dt_bias, group, d_dt_bias + head * group);
  });
  std::fill_n(d_norm, layer.value_size, 0.0f);
  for (Index head = 0; head < heads; ++head) add_row(gradients_of(head).norm, 1, d_norm, layer.value_size);
}

}  // namespace fleetx
