// A student's cross-entropy, and its total variation distance from a teacher, on given logits.
//
// With q the student's softmax and p the teacher's, the distance is the sum of |q - p| / 2. Its
// gradient at a logit is q * (sign(q - p) - the mean of that sign under q) / 2.
#pragma once

#include "kernels/rows/distil.h"

namespace lossd {

// The student's mass by the sign of q - p, and the sums that are found along with it. The masses
// add up to 1, but each is summed by itself, so that none is a difference of two numbers near 1.
struct VariationSums {
  float above = 0;
  float equal = 0;
  float below = 0;
  float distance = 0;
  float entropy = 0;

  LOSSD_HD void Merge(const VariationSums& other) {
    above += other.above;
    equal += other.equal;
    below += other.below;
    distance += other.distance;
    entropy += other.entropy;
  }
};

struct VariationStats {
  LogSum student;
  LogSum teacher;
  VariationSums sums;
  float logp = 0;  // the student's, at the target
};

struct LogitPair {
  Matrix student;          // [N, V]
  Matrix teacher;          // [N, V]
  const int32_t* targets;  // [N]; negative where masked

  template <class Team>
  LOSSD_HD void Mask(int first, Pack& z) const {
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) z[i] = ClampMasked(z[i]);
    FillTail<Team>(z, first, student.cols, kMasked);
  }
};

struct VariationRows {
  LogitPair pair;
  VariationStats* stats;  // [N], out; left alone where masked

  int64_t rows() const { return pair.student.rows; }
  int64_t width() const { return pair.student.cols; }
  int64_t reread_bytes() const {
    return (SizeOf(pair.student.dtype) + SizeOf(pair.teacher.dtype)) * width();
  }

  struct Norms {
    LogSum student;
    LogSum teacher;

    LOSSD_HD void Merge(const Norms& other) {
      student.Merge(other.student);
      teacher.Merge(other.teacher);
    }
  };

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const int32_t target = pair.targets[row];
    if (target < 0) return;
    const Row student = pair.student[row];
    const Row teacher = pair.teacher[row];
    const auto normalise = [&](Norms& norms, int first, Pack& s, Pack& t) {
      pair.Mask<Team>(first, s);
      pair.Mask<Team>(first, t);
      norms.student.Add(s);
      norms.teacher.Add(t);
    };
    const Norms norms = team.template Reduce<Norms>(student.cols, student, teacher, normalise);
    VariationStats result;
    result.student = norms.student.Close();
    result.teacher = norms.teacher.Close();
    result.logp = result.student.LogProb(student.Get(target));

    const auto fold = [&](VariationSums& sums, int first, Pack& s, Pack& t) {
      pair.Mask<Team>(first, s);
      pair.Mask<Team>(first, t);
      const auto each = [&](auto difference) {
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const float log_q = result.student.LogProb(s[i]);
          const float log_p = result.teacher.LogProb(t[i]);
          const float q = FastExp(log_q);
          sums.above += log_q > log_p ? q : 0;
          sums.equal += log_q == log_p ? q : 0;
          sums.below += log_q < log_p ? q : 0;
          sums.distance += fabsf(difference(log_q, log_p, q)) / 2;
          sums.entropy -= q * log_q;
        }
      };
      if (result.student.LogProb(MaxOf(s)) > kLikely) {
        return each([](float log_q, float log_p, float /*q*/) {
          return DistilPair::Difference(log_q, log_p);
        });
      }
      each([](float /*log_q*/, float log_p, float q) { return q - FastExp(log_p); });
    };
    result.sums = team.template Reduce<VariationSums>(student.cols, student, teacher, fold);
    if (team.leader()) stats[row] = result;
  }
};

// The gradient of the student's logits, for rows that VariationRows has scored.
struct VariationGradient {
  LogitPair pair;
  const VariationStats* stats;  // [N]
  const RowGrad* grads;         // [N]: `logp`, and `value` for the distance
  Matrix out;                   // [N, V]; zeros where masked

  int64_t rows() const { return out.rows; }
  int64_t width() const { return out.cols; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const int32_t target = pair.targets[row];
    if (target < 0) {
      return team.Visit(out.cols, Row{}, Row{}, [&](int first, Pack& zeros, Pack& /*absent*/) {
        team.Store(out[row], first, zeros);
      });
    }
    const VariationStats own = stats[row];
    const VariationSums& mass = own.sums;
    const float of_logp = grads[row].logp;
    const float half = grads[row].value / 2;
    const float if_above = half * (2 * mass.below + mass.equal);
    const float if_equal = half * (mass.below - mass.above);
    const float if_below = -half * (2 * mass.above + mass.equal);
    const float miss = expm1f(own.logp);  // q - 1 at the target
    team.Visit(out.cols, pair.student[row], pair.teacher[row], [&](int first, Pack& s, Pack& t) {
      pair.Mask<Team>(first, s);
      pair.Mask<Team>(first, t);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const float log_q = own.student.LogProb(s[i]);
        const float log_p = own.teacher.LogProb(t[i]);
        const float gap = log_q - log_p;
        // A teacher's NaN makes `gap` NaN, and so the gradient.
        const float slope = gap > 0 ? if_above : gap < 0 ? if_below : if_equal + gap;
        const float q = FastExp(log_q);
        s[i] = q * slope - of_logp * (first + i == target ? miss : q);
      }
      team.Store(out[row], first, s);
    });
  }
};

}  // namespace lossd
