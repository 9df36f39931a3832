#include "engine/planner/planner.h"

#include <algorithm>
#include <optional>

#include "base/fail.h"
#include "base/size.h"
#include "kernels/sparse/draw.h"

namespace lossd {
namespace {

using v1::Execution;

// Matrix kernels work on tiles of up to this many rows and columns.
constexpr int64_t kTile = 256;
// With this many rows, reading and writing an fp32 sum takes as long as the product added to it.
constexpr int64_t kBalanceRows = 1024;
// A product of this many rows takes twice the time per row of a large one.
constexpr double kRidgeRows = 128;
// Larger tiles are no faster, and would evict what other steps keep.
constexpr int64_t kLargestTileBytes = int64_t{768} << 20;
// A chunk that is sampled: more rows score no faster, and its room beyond the gradients' is small.
constexpr int64_t kSampledRows = 4096;
constexpr int64_t kSampledBytes = int64_t{512} << 20;

int64_t Capped(int64_t size, int64_t limit) { return limit > 0 ? std::min(size, limit) : size; }

// The size of the fewest, equal parts of `total` that are at most `most`, in whole tiles if it can.
int64_t EvenPart(int64_t total, int64_t most) {
  if (most >= total) return total;
  if (most < 2 * kTile) return std::max<int64_t>(most, 0);
  return RoundUp(CeilDiv(total, CeilDiv(total, most / kTile * kTile)), kTile);
}

int64_t KeptPerRow(const Problem& p) { return PaddedStride(p.vocab) * p.element_bytes; }
int64_t SumsPerRow(const Problem& p) { return PaddedStride(p.width) * 4; }
int64_t HiddenPerRow(const Problem& p) { return PaddedStride(p.width) * p.element_bytes; }

int64_t ScoreRows(const Problem& p, int64_t rows, int64_t room, const Execution& limits) {
  const int64_t fit = room / std::max<int64_t>(p.costs.score_per_row, 1);
  return EvenPart(rows, Capped(std::min(fit, p.costs.best_rows), limits.max_rows()));
}

// Scoring and the two gradient products for a kept matrix of `rows` rows, all within `room`.
// Unless `forced`, blocks too small to run at speed do not count as fitting.
std::optional<Plan> FitKept(const Problem& p, int64_t rows, int64_t room, bool forced,
                            const Execution& limits) {
  Plan plan{.kind = Execution::KEEP, .chunk_rows = rows, .held_bytes = rows * KeptPerRow(p)};
  room -= plan.held_bytes;
  plan.score_rows = ScoreRows(p, rows, room, limits);
  plan.product_rows =
      p.hidden_gradient ? EvenPart(rows, Capped(room / SumsPerRow(p), limits.max_rows())) : rows;
  const int64_t scaled_hidden = p.weight_gradient ? rows * HiddenPerRow(p) : 0;
  const int64_t least = forced ? 1 : Capped(std::min(rows, kTile), limits.max_rows());
  if (std::min(plan.score_rows, plan.product_rows) < least || scaled_hidden > room) return {};
  plan.working_bytes =
      plan.held_bytes + std::max({plan.score_rows * p.costs.score_per_row, scaled_hidden,
                                  p.hidden_gradient ? plan.product_rows * SumsPerRow(p) : 0});
  return plan;
}

void AddEarlyRows(const Problem& p, int64_t workspace, Plan& plan) {
  if (!p.hidden_gradient) return;
  for (const int64_t away : {p.pauses_away, int64_t{0}}) {
    const int64_t rows = std::min((2 + away) * p.pause_rows, p.rows);
    if (plan.working_bytes + rows * SumsPerRow(p) > workspace) continue;
    plan.early_rows = rows;
    // If no rows are left for later, the second pause lasts until the factors are ready too. A few
    // rows are not worth reading the weight twice.
    const int64_t third = std::min(rows, RoundUp(rows / 3 + 1, kTile));
    plan.early_split =
        rows < p.rows ? rows - p.pause_rows : std::max(third, rows - 2 * p.pause_rows);
    plan.held_bytes += rows * SumsPerRow(p);
    plan.working_bytes += rows * SumsPerRow(p);
    return;
  }
}

// In products: each block of logits rereads the weights, and each chunk the fp32 weight gradient.
double ChunkWaste(const Problem& p, const Plan& plan) {
  const double rereading = kRidgeRows + (p.weight_gradient ? kBalanceRows / 2.0 : 0);
  return p.costs.products * kRidgeRows / plan.score_rows + rereading / plan.chunk_rows;
}

std::optional<Plan> FitRowChunks(const Problem& p, int64_t workspace, bool forced,
                                 const Execution& limits) {
  const int64_t sums = (p.hidden_gradient ? p.rows : 0) * SumsPerRow(p) +
                       (p.weight_gradient ? p.vocab : 0) * SumsPerRow(p);
  if (sums > workspace) return {};
  // The chunk is gone before the gradients exist, so it may use their room.
  const int64_t room = workspace + p.gradient_bytes - sums;
  int64_t low = 0;
  int64_t high =
      Capped(p.rows, limits.max_rows() > 0 ? std::max(limits.max_rows(), p.largest_group) : 0);
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (FitKept(p, middle, room, forced, limits)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  // Short chunks spend more on rereading the fp32 weight gradient than recomputing would cost.
  const auto worthwhile =
      static_cast<int64_t>((p.weight_gradient ? kBalanceRows : kTile) / p.costs.products);
  const int64_t least = std::max(p.largest_group, forced ? 1 : std::min(p.rows, worthwhile));
  // The longest chunk may leave room for only thin blocks of fp32 logits.
  std::optional<Plan> plan;
  for (int64_t most = low; most >= least; most = most * 7 / 8) {
    const int64_t rows = p.largest_group > 1 ? most : EvenPart(p.rows, most);
    const std::optional<Plan> next = FitKept(p, rows, room, true, limits);
    if (!plan || (next && ChunkWaste(p, *next) < ChunkWaste(p, *plan))) plan = next;
  }
  if (!plan) return {};
  plan->kind = Execution::ROW_CHUNKS;
  plan->held_bytes = sums;
  plan->working_bytes = std::min(workspace, sums + plan->working_bytes);
  return plan;
}

int64_t SweepBytes(const Problem& p, int64_t rows, int64_t cols, bool twice) {
  const int64_t hidden_rows = cols < p.vocab && !twice ? p.rows : rows;
  const int64_t hidden = p.hidden_gradient ? hidden_rows * SumsPerRow(p) : 0;
  const int64_t weight = p.weight_gradient && rows < p.rows ? cols * SumsPerRow(p) : 0;
  return rows * (PaddedStride(cols) * (p.element_bytes + p.costs.tile_per_entry) +
                 p.costs.tile_per_row) +
         (twice ? std::max(hidden, weight) : hidden + weight);
}

// In products.
double SweepTime(const Problem& p, const Sweep& sweep) {
  const double rows = sweep.rows;
  const double cols = sweep.cols;
  const double products = p.costs.products * (sweep.twice ? 2 : 1) + (p.hidden_gradient ? 1 : 0) +
                          (p.weight_gradient ? 1 : 0);
  // Sums are reread between tiles, about half of it hidden behind the product.
  const double rereading = (p.hidden_gradient && sweep.cols < p.vocab ? 1 / cols : 0) +
                           (p.weight_gradient && sweep.rows < p.rows ? 1 / rows : 0);
  // Thin tiles reread their operands, and each launch costs about 2e9 multiply-adds.
  const double waste = 64 / rows + 64 / cols + 2e9 / (rows * cols * p.width);
  return products * (1 + waste) + rereading * kBalanceRows / 2;
}

int64_t WidestSlice(const Problem& p, int64_t rows, bool twice, int64_t workspace,
                    const Execution& limits) {
  const int64_t entry_bytes = p.element_bytes + p.costs.tile_per_entry;
  const int64_t most =
      Capped(std::min(p.vocab, std::max(kTile, kLargestTileBytes / (rows * entry_bytes))),
             limits.max_columns());
  if (SweepBytes(p, rows, most, twice) <= workspace) return EvenPart(p.vocab, most);
  int64_t low = 0;
  int64_t high = most - 1;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (SweepBytes(p, rows, middle, twice) <= workspace) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return EvenPart(p.vocab, low > 64 ? low / 64 * 64 : low);
}

[[noreturn]] void TooSmall(int64_t workspace, int64_t least) {
  Fail(Code::kResourceExhausted, "workspace: got {}, want at least {} for this head",
       FormatSize(workspace), FormatSize(least));
}

}  // namespace

Sweep PlanSweep(const Problem& problem, int64_t workspace, const Execution& limits) {
  std::optional<Sweep> best;
  for (int64_t most = Capped(problem.rows, limits.max_rows()); most > 0;
       most = most == 1 ? 0 : CeilDiv(most, 2)) {
    const int64_t rows = EvenPart(problem.rows, most);
    for (const bool twice : {false, true}) {
      const int64_t cols = WidestSlice(problem, rows, twice, workspace, limits);
      if (cols == 0) continue;
      const Sweep sweep{rows, cols, twice, SweepBytes(problem, rows, cols, twice)};
      if (!best || SweepTime(problem, sweep) < SweepTime(problem, *best)) best = sweep;
    }
  }
  if (!best) TooSmall(workspace, SweepBytes(problem, 1, 1, true));
  return *best;
}

std::optional<SamplePlan> PlanSample(const Problem& problem, double threshold, int64_t workspace,
                                     const Execution& limits) {
  const int64_t slots = SlotsFor(problem.vocab, threshold);
  const int64_t per_row = KeptPerRow(problem) + slots * sizeof(Pick) + problem.costs.score_per_row;
  // The chunk is gone before the gradients exist, so it may use their room.
  const int64_t room = std::min(workspace / 2, kSampledBytes) + problem.gradient_bytes;
  const int64_t most = Capped(std::min(room / per_row, kSampledRows), limits.max_rows());
  if (most == 0) return {};
  const int64_t first = std::min(
      {problem.rows, most, std::clamp(problem.rows / 16 / kTile * kTile, kTile, 4 * kTile)});
  const int64_t chunk = std::max(first, EvenPart(problem.rows - first, most));
  return SamplePlan{.first_rows = first,
                    .twin_rows = std::min(first, kTile),
                    .chunk_rows = chunk,
                    .score_rows = std::min(chunk, problem.costs.best_rows),
                    .slots = slots,
                    .most_entries = std::min<int64_t>(workspace / kWorkingBytesPerEntry, 1 << 30),
                    .working_bytes = std::min(workspace, chunk * per_row),
                    .forced = limits.plan() == Execution::SAMPLED,
                    .defers = problem.pause_rows > 0};
}

Plan PlanStep(const Problem& problem, int64_t workspace, const Execution& limits) {
  const Execution::Plan wanted =
      limits.plan() == Execution::SAMPLED ? Execution::AUTO : limits.plan();
  if (!problem.any_gradient() || problem.rows == 0 || wanted == Execution::RECOMPUTE) {
    const int64_t rows = ScoreRows(problem, problem.rows, workspace, limits);
    if (rows == 0 && problem.rows > 0) TooSmall(workspace, problem.costs.score_per_row);
    Plan plan{.kind = problem.any_gradient() ? Execution::RECOMPUTE : Execution::DIRECT,
              .score_rows = rows,
              .working_bytes = rows * problem.costs.score_per_row};
    // Better to refuse now than in Backward.
    if (problem.any_gradient() && rows > 0) PlanSweep(problem, workspace, limits);
    return plan;
  }

  const bool forced = wanted != Execution::AUTO;
  std::optional<Plan> plan;
  if (problem.can_keep && wanted != Execution::ROW_CHUNKS) {
    plan = FitKept(problem, problem.rows, workspace, forced, limits);
    if (plan) AddEarlyRows(problem, workspace, *plan);
  }
  if (!plan && problem.can_keep && problem.reduced && wanted != Execution::KEEP) {
    plan = FitRowChunks(problem, workspace, forced, limits);
  }
  if (plan) return *plan;
  if (forced) {
    Refuse("execution.plan: got {}, want one that suits this loss and a workspace of {}",
           Execution::Plan_Name(wanted), FormatSize(workspace));
  }
  Execution fallback = limits;
  fallback.set_plan(Execution::RECOMPUTE);
  return PlanStep(problem, workspace, fallback);
}

}  // namespace lossd
