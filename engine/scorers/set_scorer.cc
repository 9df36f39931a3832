// The scorer for softmax tasks whose rows have sets of tokens. kernels/sets/softmax.h has the
// arithmetic. Only numbers by row reach the host, unless a formula reads the score ids' results.

#include <algorithm>
#include <numeric>

#include "engine/scorers/dense.h"
#include "engine/scorers/member_lists.h"
#include "engine/scorers/top_tokens.h"
#include "kernels/sets/softmax.h"

namespace lossd {
namespace {

// What one model makes of the sets.
struct SetScores {
  DeviceArray<float> logits;         // by member
  DeviceArray<SetSums> sums;         // by row
  DeviceArray<RowStats> remainders;  // by row, or null if there was no dense pass
};

}  // namespace

struct SetState {
  MemberLists lists;
  SetScores policy = {};
};

namespace {

class SetScorer : public Scorer {
 public:
  explicit SetScorer(const ScorerInputs& in)
      : in_(in),
        backend_(in.backend),
        task_(in.task),
        policy_(in.task.model, in.task, in.tensors, in.backend, in.settings, in.context) {
    if (!in.forward) return;
    if (in.task.other) {
      reference_.emplace(*in.task.other, in.task, in.tensors, in.backend, in.settings, in.context);
    }
    in.set_state = std::make_shared<SetState>(SetState{MemberLists(in)});
  }

  const BoundModel& model() const override { return policy_; }
  const char* kernels() const override { return policy_.kernels(); }

  ScorerCosts costs() const override {
    ScorerCosts costs = DenseCosts(policy_, reference_);
    const int64_t vocab = policy_.weight.rows;
    if (!NeedsDensePass() && !in_.for_gradients) costs.score_per_row = policy_.row_bytes();
    costs.score_per_row +=
        std::max<int64_t>(BitRows::StrideFor(vocab) * sizeof(uint32_t), TopBytes(task_, policy_));
    if (!narrow()) {
      const int64_t row_bytes =
          std::max(policy_.row_bytes(), reference_ ? reference_->row_bytes() : 0);
      costs.score_per_row =
          std::max(costs.score_per_row, row_bytes + Scratch::Bytes(DType::kF32, 1, vocab));
    }
    costs.scores_densely = NeedsDensePass() || !narrow();
    costs.rewrites = true;
    costs.supported_rows = lists().supported_rows();
    costs.narrow_sets = narrow();
    return costs;
  }

  Pending Score(RowRange rows, const Kept& kept, int64_t block_rows) override {
    const ProfilerRange range(backend_, "lossd score");
    if (!lists().built()) {
      if (task_.sets.tops > 0) ScoreWithTop(in_, policy_, {0, task_.rows()}, block_rows);
      in_.set_state->lists.Build(in_, policy_);
    }
    Pending pending;
    if (reference_) {
      const bool dense = lists().supported_rows() < task_.rows();
      const auto stats = ScoreModel(*reference_, rows, block_rows, dense, {}, of_reference_, {});
      FetchRows(pending, task_, rows, LogpOf(backend_, stats, rows.size()),
                in_.scores.reference_logp);
    }

    const TokenSets& sets = task_.sets;
    ScoreOutputs outputs;
    DeviceArray<float> rest_logp;
    DeviceArray<float> score_logp;
    if (!sets.score_ids.empty()) {
      rest_logp = {backend_, rows.size()};
      outputs.rest_logp = rest_logp.data();
      FetchRows(pending, task_, rows, rest_logp.buffer(), in_.scores.rest_logp);
    }
    if (!sets.score_output.empty()) {
      outputs.score_logp = static_cast<float*>(in_.outputs.at(sets.score_output).data);
      outputs.score_rows = lists().positions() + rows.begin;
    } else if (sets.scores > 0) {
      score_logp = {backend_, rows.size() * sets.scores};
      outputs.score_logp = score_logp.data();
      FetchRows(pending, task_, rows, score_logp.buffer(), in_.scores.score_logp, sets.scores);
    }
    const bool dense = NeedsDensePass() || kept;
    stats_ = ScoreModel(policy_, rows, block_rows, dense, kept, in_.set_state->policy, outputs);
    FetchRows(pending, task_, rows, LogpOf(backend_, stats_, rows.size()), in_.scores.logp);
    if (dense && (task_.all_stats || in_.for_gradients)) {
      FetchRows(pending, task_, rows, stats_.buffer(), in_.scores.stats);
    }
    return pending;
  }

  RowStats* latest_stats() const override { return stats_.data(); }

  void AddUpstream(const TensorMap& upstream, std::span<RowGrad> grads) override {
    const auto take = [&](const std::string& output) {
      const auto found = upstream.find(output);
      if (found == upstream.end() || found->second.bytes() == 0) return Tensor{DType::kF32, {0}};
      const Tensor& given = found->second;
      if (IsCompute(given.dtype)) return OnDevice(backend_, given);
      const std::vector<double> values = Convert<double>(OnHost(backend_, given));
      return OnDevice(backend_, HostTensor(DType::kF32, given.shape, values));
    };
    of_scores_ = take(task_.sets.score_output);
    of_tops_ = take(task_.sets.top_logp_output);
    if (grads.empty() || (of_scores_.data == nullptr && of_tops_.data == nullptr)) return;
    const DeviceArray<uint8_t> found(backend_, task_.rows());
    backend_.Run(FindUpstream{task_.rows(), lists().positions(), MatrixOf(of_scores_),
                              MatrixOf(of_tops_), lists().members(), found.data()});
    std::vector<uint8_t> any(task_.rows());
    found.Download(backend_, any);
    for (int64_t row = 0; row < task_.rows(); ++row) grads[row].scores = any[row];
  }

  bool IsFinite(int32_t row) const override {
    // A softcap would hide an infinite hidden state.
    return std::isfinite(in_.scores.logp[row]) && !policy_.options.transform.capped();
  }

  // The entropy's gradient needs ln p, which the kept values may give too coarsely.
  bool KeptServes(int32_t /*row*/, const RowGrad& grad) const override { return grad.entropy == 0; }
  bool Rewrites(const Selection& /*selection*/) const override { return true; }

  Factors Complete(const Selection& selection, const Kept& kept, int64_t served,
                   int64_t block_rows) override {
    DenseGradient gradient = Densely(selection);
    gradient.kept_scales.resize(served);
    RewriteKept(policy_, selection, kept, gradient.coefficients, gradient.kept_scales, block_rows);
    kept.ForEachPart([&](const Matrix& part, int64_t col) {
      PutEntries(gradient.entries, gradient.factors.weight.front(), 0, col, part);
    });
    return std::move(gradient.factors);
  }

  std::optional<Factors> HiddenFactors(const Selection& /*selection*/) const override {
    return std::nullopt;
  }

  Tiles Recompute(const Selection& selection) override {
    DenseGradient gradient = Densely(selection);
    const float unit = gradient.factors.weight.front();
    const auto is_zero = [](const Coefficients& k) { return k.a == 0 && k.b == 0; };
    return {std::move(gradient.factors),
            [this, unit, entries = std::move(gradient.entries),
             only_entries = std::ranges::all_of(gradient.coefficients, is_zero),
             coefficients = DeviceArray(backend_, gradient.coefficients),
             options = policy_.OptionsOf(selection.rows)](int64_t first_row, const Matrix& x,
                                                          int64_t first_col, const Matrix& out) {
              if (only_entries) {
                backend_.Run(CombineRows{out.rows, out, nullptr, {}});
              } else {
                FillTile(policy_, options.From(first_row), coefficients.from(first_row), x,
                         first_col, out);
              }
              PutEntries(entries, unit, first_row, first_col, out);
            }};
  }

  std::optional<GradientEntries> AsEntries(const Selection& selection) override {
    std::vector<int32_t> sources(selection.size());
    for (int64_t i = 0; i < selection.size(); ++i) {
      const RowGrad& grad = selection.grads[i];
      const bool of_whole =
          grad.lse != 0 || grad.entropy != 0 || (grad.scores != 0 && of_tops_.data != nullptr);
      if (of_whole || !lists().row(selection.rows[i]).has_support) return std::nullopt;
      sources[i] = policy_.source_rows[selection.rows[i]];
    }
    const DeviceArray<WeighMembers::Result> results(backend_, selection.size());
    return Weigh(selection, sources, results.data());
  }

 private:
  // See FinishSets.
  struct ScoreOutputs {
    float* rest_logp = nullptr;
    float* score_logp = nullptr;
    const int32_t* score_rows = nullptr;
  };

  // M is the remainders' gradient, with the members' entries in their columns.
  struct DenseGradient {
    GradientEntries entries;  // by row of the selection, and not yet over the factors' unit
    std::vector<Coefficients> coefficients = {};
    std::vector<float> kept_scales = {};
    Factors factors = {};
  };

  const MemberLists& lists() const { return in_.set_state->lists; }

  // Whether a result depends on logits outside the supports.
  bool NeedsDensePass() const {
    return lists().supported_rows() < task_.rows() || task_.all_stats || task_.sets.tops > 0;
  }

  // Whether members are few enough to be gathered one by one faster than a GEMM runs.
  bool narrow() const {
    const DeviceProfile& device = backend_.profile();
    const bool fp32 = policy_.weight.dtype == DType::kF32;
    return lists().size() * (fp32 ? device.gather_cost_fp32 : device.gather_cost_16_bit) <=
           1.0 * task_.rows() * task_.model.vocab;
  }

  DeviceArray<RowStats> ScoreModel(const BoundModel& model, RowRange rows, int64_t block_rows,
                                   bool dense, const Kept& kept, SetScores& scores,
                                   const ScoreOutputs& outputs) const {
    if (scores.sums.data() == nullptr) {
      scores = {{backend_, lists().size()}, {backend_, task_.rows()}, {}};
      if (dense) scores.remainders = {backend_, task_.rows()};
    }
    RowStats* remainders = scores.remainders.from(rows.begin);
    if (dense) {
      backend_.Copy(remainders, ScoreRemainders(model, rows, block_rows, kept).data(),
                    rows.size() * sizeof(RowStats));
    }
    // Products from a GEMM are as exact as the remainder's, and no more.
    const RowStats* rivals = narrow() ? remainders : nullptr;
    const DeviceArray<float> products = ProductsOf(model, rows, block_rows, rivals);
    const int32_t first = lists().start(rows.begin);
    const RowOptions options = model.OptionsOf(rows);
    DeviceArray<RowStats> stats(backend_, rows.size());
    backend_.Run(
        FinishSets{rows.size(), rows.begin, lists().members(), products.data(), first,
                   model.whole_bias, options, remainders,
                   rivals != nullptr ? products.from(lists().start(rows.end) - first) : nullptr,
                   scores.logits.data(), scores.sums.from(rows.begin), stats.data(),
                   outputs.rest_logp, outputs.score_logp, outputs.score_rows});
    return stats;
  }

  DeviceArray<RowStats> ScoreRemainders(const BoundModel& model, RowRange rows, int64_t block_rows,
                                        const Kept& kept) const {
    const Members& members = lists().members();
    const int64_t stride = BitRows::StrideFor(model.weight.rows);
    return ScoreBlocks(in_, model, rows, block_rows, [&](RowBlock block) {
      const DeviceArray<uint32_t> words(backend_, block.x.rows * stride);
      backend_.Zero(words.data(), block.x.rows * stride * sizeof(uint32_t));
      backend_.Run(MarkMembers{block.x.rows, members.rows + rows.begin + block.first,
                               members.tokens, model.options.first_token, words.data(), stride});
      block.options.excluded = {words.data(), stride};
      ScoreBlock(model, block, kept.Rows(block.first, block.x.rows));
    });
  }

  // Those of the rows' members, and then of the `rivals` if there are any, over all ranks.
  DeviceArray<float> ProductsOf(const BoundModel& model, RowRange rows, int64_t block_rows,
                                const RowStats* rivals) const {
    const int32_t first = lists().start(rows.begin);
    const int64_t members = lists().start(rows.end) - first;
    const int64_t size = members + (rivals != nullptr ? rows.size() : 0);
    const int32_t* member_rows = lists().member_rows();
    const int32_t* tokens = lists().members().tokens;
    const int32_t first_token = model.options.first_token;
    DeviceArray<float> products(backend_, size);
    if (narrow()) {
      const DeviceArray sources(backend_, model.source_rows);
      backend_.Run(DotTokens{members, member_rows + first, sources.data(), tokens + first, 1,
                             model.AllRows(), model.weight.stored, model.options.adapter,
                             first_token, products.data()});
      if (rivals != nullptr) {
        backend_.Run(DotTokens{rows.size(), nullptr, sources.from(rows.begin), &rivals->rival,
                               sizeof(RowStats) / sizeof(int32_t), model.AllRows(),
                               model.weight.stored, model.options.adapter, first_token,
                               products.from(members)});
      }
    } else {
      RowView view = model.Rows(rows);
      for (int64_t row = rows.begin; row < rows.end; row += block_rows) {
        in_.context.CheckInterrupt();
        const Matrix x = view.Block(row - rows.begin, std::min(block_rows, rows.end - row));
        const Scratch all = model.Products(x, 0, model.weight.rows);
        const int32_t at = lists().start(row);
        backend_.Run(GatherProducts{lists().start(row + x.rows) - at, member_rows + at, tokens + at,
                                    all, row, first_token, products.from(at - first)});
      }
    }
    if (Communicator* ranks = model.communicator) {
      const Buffer all = ranks->Gather(backend_, products.buffer(), size * sizeof(float));
      backend_.SumRows({{all->data(), DType::kF32, ranks->count(), size, size},
                        ranks->count(),
                        {products.data(), DType::kF32, 1, size, size}});
    }
    return products;
  }

  // [selection, K], for a formula that reads the score ids' log-probabilities.
  Tensor FormulaGradients(const Selection& selection) const {
    const int64_t each = task_.sets.scores;
    const Tensor grads = HostTensor(DType::kF32, {selection.size(), each});
    for (int64_t i = 0; i < selection.size(); ++i) {
      if (selection.grads[i].scores == 0) continue;
      in_.loss.DifferentiateScores(selection.rows[i], in_.scores,
                                   grads.values<float>().subspan(i * each, each));
    }
    return OnDevice(backend_, grads);
  }

  // The entries of the selection's i-th row get labels[i] for their row.
  GradientEntries Weigh(const Selection& selection, const std::vector<int32_t>& labels,
                        WeighMembers::Result* results) const {
    const bool from_formula = task_.sets.score_output.empty() && task_.sets.scores > 0;
    const Tensor of_scores = from_formula ? FormulaGradients(selection) : of_scores_;
    std::vector<int32_t> starts = {0};
    std::vector<int32_t> vector_rows(selection.size());
    for (int32_t i = 0; i < selection.size(); ++i) {
      const MemberRow& row = lists().row(selection.rows[i]);
      starts.push_back(starts.back() + row.own_end - row.own_begin);
      vector_rows[i] = from_formula ? i : task_.positions[selection.rows[i]];
    }
    GradientEntries entries(backend_, std::move(starts));
    const DeviceArray rows(backend_, selection.rows);
    const DeviceArray grads(backend_, selection.grads);
    const DeviceArray device_vector_rows(backend_, vector_rows);
    const DeviceArray device_labels(backend_, labels);
    const DeviceArray<WeighMembers::Upstream> upstream(backend_, lists().size());
    const RowOptions options = policy_.OptionsOf(selection.rows);
    const SetScores& scores = in_.set_state->policy;
    backend_.Run(
        WeighMembers{selection.size(), rows.data(), grads.data(), MatrixOf(of_scores),
                     MatrixOf(of_tops_), device_vector_rows.data(), options, lists().members(),
                     scores.logits.data(), scores.sums.data(), scores.remainders.data(),
                     upstream.data(), entries.device_starts.data(), device_labels.data(),
                     entries.rows.data(), entries.columns.data(), entries.values.data(), results});
    return entries;
  }

  // Waits.
  DenseGradient Densely(const Selection& selection) const {
    std::vector<int32_t> labels(selection.size());
    std::iota(labels.begin(), labels.end(), 0);
    const DeviceArray<WeighMembers::Result> found(backend_, selection.size());
    DenseGradient gradient{Weigh(selection, labels, found.data())};
    std::vector<WeighMembers::Result> results(selection.size());
    gradient.coefficients.reserve(selection.size());
    gradient.kept_scales.reserve(selection.size());
    found.Download(backend_, results);
    float largest = 0;
    for (const WeighMembers::Result& result : results) {
      gradient.coefficients.push_back(result.k);
      gradient.kept_scales.push_back(result.kept_scale);
      largest = std::max(largest, result.largest);
    }
    gradient.factors = Normalise(task_, policy_.weight.dtype, gradient.coefficients, largest);
    return gradient;
  }

  void PutEntries(const GradientEntries& entries, float unit, int64_t first_row, int64_t first_col,
                  const Matrix& tile) const {
    const int32_t at = entries.starts[first_row];
    backend_.Run(SetEntries{entries.starts[first_row + tile.rows] - at, entries.rows.from(at),
                            entries.columns.from(at), entries.values.from(at), 1 / unit, tile,
                            first_row, first_col});
  }

  ScorerInputs in_;
  Backend& backend_;
  const Task& task_;
  BoundModel policy_;
  std::optional<BoundModel> reference_;
  SetScores of_reference_;
  DeviceArray<RowStats> stats_;
  // The upstream gradients of the outputs from the scorer, on the device, or without data.
  Tensor of_scores_;
  Tensor of_tops_;
};

}  // namespace

std::unique_ptr<Scorer> MakeSetScorer(const ScorerInputs& inputs) {
  return std::make_unique<SetScorer>(inputs);
}

}  // namespace lossd
