#include "server/rpc/admission.h"

#include "base/fail.h"
#include "base/size.h"
#include "engine/losses/roles.h"

namespace lossd {
namespace {

void AtMost(const char* flag, int64_t limit, const std::string& name, const char* what,
            int64_t got) {
  if (got <= limit) return;
  Fail(Code::kResourceExhausted, "{}: {} has {} {}, above this server's limit of {}", flag, name,
       got, what, limit);
}

Charge Both(Charge first, Charge second) {
  return std::make_shared<std::pair<Charge, Charge>>(std::move(first), std::move(second));
}

}  // namespace

Admission::Admission(Limits limits, int64_t device_bytes, const Capacity& capacity)
    : limits_(limits), capacity_(capacity) {
  if (limits_.streams == 0) {
    limits_.streams = std::max<int64_t>(4096, 3 * limits_.leases + 4 * limits_.queue);
  }
  if (limits_.request_bytes == 0) limits_.request_bytes = device_bytes / 2;
  if (limits_.tenant_bytes == 0) limits_.tenant_bytes = device_bytes / 4 * 3;
  if (limits_.shared_bytes == 0)
    limits_.shared_bytes = std::min(limits_.tenant_bytes, device_bytes / 2);
}

void Admission::CheckHead(const std::string& name, const Tensor& weight) const {
  AtMost("--max-vocab", limits_.vocab, name, "rows", weight.rows());
  AtMost("--max-hidden", limits_.hidden, name, "columns", weight.cols());
}

void Admission::CheckInputs(const TensorMap& inputs, const std::set<std::string>& heads) const {
  bool has_head = false;
  for (const auto& [name, tensor] : inputs) {
    if (!heads.contains(name)) continue;
    CheckHead(name, tensor);
    has_head = true;
  }
  // Whatever else is a matrix must have the positions of the hidden states, or of the logits.
  for (const auto& [name, tensor] : inputs) {
    if (name == kOffsetsInput) {
      AtMost("--max-tokens", limits_.tokens, name, "sequences", Elements(tensor.shape) - 1);
    }
    if (tensor.shape.size() < 2 || heads.contains(name)) continue;
    const int64_t positions = Elements(std::span(tensor.shape).first(tensor.shape.size() - 1));
    AtMost("--max-tokens", limits_.tokens, name, "positions", positions);
    // Sequences without positions still cost a number each.
    AtMost("--max-tokens", limits_.tokens, name, "sequences", tensor.shape[0]);
    if (!has_head) AtMost("--max-vocab", limits_.vocab, name, "columns", tensor.cols());
  }
}

Charge Admission::Take(Tenant tenant, Count Counts::*which, int64_t amount, int64_t limit) {
  const MutexLock lock(mutex_);
  const Count count = counts_[tenant].*which;
  if (*count + amount > limit) return nullptr;
  *count += amount;
  return {count.get(), [count, amount](void* /*count*/) { *count -= amount; }};
}

Charge Admission::Bytes(Tenant tenant, int64_t bytes, int64_t heads) {
  for (const auto& [flag, size, limit] :
       {std::tuple("--max-request-size", bytes, limits_.request_bytes),
        std::tuple("--max-tenant-size", bytes + heads, limits_.tenant_bytes)}) {
    if (size <= limit) continue;
    Fail(Code::kResourceExhausted, "{}: the request has {}, above this server's limit of {}", flag,
         FormatSize(size), FormatSize(limit));
  }
  if (const MutexLock lock(mutex_);
      *counts_[tenant].lasting_bytes + bytes + heads > limits_.tenant_bytes) {
    Fail(Code::kResourceExhausted,
         "--max-tenant-size: {} more, beside {} of named heads and sums, is above "
         "this server's limit of {}",
         FormatSize(bytes + heads), FormatSize(*counts_[tenant].lasting_bytes),
         FormatSize(limits_.tenant_bytes));
  }
  if (Charge charge = Take(tenant, &Counts::bytes, bytes, limits_.tenant_bytes)) return charge;
  Fail(Code::kResourceExhausted, Reason::kOverloaded,
       "overloaded: with {} more, your heads, steps and calls would pass --max-tenant-size, {}",
       FormatSize(bytes), FormatSize(limits_.tenant_bytes));
}

Charge Admission::LastingBytes(Tenant tenant, int64_t bytes) {
  Charge all = Bytes(tenant, bytes);
  return Both(std::move(all), Take(tenant, &Counts::lasting_bytes, bytes, INT64_MAX));
}

Charge Admission::SharedBytes(Tenant tenant, int64_t bytes) {
  AtMost("--max-request-size", limits_.request_bytes, "the region", "bytes", bytes);
  if (Charge charge = Take(tenant, &Counts::shared_bytes, bytes, limits_.shared_bytes))
    return charge;
  Fail(Code::kResourceExhausted,
       "--max-shared-size: with {} more, your shared memory would pass this server's limit of {}",
       FormatSize(bytes), FormatSize(limits_.shared_bytes));
}

Charge Admission::Pinned(Tenant tenant, const Head& head) {
  const MutexLock lock(pins_mutex_);
  std::erase_if(pins_, [](const auto& pin) { return pin.second.expired(); });
  std::weak_ptr<void>& pin = pins_[{tenant, head.id}];
  Charge charge = pin.lock();
  if (!charge) pin = charge = Bytes(tenant, head.weight.bytes());
  return charge;
}

int64_t Admission::RoomBesideLasting(Tenant tenant) {
  const MutexLock lock(mutex_);
  return limits_.tenant_bytes - *counts_[tenant].lasting_bytes;
}

Charge Admission::Call(Tenant tenant) {
  if (Charge charge = Take(tenant, &Counts::calls, 1, limits_.queue)) return charge;
  Fail(Code::kResourceExhausted, Reason::kOverloaded,
       "overloaded: you have {} calls under way, which is --max-queue", limits_.queue);
}

Charge Admission::Lease(Tenant tenant) {
  Charge own = Take(tenant, &Counts::leases, 1, limits_.leases);
  if (!own) {
    Fail(Code::kResourceExhausted, "--max-leases: the limit of {} connected clients is reached",
         limits_.leases);
  }
  if (Charge all = Take(kEveryone, &Counts::leases, 1, capacity_.clients)) {
    return Both(std::move(own), std::move(all));
  }
  Fail(
      Code::kResourceExhausted,
      "--max-leases: the server has {} connected clients, which is all that its limit on {} allows",
      capacity_.clients, capacity_.clients_bound);
}

Charge Admission::Stream(Tenant tenant, bool lane) {
  const Reason reason = lane ? Reason::kNone : Reason::kOverloaded;
  const char* start = lane ? "lane" : "overloaded";
  Charge own = Take(tenant, lane ? &Counts::lanes : &Counts::streams, 1, limits_.streams);
  if (!own) {
    Fail(Code::kResourceExhausted, reason, "{}: you have {} open {}, which is --max-streams", start,
         limits_.streams, lane ? "lanes" : "streams");
  }
  // The last quarter is kept for lanes.
  const int64_t most = lane ? capacity_.streams : capacity_.streams / 4 * 3;
  if (Charge all = Take(kEveryone, &Counts::streams, 1, most)) {
    return Both(std::move(own), std::move(all));
  }
  Fail(Code::kResourceExhausted, reason,
       "{}: the server has {} open streams, which is all that its limit on threads (ulimit -u, "
       "pids.max) allows",
       start, most);
}

}  // namespace lossd
