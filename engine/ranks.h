// The engines that share one step, each with its slice of the vocabulary.
#pragma once

#include <span>

#include "kernels/communicator.h"

namespace lossd {

// Every call but Join is a meeting of all ranks. It throws, on all alike, if one of them has failed
// inside Together instead of coming. So nobody waits in a collective for a rank that will not come.
class Ranks : public Communicator {
 public:
  // Runs `work`. If it throws on any rank, throws the same error on all.
  virtual void Together(const std::function<void()>& work) = 0;

  // Overwrites the bytes with the first rank's.
  virtual void Adopt(std::span<char> bytes) = 0;
  virtual bool All(bool condition) = 0;
  // Fails unless all ranks bring the same number.
  virtual void RequireSame(uint64_t digest) = 0;

  // Adds every rank's numbers, which lie in `owner`, into the first rank's. It starts behind the
  // backend's work so far, and runs beside what follows until Join.
  virtual void Sum(Backend& backend, const Buffer& owner, std::span<float> numbers) = 0;
  virtual void Join(Backend& backend) = 0;
};

// Without ranks, the condition itself.
inline bool OnAll(Ranks* ranks, bool condition) {
  return ranks != nullptr ? ranks->All(condition) : condition;
}

// The first rank's value. Without ranks, the value itself.
template <class T>
T Agreed(Ranks* ranks, T value) {
  static_assert(std::is_trivially_copyable_v<T>);
  if (ranks != nullptr) ranks->Adopt({reinterpret_cast<char*>(&value), sizeof value});
  return value;
}

}  // namespace lossd
