// Reduces rows of logits to their statistics.
#pragma once

#include "kernels/rows/team.h"

namespace lossd {

// One bit for each column of each row, the lowest first. Absent without `words`.
struct BitRows {
  const uint32_t* words = nullptr;
  int64_t stride = 0;  // in words

  // Rows are padded to the 256 columns that a fused GEMM reads at once.
  static int64_t StrideFor(int64_t cols) { return RoundUp(cols, 256) / 32; }

  LOSSD_HD explicit operator bool() const { return words != nullptr; }
  LOSSD_HD BitRows From(int64_t row) const {
    return {words != nullptr ? words + row * stride : nullptr, stride};
  }
  // In the first row's pack that begins at `first`, puts `value` where a bit is set.
  LOSSD_HD void Replace(Pack& pack, int first, float value) const {
    const uint32_t bits = words[first / 32] >> first % 32;
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) pack[i] = (bits >> i & 1) != 0 ? value : pack[i];
  }
};

// What turns a model's products into logits, over the columns in hand.
struct LogitOptions {
  Matrix bias;  // [1, cols] fp32, or absent
  Transform transform;
  Matrix class_weights = {};  // [1, cols] fp32, or absent
  bool extras = false;        // whether logit_sum and argmax are needed
  // Without `extras`, RowStats::rival is only found if its logit is at least this far from 0.
  float track_from = INFINITY;
  // Where a rank's slice begins. RowStats::rival counts from the start of the vocabulary; targets
  // count from here, and are -1 on the other ranks.
  int32_t first_token = 0;
  // These two are by row, for the rows in hand.
  const float* temperatures = nullptr;  // which divide what `transform` gives
  // Columns that scoring leaves out, as it does the target. The statistics are then those of a
  // softmax over the other columns alone, with no target. Only `logit_sum` still has them all.
  BitRows excluded = {};
  // [cols, r] in the compute type, or absent: further columns of the weight, such as LoRA's B. The
  // hidden states then have r more columns too. Only what forms the products reads this.
  Matrix adapter = {};

  // For a kernel that works on one row.
  LOSSD_HD LogitOptions ForRow(int64_t row) const {
    LogitOptions own = *this;
    if (temperatures != nullptr) own.transform = transform.Over(temperatures[row]);
    own.temperatures = nullptr;
    own.excluded = excluded.From(row);
    return own;
  }
  // For the rows from `first` on.
  LogitOptions From(int64_t first) const {
    LogitOptions later = *this;
    if (temperatures != nullptr) later.temperatures += first;
    later.excluded = excluded.From(first);
    return later;
  }

  LOSSD_HD bool Tracks(float max) const { return extras || fabsf(max) >= track_from; }
  LOSSD_HD bool plain() const { return !bias && transform.identity() && !class_weights && !extras; }

  // The usual ones are a scale or temperature at most. See team.h.
  bool usual() const {
    return !bias && !transform.capped() && !class_weights && !extras && temperatures == nullptr &&
           !excluded;
  }
  LOSSD_HD LogitOptions AsUsual() const {
    return {{}, {transform.inner}, {}, false, track_from, first_token};
  }

  // `biases` is the matching pack of `bias`.
  LOSSD_HD void AddBias(Pack& z, const Pack& biases) const {
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) z[i] = ClampMasked(bias ? z[i] + biases[i] : z[i]);
  }
  LOSSD_HD void ToLogits(Pack& z, const Pack& biases) const {
    AddBias(z, biases);
    transform.Apply(z.values);
  }

  LogitOptions Cols(int64_t first, int64_t count) const {
    return {bias.Cols(first, count),
            transform,
            class_weights.Cols(first, count),
            extras,
            track_from,
            first_token,
            temperatures,
            {},
            adapter.Rows(first, count)};
  }
};

// `options` are those of the row.
template <class Team>
LOSSD_HD RowStats ScoreRow(Team& team, const Row& products, const LogitOptions& options,
                           int32_t target) {
  const auto fold = [&](Partial& sums, int first, Pack& z, Pack& bias) {
    options.ToLogits(z, bias);
    if (options.extras) {
      FillTail<Team>(z, first, products.cols, 0);
      const Pack weights = LoadClassWeights(team, options.class_weights[0], first);
      LOSSD_UNROLL
      for (int i = 0; i < kPack; ++i) sums.logit_sum += weights[i] * z[i];
    }
    FillTail<Team>(z, first, products.cols, kMasked);
    sums.target += Exchange(z, first, target, kMasked);
    if (options.excluded) options.excluded.Replace(z, first, kMasked);
    if (const float max = MaxOf(z); max > sums.max) {
      sums.Raise(max);
      sums.argmax = kNoColumn;
      if (options.Tracks(max)) {
        const int token = options.first_token + first;
        LOSSD_UNROLL
        for (int i = kPack - 1; i >= 0; --i) sums.argmax = z[i] == max ? token + i : sums.argmax;
      }
    }
    LOSSD_UNROLL
    for (int i = 0; i < kPack; ++i) sums.Add(z[i]);
  };
  Partial all = team.template Reduce<Partial>(products.cols, products, options.bias[0], fold);
  if (options.excluded) all.DropTarget();
  return Finish(all);
}

// Scores whole rows. If asked to, it keeps kHeadroom * p * slope, and 0 for the target. What it
// keeps of an excluded column may be anything.
struct ScoreLogits {
  Matrix products;  // [rows, V] fp32
  LogitOptions options;
  const int32_t* targets;  // [rows]
  RowStats* stats;         // [rows], out
  Kept kept;               // out, or absent; may be `products` itself
  bool sharded = false;

  int64_t rows() const { return products.rows; }
  int64_t width() const { return products.cols; }
  static int reductions() { return 1; }
  // A small part is read again from memory, which costs less than sharing a row between blocks.
  int64_t reread_bytes() const { return 2 * kept.cols() > width() ? 4 * width() : 0; }

  // Ranks must end with the same bits, so they all run the same code, whatever their widths.
  bool usual() const {
    return !sharded && options.usual() && products.InWholePacksOf(DType::kF32) &&
           kept.first.InWholePacksOf(kept.first.dtype) &&
           kept.second.InWholePacksOf(kept.second.dtype);
  }
  LOSSD_HD ScoreLogits AsUsual() const {
    ScoreLogits known{products, options.AsUsual(), targets, stats, kept};
    known.products.dtype = DType::kF32;
    return known;
  }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    const LogitOptions own = options.ForRow(row);
    RowStats result = ScoreRow(team, products[row], own, targets[row]);
    result.kept_scale = 1 / (kHeadroom * result.top_prob);
    if (team.leader()) stats[row] = result;
    if (kept.first) Keep(team, row, own, result, kept.first, 0);
    if (kept.second) Keep(team, row, own, result, kept.second, kept.first.cols);
  }

  template <class Team>
  LOSSD_HD void Keep(Team& team, int64_t row, const LogitOptions& own, const RowStats& result,
                     const Matrix& part, int first_col) const {
    const float factor = kHeadroom * result.top_prob;
    const int32_t target = targets[row] - first_col;
    team.Visit(part.cols, products.Cols(first_col, part.cols)[row],
               options.bias.Cols(first_col, part.cols)[0], [&](int first, Pack& z, Pack& bias) {
                 own.ToLogits(z, bias);
                 LOSSD_UNROLL
                 for (int i = 0; i < kPack; ++i) {
                   z[i] = factor * FastExp(z[i] - result.top()) * own.transform.Slope(z[i]);
                 }
                 Exchange(z, first, target, 0);
                 team.Store(part[row], first, z);
               });
  }
};

// UnmaskTarget for rows that have been scored under a bias.
struct UnmaskTargets {
  int64_t count;
  Matrix bias;  // [1, V] over all ranks
  LogitOptions options;
  const int32_t* tokens;  // [count], from the start of the vocabulary
  RowStats* stats;        // [count], updated

  int64_t rows() const { return count; }
  static int64_t width() { return 1; }

  template <class Team>
  LOSSD_HD void operator()(Team& team, int64_t row) const {
    if (team.leader())
      UnmaskTarget(bias[0].Get(tokens[row]), options.ForRow(row).transform, stats[row]);
  }
};

}  // namespace lossd
