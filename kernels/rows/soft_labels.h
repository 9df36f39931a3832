// KL divergence of a student's row of logits from given probabilities t.
//
// With q the student's softmax, a row's value is the sum of t * (ln max(t, floor) - ln q), and its
// gradient is mass * q - t, where mass is the sum of t. That need not be 1.
#pragma once

#include <cfloat>

#include "kernels/rows/distil.h"

namespace lossd {

// The student's fp32 products and the given probabilities, over the same columns.
struct SoftLabelPair {
  Matrix student;
  LogitOptions options;
  Matrix labels;              // of any compute type
  const int32_t* label_rows;  // [rows]: each one's row of `labels`

  LOSSD_HD Row LabelsOf(int64_t row) const { return labels[label_rows[row]]; }

  template <class Team>
  LOSSD_HD void ToLogits(Team& team, int first, Pack& s) const {
    options.ToLogits(s, team.Load(options.bias[0], first));
    FillTail<Team>(s, first, student.cols, kMasked);
  }

  // Writes factor * d value / d raw logit.
  template <class Team>
  LOSSD_HD void Differentiate(Team& team, int64_t row, const DistilStats& stats, float factor,
                              const Row& out) const {
    const Transform& transform = options.transform;
    const float scale = factor * transform.gain();
    // 1 - q at the dominant entry, where mass * q - t would cancel.
    const float miss = -expm1f(-stats.student.sum);
    team.Visit(out.cols, student[row], LabelsOf(row), [&](int first, Pack& s, Pack& t) {
      ToLogits(team, first, s);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const float log_q = stats.student.LogProb(s[i]);
        const float q = FastExp(log_q);
        const float entry = stats.Dominates(log_q) ? stats.of_others * q - t[i] * miss
                                                   : stats.of_teacher * q - t[i];
        t[i] = scale * (transform.capped() ? entry * transform.Slope(s[i]) : entry);
      }
      team.Store(out, first, t);
    });
  }
};

// Scores whole rows, and keeps the gradient of each row's value if asked to.
struct SoftLabelRows {
  SoftLabelPair pair;
  float floor;
  DistilStats* stats;  // [rows], out
  Matrix kept;         // out: the first columns or all, or absent

  int64_t rows() const { return pair.student.rows; }
  int64_t width() const { return pair.student.cols; }
  static int reductions() { return 2; }
  int64_t reread_bytes() const { return (4 + SizeOf(pair.labels.dtype)) * width(); }

  struct Sums {
    float value = 0;
    float others = 0;     // of t, without the dominant entry
    float dominant = 0;   // its t
    float magnitude = 0;  // of |t|
    float entropy = 0;

    LOSSD_HD void Merge(const Sums& other) {
      value += other.value;
      others += other.others;
      dominant += other.dominant;
      magnitude += other.magnitude;
      entropy += other.entropy;
    }
  };

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const int cols = pair.student.cols;
    const auto normalise = [&](LogSum& sum, int first, Pack& s, Pack& /*absent*/) {
      pair.ToLogits(team, first, s);
      sum.Add(s);
    };
    DistilStats result{};
    result.student =
        team.template Reduce<LogSum>(cols, pair.student[row], Row{}, normalise).Close();

    const float least = fmaxf(floor, FLT_MIN);
    const auto fold = [&](Sums& sums, int first, Pack& s, Pack& t) {
      pair.ToLogits(team, first, s);
      const auto each = [&](auto log_of) {
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const float log_q = result.student.LogProb(s[i]);
          const bool dominates = result.Dominates(log_q);
          sums.value += t[i] == 0 ? 0 : t[i] * (log_of(fmaxf(t[i], least)) - log_q);
          sums.others += dominates ? 0 : t[i];
          sums.dominant += dominates ? t[i] : 0;
          sums.magnitude += fabsf(t[i]);
          sums.entropy -= FastExp(log_q) * log_q;
        }
      };
      // Near 1, the fast logarithm errs by more than two confident models differ.
      if (MaxOf(t) > 0.25f) return each([](float x) { return logf(x); });
      each([](float x) { return FastLog(x); });
    };
    const Sums sums = team.template Reduce<Sums>(cols, pair.student[row], pair.LabelsOf(row), fold);
    result.soft = -Unmask(-sums.value);
    result.entropy = sums.entropy;
    result.of_teacher = sums.others + sums.dominant;
    result.of_others = sums.others;
    result.bound = fabsf(pair.options.transform.gain()) * sums.magnitude;
    result.ScaleFor(kept.dtype);
    if (team.leader()) stats[row] = result;
    if (kept) pair.Differentiate(team, row, result, 1 / result.kept_scale, kept[row]);
  }
};

// The gradient of one tile of the student's logits, for rows that SoftLabelRows has scored.
struct SoftLabelTile {
  SoftLabelPair pair;        // the tile's columns
  const DistilStats* stats;  // [rows]
  const float* factors;      // [rows]; null for those of the kept matrix
  Matrix out;

  int64_t rows() const { return out.rows; }
  int64_t width() const { return out.cols; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const DistilStats own = stats[row];
    pair.Differentiate(team, row, own, factors != nullptr ? factors[row] : 1 / own.kept_scale,
                       out[row]);
  }
};

}  // namespace lossd
