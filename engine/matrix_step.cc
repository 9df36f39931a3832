// A step of a loss on given [N, V] matrices.
//
// Forward forms the gradient along with the value, for an upstream gradient of 1. Backward hands
// that over if it was right. Otherwise it runs the kernel again, which costs about as much as
// scaling would and rounds only once.

#include <utility>

#include "base/fail.h"
#include "engine/lookup.h"
#include "engine/loss_step.h"
#include "engine/losses/bad_step.h"
#include "engine/scorers/bound_model.h"
#include "kernels/rows/gradient.h"

namespace lossd {
namespace {

class MatrixStep : public LossStep {
 public:
  using LossStep::LossStep;

 private:
  const std::string& input() const { return task().model.hidden; }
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

  // The kernels cover masked rows too, to write their zeros.
  void Run(const Call& call, const std::vector<RowGrad>& row_grads, const Matrix& upstream,
           const Matrix& terms, const Matrix& gradient, bool fetch) {
    Backend& backend = call.backend;
    const Matrix x = MatrixOf(OnBackend(call.inputs, input(), backend));
    std::vector<int32_t> all_targets(x.rows, -1);
    std::vector<RowGrad> all_grads(x.rows);
    for (int64_t row = 0; row < task().rows(); ++row) {
      all_targets[task().positions[row]] = task().targets[row];
      all_grads[task().positions[row]] = row_grads[row];
    }
    const DeviceArray targets(backend, all_targets);
    const DeviceArray grads(backend, all_grads);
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

  Tensor unit_gradient_;
};

}  // namespace

std::shared_ptr<LossStep> MakeMatrixStep(std::unique_ptr<Loss> loss, const Request& request,
                                         std::shared_ptr<Workspace> workspace) {
  return std::make_shared<MatrixStep>(std::move(loss), request, std::move(workspace));
}

}  // namespace lossd
