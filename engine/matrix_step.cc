// The steps of losses on given [N, V] matrices. Their kernels cover masked rows too, to write those
// rows' zeros, so their arrays are indexed by position.

#include <utility>

#include "base/fail.h"
#include "engine/lookup.h"
#include "engine/loss_step.h"
#include "engine/losses/bad_step.h"
#include "engine/scorers/bound_model.h"
#include "kernels/rows/gradient.h"
#include "kernels/rows/variation.h"

namespace lossd {
namespace {

class MatrixStep : public LossStep {
 public:
  using LossStep::LossStep;

 protected:
  const std::string& input() const { return task().model.hidden; }

  // One value for each position: its row's, or `masked`.
  template <class T>
  DeviceArray<T> ByPosition(const std::vector<T>& by_row, Backend& backend, T masked = {}) const {
    std::vector<T> values(task().shape[0], masked);
    for (int64_t row = 0; row < task().rows(); ++row) values[task().positions[row]] = by_row[row];
    return {backend, values};
  }

  template <class T>
  std::vector<T> LiveOf(const DeviceArray<T>& by_position, Backend& backend) const {
    std::vector<T> values(task().shape[0]);
    by_position.Download(backend, values);
    for (int64_t row = 0; row < task().rows(); ++row) values[row] = values[task().positions[row]];
    values.resize(task().rows());
    return values;
  }

  v1::Report Report() const {
    v1::Report report;
    report.set_plan(v1::Execution::DIRECT);
    report.set_kernels("rows");
    report.set_rows(task().rows());
    report.set_chunks(1);
    return report;
  }
};

// For a loss with the one output `loss`. Forward forms the gradient along with the value, for an
// upstream gradient of 1. Backward hands that over if it was right. Otherwise it runs the kernel
// again, which costs about as much as scaling would and rounds only once.
class OneLossStep : public MatrixStep {
 public:
  using MatrixStep::MatrixStep;

 private:
  bool has_terms() const { return task().outputs.at("loss").shape.size() == 2; }

  EngineResult RunForward(const Call& call) override {
    Tensor terms;
    if (has_terms())
      terms = Allocated(call.backend, {DType::kF32, task().outputs.at("loss").shape});
    Tensor gradient;
    if (!gradients_.empty() && task().reduced())
      gradient = Allocated(call.backend, gradients_.at(input()));
    Run(call, formula_.UnitGrads("loss"), {}, MatrixOf(terms), MatrixOf(gradient), true);
    EngineResult result{loss_->Outputs(*formula_.scores()), Report()};
    Inspect(*loss_, result.outputs, *formula_.scores());
    if (has_terms()) result.outputs["loss"] = terms;
    unit_gradient_ = gradient;
    return result;
  }

  EngineGradients RunBackward(const Call& call, const TensorMap& upstream) override {
    Backend& backend = call.backend;
    Tensor gradient = std::exchange(unit_gradient_, {});
    const auto given = upstream.find("loss");
    const bool ready = gradient.owner && given != upstream.end() &&
                       Convert<double>(OnHost(backend, given->second))[0] == 1;
    if (!gradient.owner) gradient = Allocated(backend, gradients_.at(input()));
    if (has_terms() && given != upstream.end()) {
      if (!IsCompute(given->second.dtype)) {
        Refuse("upstream['loss'].dtype: got {}, want float32", NameOf(given->second.dtype));
      }
      const Tensor factors = OnDevice(backend, given->second);
      Run(call, formula_.UnitGrads("loss"), MatrixOf(factors), {}, MatrixOf(gradient), false);
    } else if (!ready) {
      Run(call, formula_.RowGrads(upstream, backend), {}, {}, MatrixOf(gradient), false);
    }
    return {{{{input(), gradient}}, Report()}};
  }

  void Run(const Call& call, const std::vector<RowGrad>& row_grads, const Matrix& upstream,
           const Matrix& terms, const Matrix& gradient, bool fetch) {
    Backend& backend = call.backend;
    const Matrix x = MatrixOf(OnBackend(call.inputs, input(), backend));
    const DeviceArray targets = ByPosition(task().targets, backend, -1);
    const DeviceArray grads = ByPosition(row_grads, backend);
    if (task().kind == Task::Kind::kLogits) {
      const DeviceArray weights(backend, task().class_weights);
      const DeviceArray<RowStats> stats(backend, x.rows);
      const LogitOptions options{{}, task().model.transform, AsRow(weights, x.cols), task().extras};
      backend.Run(
          CrossEntropyRows{x, options, targets.data(), grads.data(), stats.data(), gradient});
      if (fetch) formula_.scores()->stats = LiveOf(stats, backend);
    } else {
      const Matrix y = MatrixOf(OnBackend(call.inputs, task().other->hidden, backend));
      const DeviceArray<float> sums(backend, x.rows);
      backend.Run(PairwiseRows{task().pairwise, x, y, targets.data(), grads.data(), upstream,
                               sums.data(), terms, gradient});
      if (fetch) formula_.scores()->sums = LiveOf(sums, backend);
    }
  }

  Tensor unit_gradient_;
};

// For a student's logits beside a teacher's. Forward leaves each row's logp in Scores::stats and
// its total variation distance in Scores::sums, and keeps what lets Backward take one pass.
class VariationStep : public MatrixStep {
 public:
  using MatrixStep::MatrixStep;

 private:
  EngineResult RunForward(const Call& call) override {
    const DeviceArray targets = ByPosition(task().targets, call.backend, -1);
    const DeviceArray<VariationStats> stats(call.backend, task().shape[0]);
    call.backend.Run(VariationRows{PairOf(call, targets), stats.data()});
    stats_ = LiveOf(stats, call.backend);
    Scores& scores = *formula_.scores();
    for (const VariationStats& row : stats_) {
      scores.stats.push_back({.logp = row.logp, .entropy = row.sums.entropy});
      scores.sums.push_back(row.sums.distance);
    }
    EngineResult result{loss_->Outputs(scores), Report()};
    Inspect(*loss_, result.outputs, scores);
    return result;
  }

  EngineGradients RunBackward(const Call& call, const TensorMap& upstream) override {
    Backend& backend = call.backend;
    const DeviceArray grads = ByPosition(formula_.RowGrads(upstream, backend), backend);
    const DeviceArray targets = ByPosition(task().targets, backend, -1);
    const DeviceArray stats = ByPosition(stats_, backend);
    const Tensor gradient = Allocated(backend, gradients_.at(input()));
    backend.Run(
        VariationGradient{PairOf(call, targets), stats.data(), grads.data(), MatrixOf(gradient)});
    return {{{{input(), gradient}}, Report()}};
  }

  LogitPair PairOf(const Call& call, const DeviceArray<int32_t>& targets) const {
    return {MatrixOf(OnBackend(call.inputs, input(), call.backend)),
            MatrixOf(OnBackend(call.inputs, task().other->hidden, call.backend)), targets.data()};
  }

  std::vector<VariationStats> stats_;  // by row
};

}  // namespace

std::shared_ptr<LossStep> MakeMatrixStep(std::unique_ptr<Loss> loss, const Request& request,
                                         std::shared_ptr<Workspace> workspace) {
  if (loss->task().kind == Task::Kind::kLogits && loss->task().other) {
    return std::make_shared<VariationStep>(std::move(loss), request, std::move(workspace));
  }
  return std::make_shared<OneLossStep>(std::move(loss), request, std::move(workspace));
}

}  // namespace lossd
