// Checks that the ranks of a VocabGroup have brought the same call.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "engine/group/votes.h"
#include "kernels/backend.h"
#include "lossd/tensor.h"

namespace lossd {

// What must be equal on all ranks, in words, by the name of an argument.
using Facts = std::map<std::string, std::string>;

// "float32 [4, 7] with hash 9c1f...". Hashes the tensor where it lies, and waits.
std::string Fingerprint(Backend& backend, const Tensor& tensor);

uint64_t DigestOf(const Facts& facts);

// For ranks whose digests differ. Throws on all of them, naming the first fact that differs.
[[noreturn]] void RefuseDifference(GroupVotes& votes, const Facts& facts, std::string_view advice);

}  // namespace lossd
