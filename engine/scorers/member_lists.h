// A step's sets of tokens on the device, as kernels/sets/members.h describes them.
#pragma once

#include "engine/scorers/scorer.h"
#include "kernels/sets/members.h"

namespace lossd {

// Made in Forward, and kept for Backward under any plan. The same on every rank, but for the ranges
// of a rank's own members.
class MemberLists {
 public:
  // Refuses ids outside the vocabulary, and targets outside their supports. Waits.
  explicit MemberLists(const ScorerInputs& in);

  // Merges the slots into members, once the top ids have been found. Waits.
  void Build(const ScorerInputs& in, const BoundModel& model);
  bool built() const { return !rows_.empty(); }

  // The places of all members, the unused ones included, and where a row's begin.
  int64_t size() const { return starts_.back(); }
  int32_t start(int64_t row) const { return starts_[row]; }
  int64_t supported_rows() const { return supported_rows_; }

  // These need Build.
  const MemberRow& row(int64_t row) const { return rows_[row]; }
  const Members& members() const { return members_; }
  const int32_t* member_rows() const { return member_rows_.data(); }
  const int32_t* positions() const { return positions_.data(); }

 private:
  Slots SlotsOf(const ScorerInputs& in) const;

  std::vector<int32_t> starts_ = {0};  // [rows + 1]
  int64_t supported_rows_ = 0;
  DeviceArray<int32_t> positions_;
  // Until Build.
  DeviceArray<int32_t> targets_;
  Tensor score_ids_;
  Tensor support_ids_;

  std::vector<MemberRow> rows_;
  Members members_{};  // points into the next four
  DeviceArray<MemberRow> device_rows_;
  DeviceArray<int32_t> tokens_;
  DeviceArray<uint8_t> flags_;
  DeviceArray<int32_t> by_slot_;
  DeviceArray<int32_t> member_rows_;
};

}  // namespace lossd
