// The parts of Inputs that know how sequences lie among the positions: padded to [B, T], or packed
// one after another, with `cu_seqlens` to say where each begins.

#include <algorithm>

#include "base/fail.h"
#include "engine/losses/inputs.h"

namespace lossd {
namespace {

void CheckOffsets(const std::vector<int64_t>& offsets, int64_t positions) {
  if (offsets.front() != 0) Refuse("{}[0]: got {}, want 0", kOffsetsInput, offsets.front());
  if (const auto drop = std::ranges::is_sorted_until(offsets); drop != offsets.end()) {
    Refuse("{}[{}]: got {}, want at least {}, the offset before it", kOffsetsInput,
           drop - offsets.begin(), *drop, *(drop - 1));
  }
  if (offsets.back() != positions) {
    Refuse(
        "{}[{}]: got {}, want {}, the number of packed rows; make any padding a masked part of "
        "the last sequence",
        kOffsetsInput, offsets.size() - 1, offsets.back(), positions);
  }
}

}  // namespace

Broadcast Broadcast::BySequence(std::span<const double> values, std::span<const int64_t> offsets) {
  std::vector<double> spread;
  spread.reserve(offsets.back());
  for (size_t sequence = 0; sequence < values.size(); ++sequence) {
    spread.resize(offsets[sequence + 1], values[sequence]);
  }
  Broadcast broadcast(std::move(spread), 1);
  broadcast.by_sequence_ = true;
  return broadcast;
}

void Inputs::ReadSequences(Task& task) {
  if (!Has(kOffsetsInput)) {
    ReadModel(task, 3);
    task.sequence_offsets = EvenOffsets(task.shape[0], task.shape[1]);
    return;
  }
  const Shape& rows = Require(roles_.model.hidden).shape;
  if (rows.size() != 2 && (rows.size() != 3 || rows[0] != 1)) {
    Refuse("{}.shape: got {}, want [N, H] or [1, N, H] with {}", roles_.model.hidden,
           Describe(rows), kOffsetsInput);
  }
  ReadModel(task, 0);
  const Shape& shape = Require(kOffsetsInput).shape;
  if (shape.size() != 1 || shape[0] == 0) {
    Refuse("{}.shape: got {}, want [B + 1]", kOffsetsInput, Describe(shape));
  }
  task.sequence_offsets = Integers(kOffsetsInput, shape);
  CheckOffsets(task.sequence_offsets, Elements(task.shape));
}

Broadcast Inputs::SpreadOverSequences(const std::string& name, const Task& task) {
  const std::vector<Shape> by_sequence = {{task.sequences()}, {task.sequences(), 1}};
  std::vector<Shape> shapes = by_sequence;
  shapes.push_back(task.shape);
  if (!Has(kOffsetsInput)) return Spread(name, task.shape, shapes);
  // [N] is by sequence if N happens to be B. [1, N] never is.
  if (task.shape.size() == 1) shapes.push_back({1, task.shape[0]});
  std::vector<double> values = Numbers(name, shapes);
  if (std::ranges::count(by_sequence, Require(name).shape) == 0) return {std::move(values), 1};
  return Broadcast::BySequence(values, task.sequence_offsets);
}

}  // namespace lossd
