// Direct preference optimisation and its variants.

#include "base/fail.h"
#include "engine/losses/options.h"
#include "engine/losses/registry.h"
#include "engine/losses/sequences.h"

namespace lossd {
namespace {

using Options = v1::DpoOptions;

class Dpo : public PairedLoss {
 public:
  static void Check(const Options& options, Warnings& warnings) {
    const Options::LossType type = options.loss_type();
    const double eps = options.label_smoothing();
    if (type == Options::EXO_PAIR && !(eps > 0 && eps < 1)) {
      Refuse("label_smoothing: got {}, want a number in (0, 1) with loss_type 'exo_pair'", eps);
    }
    if (type == Options::ROBUST && !(eps >= 0 && eps < 0.5)) {
      Refuse("label_smoothing: got {}, want a number in [0, 0.5) with loss_type 'robust'", eps);
    }
    if (type == Options::SPPO_HARD) RequirePositive("beta", options.beta());
    if (type == Options::DISCOPOP) RequirePositive("discopop_tau", options.discopop_tau());

    std::vector<std::string> unread;
    if (type != Options::EXO_PAIR && type != Options::ROBUST)
      unread.emplace_back("label_smoothing");
    if (type != Options::DISCOPOP) unread.emplace_back("discopop_tau");
    WarnUnread(options, unread, "loss_type is '" + Spelling(Options::LossType_Name(type)) + "'",
               warnings);
    if (!options.compute_nll_loss())
      WarnUnread(options, {"alpha"}, "compute_nll_loss is false", warnings);
  }

  Dpo(const Options& options, Inputs& inputs)
      : PairedLoss({options.ignore_index(), options.beta(), options.average_log_prob(),
                    options.use_ref_model()},
                   options.compute_nll_loss(), options.alpha(), inputs),
        options_(options) {}

 private:
  Dual Term(const Pair& pair) const override {
    const Dual a = pair.chosen_reward;
    const Dual b = pair.rejected_reward;
    const Dual x = pair.margin();
    const double eps = options_.label_smoothing();
    switch (options_.loss_type()) {
      case Options::HINGE:
        return x.value >= 1 ? 0 : x.Chain(1 - x.value, std::isnan(x.value) ? NAN : -1);
      case Options::EXO_PAIR:
        return -Sigmoid(x) * (Softplus(-x) + std::log1p(-eps)) -
               Sigmoid(-x) * (Softplus(x) + std::log(eps));
      case Options::NCA_PAIR:
        return Softplus(-a) + (Softplus(a) + Softplus(b)) / 2;
      case Options::ROBUST:
        return ((1 - eps) * Softplus(-x) - eps * Softplus(x)) / (1 - 2 * eps);
      case Options::BCO_PAIR:
        return Softplus(-a) + Softplus(b);
      case Options::SPPO_HARD:
        return ((a - 0.5) * (a - 0.5) + (b + 0.5) * (b + 0.5)) / std::pow(options_.beta(), 2);
      case Options::APO_ZERO:
        return Sigmoid(-a) + Sigmoid(b);
      case Options::APO_DOWN:
        return Sigmoid(a) + Sigmoid(-x);
      case Options::DISCOPOP: {
        const Dual y = x / options_.discopop_tau();
        return Sigmoid(-y) * Softplus(-x) + Exp(-x - Softplus(-y));
      }
      default:
        return Softplus(-x);
    }
  }

  Options options_;
};

}  // namespace

const LossKind kinds::kDpo = KindOf<Dpo, &v1::Loss::dpo>();

}  // namespace lossd
