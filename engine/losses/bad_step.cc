#include "engine/losses/bad_step.h"

#include <fmt/format.h>

#include <cmath>

namespace lossd {

void Inspect(const Loss& loss, const TensorMap& outputs, Scores& scores) {
  if (scores.inspected) return;
  scores.bad = loss.FindBadValue(scores);
  // Finite rows may still overflow in the formula. An outlier is then the better lead.
  if (!scores.bad && loss.task().reduced()) {
    const double value = Convert<double>(outputs.at("loss"))[0];
    if (!std::isfinite(value)) scores.bad = {-1, "loss", value};
  }
  scores.inspected = true;
}

void InspectRows(const Loss& loss, Scores& scores) {
  scores.bad = loss.FindBadValue(scores);
  scores.inspected = scores.bad.has_value();
}

v1::BadStep Locate(const Task& task, const BadValue& bad) {
  v1::BadStep step;
  step.set_cause(bad.outlier ? v1::BadStep::RATIO_OUTLIER : v1::BadStep::NON_FINITE);
  step.set_quantity(bad.quantity);
  step.set_value(std::isnan(bad.value) ? NAN : bad.value);  // a NaN's sign means nothing
  if (bad.row < 0) return step;
  const int32_t at = task.positions[bad.row];
  if (task.sequence_offsets.empty()) {
    const int64_t length = task.shape.empty() ? 1 : task.shape.back();
    step.set_sequence(at / length);
    step.set_position(at % length);
  } else {
    step.set_sequence(task.SequenceOf(at));
    step.set_position(at - task.sequence_offsets[step.sequence()]);
  }
  const bool has_ids = task.kind == Task::Kind::kSoftmax || task.kind == Task::Kind::kLogits ||
                       task.distillation.hard;
  if (has_ids) step.set_token_id(task.targets[bad.row]);
  return step;
}

std::string Summary(const v1::BadStep& step) {
  std::string text = fmt::format("{} is {:.3g}", step.quantity(), step.value());
  if (step.sequence() >= 0) text += fmt::format(" at sequence {}", step.sequence());
  if (step.position() >= 0) text += fmt::format(", position {}", step.position());
  if (step.token_id() >= 0) text += fmt::format(", token id {}", step.token_id());
  return text;
}

}  // namespace lossd
