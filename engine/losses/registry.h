// From a request's options and inputs to its Loss.
#pragma once

#include "engine/losses/inputs.h"
#include "lossd/v1/losses.pb.h"

namespace lossd {

// The field that is set, such as "grpo", or nothing.
std::string NameOf(const v1::Loss& options);

// Refuses options that no input could make right, and returns warnings about unread ones.
Warnings CheckOptions(const v1::Loss& options);

struct CheckedLoss {
  std::unique_ptr<Loss> loss;
  Warnings warnings;
  std::set<std::string> unread;  // inputs that these options have no use for
};

// Checks the options and inputs, and copies the small inputs to the host.
CheckedLoss MakeLoss(const v1::Loss& options, const TensorMap& tensors, Backend& backend,
                     const Await& await = nullptr);

// Each loss defines one of these in its own file.
struct LossKind {
  Roles (*roles)(const v1::Loss&);
  void (*check)(const v1::Loss&, Warnings&);
  std::unique_ptr<Loss> (*make)(const v1::Loss&, Inputs&);
};

// The LossKind of a class with a static Declare(options), which returns its Roles, a static
// Check(options, warnings) and a constructor from (options, inputs). All three also get `kExtra`.
// kOptions is the accessor of its field in v1::Loss.
template <class Class, auto kOptions, auto... kExtra>
constexpr LossKind KindOf() {
  return {[](const v1::Loss& loss) { return Class::Declare((loss.*kOptions)(), kExtra...); },
          [](const v1::Loss& loss, Warnings& warnings) {
            Class::Check((loss.*kOptions)(), warnings, kExtra...);
          },
          [](const v1::Loss& loss, Inputs& inputs) -> std::unique_ptr<Loss> {
            return std::make_unique<Class>((loss.*kOptions)(), inputs, kExtra...);
          }};
}

namespace kinds {
extern const LossKind kLogprobs, kGrpo, kDpo, kCpo, kSimpo, kOrpo, kKto, kLinearCrossEntropy,
    kDistilJsd, kDistilCosine, kLinearJsd, kDivergence, kCrossEntropy, kKlDiv, kJsd, kTvd,
    kLinearKlDiv, kCeTvd, kTopKDistillation, kScoreCentering;
}

}  // namespace lossd
