// The KL divergence between two models' softmaxes, with the student's cross entropy. As in
// cross_entropy.cc, ranks combine their sums between the two passes.
//
// student is [rows, width], and teacher [rows, shared], for the first `shared` of those tokens.
#include "parallel.h"

namespace fleetx {
namespace {

// The rows of statistics[8, rows]. A sum is of exp((logit - top) / temperature) over the shared
// tokens, but the plain one is over all of the student's, at temperature 1.
enum { kStudentTop, kStudentSum, kTeacherTop, kTeacherSum, kPlainTop, kPlainSum, kPicked, kWeightedGaps };
// The rows of factors[6, rows]. An offset turns (logit - top) / temperature into a log-probability.
enum { kStudentOffset, kTeacherOffset, kPlainOffset, kDivergence, kDivergenceWeight, kLabelWeight };

constexpr Index kBlock = 1024;  // A divergence is a small difference of sums, so blocks add up in double.

// Finite also for a rank that has only padding.
float top_of(const float* logits, Index size) { return std::max(row_max(logits, size), -1e30f); }

}  // namespace

// kWeightedGaps is the sum of exp(a) (a - b), where a and b are the teacher's and the student's
// (logit - top) / temperature, or in `reverse` the student's and the teacher's.
FLEETX_KERNEL fleetx_divergence_statistics(const float* student, const float* teacher, const Index* targets,
                                           float* statistics, double temperature, Index reverse, Index rows,
                                           Index width, Index shared) {
  const float scale = 1 / temperature;
  const bool is_plain = temperature == 1 && width == shared;
  parallel_for(rows, [&](Index row) {
    const float *s = student + row * width, *t = teacher + row * shared;
    const float s_top = top_of(s, shared), t_top = top_of(t, shared);
    const float plain_top = std::max(s_top, top_of(s + shared, width - shared));
    double s_sum = 0, t_sum = 0, plain_sum = 0, gaps = 0;
    for (Index first = 0; first < shared; first += kBlock) {
      Vec s_part{}, t_part{}, gaps_part{};
      for_each_vector(std::min(kBlock, shared - first), [&](Index i, auto count) {
        const Vec x = (load(s + first + i, count) - s_top) * scale, y = (load(t + first + i, count) - t_top) * scale;
        const Vec q = first_lanes(exp(x), count), p = first_lanes(exp(y), count);
        s_part += q, t_part += p, gaps_part += reverse ? q * (x - y) : p * (y - x);
      });
      s_sum += sum_lanes(s_part), t_sum += sum_lanes(t_part), gaps += sum_lanes(gaps_part);
    }
    for (Index first = 0; first < width && !is_plain; first += kBlock) {
      Vec part{};
      for_each_vector(std::min(kBlock, width - first), [&](Index i, auto count) {
        part += first_lanes(exp(load(s + first + i, count) - plain_top), count);
      });
      plain_sum += sum_lanes(part);
    }
    const auto own = [&](int number) -> float& { return statistics[number * rows + row]; };
    own(kStudentTop) = s_top, own(kStudentSum) = s_sum, own(kTeacherTop) = t_top, own(kTeacherSum) = t_sum;
    own(kPlainTop) = plain_top, own(kPlainSum) = is_plain ? s_sum : plain_sum, own(kWeightedGaps) = gaps;
    own(kPicked) = targets[row] >= 0 && targets[row] < width ? s[targets[row]] : 0.0f;
  });
}

// Turns the student's logits into their gradient. If `cap` is not 0, they have been capped, and the
// gradient is that of the logits before.
FLEETX_KERNEL fleetx_divergence_gradient(float* student, const float* teacher, const Index* targets,
                                         const float* statistics, const float* factors, double temperature,
                                         double cap, Index reverse, Index rows, Index width, Index shared) {
  const float scale = 1 / temperature, inverse_cap = cap ? 1 / cap : 0;
  parallel_for(rows, [&](Index row) {
    float* s = student + row * width;
    const float* t = teacher + row * shared;
    const auto own = [&](int number) { return statistics[number * rows + row]; };
    const auto factor = [&](int number) { return factors[number * rows + row]; };
    const float s_top = own(kStudentTop), t_top = own(kTeacherTop), plain_top = own(kPlainTop);
    const float s_offset = factor(kStudentOffset), t_offset = factor(kTeacherOffset);
    const float plain_offset = factor(kPlainOffset), divergence = factor(kDivergence);
    const float weight = factor(kDivergenceWeight) * scale, label_weight = factor(kLabelWeight);
    const auto slope = [&](auto logit) { return 1.0f - logit * inverse_cap * (logit * inverse_cap); };
    const auto finish = [&](Index i, auto count, Vec logit, Vec gradient) {
      if (label_weight != 0) gradient += label_weight * exp(logit - plain_top + plain_offset);
      store(s + i, gradient * slope(logit), count);
    };
    const bool has_target = targets[row] >= 0 && targets[row] < width;
    const float at_target = has_target ? label_weight * slope(s[targets[row]]) : 0.0f;
    for_each_vector(shared, [&](Index i, auto count) {
      const Vec logit = load(s + i, count), log_q = (logit - s_top) * scale + s_offset;
      const Vec log_p = (load(t + i, count) - t_top) * scale + t_offset, q = exp(log_q);
      finish(i, count, logit, weight * (reverse ? q * (log_q - log_p - divergence) : q - exp(log_p)));
    });
    for_each_vector(width - shared,
                    [&](Index i, auto count) { finish(shared + i, count, load(s + shared + i, count), Vec{}); });
    if (has_target) s[targets[row]] -= at_target;
  });
}

}  // namespace fleetx
