#include "engine/scorers/member_lists.h"

#include <bit>

#include "base/fail.h"
#include "engine/losses/inputs.h"

namespace lossd {
namespace {

IdMatrix IdsOf(const Tensor& tensor) {
  return {tensor.data, tensor.dtype, tensor.shape.empty() ? 0 : static_cast<int>(tensor.cols())};
}

void RefuseFault(const Task& task, int64_t row, const SlotCount& count, const Slots& slots) {
  const TokenSets& sets = task.sets;
  const int64_t position = task.positions[row];
  if (count.fault == SlotCount::Fault::kTargetOutsideSupport) {
    const std::string index = DescribeIndex(task.shape, position);
    Refuse("{}{}: got {}, want a token of its support, {}{}", sets.target_ids, index,
           task.targets[row], sets.support_ids, index);
  }
  const bool scored = count.fault == SlotCount::Fault::kScoreId;
  Shape shape = task.shape;
  shape.push_back(scored ? slots.scores.cols : slots.support.cols);
  Refuse("{}{}: got {}, want a token id in [0, {}), or -1 for padding",
         scored ? sets.score_ids : sets.support_ids,
         DescribeIndex(shape, position * shape.back() + count.col), count.id, task.model.vocab);
}

}  // namespace

MemberLists::MemberLists(const ScorerInputs& in)
    : positions_(in.backend, in.task.positions), targets_(in.backend, in.task.targets) {
  const Task& task = in.task;
  const auto take = [&](const std::string& name) {
    return name.empty() ? Tensor() : OnDevice(in.backend, in.tensors.at(name));
  };
  score_ids_ = take(task.sets.score_ids);
  support_ids_ = take(task.sets.support_ids);
  const Slots slots = SlotsOf(in);
  const DeviceArray<SlotCount> found(in.backend, task.rows());
  in.backend.Run(CountSlots{task.rows(), slots, task.model.vocab, found.data()});
  std::vector<SlotCount> counts(task.rows());
  found.Download(in.backend, counts);

  starts_.reserve(task.rows() + 1);
  for (int64_t row = 0; row < task.rows(); ++row) {
    const SlotCount& count = counts[row];
    if (count.fault != SlotCount::Fault::kNone) RefuseFault(task, row, count, slots);
    const int64_t end = size() + 1 + task.sets.tops + count.scores + count.support;
    // Kernels count members with 32 bits.
    constexpr int64_t kMostSlots = 1 << 30;
    if (end > kMostSlots) {
      Refuse("sets of tokens: got more than {} ids in one call, want a smaller batch", kMostSlots);
    }
    starts_.push_back(end);
    if (count.support > 0) ++supported_rows_;
  }
}

Slots MemberLists::SlotsOf(const ScorerInputs& in) const {
  const TokenSets& sets = in.task.sets;
  return {positions_.data(), targets_.data(),
          sets.tops > 0 ? IdsOf(in.outputs.at(sets.top_ids_output)) : IdMatrix{}, IdsOf(score_ids_),
          IdsOf(support_ids_)};
}

void MemberLists::Build(const ScorerInputs& in, const BoundModel& model) {
  Backend& backend = in.backend;
  const int64_t rows = in.task.rows();
  const int64_t vocab = in.task.model.vocab;
  const Slots slots = SlotsOf(in);
  const DeviceArray starts(backend, starts_);
  const DeviceArray<uint64_t> keys(backend, size());
  const DeviceArray<int32_t> numbers(backend, size());
  backend.Run(ListSlots{rows, slots, vocab, starts.data(), keys.data(), numbers.data()});
  const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(rows * vocab)));
  backend.Run(SortPairs{size(), bits, keys.data(), numbers.data()});

  device_rows_ = {backend, rows};
  tokens_ = {backend, size()};
  flags_ = {backend, size()};
  by_slot_ = {backend, rows * slots.first_support()};
  member_rows_ = {backend, size()};
  members_ = {device_rows_.data(), tokens_.data(), flags_.data(),
              by_slot_.data(),     slots.top.cols, slots.scores.cols};
  const int32_t first = model.options.first_token;
  backend.Run(MergeSlots{rows, vocab, starts.data(), keys.data(), numbers.data(), first,
                         static_cast<int32_t>(first + model.weight.rows), members_,
                         member_rows_.data()});
  rows_.resize(rows);
  device_rows_.Download(backend, rows_);
  targets_ = {};
  score_ids_ = support_ids_ = {};
}

}  // namespace lossd
