#include "server/engine/heads.h"

#include <fmt/core.h>

namespace lossd {

std::string ContentId(Backend& backend, const Tensor& tensor) {
  Digest digest = backend.Hash(tensor.data, tensor.bytes());
  int64_t index = CeilDiv(tensor.bytes(), 8);
  digest.Add(static_cast<uint64_t>(tensor.dtype), index++);
  for (const int64_t size : tensor.shape) digest.Add(size, index++);
  return fmt::format("{:016x}{:016x}", digest.high, digest.low);
}

std::shared_ptr<const Head> HeadStore::Find(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = heads_.find(id);
  return found == heads_.end() ? nullptr : found->second.lock();
}

std::shared_ptr<const Head> HeadStore::Add(const std::string& id, Tensor weight) {
  const std::lock_guard lock(mutex_);
  std::erase_if(heads_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Head> head = heads_[id].lock();
  if (!head) heads_[id] = head = std::make_shared<Head>(Head{id, ++versions_, std::move(weight)});
  return head;
}

std::vector<std::shared_ptr<const Head>> HeadStore::List() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<const Head>> heads;
  for (const auto& [id, weak] : heads_) {
    if (auto head = weak.lock()) heads.push_back(std::move(head));
  }
  return heads;
}

}  // namespace lossd
