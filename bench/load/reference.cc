#include "bench/load/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lossd::load::reference {
namespace {

constexpr double kBeta = 0.1;  // of the preference losses

Answer Blank(const Tokens& tokens) {
  return {{}, Vector(tokens.live.size()), Vector(tokens.live.size())};
}

double Dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double MinusLogSigmoid(double x) { return std::log1p(std::exp(-x)); }

Answer Mean(const Tokens& tokens, double hard, double soft) {
  const double count = tokens.live.size();
  double loss = 0;
  for (const Token& token : tokens.live) loss += (soft * token.value - hard * token.logp) / count;
  return {{{"loss", {loss}}}, Vector(count, -hard / count), Vector(count, soft / count)};
}

Answer PerToken(const Tokens& tokens, const char* name, double Token::*field,
                Vector Answer::*derivative) {
  Answer answer = Blank(tokens);
  Vector& output = answer.outputs[name] = Vector(tokens.positions);
  for (size_t i = 0; i < tokens.live.size(); ++i) {
    output[tokens.live[i].position] = tokens.live[i].*field;
    (answer.*derivative)[i] = tokens.live[i].upstream;
  }
  return answer;
}

struct Sequence {
  double score = 0;  // the mean logp
  double reference = 0;
  double length = 0;
};

// The loss is the mean of term(index, first, second) over pairs, or over single sequences, which
// are then both arguments. Its derivatives are central differences.
template <class Term>
Answer OfSequences(const Tokens& tokens, bool paired, bool with_nll, Term term) {
  std::vector<Sequence> all(tokens.sequences);
  for (const Token& token : tokens.live) ++all[token.sequence].length;
  for (const Token& token : tokens.live) {
    Sequence& sequence = all[token.sequence];
    sequence.score += token.logp / sequence.length;
    sequence.reference += token.reference_logp / sequence.length;
  }
  const int64_t terms = paired ? tokens.sequences / 2 : tokens.sequences;
  const auto term_at = [&](int64_t i) {
    return term(i, all[i], all[paired ? terms + i : i]) / terms;
  };
  double loss = 0;
  double chosen_tokens = 0;
  for (int64_t i = 0; i < terms; ++i) {
    loss += term_at(i);
    chosen_tokens += all[i].length;
  }
  Vector of_score;
  for (int64_t i = 0; i < tokens.sequences; ++i) {
    constexpr double kStep = 1e-6;
    const double score = all[i].score;
    all[i].score = score + kStep;
    const double above = term_at(i % terms);
    all[i].score = score - kStep;
    of_score.push_back((above - term_at(i % terms)) / (2 * kStep));
    all[i].score = score;
  }
  Answer answer = Blank(tokens);
  for (size_t i = 0; i < tokens.live.size(); ++i) {
    const Token& token = tokens.live[i];
    const double nll_share = with_nll && token.sequence < terms ? 1 / chosen_tokens : 0;
    loss -= nll_share * token.logp;
    answer.of_logp[i] = of_score[token.sequence] / all[token.sequence].length - nll_share;
  }
  answer.outputs["loss"] = {loss};
  return answer;
}

using Side = const Sequence&;

// Turns a slope with respect to `log_q` into one with respect to its logits.
Compared ThroughSoftmax(Compared compared, const Vector& log_q) {
  const double total = std::accumulate(compared.slope.begin(), compared.slope.end(), 0.0);
  for (size_t i = 0; i < log_q.size(); ++i) compared.slope[i] -= total * std::exp(log_q[i]);
  return compared;
}

// The log-probabilities of `ids`, and last that of all other tokens.
Vector Buckets(const Vector& logp, const std::vector<int64_t>& ids) {
  Vector buckets;
  double rest = 1;
  for (const int64_t id : ids) rest -= std::exp(buckets.emplace_back(logp[id]));
  buckets.push_back(std::log(rest));
  return buckets;
}

}  // namespace

Vector Exp(Vector values) {
  for (double& value : values) value = std::exp(value);
  return values;
}

Vector LogSoftmax(Vector logits) {
  const double top = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - top);
  const double total = top + std::log(sum);
  for (double& logit : logits) logit -= total;
  return logits;
}

std::vector<int64_t> TopIds(const Vector& logits) {
  std::vector<int64_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const int64_t count = std::min<int64_t>(8, std::ssize(ids) / 2);
  std::ranges::partial_sort(ids, ids.begin() + count, {}, [&](int64_t id) { return -logits[id]; });
  ids.resize(count);
  return ids;
}

Answer Logprobs(const Tokens& tokens) {
  return PerToken(tokens, "logp", &Token::logp, &Answer::of_logp);
}

Answer Divergence(const Tokens& tokens) {
  return PerToken(tokens, "divergence", &Token::value, &Answer::of_value);
}

Answer CeTvd(const Tokens& tokens) {
  Answer answer = PerToken(tokens, "ce", &Token::logp, &Answer::of_logp);
  for (Vector* negated : {&answer.outputs["ce"], &answer.of_logp}) {
    for (double& value : *negated) value = -value;
  }
  Answer tvd = PerToken(tokens, "tvd", &Token::value, &Answer::of_value);
  answer.outputs.merge(tvd.outputs);
  answer.of_value = tvd.of_value;
  return answer;
}

Answer ScoreCentering(const Tokens& tokens) {
  Answer answer = Blank(tokens);
  double loss = 0;
  for (size_t i = 0; i < tokens.live.size(); ++i) {
    const Token& token = tokens.live[i];
    answer.of_value[i] = token.advantage / tokens.live.size();
    answer.of_logp[i] = -answer.of_value[i];
    loss += answer.of_value[i] * (token.value - token.logp);
  }
  answer.outputs["loss"] = {loss};
  return answer;
}

Answer Grpo(const Tokens& tokens) {
  constexpr double kPenalty = 0.04;
  const double count = tokens.live.size();
  Answer answer = Blank(tokens);
  double policy = 0;
  double kl = 0;
  double clipped = 0;
  for (size_t i = 0; i < tokens.live.size(); ++i) {
    const Token& token = tokens.live[i];
    const double ratio = std::exp(token.logp - token.old_logp);
    const double free = ratio * token.advantage;
    const double held = std::clamp(ratio, 0.8, 1.2) * token.advantage;
    const double gap = token.reference_logp - token.logp;
    policy -= std::min(free, held);
    kl += std::expm1(gap) - gap;
    clipped += held < free ? 1 : 0;
    answer.of_logp[i] = ((held < free ? 0 : -free) - kPenalty * std::expm1(gap)) / count;
  }
  answer.outputs = {{"loss", {(policy + kPenalty * kl) / count}},
                    {"kl", {kl / count}},
                    {"clip_ratio", {clipped / count}}};
  return answer;
}

Answer Dpo(const Tokens& tokens) {
  return OfSequences(tokens, true, false, [](int64_t, Side a, Side b) {
    return MinusLogSigmoid(kBeta * (a.score - a.reference - b.score + b.reference));
  });
}

Answer Cpo(const Tokens& tokens) {
  return OfSequences(tokens, true, true, [](int64_t, Side a, Side b) {
    return MinusLogSigmoid(kBeta * (a.score - b.score));
  });
}

Answer Simpo(const Tokens& tokens) {
  return OfSequences(tokens, true, true, [](int64_t, Side a, Side b) {
    return MinusLogSigmoid(kBeta * (a.score - b.score) - 0.5);
  });
}

Answer Orpo(const Tokens& tokens) {
  return OfSequences(tokens, true, true, [](int64_t, Side a, Side b) {
    const auto log_odds = [](double score) { return score - std::log1p(-std::exp(score)); };
    return kBeta * MinusLogSigmoid(log_odds(a.score) - log_odds(b.score));
  });
}

Answer Kto(const Tokens& tokens) {
  return OfSequences(tokens, false, false, [](int64_t index, Side a, Side) {
    return 1 / (1 + std::exp((index % 2 == 0 ? kBeta : -kBeta) * a.score));
  });
}

Answer Hard(const Tokens& tokens) { return Mean(tokens, 1, 0); }
Answer Soft(const Tokens& tokens) { return Mean(tokens, 0, 1); }
Answer Blend(const Tokens& tokens) { return Mean(tokens, 0.5, 0.5); }

Compared Kl(const Vector& log_q, const Vector& log_p) {
  Compared kl;
  for (size_t i = 0; i < log_q.size(); ++i) {
    kl.value += std::exp(log_p[i]) * (log_p[i] - log_q[i]);
    kl.slope.push_back(-std::exp(log_p[i]));
  }
  return kl;
}

Compared Jsd(const Vector& log_q, const Vector& log_p) {
  Compared jsd;
  for (size_t i = 0; i < log_q.size(); ++i) {
    const double q = std::exp(log_q[i]);
    const double p = std::exp(log_p[i]);
    const double log_middle = std::log((p + q) / 2);
    jsd.slope.push_back(q * (log_q[i] - log_middle) / 2);
    jsd.value += jsd.slope.back() + p * (log_p[i] - log_middle) / 2;
  }
  return jsd;
}

Compared JsdOfLogits(const Vector& student, const Vector& teacher) {
  const Vector log_q = LogSoftmax(student);
  return ThroughSoftmax(Jsd(log_q, LogSoftmax(teacher)), log_q);
}

Compared JsdOfTopK(const Vector& student, const Vector& teacher) {
  const std::vector<int64_t> ids = TopIds(teacher);
  const Vector log_q = LogSoftmax(student);
  const Vector buckets = Buckets(log_q, ids);
  const Compared by_bucket = Jsd(buckets, Buckets(LogSoftmax(teacher), ids));
  Compared jsd{by_bucket.value, {}};
  for (const double each : log_q) {
    jsd.slope.push_back(by_bucket.slope.back() * std::exp(each - buckets.back()));
  }
  for (size_t k = 0; k < ids.size(); ++k) jsd.slope[ids[k]] = by_bucket.slope[k];
  return ThroughSoftmax(jsd, log_q);
}

Compared KlFromProbs(const Vector& student, const Vector& probs) {
  const Vector log_q = LogSoftmax(student);
  Compared kl;
  for (size_t i = 0; i < probs.size(); ++i) {
    kl.value += probs[i] * (std::log(std::max(probs[i], 1e-10)) - log_q[i]);
    kl.slope.push_back(-probs[i]);
  }
  return ThroughSoftmax(kl, log_q);
}

Compared ExpectedLogp(const Vector& policy, const Vector& sampler) {
  const std::vector<int64_t> ids = TopIds(sampler);
  const Vector logp = LogSoftmax(policy);
  const Vector given = Buckets(LogSoftmax(sampler), ids);
  const double log_rest_ratio = given.back() - Buckets(logp, ids).back();
  Compared expected;
  for (const double each : logp) expected.slope.push_back(std::exp(each + log_rest_ratio));
  for (size_t k = 0; k < ids.size(); ++k) expected.slope[ids[k]] = std::exp(given[k]);
  expected.value = Dot(expected.slope, logp);
  return ThroughSoftmax(expected, logp);
}

Compared Cosine(const Vector& student, const Vector& teacher) {
  const double square = Dot(student, student);
  const double norms = std::sqrt(square * Dot(teacher, teacher));
  const double cosine = Dot(student, teacher) / norms;
  Compared result{(1 - cosine) / 2, {}};
  for (size_t i = 0; i < student.size(); ++i) {
    result.slope.push_back((cosine * student[i] / square - teacher[i] / norms) / 2);
  }
  return result;
}

Compared Tvd(const Vector& p, const Vector& q) {
  Compared tvd;
  for (size_t i = 0; i < p.size(); ++i) {
    tvd.value += std::fabs(p[i] - q[i]) / 2;
    tvd.slope.push_back(p[i] == q[i] ? 0 : std::copysign(0.5, p[i] - q[i]));
  }
  return tvd;
}

Compared TvdOfLogits(const Vector& student, const Vector& teacher) {
  const Vector log_q = LogSoftmax(student);
  const Vector q = Exp(log_q);
  Compared tvd = Tvd(q, Exp(LogSoftmax(teacher)));
  for (size_t i = 0; i < q.size(); ++i) tvd.slope[i] *= q[i];
  return ThroughSoftmax(tvd, log_q);
}

}  // namespace lossd::load::reference
