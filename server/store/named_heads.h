// Immutable weights: cached by their content, or named.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "kernels/backend.h"
#include "lossd/tensor.h"
#include "wire/heads.h"

namespace lossd {

// Whose a thing is. Nothing is shared between tenants but the heads loaded at start-up.
using Tenant = int;
inline constexpr Tenant kEveryone = -1;

// Complete, and the owner of its memory.
struct Head {
  std::string id;
  uint64_t version = 0;
  Tensor weight;                      // `weight.head` is set if it is named
  std::string source = {};            // the checkpoint's tensor
  std::shared_ptr<void> charge = {};  // counts it against a limit for as long as it lives
};
using HeadPtr = std::shared_ptr<const Head>;

// Checks the parts, and gives them their id. The tensors are on the backend's device.
Head MakeNamedHead(Tensor weight, NamedHead named, Backend& backend);

// Thread-safe. Whoever has found a version keeps it, whatever becomes of its name.
class NamedHeads {
 public:
  explicit NamedHeads(int64_t most_per_tenant) : most_(most_per_tenant) {}

  // Throws what Put would, so that a refusal can come before the upload.
  void CheckRoom(Tenant tenant, const std::string& name) const;
  // kEveryone's heads are read-only to the others.
  HeadPtr Put(Tenant tenant, Head head);
  // These two throw kNotFound.
  HeadPtr Find(Tenant tenant, const std::string& name) const;
  void Drop(Tenant tenant, const std::string& name);
  // With kEveryone, all tenants'.
  std::vector<HeadPtr> List(Tenant tenant) const;

 private:
  void RefuseReadOnly(const std::string& name) const;

  const int64_t most_;
  mutable std::recursive_mutex mutex_;
  std::map<std::pair<Tenant, std::string>, HeadPtr> heads_;  // guarded by mutex_
};

}  // namespace lossd
