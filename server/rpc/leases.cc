#include "server/rpc/leases.h"

#include <random>

#include "kernels/fail.h"

namespace lossd {
namespace {

constexpr size_t kHeadsPerLease = 4;

}  // namespace

void Lease::Hold(std::shared_ptr<const Head> head) {
  const std::lock_guard lock(mutex_);
  heads_.remove(head);
  heads_.push_front(std::move(head));
  if (heads_.size() > kHeadsPerLease) heads_.pop_back();
}

void Lease::LetGo(const std::string& head_id) {
  const std::lock_guard lock(mutex_);
  heads_.remove_if([&](const auto& head) { return head->id == head_id; });
}

uint64_t Lease::Add(OpenStep step) {
  const std::lock_guard lock(mutex_);
  steps_.emplace(++last_step_, std::move(step));
  return last_step_;
}

std::optional<OpenStep> Lease::Take(uint64_t id) {
  const std::lock_guard lock(mutex_);
  auto node = steps_.extract(id);
  if (!node) return std::nullopt;
  return std::move(node.mapped());
}

int64_t Lease::steps() const {
  const std::lock_guard lock(mutex_);
  return std::ssize(steps_);
}

std::string Leases::Open() {
  std::random_device random;
  std::string id = fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
  const std::lock_guard lock(mutex_);
  leases_[id] = std::make_shared<Lease>();
  return id;
}

void Leases::Close(const std::string& id) {
  const std::lock_guard lock(mutex_);
  leases_.erase(id);
}

std::shared_ptr<Lease> Leases::Find(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = leases_.find(id);
  if (found == leases_.end()) Fail(Code::kNotFound, "lease: got '{}', want an open one", id);
  return found->second;
}

std::vector<std::shared_ptr<Lease>> Leases::List() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Lease>> leases;
  leases.reserve(leases_.size());
  for (const auto& [id, lease] : leases_) leases.push_back(lease);
  return leases;
}

}  // namespace lossd
