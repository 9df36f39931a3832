// Compares a student's row of logits with a teacher's.
//
// A row's value is soft_weight * soft + hard_weight * hard. `soft` is a divergence of the
// transformed logits, with the student's padded to the teacher's width by zeros. `hard` is the
// student's cross-entropy before any transform.
#pragma once

#include "kernels/jensen_shannon.h"
#include "kernels/rows/score.h"

namespace lossd {

struct Distillation {
  bool cosine = false;  // else Jensen-Shannon, which is KL(p, q) at beta 0 and KL(q, p) at 1
  Mixture mixture;      // for the cosine, its beta is just a factor
  float soft_weight = 1;
  float hard_weight = 0;
  bool hard = false;  // whether rows have targets
  float floor = 0;    // for a teacher of given probabilities: see soft_labels.h
};

// A running log-sum-exp. The sum leaves out the largest entry's term, which is 1, so that a
// probability near 1 keeps its distance from 1.
struct LogSum {
  float max = kLowest;
  float sum = 0;  // of e^(z - max); ln(1 + that) once Close() has run

  LOSSD_HD void Add(Pack z) {
    // One pass of a bubble sort: z is left with all but the largest of itself and `max`.
    float top = max;
    LOSSD_UNROLL
    for (float& value : z.values) {
      const float smaller = MinKeepingNan(value, top);
      top = fmaxf(top, value);
      value = smaller;
    }
    if (top > max) sum *= FastExp(max - top);
    max = top;
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) sum += FastExp(z[i] - max);
  }
  LOSSD_HD void Merge(const LogSum& other) {
    const LogSum high = other.max > max ? other : *this;
    const LogSum low = other.max > max ? *this : other;
    *this = {high.max, high.sum + (low.sum + low.largest()) * FastExp(low.max - high.max)};
  }
  LOSSD_HD LogSum Close() const { return {max, max > kLowest ? log1pf(sum) : logf(sum)}; }
  LOSSD_HD float LogProb(float z) const { return z - max - sum; }

 private:
  LOSSD_HD float largest() const { return max > kLowest ? 1 : 0; }
};

struct DistilStats {
  float soft;
  float hard;
  float entropy;     // the student's; Jensen-Shannon only
  float bound;       // no entry of the value's gradient is larger
  float kept_scale;  // that gradient = kept_scale * the kept matrix

  // What a column's gradient needs to know of the whole row.
  LogSum student;
  LogSum teacher;
  LogSum raw;
  float of_student;  // Jensen-Shannon: sum of q * dJS/dq. Cosine: the factor on s.
  float of_teacher;  // Cosine: the factor on t. Given probabilities: their sum.
  float of_others;   // Either of those two sums, without the dominant entry.

  // Sets kept_scale from `bound`. Only fp16 needs its range. Equal scales spare the other types a
  // rounding of the hidden states.
  LOSSD_HD void ScaleFor(DType kept) {
    kept_scale = kept == DType::kF16 && bound > 1e-20f ? bound / kHeadroom : 1;
  }

  // Whether the student gives this entry most of its mass. No rounding of the logits changes the
  // answer, as the row must give one entry 78% and this entry need only have half.
  LOSSD_HD bool Dominates(float log_q) const { return student.sum < 0.25f && log_q > -0.69f; }
  // Whether either model finds one of these entries likely. Such packs are rare.
  LOSSD_HD bool AnyLikely(const Pack& s, const Pack& t) const {
    if (-fminf(student.sum, teacher.sum) <= kLikely) return false;  // The row has none.
    return fmaxf(student.LogProb(MaxOf(s)), teacher.LogProb(MaxOf(t))) > kLikely;
  }
};

// Both models' fp32 products over the same columns. The student's may end sooner.
struct DistilPair {
  Distillation kind;
  Matrix student;
  Matrix teacher;
  LogitOptions student_options;
  LogitOptions teacher_options;
  const int32_t* targets;  // [rows]
  bool plain_student;      // no transform and no padding

  // Whether the hard loss can share the soft one's softmax.
  LOSSD_HD bool hard_is_soft() const { return !kind.cosine && plain_student; }

  // Turns products into logits, and returns the student's raw ones.
  template <class Team>
  LOSSD_HD Pack ToLogits(Team& team, int first, Pack& s, Pack& t) const {
    Pack raw = s;
    student_options.AddBias(raw, team.Load(student_options.bias[0], first));
    s = raw;
    student_options.transform.Apply(s.values);
    teacher_options.ToLogits(t, team.Load(teacher_options.bias[0], first));
    FillTail<Team>(raw, first, student.cols, kMasked);
    FillTail<Team>(s, first, teacher.cols, kind.cosine ? 0 : kMasked);
    FillTail<Team>(t, first, teacher.cols, kind.cosine ? 0 : kMasked);
    return raw;
  }

  // Writes factor * d value / d raw logit. `target` counts from the first column in hand.
  template <class Team>
  LOSSD_HD void Differentiate(Team& team, int64_t row, const DistilStats& stats, float factor,
                              int32_t target, const Row& out) const {
    const Transform& transform = student_options.transform;
    const float soft = factor * kind.soft_weight * transform.gain();
    const float hard = factor * kind.hard_weight;
    const float miss = expm1f(-stats.hard);  // q - 1 at the target
    team.Visit(out.cols, student[row], teacher[row], [&](int first, Pack& s, Pack& t) {
      Pack raw = ToLogits(team, first, s, t);
      Pack q{};
      Pack gradient = SoftGradient(s, t, stats, q);
      if (transform.capped()) {
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) gradient[i] *= transform.Slope(s[i]);
      }
      if (kind.hard && !hard_is_soft()) {
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) q[i] = FastExp(stats.raw.LogProb(raw[i]));
      }
      Exchange(q, first, target, miss);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) gradient[i] = soft * gradient[i] + hard * q[i];
      team.Store(out, first, gradient);
    });
  }

  // d soft / d s. Sets q to the student's probabilities, except for the cosine.
  LOSSD_HD Pack SoftGradient(const Pack& s, const Pack& t, const DistilStats& stats,
                             Pack& q) const {
    const Mixture& mixture = kind.mixture;
    Pack gradient;
    const auto each = [&](auto entry) {
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const float log_q = stats.student.LogProb(s[i]);
        q[i] = FastExp(log_q);
        gradient[i] = entry(stats.teacher.LogProb(t[i]), log_q, q[i]);
      }
    };
    if (kind.cosine) {
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) {
        gradient[i] = stats.of_student * s[i] + stats.of_teacher * t[i];
      }
    } else if (mixture.lopsided() || stats.AnyLikely(s, t)) {
      each([&](float log_p, float log_q, float p_q) {
        return PreciseGradient(log_p, log_q, p_q, stats);
      });
    } else if (mixture.beta == 0) {
      each([](float log_p, float /*log_q*/, float p_q) { return p_q - FastExp(log_p); });
    } else if (mixture.complement == 0) {
      each([&](float log_p, float log_q, float p_q) {
        return p_q * (log_q - log_p - stats.of_student);
      });
    } else {
      each([&](float log_p, float log_q, float p_q) {
        return p_q * (mixture.complement * mixture.Fast(log_p, log_q).of_q - stats.of_student);
      });
    }
    return gradient;
  }

  // One entry of SoftGradient, without the cancellation between two numbers near 1.
  LOSSD_HD float PreciseGradient(float log_p, float log_q, float q,
                                 const DistilStats& stats) const {
    if (kind.mixture.beta == 0) return Difference(log_q, log_p);
    // A softmax's gradient sums to 0, so this is minus the sum of the other entries.
    if (stats.Dominates(log_q))
      return stats.of_student * -expm1f(-stats.student.sum) - stats.of_others;
    return q * (PreciseTerms(log_p, log_q).of_q - stats.of_student);
  }

  // An entry adds p * of_p + q * of_q to the divergence.
  LOSSD_HD MixtureRatios PreciseTerms(float log_p, float log_q) const {
    const Mixture& mixture = kind.mixture;
    if (mixture.beta == 0) return {log_p - log_q, 0};
    if (mixture.complement == 0) return {0, log_q - log_p};
    // A row's other threads wait for this one, so a likely entry's neighbours go the fast way.
    const bool needed = mixture.lopsided() || fmaxf(log_p, log_q) > kLikely;
    const MixtureRatios ratios =
        needed ? mixture.Precise(log_p, log_q) : mixture.Fast(log_p, log_q);
    return {mixture.beta * ratios.of_p, mixture.complement * ratios.of_q};
  }

  // e^a - e^b
  LOSSD_COLD static float Difference(float a, float b) {
    return a > b ? -expf(a) * expm1f(b - a) : expf(b) * expm1f(a - b);
  }
};

// Scores whole rows, and keeps the gradient of each row's value if asked to.
struct DistilRows {
  DistilPair pair;
  DistilStats* stats;  // [rows], out
  Matrix kept;         // out: the first columns or all, or absent

  int64_t rows() const { return pair.teacher.rows; }
  int64_t width() const { return pair.teacher.cols; }
  int reductions() const { return pair.kind.cosine ? 1 : 2; }
  int64_t reread_bytes() const { return 8 * width(); }

  // Jensen-Shannon of two bf16 heads of one vocabulary, with no bias and no softcap.
  bool usual() const {
    const auto simple = [](const LogitOptions& options) {
      return !options.bias && !options.transform.capped();
    };
    return !pair.kind.cosine && simple(pair.student_options) && simple(pair.teacher_options) &&
           pair.student.cols == pair.teacher.cols && pair.student.InWholePacksOf(DType::kF32) &&
           pair.teacher.InWholePacksOf(DType::kF32) && kept.InWholePacksOf(DType::kBF16);
  }
  LOSSD_HD DistilRows AsUsual() const {
    DistilRows known = *this;
    known.pair.kind.cosine = false;
    known.pair.student_options = {{}, {pair.student_options.transform.inner}};
    known.pair.teacher_options = {{}, {pair.teacher_options.transform.inner}};
    known.pair.student.dtype = known.pair.teacher.dtype = DType::kF32;
    known.pair.student.cols = pair.teacher.cols;
    known.kept.dtype = DType::kBF16;
    return known;
  }

  struct Norms {
    LogSum student;  // for the cosine, `sum` adds up squares instead
    LogSum teacher;
    LogSum raw;
    float dot = 0;
    float target = 0;

    LOSSD_HD void Merge(const Norms& other) {
      student.Merge(other.student);
      teacher.Merge(other.teacher);
      raw.Merge(other.raw);
      dot += other.dot;
      target += other.target;
    }
  };

  struct Sums {
    float of_p = 0;
    float of_q = 0;  // without `dominant`
    float dominant = 0;
    float largest = 0;  // among the terms of of_q
    float entropy = 0;

    LOSSD_HD void Merge(const Sums& other) {
      of_p += other.of_p;
      of_q += other.of_q;
      dominant += other.dominant;
      largest = fmaxf(largest, other.largest);
      entropy += other.entropy;
    }
  };

  template <class Team>
  LOSSD_HD Norms Measure(Team& team, int64_t row) const {
    const int32_t target = pair.targets[row];
    const auto fold = [&](Norms& norms, int first, Pack& s, Pack& t) {
      const Pack raw = pair.ToLogits(team, first, s, t);
      if (pair.kind.cosine) {
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) {
          norms.student.sum += s[i] * s[i];
          norms.teacher.sum += t[i] * t[i];
          norms.dot += s[i] * t[i];
        }
      } else {
        norms.student.Add(s);
        norms.teacher.Add(t);
      }
      if (pair.kind.hard && !pair.hard_is_soft()) norms.raw.Add(raw);
      // Read again, as `raw` cannot tell a finite mask from -inf.
      if (static_cast<unsigned>(target - first) < kPack) {
        norms.target += pair.student[row].Get(target) + pair.student_options.bias[0].Get(target);
      }
    };
    return team.template Reduce<Norms>(pair.teacher.cols, pair.student[row], pair.teacher[row],
                                       fold);
  }

  // These two fill in `result`, and return a bound on d soft / d s.
  LOSSD_HD float Cosine(const Norms& norms, DistilStats& result) const {
    constexpr float kFloor = 1e-12f;
    const float beta = pair.kind.mixture.beta;
    const float length = fmaxf(sqrtf(norms.student.sum), kFloor);
    const float inverse = 1 / (length * fmaxf(sqrtf(norms.teacher.sum), kFloor));
    const float cosine = norms.dot * inverse;
    result.soft = beta * (1 - cosine);
    result.of_teacher = -beta * inverse;
    result.of_student = length > kFloor ? beta * cosine / (length * length) : 0;
    return 2 * fabsf(beta) / length;
  }

  template <class Team>
  LOSSD_HD float JensenShannon(Team& team, int64_t row, DistilStats& result) const {
    const Mixture& mixture = pair.kind.mixture;
    const auto fold = [&](Sums& sums, int first, Pack& s, Pack& t) {
      pair.ToLogits(team, first, s, t);
      const auto each = [&](auto add) {
        LOSSD_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const float log_q = result.student.LogProb(s[i]);
          const float q = FastExp(log_q);
          const float of_q = q * add(result.teacher.LogProb(t[i]), log_q);
          sums.of_q += of_q;
          sums.largest = fmaxf(sums.largest, fabsf(of_q));
          sums.entropy -= q * log_q;
        }
      };
      if (mixture.lopsided() || result.AnyLikely(s, t)) {
        each([&](float log_p, float log_q) {
          const MixtureRatios terms = pair.PreciseTerms(log_p, log_q);
          sums.of_p += FastExp(log_p) * terms.of_p;
          if (!result.Dominates(log_q)) return terms.of_q;
          sums.dominant += FastExp(log_q) * terms.of_q;
          return 0.0f;
        });
      } else if (mixture.beta == 0) {
        each([&](float log_p, float log_q) {
          sums.of_p += FastExp(log_p) * (log_p - log_q);
          return 0.0f;
        });
      } else if (mixture.complement == 0) {
        each([](float log_p, float log_q) { return log_q - log_p; });
      } else {
        each([&](float log_p, float log_q) {
          const MixtureRatios ratios = mixture.Fast(log_p, log_q);
          sums.of_p += mixture.beta * FastExp(log_p) * ratios.of_p;
          return mixture.complement * ratios.of_q;
        });
      }
    };
    const Sums sums =
        team.template Reduce<Sums>(pair.teacher.cols, pair.student[row], pair.teacher[row], fold);
    result.of_student = sums.of_q + sums.dominant;
    result.of_others = sums.of_q;
    result.soft = -Unmask(-(sums.of_p + result.of_student));
    result.entropy = sums.entropy;
    if (mixture.beta == 0) return 1;
    return fmaxf(sums.largest, fabsf(sums.dominant)) + fabsf(result.of_student) + fabsf(sums.of_q);
  }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const Norms norms = Measure(team, row);
    DistilStats result{};
    result.student = norms.student.Close();
    result.teacher = norms.teacher.Close();
    result.raw = pair.hard_is_soft() ? result.student : norms.raw.Close();
    if (pair.kind.hard) result.hard = -result.raw.LogProb(norms.target);
    const float soft_bound =
        pair.kind.cosine ? Cosine(norms, result) : JensenShannon(team, row, result);
    result.bound =
        fabsf(pair.kind.hard_weight) +
        fabsf(pair.kind.soft_weight * pair.student_options.transform.gain()) * soft_bound;
    result.ScaleFor(kept.dtype);
    if (team.leader()) stats[row] = result;
    if (kept) {
      pair.Differentiate(team, row, result, 1 / result.kept_scale, pair.targets[row], kept[row]);
    }
  }
};

// The gradient of one tile of the student's logits, for rows that DistilRows has scored.
struct DistilTile {
  DistilPair pair;  // the vocabulary from `first_col` on
  int first_col;
  const DistilStats* stats;  // [rows]
  const float* factors;      // [rows]; null for those of the kept matrix
  Matrix out;

  int64_t rows() const { return out.rows; }
  int64_t width() const { return out.cols; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const DistilStats own = stats[row];
    pair.Differentiate(team, row, own, factors != nullptr ? factors[row] : 1 / own.kept_scale,
                       pair.targets[row] - first_col, out[row]);
  }
};

}  // namespace lossd
