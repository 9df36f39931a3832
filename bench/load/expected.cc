#include "bench/load/expected.h"

#include <fmt/format.h>

#include <cmath>
#include <random>

#include "kernels/arrays.h"

namespace lossd::load {
namespace {

constexpr int kSampledRows = 32;
// Outputs come from fp32 logits in every type.
constexpr double kOutputTolerance = 5e-4;

// Relative, in the L2 norm: about five roundings to a 16-bit type.
double GradientTolerance(DType dtype) {
  return dtype == DType::kBF16 ? 2e-2 : dtype == DType::kF16 ? 5e-3 : 1e-3;
}

Vector InputOf(LossCase::Matrix matrix, const Model& model, int kind, DType dtype) {
  using enum LossCase::Matrix;
  if (matrix == kNone) return {model.Hidden(kind).begin(), model.Hidden(kind).end()};
  Vector row = model.Logits(kind);
  if (matrix != kLogits) row = reference::LogSoftmax(row);
  if (matrix == kProbs) row = reference::Exp(row);
  for (double& value : row) value = RoundTo(dtype, value);
  return row;
}

void AddScaled(Vector& sum, double factor, std::span<const double> values) {
  for (size_t i = 0; i < values.size(); ++i) sum[i] += factor * values[i];
}

std::optional<std::string> GradientFault(const char* name, const std::map<int64_t, Vector>& sample,
                                         const Tensor& gradient, int64_t rows, Backend& backend) {
  const int64_t width = std::ssize(sample.begin()->second);
  if (gradient.rows() != rows || gradient.cols() != width) {
    return fmt::format("the {} gradient is {}, want {} rows of {}", name, Describe(gradient.shape),
                       rows, width);
  }
  double error = 0;
  double norm = 0;
  for (const auto& [index, want] : sample) {
    char* data = static_cast<char*>(gradient.data) + index * width * SizeOf(gradient.dtype);
    const Vector got =
        Convert<double>(OnHost(backend, {gradient.dtype, {width}, data, gradient.device}));
    for (int64_t i = 0; i < width; ++i) {
      error += (got[i] - want[i]) * (got[i] - want[i]);
      norm += want[i] * want[i];
    }
  }
  // What fp16's smallest step leaves of tiny values.
  const double floor = 6e-8 * std::sqrt(sample.size() * width);
  const double tolerance = GradientTolerance(gradient.dtype);
  if (std::sqrt(error) <= tolerance * std::sqrt(norm) + floor) return std::nullopt;
  return fmt::format("the {} gradient has a relative error of {:.3g}, want at most {}", name,
                     std::sqrt(error / norm), tolerance);
}

}  // namespace

RowTable::RowTable(const LossCase& loss, const Model& model, const Model* other, DType dtype)
    : loss_(loss), model_(model), rows_(kKinds) {
  const auto back = [&](const Vector& row) { return loss.has_head() ? model.Combine(row) : row; };
  for (int kind = 0; kind < kKinds; ++kind) {
    Row& row = rows_[kind];
    row.input = InputOf(loss.matrix, model, kind, dtype);
    const Vector& logits = loss.has_head() ? model.Logits(kind) : row.input;
    row.logp = reference::LogSoftmax(logits);
    row.mean_back = back(reference::Exp(row.logp));
    if (other == nullptr) continue;
    const LossCase::Matrix matrix =
        loss.other == LossCase::Other::kProbs ? LossCase::Matrix::kProbs : loss.matrix;
    row.other_input = InputOf(matrix, *other, kind, dtype);
    const Vector& other_logits =
        matrix == LossCase::Matrix::kNone ? other->Logits(kind) : row.other_input;
    row.other_logp = reference::LogSoftmax(other_logits);
    if (loss.other == LossCase::Other::kTopK) {
      for (const int64_t id : reference::TopIds(other_logits)) {
        row.top_ids.push_back(id);
        row.top_logp.push_back(row.other_logp[id]);
      }
    }
    if (loss.comparison == nullptr) continue;
    row.compared = loss.comparison(logits, other_logits);
    row.slope_back = back(row.compared.slope);
  }
}

// A token's logits have the gradient of_logp * (onehot(id) - p) + of_value * slope.
Expected::Expected(const RowTable& table, Tokens tokens, double scale, uint64_t seed)
    : positions_(tokens.positions), vocab_(table.model().vocab()) {
  for (Token& token : tokens.live) {
    token.logp = table[token.kind].logp[token.id];
    token.value = table[token.kind].compared.value;
  }
  Answer answer = table.loss().formula(tokens);
  outputs_ = std::move(answer.outputs);
  if (!outputs_.contains("loss")) scale = 1;

  // The ends, where kernels have their edge cases, and rows that are masked or are no target.
  std::mt19937_64 engine(seed);
  const Vector zeros(table[0].input.size());
  hidden_ = {{0, zeros}, {positions_ - 1, zeros}, {tokens.live.back().position, zeros}};
  if (table.loss().has_head()) weight_ = {{0, zeros}, {vocab_ - 1, zeros}};
  for (int i = 0; i < kSampledRows; ++i) {
    hidden_[engine() % positions_] = zeros;
    if (!table.loss().has_head()) continue;
    weight_[i % 2 == 0 ? engine() % vocab_ : tokens.live[engine() % tokens.live.size()].id] = zeros;
  }

  std::array<double, kKinds> all_of_logp{};
  std::array<double, kKinds> all_of_value{};
  for (size_t i = 0; i < tokens.live.size(); ++i) {
    const Token& token = tokens.live[i];
    const RowTable::Row& row = table[token.kind];
    const double of_logp = scale * answer.of_logp[i];
    const double of_value = scale * answer.of_value[i];
    all_of_logp[token.kind] += of_logp;
    all_of_value[token.kind] += of_value;
    if (weight_.contains(token.id)) AddScaled(weight_[token.id], of_logp, row.input);
    if (!hidden_.contains(token.position)) continue;
    Vector& gradient = hidden_[token.position];
    AddScaled(gradient, -of_logp, row.mean_back);
    AddScaled(gradient, of_value, row.slope_back);
    if (table.loss().has_head()) {
      AddScaled(gradient, of_logp, table.model().WeightRow(token.id));
    } else {
      gradient[token.id] += of_logp;
    }
  }
  for (auto& [id, gradient] : weight_) {
    for (int kind = 0; kind < kKinds; ++kind) {
      const RowTable::Row& row = table[kind];
      const double slope = row.compared.slope.empty() ? 0 : row.compared.slope[id];
      AddScaled(gradient, all_of_value[kind] * slope - all_of_logp[kind] * std::exp(row.logp[id]),
                row.input);
    }
  }
}

std::optional<std::string> Expected::Fault(const Reply& reply, Backend& backend) const {
  for (const auto& [name, want] : outputs_) {
    if (!reply.outputs.contains(name)) return fmt::format("the output {} is missing", name);
    const Vector got = Convert<double>(OnHost(backend, reply.outputs.at(name)));
    if (got.size() != want.size()) {
      return fmt::format("{} has {} values, want {}", name, got.size(), want.size());
    }
    for (size_t i = 0; i < want.size(); ++i) {
      if (std::fabs(got[i] - want[i]) <= kOutputTolerance * (0.1 + std::fabs(want[i]))) continue;
      return fmt::format("{}[{}] is {:.6g}, want {:.6g}", name, i, got[i], want[i]);
    }
  }
  std::optional<std::string> fault;
  if (reply.hidden_gradient != nullptr) {
    fault = GradientFault("input's", hidden_, *reply.hidden_gradient, positions_, backend);
  }
  if (!fault && reply.weight_gradient != nullptr) {
    fault = GradientFault("weight's", weight_, *reply.weight_gradient, vocab_, backend);
  }
  return fault;
}

}  // namespace lossd::load
