#include "bench/load/batch.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/fail.h"
#include "engine/losses/roles.h"
#include "kernels/arrays.h"

namespace lossd::load {
namespace {

using Rows = LossCase::Rows;

int64_t SequencesOf(const Workload& workload, const Settings& settings, Rows rows) {
  if (rows == Rows::kUnmasked) return 1;
  const int64_t sequences = std::min(settings.sequences, workload.tokens);
  if (rows != Rows::kPairs) return sequences;
  if (sequences < 2) {
    Refuse("--tokens and --sequences: got {} and {}, want at least 2 of each for {}",
           workload.tokens, settings.sequences, workload.loss);
  }
  return sequences / 2 * 2;
}

// Away from where GRPO clips, under every version: there, rounding would decide the gradient.
double DrawOldLogp(const Token& token, const std::vector<RowTable>& tables,
                   std::mt19937_64& engine) {
  for (std::normal_distribution<double> noise(0, 0.12);;) {
    const float old = tables[0][token.kind].logp[token.id] + noise(engine);
    const auto is_clear = [&](const RowTable& table) {
      const double ratio = std::exp(table[token.kind].logp[token.id] - old);
      return std::fabs(ratio - 0.8) > 0.01 && std::fabs(ratio - 1.2) > 0.01;
    };
    if (std::ranges::all_of(tables, is_clear)) return old;
  }
}

Tokens DrawTokens(const Workload& workload, const Settings& settings,
                  const std::vector<RowTable>& tables, std::mt19937_64& engine) {
  const Rows rows = tables[0].loss().rows;
  const int64_t sequences = SequencesOf(workload, settings, rows);
  const int64_t length = (workload.tokens + sequences - 1) / sequences;
  Tokens tokens{{}, sequences, sequences * length};
  std::normal_distribution<float> normal;
  std::uniform_real_distribution<double> uniform;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const int64_t full = (workload.tokens + sequence) / sequences;  // these sum to the tokens
    const double masked = rows == Rows::kUnmasked ? 0 : settings.ragged * uniform(engine);
    const double advantage = normal(engine);
    for (int64_t at = 0; at < std::ceil(full * (1 - masked)); ++at) {
      Token token{sequence * length + at, sequence, static_cast<int>(engine() % kKinds),
                  static_cast<int64_t>(engine() % workload.vocab), advantage};
      const RowTable::Row& row = tables[0][token.kind];
      token.old_logp = DrawOldLogp(token, tables, engine);
      token.reference_logp = row.other_logp.empty()
                                 ? static_cast<float>(row.logp[token.id] + 0.1 * normal(engine))
                                 : row.other_logp[token.id];
      token.upstream = normal(engine);
      tokens.live.push_back(token);
    }
  }
  return tokens;
}

// Each live position gets its kind's row, and each masked one zeros.
Tensor Gather(const Tokens& tokens, const RowTable& table, Vector RowTable::Row::*field,
              Shape shape, DType dtype) {
  const int64_t width = std::ssize(table[0].*field);
  std::vector<Tensor> kinds(kKinds);
  for (int kind = 0; kind < kKinds; ++kind)
    kinds[kind] = HostTensor(dtype, {width}, table[kind].*field);
  shape.push_back(width);
  Tensor rows = HostTensor(dtype, shape);
  for (const Token& token : tokens.live) {
    const Tensor& row = kinds[token.kind];
    std::memcpy(static_cast<char*>(rows.data) + token.position * row.bytes(), row.data,
                row.bytes());
  }
  return rows;
}

}  // namespace

Batch::Batch(const Workload& workload, const Settings& settings,
             const std::vector<RowTable>& tables, uint64_t seed, Backend& backend)
    : loss_(tables[0].loss()), wanted_(settings.gradients) {
  std::mt19937_64 engine(seed);
  const Tokens tokens = DrawTokens(workload, settings, tables, engine);
  tokens_ = std::ssize(tokens.live);
  const bool flat = loss_.rows == Rows::kFlat || loss_.rows == Rows::kUnmasked;
  const Shape shape =
      flat ? Shape{tokens.positions} : Shape{tokens.sequences, tokens.positions / tokens.sequences};
  const auto by_position = [&](DType dtype, auto value, double fill = 0) {
    Vector values(tokens.positions, fill);
    for (const Token& token : tokens.live) values[token.position] = std::invoke(value, token);
    return OnDevice(backend, HostTensor(dtype, shape, values));
  };
  const auto by_sequence = [&](DType dtype, auto value) {
    Vector values(tokens.sequences);
    for (const Token& token : tokens.live) values[token.sequence] = std::invoke(value, token);
    return OnDevice(backend, HostTensor(dtype, {tokens.sequences}, values));
  };
  const auto inputs = [&](Vector RowTable::Row::*field, DType dtype) {
    return OnDevice(backend, Gather(tokens, tables[0], field, shape, dtype));
  };
  given_.model.hidden = inputs(&RowTable::Row::input, workload.dtype);
  given_.model.head_gradient = wanted_ == Wanted::kAll;
  if (loss_.other == LossCase::Other::kTopK) {
    given_.top = {inputs(&RowTable::Row::top_ids, DType::kI32),
                  inputs(&RowTable::Row::top_logp, DType::kF32)};
  } else if (loss_.has_other) {
    given_.other.hidden = inputs(&RowTable::Row::other_input, workload.dtype);
  }
  given_.ids = by_position(DType::kI64, &Token::id);
  given_.labels = by_position(DType::kI64, &Token::id, -100);
  given_.mask = by_position(DType::kBool, [](const Token&) { return 1; });
  given_.old_logp = by_position(DType::kF32, &Token::old_logp);
  given_.reference_logp = by_position(DType::kF32, &Token::reference_logp);
  given_.advantages = by_sequence(DType::kF32, &Token::advantage);
  given_.chosen = by_sequence(DType::kBool, [](const Token& at) { return at.sequence % 2 == 0; });
  weight_input_ = RolesOf(loss_.request(given_).loss).model.weight;

  // As a loss scale would, this keeps fp16 gradients in range.
  const double scale = std::min<int64_t>(tokens_, 4096);
  if (const Answer answer = loss_.formula(tokens); answer.outputs.contains("loss")) {
    upstream_["loss"] = OnDevice(backend, Scalar(scale));
  } else {
    for (const auto& [name, values] : answer.outputs) {
      upstream_[name] = by_position(DType::kF32, &Token::upstream);
    }
  }
  for (const RowTable& table : tables) expected_.emplace_back(table, tokens, scale, seed);
}

Request Batch::With(const Tensor& weight, const Tensor& other_weight) const {
  Given given = given_;
  given.model.weight = weight;
  given.other.weight = other_weight;
  Request request = loss_.request(given);
  if (wanted_ == Wanted::kNone) request.gradients.clear();
  return request;
}

std::optional<std::string> Batch::Fault(const TensorMap& outputs, const TensorMap& gradients,
                                        Backend& backend) const {
  Reply reply{outputs, nullptr, nullptr};
  for (const auto& [name, tensor] : gradients) {
    (name == weight_input_ ? reply.weight_gradient : reply.hidden_gradient) = &tensor;
  }
  if ((wanted_ != Wanted::kNone && reply.hidden_gradient == nullptr) ||
      (wanted_ == Wanted::kAll && loss_.has_head() && reply.weight_gradient == nullptr)) {
    return "a gradient is missing";
  }
  std::string faults;
  for (const Expected& expected : expected_) {
    const std::optional<std::string> fault = expected.Fault(reply, backend);
    if (!fault) return std::nullopt;
    faults += (faults.empty() ? "" : "; or, for the swapped head, ") + *fault;
  }
  return faults;
}

}  // namespace lossd::load
