// Distillation from a teacher's stored top-k log-probabilities.
//
// Both models are reduced to one bucket for each of a position's distinct ids, and one for the rest
// of the vocabulary. A row's value is JS(beta) of those buckets.

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "engine/losses/given_top_k.h"
#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "lossd/v1/telemetry.pb.h"

namespace lossd {
namespace {

using Options = v1::TopKDistillationOptions;
using Reduction = v1::CrossEntropyOptions;

// p is the teacher's probability and q the student's.
struct Bucket {
  double log_p;
  double p;
  double log_q;
  double q = 0;
  double slope = 0;  // of the row's value, with respect to log_q
};

// a * (ln a - ln b), which is 0 where a is.
double WeightedGap(double a, double log_a, double log_b) {
  return a == 0 ? 0 : a * (log_a - log_b);
}

// Returns a bucket's term, and sets its slope up to a multiple of q.
double Compare(Bucket& bucket, double beta) {
  auto& [log_p, p, log_q, q, slope] = bucket;
  if (beta == 0) {
    slope = -p;
    return WeightedGap(p, log_p, log_q);
  }
  if (beta == 1) return slope = WeightedGap(q, log_q, log_p);
  // A mixture that underflows belongs to two terms that do too.
  const double log_m = std::log(std::max(beta * p + (1 - beta) * q, DBL_MIN));
  slope = (1 - beta) * WeightedGap(q, log_q, log_m);
  return beta * WeightedGap(p, log_p, log_m) + slope;
}

class TopKDistillation : public Loss {
 public:
  static Roles Declare(const Options& /*options*/) {
    return {{"student_input", "student_weight", "student_bias"}, {}, "temperature"};
  }

  static void Check(const Options& options, Warnings& /*warnings*/) {
    RequireFraction("beta", options.beta());
    RequireFraction("eps", options.eps());
  }

  TopKDistillation(const Options& options, Inputs& inputs) : beta_(options.beta()) {
    inputs.ReadModel(task_, 0);
    AddRowsMaskedByLabels(task_, inputs, "shift_labels", options.ignore_index());
    teacher_ = GivenTopK(task_, inputs, "teacher_ids", "teacher_logp");
    // No target's logp is read, but scoring is quickest around a likely one.
    for (int64_t row = 0; row < task_.rows(); ++row) task_.targets[row] = teacher_.LikeliestOf(row);
    ReadRests(options, inputs);
    if (options.reduction() == Reduction::NONE) task_.outputs["loss"].shape = task_.shape;
    if (options.reduction() == Reduction::MEAN) share_ = 1 / AtLeastOne(task_.rows());
  }

  TensorMap Outputs(const Scores& scores) const override {
    std::vector<Bucket> buckets;
    const auto value = [&](int64_t row) { return share_ * Evaluate(row, scores, buckets); };
    return {{"loss", task_.reduced() ? Scalar(SumOverRows(value)) : PerPosition(value)}};
  }

  void Differentiate(const std::string& /*output*/, RowRange rows, const Scores& scores,
                     std::span<RowGrad> grads) const override {
    std::vector<Bucket> buckets;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      Evaluate(row, scores, buckets);
      grads[row].rest_logp = share_ * buckets.back().slope;
      grads[row].scores = share_;
    }
  }

  void DifferentiateScores(int64_t row, const Scores& scores,
                           std::span<float> grads) const override {
    std::vector<Bucket> buckets;
    Evaluate(row, scores, buckets);
    std::ranges::fill(grads, 0.0f);
    auto bucket = buckets.begin();
    for (const auto& entry : teacher_.EntriesOf(row)) grads[entry.slot] = (bucket++)->slope;
  }

  v1::Training Observe(const Scores& scores) const override {
    std::vector<Bucket> buckets;
    const double sum = SumOverRows([&](int64_t row) { return Evaluate(row, scores, buckets); });
    return ObserveWith(sum / AtLeastOne(task_.rows()), scores);
  }

  std::optional<BadValue> FindBadValue(const Scores& scores) const override {
    for (int64_t row = 0; row < task_.rows(); ++row) {
      // The bias may ban the target, which is not the caller's choice here.
      if (std::isnan(scores.logp[row])) return BadValue{row, "logp", NAN};
      if (std::isnan(teacher_.RestOf(row))) return BadValue{row, "teacher_logp", NAN};
      if (std::isnan(log_rests_[row])) return BadValue{row, "teacher_rest_logp", NAN};
    }
    return std::nullopt;
  }

 private:
  void ReadRests(const Options& options, Inputs& inputs) {
    const std::string name = "teacher_rest_logp";
    const bool given = inputs.Has(name);
    if (given) inputs.SkipOption("eps", name + " is given");
    const Broadcast log_rests =
        given ? inputs.Spread(name, task_.shape, {task_.shape}) : Broadcast();
    for (int64_t row = 0; row < task_.rows(); ++row) {
      if (std::ssize(teacher_.EntriesOf(row)) == task_.model.vocab) {
        log_rests_.push_back(-INFINITY);  // Whatever the teacher's sum lacks is rounding.
      } else {
        log_rests_.push_back(given ? log_rests[task_.positions[row]]
                                   : std::log(std::max(teacher_.RestOf(row), options.eps())));
      }
    }
  }

  // Returns the row's value, and leaves its buckets in `buckets`, with the rest last.
  double Evaluate(int64_t row, const Scores& scores, std::vector<Bucket>& buckets) const {
    const std::span<const float> own = teacher_.OwnLogp(row, scores);
    buckets.clear();
    buckets.reserve(own.size() + 1);
    for (const auto& entry : teacher_.EntriesOf(row)) {
      buckets.push_back({entry.logp, entry.prob, own[entry.slot]});
    }
    buckets.push_back({log_rests_[row], std::exp(log_rests_[row]), scores.rest_logp[row]});

    // The student's buckets add up to 1 but for their rounding to fp32. Dividing by their sum makes
    // a bucket near 1 as exact as the small ones beside it.
    double total = 0;
    for (Bucket& bucket : buckets) total += bucket.q = std::exp(bucket.log_q);
    const double log_total = std::log(total);
    double value = 0;
    double slopes = 0;
    for (Bucket& bucket : buckets) {
      bucket.q /= total;
      bucket.log_q -= log_total;
      value += Compare(bucket, beta_);
      slopes += bucket.slope;
    }
    // The sum of q has no gradient, so any multiple of q may leave the slopes. With the one that
    // makes them add up to 0, the softmax's Jacobian leaves the engine nothing to cancel in fp32.
    for (Bucket& bucket : buckets) bucket.slope -= slopes * bucket.q;
    return value;
  }

  double beta_;
  double share_ = 1;
  GivenTopK teacher_;
  std::vector<double> log_rests_;  // the teacher's, by row
};

}  // namespace

const LossKind kinds::kTopKDistillation = KindOf<TopKDistillation, &v1::Loss::top_k_distillation>();

}  // namespace lossd
