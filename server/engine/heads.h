// Immutable weights, found by their content.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "kernels/backend.h"
#include "kernels/tensor.h"

namespace lossd {

// 32 hexadecimal digits that depend on the type, the shape and every byte, but not on the device.
// The tensor is on the backend's device.
std::string ContentId(Backend& backend, const Tensor& tensor);

struct Head {
  std::string id;
  uint64_t version;
  Tensor weight;
};

// An index, not an owner: a head lives for as long as a lease or a step holds it. Thread-safe.
class HeadStore {
 public:
  // Null if nobody holds it.
  std::shared_ptr<const Head> Find(const std::string& id) const;
  // `weight` must be complete and own its memory. If the content is already here, returns that.
  std::shared_ptr<const Head> Add(const std::string& id, Tensor weight);
  std::vector<std::shared_ptr<const Head>> List() const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const Head>> heads_;  // guarded by mutex_
  uint64_t versions_ = 0;                                   // guarded by mutex_
};

}  // namespace lossd
