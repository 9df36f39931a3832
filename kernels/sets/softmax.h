// The softmax of a row that has members, and its gradient.
//
// The members' logits are known one by one. All other columns are the row's remainder, which a
// dense pass scores as a softmax of its own, with the members left out. Sums over any set of
// members then need no subtraction, so they stay exact however much of the mass the set holds.
#pragma once

#include "kernels/sets/members.h"

namespace lossd {

// A log-sum-exp, as max + ln(1 + others). Without terms it is -inf.
struct SetMass {
  double max = -INFINITY;
  double others = 0;

  LOSSD_HD void Add(double z) {
    if (z == -INFINITY) return;
    if (z > max) {
      others = (others + 1) * expf(static_cast<float>(max - z));
      max = z;
    } else {
      others += expf(static_cast<float>(z - max));
    }
  }
};

// A finished SetMass, which normalises logits.
struct Normaliser {
  double max;
  double log_total;

  LOSSD_HD static Normaliser Of(const SetMass& sum) { return {sum.max, log1p(sum.others)}; }

  LOSSD_HD bool empty() const { return max == -INFINITY && log_total == 0; }
  LOSSD_HD double value() const { return max + log_total; }
  LOSSD_HD double Logp(double z) const { return z == -INFINITY ? z : (z - max) - log_total; }
};

LOSSD_HD float ExpOf(double x) { return expf(static_cast<float>(x)); }
// ln(1 + e^x)
LOSSD_HD double Softplus(double x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }

// What Backward needs of a row. Its domain is its support, or else the whole vocabulary.
struct SetSums {
  Normaliser whole;  // of the members alone, if there was no dense pass
  Normaliser domain;
  Normaliser rest;   // the domain without the score ids
  double remainder;  // the remainder's log-sum-exp, or -inf
  float scored;      // the score ids' share of the domain
  float entropy;     // of `whole`
};

// From the products of members and the statistics of the remainder to the row's results. All
// pointers but `members`, `products` and `logits` begin at the first row.
struct FinishSets {
  int64_t count;
  int64_t first_row;
  Members members;
  const float* products;  // of the members from `first_member` on
  int32_t first_member;
  Matrix bias;  // [1, V] over all ranks, or absent
  LogitOptions options;
  const RowStats* remainders;   // null if there was no dense pass
  const float* rival_products;  // of RowStats::rival, in plain fp32, or null

  // Out. The last two may be null.
  float* logits;  // by member
  SetSums* sums;
  RowStats* stats;  // `logp` is the domain's, and all else the whole vocabulary's
  float* rest_logp;
  float* score_logp;
  const int32_t* score_rows;  // of `score_logp`; null: the row itself

  // A finite mask, such as float32's lowest number, keeps a finite logit: see UnmaskTarget.
  LOSSD_HD float LogitOf(float product, int32_t token, const Transform& transform) const {
    float z[] = {product + bias[0].Get(token)};
    transform.Apply(z);
    return z[0];
  }

  // The remainder with its largest logit redone, which stands for all that matter: see RefineRows.
  LOSSD_HD RowStats Remainder(int64_t i, const Transform& transform) const {
    if (remainders == nullptr) return {.rival_logit = -INFINITY, .rival = kNoColumn};
    RowStats own = remainders[i];
    own.rival_logit = Unmask(own.top());
    if (rival_products != nullptr && own.rival != kNoColumn) {
      const float exact = LogitOf(rival_products[i], own.rival, transform);
      if (fabsf(exact - own.rival_logit) < 1) own.rival_logit = exact;
    }
    return own;
  }

  LOSSD_HD void operator()(int64_t i) const {
    const MemberRow row = members.rows[first_row + i];
    const int32_t* by_slot = members.SlotsOf(first_row + i);
    const Transform transform = options.ForRow(i).transform;
    const RowStats remainder = Remainder(i, transform);
    const double of_remainder = static_cast<double>(remainder.rival_logit) + remainder.log_total;

    RowStats result{.rival_logit = remainder.rival_logit, .rival = remainder.rival};
    SetMass whole;
    SetMass domain;
    SetMass scored;
    SetMass rest;
    whole.Add(of_remainder);
    if (!row.has_support) domain = rest = whole;
    const int32_t target = by_slot[0];
    for (int32_t member = row.begin; member < row.end; ++member) {
      const int32_t token = members.tokens[member];
      const float z = LogitOf(products[member - first_member], token, transform);
      logits[member] = z;
      whole.Add(z);
      if (member == target) {
        result.target_logit = z;
      } else if (z > result.rival_logit || (z == result.rival_logit && token < result.rival)) {
        result.rival_logit = z;
        result.rival = token;
      }
      if (!members.InDomain(row, member)) continue;
      domain.Add(z);
      if ((members.flags[member] & Members::kScored) != 0) {
        scored.Add(z);
      } else {
        rest.Add(z);
      }
    }

    SetSums own{Normaliser::Of(whole), Normaliser::Of(domain), Normaliser::Of(rest), of_remainder};
    const double odds = Normaliser::Of(scored).value() - own.rest.value();
    own.scored = ExpOf(-Softplus(-odds));
    result.logp = static_cast<float>(own.domain.Logp(result.target_logit));
    if (remainders != nullptr) DescribeWhole(row, remainder, own, result);
    sums[i] = own;
    stats[i] = result;
    if (rest_logp != nullptr) rest_logp[i] = static_cast<float>(-Softplus(odds));
    if (score_logp == nullptr) return;
    float* out = score_logp + (score_rows != nullptr ? score_rows[i] : i) * int64_t{members.scores};
    for (int col = 0; col < members.scores; ++col) {
      const int32_t member = by_slot[1 + members.tops + col];
      out[col] = member < 0 ? 0
                 : members.InDomain(row, member)
                     ? static_cast<float>(own.domain.Logp(logits[member]))
                     : -INFINITY;
    }
  }

  LOSSD_HD void DescribeWhole(const MemberRow& row, const RowStats& remainder, SetSums& own,
                              RowStats& result) const {
    double entropy = 0;
    double square = 0;
    const auto add = [&](double z, float own_entropy, float own_square) {
      const double logp = own.whole.Logp(z);
      const double p = ExpOf(logp);
      if (p != 0) entropy += p * (own_entropy - logp);
      square += p * p * own_square;
    };
    add(own.remainder, remainder.entropy, expf(remainder.log_sum_sq));
    for (int32_t member = row.begin; member < row.end; ++member) add(logits[member], 0, 1);
    result.entropy = own.entropy = static_cast<float>(entropy);
    result.log_sum_sq = static_cast<float>(log(square));
    result.log_total = static_cast<float>((own.whole.max - result.top()) + own.whole.log_total);
    result.logit_sum = remainder.logit_sum;  // Scoring leaves no column out of this one.
  }
};

// The gradient of some rows' raw logits: an entry for each member that this rank has, and
// Coefficients for the remainder. All arrays of rows but those of Forward are in the order of
// `rows`.
struct WeighMembers {
  // The derivatives of the loss with respect to a member's two log-probabilities.
  struct Upstream {
    float in_domain;
    float in_whole;
  };
  struct Result {
    Coefficients k;
    float kept_scale;  // see RowStats
    float largest;     // of the finite entries
  };

  int64_t count;
  const int32_t* rows;
  const RowGrad* grads;
  // Each is absent, or has the vector that RowGrad::scores multiplies in row `vector_rows[i]`.
  Matrix of_scores;
  Matrix of_tops;
  const int32_t* vector_rows;
  LogitOptions options;

  // From Forward.
  Members members;
  const float* logits;
  const SetSums* sums;
  const RowStats* remainders;  // or null

  Upstream* upstream;     // scratch, by member
  const int32_t* starts;  // where each row's entries go
  const int32_t* labels;  // what they get for Entries::rows
  int32_t* entry_rows;
  int32_t* entry_columns;
  float* entry_values;
  Result* results;

  // The derivative, with respect to the logit z, of `own` times its log-probability plus
  // `all - own` times those of other ids. It stays exact when p is near 1.
  LOSSD_HD static double OfLogp(double logp, double own, double all) {
    const auto x = static_cast<float>(logp);
    return (own != 0 ? -own * expm1f(x) : 0) - (all != own ? (all - own) * expf(x) : 0);
  }

  struct Totals {
    double in_domain;
    double in_whole;
  };

  // Adds up the upstream gradients of the slots that name each member.
  LOSSD_HD Totals Collect(int64_t i, const MemberRow& row) const {
    const RowGrad& grad = grads[i];
    const int32_t* by_slot = members.SlotsOf(rows[i]);
    for (int32_t member = row.begin; member < row.end; ++member) upstream[member] = {};
    upstream[by_slot[0]].in_domain = grad.logp;
    if (grad.scores == 0) return {grad.logp, 0};
    const Row tops = of_tops[vector_rows[i]];
    for (int col = 0; col < tops.cols; ++col) {
      upstream[by_slot[1 + col]].in_whole = grad.scores * tops.Get(col);
    }
    const Row scores = of_scores[vector_rows[i]];
    for (int col = 0; col < scores.cols; ++col) {
      const int32_t member = by_slot[1 + members.tops + col];
      if (member < 0 || !members.InDomain(row, member)) continue;
      upstream[member].in_domain += grad.scores * scores.Get(col);
    }
    Totals totals{};
    for (int32_t member = row.begin; member < row.end; ++member) {
      totals.in_domain += upstream[member].in_domain;
      totals.in_whole += upstream[member].in_whole;
    }
    return totals;
  }

  LOSSD_HD void operator()(int64_t i) const {
    const RowGrad grad = grads[i];
    const MemberRow row = members.rows[rows[i]];
    const SetSums own = sums[rows[i]];
    const Transform transform = options.ForRow(i).transform;
    const Totals totals = Collect(i, row);
    const bool of_whole = grad.lse != 0 || grad.entropy != 0;
    // A rest without mass is the constant -inf.
    const bool of_rest = grad.rest_logp != 0 && !own.rest.empty();

    // With respect to a member's logit, or to the log-sum-exp of the remainder.
    const auto derivative = [&](double z, Upstream given, bool in_domain, bool scored,
                                float own_entropy) {
      const double logp = own.whole.Logp(z);
      double sum = OfLogp(logp, given.in_whole, totals.in_whole);
      if (const double p = of_whole ? ExpOf(logp) : 0; p != 0) {
        sum += p * (grad.lse - grad.entropy * (logp - own_entropy + own.entropy));
      }
      if (!in_domain) return sum;
      sum += OfLogp(own.domain.Logp(z), given.in_domain, totals.in_domain);
      if (!of_rest) return sum;
      return sum + grad.rest_logp *
                       (scored ? -ExpOf(own.domain.Logp(z)) : ExpOf(own.rest.Logp(z)) * own.scored);
    };

    // Without a gradient, a top far above all logits keeps 0 * e^d from being NaN.
    Result result{{.top = -kLowest}, 0, 0};
    if (remainders != nullptr) {
      const RowStats remainder = remainders[rows[i]];
      const RowGrad of_remainder{
          .lse = static_cast<float>(
              derivative(own.remainder, {}, !row.has_support, false, remainder.entropy)),
          .entropy = grad.entropy != 0 ? grad.entropy * ExpOf(own.whole.Logp(own.remainder)) : 0};
      if (of_remainder.lse != 0 || of_remainder.entropy != 0) {
        result.k = Differentiate(remainder, of_remainder, 0, 1, transform);
        result.kept_scale = remainder.kept_scale;
      }
    }
    result.k.target = -1;
    result.k.entry = 0;

    const int32_t target = members.SlotsOf(rows[i])[0];
    for (int32_t member = row.own_begin, at = starts[i]; member < row.own_end; ++member, ++at) {
      const float z = logits[member];
      const bool scored = (members.flags[member] & Members::kScored) != 0;
      const double of_z = derivative(z, upstream[member], members.InDomain(row, member), scored, 0);
      const float slope = transform.capped() ? transform.Slope(z) : 1;
      const auto value = static_cast<float>(of_z * transform.gain() * slope);
      const int32_t column = members.tokens[member] - options.first_token;
      entry_rows[at] = labels[i];
      entry_columns[at] = column;
      entry_values[at] = value;
      if (fabsf(value) > result.largest && fabsf(value) < INFINITY) result.largest = fabsf(value);
      if (member != target) continue;
      result.k.target = column;
      result.k.entry = value;
    }
    results[i] = result;
  }
};

// Puts entries, times `scale`, in place of what a tile of the gradient holds there.
struct SetEntries {
  int64_t count;
  const int32_t* rows;
  const int32_t* columns;
  const float* values;
  float scale;
  Matrix tile;
  int64_t first_row;
  int64_t first_col;

  LOSSD_HD void operator()(int64_t i) const {
    const int64_t col = columns[i] - first_col;
    if (col >= 0) tile[rows[i] - first_row].Set(static_cast<int>(col), values[i] * scale);
  }
};

// found[row] = whether the row's upstream gradient is not all zeros, in any of its slots that has
// a member.
struct FindUpstream {
  int64_t count;
  const int32_t* positions;
  Matrix of_scores;  // by position, or absent
  Matrix of_tops;
  Members members;
  uint8_t* found;

  LOSSD_HD void operator()(int64_t row) const {
    const Row scores = of_scores[positions[row]];
    const Row tops = of_tops[positions[row]];
    const int32_t* by_score = members.SlotsOf(row) + 1 + members.tops;
    bool any = false;
    for (int col = 0; col < scores.cols && !any; ++col) {
      any = by_score[col] >= 0 && scores.Get(col) != 0;
    }
    for (int col = 0; col < tops.cols && !any; ++col) any = tops.Get(col) != 0;
    found[row] = any ? 1 : 0;
  }
};

}  // namespace lossd
