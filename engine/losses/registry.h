// From a request's options and inputs to its Loss.
#pragma once

#include "engine/losses/inputs.h"
#include "lossd/v1/losses.pb.h"

namespace lossd {

// The field that is set, such as "grpo", or nothing.
std::string NameOf(const v1::Loss& options);

// Whether an input is a head's weight, for checks that come before the loss is made.
bool IsHeadInput(const std::string& name, const Shape& shape);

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
  void (*check)(const v1::Loss&, Warnings&);
  std::unique_ptr<Loss> (*make)(const v1::Loss&, Inputs&);
};

// The LossKind of a class with a static Check(options, warnings) and a constructor from
// (options, inputs, extra...). kOptions is the accessor of its field in v1::Loss.
template <class Formula, auto kOptions, auto... kExtra>
constexpr LossKind KindOf() {
  return {[](const v1::Loss& loss, Warnings& warnings) {
            Formula::Check((loss.*kOptions)(), warnings, kExtra...);
          },
          [](const v1::Loss& loss, Inputs& inputs) -> std::unique_ptr<Loss> {
            return std::make_unique<Formula>((loss.*kOptions)(), inputs, kExtra...);
          }};
}

namespace kinds {
extern const LossKind kLogprobs, kGrpo, kDpo, kCpo, kSimpo, kOrpo, kKto, kLinearCrossEntropy,
    kDistilJsd, kDistilCosine, kLinearJsd, kDivergence, kCrossEntropy, kKlDiv, kJsd, kTvd;
}

}  // namespace lossd
