// Decisions on the host that all ranks of a sharded step must share.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <type_traits>

namespace lossd {

// Each call is a barrier. If a rank has failed inside Together instead of reaching it, the call
// throws that rank's error on all the others, so nobody waits for a rank that will not come.
class Votes {
 public:
  virtual ~Votes() = default;

  // Runs `work`. If it throws on any rank, throws the same error on all.
  virtual void Together(const std::function<void()>& work) = 0;
  // Overwrites the bytes with the first rank's.
  virtual void Adopt(std::span<char> bytes) = 0;
  // Whether the condition holds on every rank.
  virtual bool All(bool condition) = 0;
  // Fails unless all ranks bring the same number.
  virtual void RequireSame(uint64_t digest) = 0;
};

// Whether the condition holds on every rank. `votes` is null for a step that is not sharded.
inline bool OnAll(Votes* votes, bool condition) {
  return votes != nullptr ? votes->All(condition) : condition;
}

// The first rank's value.
template <class T>
T Agreed(Votes* votes, T value) {
  static_assert(std::is_trivially_copyable_v<T>);
  if (votes != nullptr) votes->Adopt({reinterpret_cast<char*>(&value), sizeof value});
  return value;
}

}  // namespace lossd
