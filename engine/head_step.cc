#include "engine/head_step.h"

#include <algorithm>
#include <utility>

#include "engine/scorers/logit_sums.h"

namespace lossd {
namespace {

// When sharded, so that the first block need not wait for the broadcast of all rows.
constexpr int64_t kShardedRows = 8192;

constexpr int64_t kUsualVocab = 1 << 17;
// From a server's reply to the trainer's Backward, while the two take turns on one GPU.
constexpr int64_t kPausesAway = 5;
// With Context::piecewise. No gradient leaves before the work ahead ends, and the wire would idle.
constexpr int64_t kPiecewisePausesAway = 1;

// Rows whose hidden gradient fills a large GPU once, with 128 tiles of 128 x 256.
int64_t RowsForAWave(const Matrix& weight) {
  return 128 * std::max<int64_t>(128 * 256 / weight.cols, 1);
}

// Rows whose hidden gradient takes about as long as the host takes over a formula.
int64_t RowsForAPause(const Matrix& weight) {
  return std::max<int64_t>(kUsualVocab / weight.rows, 1) * RowsForAWave(weight);
}

// With Context::piecewise. The transfer of the first piece and of the last overlaps nothing, but
// each piece rereads the weight.
int64_t RowsForAPiece(const Matrix& weight) {
  return std::clamp<int64_t>(RowsForAWave(weight) / 256 * 256, 1024, 2048);
}

int64_t LargestGroup(const Task& task) {
  int64_t largest = 1;
  int64_t begin = 0;
  for (const int64_t end : task.group_ends)
    largest = std::max(largest, end - std::exchange(begin, end));
  return largest;
}

// The most whole groups from `begin` on that fit in `most` rows.
RowRange NextChunk(const Task& task, int64_t begin, int64_t most) {
  const std::vector<int64_t>& ends = task.group_ends;
  if (ends.empty()) return {begin, std::min(task.rows(), begin + most)};
  return {begin, *(std::upper_bound(ends.begin(), ends.end(), begin + most) - 1)};
}

// out[the row's source] = scale * sums[row], with a position's two rows added up.
void ScatterRows(const BoundModel& model, const Matrix& sums, float scale, const Matrix& out) {
  std::vector<int32_t> to;
  std::vector<int32_t> first;
  std::vector<int32_t> second;
  for (int32_t row = 0; row < std::ssize(model.source_rows); ++row) {
    if (!to.empty() && to.back() == model.source_rows[row]) {
      second.back() = row;
      continue;
    }
    to.push_back(model.source_rows[row]);
    first.push_back(row);
    second.push_back(-1);
  }
  Backend& backend = model.backend;
  const DeviceArray targets(backend, to);
  const DeviceArray firsts(backend, first);
  const DeviceArray seconds(backend, second);
  if (std::ssize(to) < out.rows) Clear(backend, out);
  backend.Run(CombineRows{std::ssize(to),
                          out,
                          targets.data(),
                          {sums, firsts.data(), nullptr, scale},
                          {sums, seconds.data(), nullptr, scale}});
}

// Straight from the statistics, so that the device need not wait for the host.
Tensor LogpByPosition(const Task& task, const Scorer& scorer) {
  Backend& backend = scorer.model().backend;
  Tensor logp = Allocated(backend, {DType::kF32, task.shape});
  const int64_t positions = Elements(task.shape);
  const bool masked = task.rows() < positions;
  if (masked) backend.Zero(logp.data, logp.bytes());
  const auto places = masked ? DeviceArray(backend, task.positions) : DeviceArray<int32_t>();
  backend.Run(CombineRows{task.rows(),
                          {logp.data, DType::kF32, positions, 1, 1},
                          places.data(),
                          {LogpColumn(scorer.latest_stats(), task.rows())}});
  return logp;
}

}  // namespace

Result HeadStep::RunForward(const Call& call) {
  const std::unique_ptr<Scorer> scorer = MakeScorer(call, true);
  if (sampling_ && !obstacle_ && task().rows() > 0) {
    if (std::optional<Result> result = RunSampled(call, *scorer)) return std::move(*result);
  }
  const int64_t rows = task().rows();
  Ranks* ranks = call.context.ranks;
  Problem problem = ProblemOf(*scorer, rows);
  if (call.context.served && execution_.work_ahead()) {
    problem.pauses_away = call.context.piecewise ? kPiecewisePausesAway : kPausesAway;
  }
  plan_ = Agreed(ranks, PlanStep(problem, call.workspace_bytes, execution_));
  if (ranks != nullptr) {
    plan_.score_rows = std::min(plan_.score_rows, kShardedRows);
    // The weight's product, if there is one, hides the sum of the hidden gradient.
    if (!Wants(task().model.weight))
      plan_.product_rows = std::min(plan_.product_rows, kShardedRows / 2);
  }
  if (call.context.piecewise) {
    plan_.score_rows = std::min(plan_.score_rows, RowsForAPiece(scorer->model().weight));
  }
  workspace_->MakeRoom(plan_.working_bytes);

  Cache cache{.bytes = plan_.held_bytes};
  int64_t chunks = 0;
  Pending pending;
  if (plan_.kind == Execution::ROW_CHUNKS) {
    chunks = RunChunks(*scorer, cache);
  } else if (rows > 0) {
    const Matrix& weight = scorer->model().weight;
    if (plan_.kind == Execution::KEEP) {
      cache.kept = Scratch(call.backend, weight.dtype, rows, weight.rows);
    }
    pending = scorer->Score({0, rows}, cache.kept, plan_.score_rows);
    chunks = CeilDiv(rows, plan_.score_rows);
  }
  if (task().logit_sums) EnqueueLogitSums(task(), call.inputs, scorer->model(), *scores_, pending);
  if (plan_.early_rows > 0) {
    cache.early = Scratch(call.backend, DType::kF32, plan_.early_rows, problem.width);
  }
  const bool only_logp = !task().logp_output.empty() && gradients_.empty() && rows > 0;
  Result result = only_logp && !call.context.served
                      ? Result{{{task().logp_output, LogpByPosition(task(), *scorer)}}}
                      : EnqueueOutputs(pending, call.backend,
                                       Early(scorer->model(), cache, {0, plan_.early_split}));
  result.report = ReportOf(plan_.kind, *scorer, rows, chunks, plan_.working_bytes);
  if (!execution_.work_ahead()) result.ready = nullptr;
  if (plan_.kind == Execution::KEEP || plan_.kind == Execution::ROW_CHUNKS) {
    cache_ = workspace_->Keep(std::move(cache));
  }
  return result;
}

int64_t HeadStep::PauseRows(const BoundModel& model) const {
  if (task().smooths) return 0;
  // A CPU never waits for the host, and has pauses only in forced chunks, for tests.
  const int64_t rows = model.backend.device().is_cpu() ? 0 : RowsForAPause(model.weight);
  if (!execution_.has_max_rows()) return rows;
  return std::min(rows == 0 ? task().rows() : rows, execution_.max_rows());
}

HeadStep::Meanwhile HeadStep::Early(const BoundModel& model, const Cache& cache, RowRange rows) {
  if (!cache.early || rows.size() == 0) return nullptr;
  return [&model, &cache, rows] {
    model.backend.RunGemm({cache.kept.Rows(rows.begin, rows.size()), false, model.weight, false,
                           cache.early.Rows(rows.begin, rows.size())});
  };
}

int64_t HeadStep::RunChunks(Scorer& scorer, Cache& sums) {
  const BoundModel& model = scorer.model();
  Backend& backend = model.backend;
  const auto [vocab, width] = std::pair(model.weight.rows, model.weight.cols);
  const auto take = [&](const std::string& input, int64_t rows, int64_t cols) {
    return Wants(input) ? Scratch(backend, DType::kF32, rows, cols) : Scratch();
  };
  sums.hidden = take(task().model.hidden, task().rows(), width);
  sums.weight = take(task().model.weight, vocab, width);
  sums.bias = take(task().model.bias, 1, vocab);
  Sinks sinks{sums.hidden, nullptr, sums.weight, sums.bias};
  RankSum across(model.ranks, backend, sums.hidden);

  const Scratch room(backend, model.weight.dtype, plan_.chunk_rows, vocab);
  std::vector<RowGrad> grads(task().rows());
  int64_t chunks = 0;
  summed_rows_ = 0;
  for (int64_t begin = 0; begin < task().rows(); ++chunks) {
    const RowRange chunk = NextChunk(task(), begin, plan_.chunk_rows);
    const Matrix kept = room.Rows(0, chunk.size());
    begin = chunk.end;
    scorer.Score(chunk, kept, plan_.score_rows).Wait(backend);
    loss_->Differentiate("loss", chunk, *scores_, grads);
    Selection selection = Select(chunk, grads, model.ranks);
    if (across) sinks.on_final = [&](int64_t rows) { across.Start(std::min(rows, chunk.end)); };
    if (selection.size() == 0) continue;
    summed_rows_ += selection.size();
    MultiplyKept(scorer, std::move(selection), chunk, kept, plan_.product_rows, sinks);
    sinks.accumulate = true;
  }
  if (summed_rows_ == 0) Clear(backend, sinks);
  across.Finish();
  return chunks;
}

Gradients HeadStep::RunBackward(const Call& call, const TensorMap& upstream) {
  // Taken out of the workspace's reach, and gone afterwards whatever happens.
  Cache cache = cache_ ? std::move(*cache_) : Cache();
  cache_.reset();
  Ranks* ranks = call.context.ranks;
  const bool cached = cache.kept || cache.hidden || cache.weight || cache.bias || cache.sample;
  if (!OnAll(ranks, cached)) cache = {};
  if (cache.bytes > 0) {
    workspace_->MakeRoom(cache.sample ? cache.bytes / sizeof(Pick) * kWorkingBytesPerEntry
                                      : plan_.working_bytes);
  }

  Backend& backend = call.backend;
  const std::unique_ptr<Scorer> scorer = MakeScorer(call, false);
  // Before the gradients exist, whose room it needs.
  if (sampling_ && task().rows() > 0 && !cache.sample) cache.sample = SampleAgain(call, *scorer);
  Gradients result;
  const auto output = [&](const std::string& input) { return Output(call, input, result); };
  const Matrix hidden = output(task().model.hidden);
  const Matrix weight = cache.sample ? Matrix() : output(task().model.weight);
  const Matrix bias = output(task().model.bias);

  float scale = 1;
  if (plan_.kind == Execution::ROW_CHUNKS && (cache.hidden || cache.weight || cache.bias)) {
    const auto found = upstream.find("loss");
    scale = found == upstream.end() ? 0 : Convert<double>(OnHost(backend, found->second))[0];
    if (weight) CopyRows(backend, weight, cache.weight, scale);
    result.report = ReportOf(plan_.kind, *scorer, summed_rows_, 1, plan_.held_bytes);
  } else {
    // Rows that share a position, and ranks' shares, are added in fp32 before they are rounded.
    const auto& at = task().positions;
    if (hidden && (ranks != nullptr || std::adjacent_find(at.begin(), at.end()) != at.end())) {
      cache.hidden = Scratch(backend, DType::kF32, task().rows(), hidden.cols);
    }
    if (bias) cache.bias = Scratch(backend, DType::kF32, 1, scorer->model().weight.rows);
    Sinks sinks{cache.hidden ? Matrix(cache.hidden) : hidden,
                cache.hidden ? nullptr : &scorer->model().source_rows, weight, cache.bias};
    if (call.context.piecewise && hidden && !cache.hidden) {
      sinks.on_final = [&](int64_t rows) {
        result.milestones.push_back(
            {task().model.hidden, rows * hidden.cols * SizeOf(hidden.dtype), backend.Record()});
      };
    }
    RankSum across(ranks, backend, cache.hidden);
    if (across) sinks.on_final = [&](int64_t rows) { across.Start(rows); };
    const RowRange early{plan_.early_split, plan_.early_rows};
    const std::vector<RowGrad> grads =
        Seeds(upstream, backend, Early(scorer->model(), cache, early));
    if (cache.sample && !Settled(call, *cache.sample)) {
      cache.sample = nullptr;
      sinks.weight = output(task().model.weight);
    }
    if (cache.sample) {
      MultiplySample(call, *scorer, grads, *cache.sample, sinks, across, result);
    } else {
      result.report =
          Multiply(call, *scorer, grads, std::move(cache.kept), std::move(cache.early), sinks);
      across.Finish();
    }
  }
  if (cache.bias && ranks != nullptr) cache.bias = WholeRow(scorer->model(), cache.bias, bias.cols);
  if (cache.hidden) ScatterRows(scorer->model(), cache.hidden, scale, hidden);
  if (cache.bias) CopyRows(backend, bias, cache.bias, scale);
  return result;
}

Matrix HeadStep::Output(const Call& call, const std::string& input, Gradients& result) const {
  if (!Wants(input)) return {};
  Tensor& gradient = result.tensors[input] = GradientLike(input);
  if (call.context.place && !gradient.slice) call.context.place(input, gradient);
  if (gradient.data == nullptr) gradient = Allocated(call.backend, gradient);
  return MatrixOf(gradient);
}

v1::Report HeadStep::Multiply(const Call& call, Scorer& scorer, const std::vector<RowGrad>& grads,
                              Scratch kept, Scratch early, const Sinks& sinks) {
  const RowRange all{0, task().rows()};
  Selection selection = Select(all, grads, call.context.ranks);
  const int64_t rows = selection.size();
  if (rows == 0) {
    Clear(call.backend, sinks);
    return ReportOf(plan_.kind, scorer, 0, 0, 0);
  }
  const auto served = [&](const RowGrad& grad) { return scorer.KeptServes(grad); };
  if (kept && std::all_of(selection.grads.begin(), selection.grads.end(), served)) {
    const bool in_pieces = call.context.piecewise && sinks.on_final;
    const int64_t block =
        std::min(plan_.product_rows, in_pieces ? RowsForAPiece(scorer.model().weight) : rows);
    MultiplyKept(scorer, std::move(selection), all, kept, block, sinks, std::move(early));
    return ReportOf(Execution::KEEP, scorer, rows, CeilDiv(rows, block), plan_.working_bytes);
  }
  kept = early = {};
  const Sweep sweep = Agreed(call.context.ranks,
                             PlanSweep(ProblemOf(scorer, rows), call.workspace_bytes, execution_));
  workspace_->MakeRoom(sweep.working_bytes);
  const int64_t tiles = MultiplyTiles(scorer, selection, sweep, sinks, call.context);
  return ReportOf(Execution::RECOMPUTE, scorer, rows, tiles, sweep.working_bytes);
}

std::unique_ptr<Scorer> HeadStep::MakeScorer(const Call& call, bool forward) {
  const ScorerInputs inputs{task(),       call.inputs,          call.backend,
                            call.context, execution_.kernels(), *scores_,
                            forward,      !gradients_.empty()};
  return task().kind == Task::Kind::kDistil ? MakeDistilScorer(inputs) : MakeSoftmaxScorer(inputs);
}

Problem HeadStep::ProblemOf(const Scorer& scorer, int64_t rows) const {
  const Matrix& weight = scorer.model().weight;
  int64_t gradient_bytes = 0;
  for (const auto& [name, dtype] : gradients_) gradient_bytes += GradientLike(name).held_bytes();
  return {.rows = rows,
          .width = weight.cols,
          .vocab = weight.rows,
          .element_bytes = SizeOf(weight.dtype),
          .costs = scorer.costs(),
          .hidden_gradient = Wants(task().model.hidden),
          .weight_gradient = Wants(task().model.weight),
          .bias_gradient = Wants(task().model.bias),
          .gradient_bytes = gradient_bytes,
          .can_keep = scorer.KeptServes({.logit_sum = task().smooths ? 1.0f : 0.0f}),
          .reduced = task().reduced(),
          .largest_group = LargestGroup(task()),
          .pause_rows = PauseRows(scorer.model())};
}

v1::Report HeadStep::ReportOf(Execution::Plan plan, const Scorer& scorer, int64_t rows,
                              int64_t chunks, int64_t bytes) {
  v1::Report report;
  report.set_plan(plan);
  report.set_kernels(scorer.kernels());
  report.set_rows(rows);
  report.set_chunks(chunks);
  report.set_workspace_bytes(bytes);
  return report;
}

std::shared_ptr<EngineStep> MakeHeadStep(std::unique_ptr<Loss> loss, const Request& request,
                                         std::shared_ptr<Workspace> workspace) {
  return std::make_shared<HeadStep>(std::move(loss), request, std::move(workspace));
}

}  // namespace lossd
