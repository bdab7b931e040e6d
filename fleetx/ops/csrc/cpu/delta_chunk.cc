#include "delta_chunk.h"

#include <cmath>

namespace fleetx {
namespace {

// One value head's weights among the tokens of a chunk.
struct Couplings {
  float from_start[kChunk];       // G
  float decays[kChunk][kChunk];   // D, in the lower triangle
  float reads[kChunk][kChunk];    // what o[i] takes of u[j]
  float updates[kChunk][kChunk];  // what u[i] takes of u[j], below the diagonal

  Couplings(const Gate* gates, Rows products, Index count) : reads{} {
    float log_decay = 0;
    for (Index i = 0; i < count; ++i) {
      const Gate gate = gates[i];
      const float *of_query = products[i], *of_key = products[count + i];
      from_start[i] = std::exp(log_decay += gate.log_decay);
      for (Index j = 0; j < i; ++j) {
        const float decay = decays[i][j] = decays[i - 1][j] * gate.decay;
        reads[i][j] = decay * of_query[j];
        updates[i][j] = -gate.beta * decay * of_key[j];
      }
      decays[i][i] = 1, reads[i][i] = of_query[i];
    }
  }
};

Rows rows_of(float (&square)[kChunk][kChunk]) { return {square[0], kChunk}; }

// c[i, j] = a[i] . b[j] for j <= i, in both halves of a[2 * count, size].
void multiply_pairs(Rows a, Rows b, Rows c, Index count, Index size) {
  static thread_local Buffer turned;
  transpose_rows(b, turned.reserve(size, kChunk), count, size);
  for (Index half : {Index{0}, count}) {
    multiply_small(a.from(half), turned, c.from(half), count, count, size, {}, Triangle::kLowerResult);
  }
}

float dot_rows(Rows a, Rows b, Index rows, Index cols) {
  Vec total{};
  for (Index row = 0; row < rows; ++row) {
    Vec own{};
    for_each_vector(cols, [&](Index i, auto count) { own += load(a[row] + i, count) * load(b[row] + i, count); });
    total += own;
  }
  return sum_lanes(total);
}

// The gradients of a chunk's queries and keys, and of their products, summed over the value heads.
struct KeyGradients {
  Rows qk;
  float of_queries[kChunk][kChunk] = {};  // in the lower triangle
  float of_keys[kChunk][kChunk] = {};     // symmetric
};

// The gradient of a token's log decay is the sum over all terms that this decay is a factor of.
struct DecayTerms {
  float until[kChunk] = {};  // with the decays of all tokens up to this one
  float after[kChunk] = {};  // with those of all later tokens
};

// One value head's part of backward.
struct HeadBackward {
  const DeltaSizes& sizes;
  Index count;
  Rows qk, u;
  Couplings& couplings;
  KeyGradients& d_keys;
  Rows d_both;  // the gradient of o, and below it that of v
  DecayTerms terms = {};

  // a[rows, value size] times the transpose of a state.
  Rows times_transposed(Rows a, Index rows, Rows state) const {
    static thread_local Buffer turned, result;
    transpose_rows(state, turned.reserve(sizes.value_size, sizes.key_size), sizes.key_size, sizes.value_size);
    multiply_small(a, turned, result.reserve(2 * kChunk, sizes.key_size), rows, sizes.key_size, sizes.value_size);
    return result;
  }

  void from_next_state(Rows d_next) {
    const Rows keys = qk.from(count), du = d_both.from(count), dk = times_transposed(u, count, d_next);
    multiply_small(keys, d_next, du, count, sizes.value_size, sizes.key_size);
    for (Index j = 0; j < count; ++j) {
      const float decay = couplings.decays[count - 1][j];
      scale_row(du[j], decay, du[j], sizes.value_size);
      add_row(dk[j], decay, d_keys.qk[count + j], sizes.key_size);
      terms.after[j] = decay * dot(dk[j], keys[j], sizes.key_size);
    }
  }

  void to_values(const Gate* gates, bool is_continued, Rows dv, float* d_log_betas) {
    const Index size = sizes.value_size;
    const Rows du = d_both.from(count);
    multiply_small(rows_of(couplings.reads).transposed(), d_both, du, count, size, count, {is_continued ? du : Rows{}},
                   Triangle::kUpperFactor);
    substitute_back(rows_of(couplings.updates), du, count, size);
    for (Index i = 0; i < count; ++i) {
      d_log_betas[i] = dot(du[i], u[i], size);
      scale_row(du[i], gates[i].beta, du[i], size);
    }
    copy_rows(du, dv, count, size);
  }

  // It spoils d_both.
  void to_state(Rows state, Rows d_state, bool is_continued) {
    const Index key_size = sizes.key_size, value_size = sizes.value_size;
    const float whole_decay = couplings.from_start[count - 1];
    for (Index i = 0; i < count; ++i) {
      scale_row(d_both[i], couplings.from_start[i], d_both[i], value_size);
      scale_row(d_both[count + i], -couplings.from_start[i], d_both[count + i], value_size);
    }
    const Rows d_qk = times_transposed(d_both, 2 * count, state);
    for (Index row = 0; row < 2 * count; ++row) {
      add_row(d_qk[row], 1, d_keys.qk[row], key_size);
      terms.until[row < count ? row : row - count] += dot(d_qk[row], qk[row], key_size);
    }
    if (is_continued) terms.until[count - 1] += whole_decay * dot_rows(state, d_state, key_size, value_size);
    multiply_small(qk.transposed(), d_both, d_state, key_size, value_size, 2 * count,
                   {is_continued ? d_state : Rows{}, whole_decay});
  }

  // `pairs` has the products of d_both with u.
  void to_couplings(Rows products, Rows pairs, float* d_log_decays) {
    float until = 0;
    for (Index i = count - 1; i >= 0; --i) {
      float across = 0;
      for (Index j = 0; j < i; ++j) {
        const float decay = couplings.decays[i][j];
        const float of_query = decay * pairs[i][j], of_key = -decay * pairs[count + i][j];
        d_keys.of_queries[i][j] += of_query;
        d_keys.of_keys[j][i] = d_keys.of_keys[i][j] += of_key;
        across += terms.after[j] += of_query * products[i][j] + of_key * products[count + i][j];
      }
      d_keys.of_queries[i][i] += pairs[i][i];
      d_log_decays[i] = (until += terms.until[i]) + across;
    }
  }
};

}  // namespace

void DeltaChunk::forward(const DeltaSizes& sizes, Rows states, Rows next_states) {
  const Index key_size = sizes.key_size, value_size = sizes.value_size;
  static thread_local Buffer buffer;
  const Rows spare = buffer.reserve(2 * kChunk, value_size);
  multiply_pairs(qk(), keys(), products_.reserve(2 * kChunk, kChunk), count, key_size);

  for (Index member = 0; member < sizes.group; ++member) {
    const Rows state = states.from(member * key_size), next = next_states.from(member * key_size);
    const Rows u = values(member), o = outputs(member);
    Couplings couplings(gates(member), products_, count);
    if (state) multiply_small(qk(), state, spare, 2 * count, value_size, key_size);
    for (Index i = 0; i < count; ++i) {
      if (state) {
        scale_row(spare[i], couplings.from_start[i], o[i], value_size);
        add_row(spare[count + i], -couplings.from_start[i], u[i], value_size);
      }
      scale_row(u[i], gates(member)[i].beta, u[i], value_size);
    }
    substitute(rows_of(couplings.updates), u, count, value_size);
    multiply_small(rows_of(couplings.reads), u, o, count, value_size, count, {state ? o : Rows{}}, Triangle::kLowerFactor);
    if (!next) continue;
    for (Index j = 0; j < count; ++j) scale_row(u[j], couplings.decays[count - 1][j], spare[j], value_size);
    multiply_small(keys().transposed(), spare, next, key_size, value_size, count, {state, couplings.from_start[count - 1]});
  }
}

void DeltaChunk::backward(const DeltaSizes& sizes, Rows states, const float* dy, Rows d_states, bool is_continued,
                          Rows d_history, const DeltaGradients& d) const {
  const Index key_size = sizes.key_size, value_size = sizes.value_size;
  static thread_local Buffer buffers[4];
  const Rows d_both = buffers[0].reserve(2 * kChunk, value_size), pairs = buffers[1].reserve(2 * kChunk, kChunk);
  const Rows d_values = buffers[2].reserve(sizes.group * kChunk, value_size);
  KeyGradients d_keys{buffers[3].reserve(2 * kChunk, key_size)};
  copy_rows({}, d_keys.qk, 2 * count, key_size);

  for (Index member = 0; member < sizes.group; ++member) {
    const Rows state = states.from(member * key_size), d_state = d_states.from(member * key_size);
    Couplings couplings(gates(member), products_, count);
    HeadBackward head{sizes, count, qk(), values(member), couplings, d_keys, d_both};
    float d_log_decays[kChunk], d_log_betas[kChunk];
    write_backward(member, dy, d_both, d);
    if (is_continued) head.from_next_state(d_state);
    head.to_values(gates(member), is_continued, d_values.from(member * kChunk), d_log_betas);
    multiply_pairs(d_both, values(member), pairs, count, value_size);
    if (state) head.to_state(state, d_state, is_continued);
    head.to_couplings(products_, pairs, d_log_decays);
    gates_backward(member, d_log_decays, d_log_betas, d);
  }
  const Rows dq = d_keys.qk, dk = dq.from(count), of_queries = rows_of(d_keys.of_queries);
  multiply_small(of_queries, keys(), dq, count, key_size, count, {dq}, Triangle::kLowerFactor);
  multiply_small(of_queries.transposed(), qk(), dk, count, key_size, count, {dk}, Triangle::kUpperFactor);
  multiply_small(rows_of(d_keys.of_keys), keys(), dk, count, key_size, count, {dk});
  read_backward(d_keys.qk, d_values, d_history, d);
}

}  // namespace fleetx
