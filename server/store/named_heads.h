// Stored weights, and the table of those that have a name.
#pragma once

#include <map>
#include <vector>

#include "base/mutex.h"
#include "kernels/backend.h"
#include "lossd/tensor.h"
#include "server/store/tenant.h"
#include "wire/heads.h"

namespace lossd {

// A weight that has arrived whole and never changes. It owns its memory.
struct Head {
  std::string id;
  uint64_t version = 0;
  Tensor weight;            // `weight.head` is set if it is named
  std::string source = {};  // the checkpoint's tensor
  Charge charge = {};
};
using HeadPtr = std::shared_ptr<const Head>;

// Checks the parts, and gives them their id. The tensors are on the backend's device.
Head MakeNamedHead(Tensor weight, NamedHead named, Backend& backend);

// The latest version of each named head, by tenant. A HeadPtr stays valid after its name is
// replaced or dropped, so an open step keeps the version that it began with. Owned by ServerState.
// Thread-safe.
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
  void DropAll(Tenant tenant);
  // With kEveryone, all tenants'.
  std::vector<HeadPtr> List(Tenant tenant) const;

 private:
  void RefuseReadOnly(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckRoomLocked(Tenant tenant, const std::string& name) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t most_;
  mutable Mutex mutex_;
  std::map<std::pair<Tenant, std::string>, HeadPtr> heads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd
