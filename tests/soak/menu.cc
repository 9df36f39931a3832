#include "tests/soak/menu.h"

#include <fmt/format.h>

#include "kernels/arrays.h"

namespace lossd::soak {

using load::Wanted;

Menu::Menu(Device device, uint64_t seed)
    : seed_(seed), backend_(OpenBackend({device, CreateStream(device)})) {
  constexpr std::array kWanted = {Wanted::kNone, Wanted::kHidden, Wanted::kAll};
  constexpr std::array kTypes = {DType::kF32, DType::kBF16, DType::kF16};
  const auto add = [&](const std::string& loss, int64_t tokens, int64_t hidden, int64_t vocab,
                       DType dtype, Wanted wanted, double share) {
    Add({loss, tokens, hidden, vocab, dtype, Transport::kAuto, share}, wanted);
  };
  for (int kind = 0; kind < v1::Loss::descriptor()->field_count(); ++kind) {
    for (int type = 0; type < 3; ++type) {
      add(v1::Loss::descriptor()->field(kind)->name(), 24, 32, 131, kTypes[type],
          kWanted[(kind + type) % 3], 2);
    }
  }
  for (const Wanted wanted : {Wanted::kHidden, Wanted::kAll}) {
    add("grpo", 400, 256, 67, DType::kF32, wanted, 0.5);                   // rows in chunks
    add("distil_jsd", 24, 256, 515, DType::kF32, wanted, 0.5);             // weights in chunks
    add("logprobs", 1500, 1024, 19, DType::kF32, wanted, 0.1);             // rows by lanes
    add("linear_cross_entropy", 8, 1024, 1100, DType::kF32, wanted, 0.1);  // a weight by lanes
    add("dpo", 192, 16, 16'411, DType::kF32, wanted, 0.03);                // the main worker
    if (device.is_cpu()) continue;
    add("grpo", 4096, 1024, 8195, DType::kBF16, wanted, 1);
    add("linear_jsd", 1024, 1024, 8195, DType::kBF16, wanted, 0.5);
  }
  backend_->Synchronize();  // The clients read these on streams of their own.
}

const Weights& Menu::WeightsOf(const load::Workload& workload, bool frozen) {
  const bool has_head = load::FindLoss(workload.loss).has_head();
  const std::string name =
      fmt::format("{}-{}-{}x{}", frozen ? "frozen" : "trained", NameOf(workload.dtype),
                  workload.vocab, has_head ? workload.hidden : 0);
  Weights& weights = weights_[name];
  weights.name = name;
  while (weights.models.size() < 2) {
    // A loss without a head has no second version, and its matrix would differ.
    const int version = has_head ? static_cast<int>(weights.models.size()) : 0;
    const load::Model& model = weights.models.emplace_back(
        2 * seed_ + int{frozen}, version, workload.hidden, workload.vocab, workload.dtype);
    weights.versions.push_back(has_head ? OnDevice(*backend_, model.Weight()) : Tensor());
  }
  return weights;
}

void Menu::Add(const load::Workload& workload, Wanted wanted) {
  const load::LossCase& loss = load::FindLoss(workload.loss);
  const Weights& trained = WeightsOf(workload, false);
  const Weights& frozen = loss.has_other ? WeightsOf(workload, true) : trained;
  std::vector<load::RowTable> tables;
  tables.reserve(2);
  for (const load::Model& model : trained.models) {
    tables.emplace_back(loss, model, loss.has_other ? frozen.models.data() : nullptr,
                        workload.dtype);
  }
  Dish dish{fmt::format("{} of {} tokens on {}", loss.name, workload.tokens, trained.name),
            loss,
            wanted,
            workload.tokens * workload.hidden * workload.vocab < 200'000,
            trained,
            frozen};
  const load::Settings settings{.sequences = 4, .ragged = 0.3, .gradients = wanted};
  for (const auto& accepted : {std::vector{tables[0]}, std::vector{tables[1]}, tables}) {
    dish.batches.emplace_back(workload, settings, accepted, seed_ + dishes_.size(), *backend_);
  }
  dishes_.push_back(std::move(dish));
  shares_.push_back(workload.share);
}

}  // namespace lossd::soak
