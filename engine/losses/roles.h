// What a loss's inputs and options are for. Nothing else may read a meaning into their names.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "lossd/v1/losses.pb.h"

namespace lossd {

// Each field names an input or an option. It is empty if the loss has none in that role.
struct ModelRoles {
  std::string hidden;  // or, for a loss without a head, the given matrix
  std::string weight = {};
  std::string bias = {};
  std::string scale_option = {};
  std::string softcap_option = {};

  // Every head may come with an adapter: see LogitOptions::adapter.
  std::string adapter() const { return weight.empty() ? "" : weight + "_adapter"; }
};

// The input that packs sequences of any lengths into one run of positions.
inline constexpr const char* kOffsetsInput = "cu_seqlens";

// How a loss's other inputs are joined if its sequences are split over ranks. One that is in none
// of these lists is then refused.
struct SequenceRoles {
  std::vector<std::string> by_token = {};  // shaped like the positions
  std::vector<std::string> by_token_or_sequence = {};
  std::vector<std::string> common = {};   // the same on all ranks
  std::vector<std::string> scoring = {};  // only the scorer reads them, so they stay on their rank
};

struct Roles {
  ModelRoles model;                     // which gets the gradients
  ModelRoles other = {};                // a reference, a teacher or a second matrix
  std::string temperature_option = {};  // of both
  SequenceRoles sequences = {};
};

// All empty if no kind of loss is set.
Roles RolesOf(const v1::Loss& options);

// The inputs that are a head's weight.
std::set<std::string> HeadInputs(const v1::Loss& options);

}  // namespace lossd
