// CPO, and SimPO, which is CPO on mean scores with a target margin.

#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "engine/losses/sequences.h"

namespace lossd {
namespace {

class Cpo : public PairedLoss {
 public:
  static void Check(const auto& options, Warnings& warnings) {
    if (!options.compute_nll_loss())
      WarnUnread(options, {"alpha"}, "compute_nll_loss is false", warnings);
  }

  Cpo(const v1::CpoOptions& options, Inputs& inputs)
      : Cpo(options, inputs, options.average_log_prob(), 0) {}
  Cpo(const v1::SimpoOptions& options, Inputs& inputs)
      : Cpo(options, inputs, true, options.gamma()) {}

 private:
  template <class Options>
  Cpo(const Options& options, Inputs& inputs, bool average, double gamma)
      : PairedLoss({options.ignore_index(), options.beta(), average}, options.compute_nll_loss(),
                   options.alpha(), inputs),
        smoothing_(options.label_smoothing()),
        gamma_(gamma) {}

  Dual Term(const Pair& pair) const override {
    const Dual x = pair.margin() - gamma_;
    return (1 - smoothing_) * Softplus(-x) + smoothing_ * Softplus(x);
  }

  double smoothing_;
  double gamma_;
};

}  // namespace

const LossKind kinds::kCpo = KindOf<Cpo, &v1::Loss::cpo>();
const LossKind kinds::kSimpo = KindOf<Cpo, &v1::Loss::simpo>();

}  // namespace lossd
