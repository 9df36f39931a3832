// The losses of docs/losses.md in double precision, at the options that losses.cc asks for. It
// shares no arithmetic with the engine.
#pragma once

#include <map>
#include <string>

#include "bench/load/model.h"

namespace lossd::load {

// A live position.
struct Token {
  int64_t position;
  int64_t sequence;
  int kind;
  int64_t id;
  double advantage;
  double old_logp;
  double reference_logp;  // GRPO's given one, or the second model's
  double upstream;        // for a per-token output

  // Under the head that is being checked.
  double logp;
  double value;  // of the Comparison
};

struct Tokens {
  std::vector<Token> live;
  int64_t sequences;  // each has a live position; the even ones are KTO's chosen
  int64_t positions;
};

struct Answer {
  std::map<std::string, Vector> outputs;
  // By live token: the derivatives of `loss`, or of the per-token output times its upstream.
  Vector of_logp;
  Vector of_value;
};

using Formula = Answer (*)(const Tokens&);

// A function of two whole rows, with its derivative with respect to the first.
struct Compared {
  double value = 0;
  Vector slope;
};
using Comparison = Compared (*)(const Vector& own, const Vector& other);

namespace reference {

Vector Exp(Vector values);
Vector LogSoftmax(Vector logits);
// The few likeliest ids, for the losses that are given a teacher's or a sampler's.
std::vector<int64_t> TopIds(const Vector& logits);

Answer Logprobs(const Tokens& tokens);
Answer Grpo(const Tokens& tokens);
Answer Dpo(const Tokens& tokens);
Answer Cpo(const Tokens& tokens);
Answer Simpo(const Tokens& tokens);
Answer Orpo(const Tokens& tokens);
Answer Kto(const Tokens& tokens);
Answer Hard(const Tokens& tokens);   // the mean of -logp
Answer Soft(const Tokens& tokens);   // the mean of the value
Answer Blend(const Tokens& tokens);  // half of each
Answer Divergence(const Tokens& tokens);
Answer CeTvd(const Tokens& tokens);
Answer ScoreCentering(const Tokens& tokens);

Compared Kl(const Vector& log_q, const Vector& log_p);
Compared Jsd(const Vector& log_q, const Vector& log_p);
Compared JsdOfLogits(const Vector& student, const Vector& teacher);
Compared Cosine(const Vector& student, const Vector& teacher);
Compared Tvd(const Vector& p, const Vector& q);
Compared TvdOfLogits(const Vector& student, const Vector& teacher);
Compared KlFromProbs(const Vector& student, const Vector& probs);
Compared JsdOfTopK(const Vector& student, const Vector& teacher);
// Under the sampler's top ids, and a multiple of the policy elsewhere. That distribution is
// constant.
Compared ExpectedLogp(const Vector& policy, const Vector& sampler);

}  // namespace reference
}  // namespace lossd::load
