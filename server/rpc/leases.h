// What the server holds for each connected client.
#pragma once

#include <map>
#include <mutex>

#include "engine/context.h"
#include "kernels/awaited.h"
#include "server/rpc/admission.h"
#include "server/store/accumulator.h"
#include "server/store/head_cache.h"
#include "wire/incoming.h"
#include "wire/outgoing.h"

namespace lossd {

class Worker;

// Things by number, from 1. Thread-safe.
template <class T>
class Shelf {
 public:
  using Item = std::shared_ptr<T>;

  uint64_t Add(Item item) {
    const std::lock_guard lock(mutex_);
    while (items_.contains(++last_)) {
    }
    items_[last_] = std::move(item);
    return last_;
  }
  // For numbers that the client chooses. False if it is taken.
  bool Insert(uint64_t id, Item item) {
    const std::lock_guard lock(mutex_);
    return items_.emplace(id, std::move(item)).second;
  }
  // These two give null if there is none.
  Item Find(uint64_t id) const {
    const std::lock_guard lock(mutex_);
    const auto found = items_.find(id);
    return found == items_.end() ? nullptr : found->second;
  }
  Item Take(uint64_t id) {
    const std::lock_guard lock(mutex_);
    auto node = items_.extract(id);
    return node ? std::move(node.mapped()) : nullptr;
  }
  std::vector<Item> List() const {
    const std::lock_guard lock(mutex_);
    std::vector<Item> items;
    items.reserve(items_.size());
    for (const auto& [id, item] : items_) items.push_back(item);
    return items;
  }
  int64_t size() const {
    const std::lock_guard lock(mutex_);
    return std::ssize(items_);
  }

 private:
  mutable std::mutex mutex_;
  std::map<uint64_t, Item> items_;  // guarded by mutex_
  uint64_t last_ = 0;               // guarded by mutex_
};

// A request, and from its Forward on the step that waits for Backward.
struct OpenStep {
  Request request;
  std::vector<HeadPtr> heads;
  std::vector<Charge> charges;
  std::string run;
  bool repeat = false;
  Worker* worker = nullptr;
  std::shared_ptr<EngineStep> step;
  std::shared_ptr<const Loss> loss;
  bool sampled = false;
  // Waits for the work that Forward left running. Last, so that the inputs outlive it.
  std::optional<Awaited> ahead;

  int64_t GradientBytes(const std::string& name, DType dtype) const {
    const Tensor& input = request.inputs.at(name);
    return input.rows() * input.cols() * SizeOf(dtype);
  }
};

struct Sum {
  std::mutex busy;  // held by the call that uses it
  Accumulator accumulator;
  Charge charge;
};

// What lanes may join: one of the two is set.
struct Transfer {
  std::shared_ptr<wire::Incoming> incoming;
  std::shared_ptr<wire::Outgoing> outgoing;
};

// A call in flight keeps its lease alive, and all is freed when the last one ends. Thread-safe.
struct Lease {
  Lease(Tenant owner, Charge slot, HeadCache& heads)
      : tenant(owner), charge(std::move(slot)), cache(heads) {}
  ~Lease() { cache.Forget(this); }

  const Tenant tenant;
  const Charge charge;
  HeadCache& cache;
  Shelf<OpenStep> steps;
  Shelf<Sum> sums;
  Shelf<const wire::Region> regions;
  Shelf<Transfer> transfers;
};

// Thread-safe.
class Leases {
 public:
  // The id is random, so one from before a restart is never taken for another's.
  std::string Open(std::shared_ptr<Lease> lease);
  void Close(const std::string& id);
  // Throws kNotFound, for another tenant's too.
  std::shared_ptr<Lease> Find(Tenant tenant, const std::string& id) const;
  // With kEveryone, all tenants'.
  std::vector<std::shared_ptr<Lease>> List(Tenant tenant) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Lease>> leases_;  // guarded by mutex_
};

}  // namespace lossd
