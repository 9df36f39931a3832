#include "wire/incoming.h"

#include "base/fail.h"

namespace lossd::wire {
namespace {

// Bounds the bookkeeping that a client can cause. Lanes leave about one gap each.
constexpr size_t kMostGaps = 4096;
constexpr size_t kMostTensors = 64;

}  // namespace

bool Ranges::Add(int64_t begin, int64_t end) {
  if (begin == end) return true;
  auto after = ends_.lower_bound(begin);
  const auto before = after == ends_.begin() ? ends_.end() : std::prev(after);
  if ((after != ends_.end() && after->first < end) ||
      (before != ends_.end() && before->second > begin)) {
    return false;
  }
  if (after != ends_.end() && after->first == end) {
    end = after->second;
    ends_.erase(after);
  }
  ends_[before != ends_.end() && before->second == begin ? before->first : begin] = end;
  return true;
}

int64_t Ranges::prefix() const {
  return !ends_.empty() && ends_.begin()->first == 0 ? ends_.begin()->second : 0;
}

Announced AllOf(const Tensors& tensors) {
  Announced announced;
  for (const auto& [name, tensor] : tensors) announced[name] = &tensor;
  return announced;
}

int64_t DeclaredBytes(const Announced& announced) {
  if (announced.size() > kMostTensors) {
    Refuse("inputs: got {} tensors, want at most {}", announced.size(), kMostTensors);
  }
  int64_t bytes = 0;
  for (const auto& [name, message] : announced) {
    const bool head = message->has_head() || message->has_named_head();
    const int sources = int{message->has_data()} + int{message->values_size() > 0} +
                        int{message->streamed()} + int{head};
    if (sources > 1 || head) {
      Refuse("{}: got {}, want one of data, values and streamed", name,
             sources > 1 ? "several sources" : "a head");
    }
    bytes += LayoutOf(name, *message).bytes();
  }
  return bytes;
}

Incoming::Incoming(const Announced& announced, Backend& backend, FindRegion find_region,
                   Counter landed, const PlaceHead& place, const std::set<std::string>& heads)
    : find_region_(std::move(find_region)),
      landed_(landed ? std::move(landed) : std::make_shared<std::atomic<int64_t>>()) {
  DeclaredBytes(announced);
  for (const auto& [name, message] : announced) {
    Tensor& tensor = tensors_[name] = LayoutOf(name, *message);
    if (!place || !heads.contains(name)) {
      tensor =
          message->streamed() ? Allocated(backend, tensor) : FromInline(name, *message, backend);
    } else if (message->streamed()) {
      tensor = place(backend, name, tensor);
    } else {
      const Tensor host = FromInline(name, *message, *OpenBackend({}));
      tensor = place(backend, name, tensor);
      StoreBytes(backend, tensor, 0, host.data, host.bytes());
    }
    if (message->streamed()) {
      streamed_[name] = {};
      missing_ += tensor.bytes();
    } else {
      *landed_ += tensor.bytes();
    }
  }
  backend.Synchronize();  // The memory's last user must be done before other streams write to it.
}

uint64_t Incoming::Claim(const v1::Chunk& chunk, uint64_t bytes) {
  const MutexLock lock(mutex_);
  const auto found = streamed_.find(chunk.tensor());
  if (found == streamed_.end()) {
    Refuse("chunk.tensor: got '{}', want the name of a streamed tensor", chunk.tensor());
  }
  auto& [name, progress] = *found;
  const auto size = static_cast<uint64_t>(tensors_.at(name).bytes());
  const uint64_t offset = chunk.has_offset() ? chunk.offset() : progress.claimed.prefix();
  if (offset > size) Refuse("chunk.offset: got {}, want at most {} for {}", offset, size, name);
  if (bytes > size - offset)
    Refuse("{}: got at least {} bytes, want {}", name, offset + bytes, size);
  if (progress.claimed.size() > kMostGaps) {
    Refuse("{}: got chunks with over {} gaps between them, want fewer", name, kMostGaps);
  }
  if (!progress.claimed.Add(offset, offset + bytes)) {
    Refuse("{}: got some of the {} bytes at offset {} twice, want each once", name, bytes, offset);
  }
  return offset;
}

void Incoming::Put(const v1::Chunk& chunk, Copier& copier) {
  std::shared_ptr<const Region> region;
  const char* shared = nullptr;
  if (chunk.has_shared()) {
    if (chunk.has_data() || !find_region_) Refuse("chunk: got `shared`, want `data` alone");
    region = find_region_(chunk.shared().region());
    shared = region->At(chunk.shared());
    transport_ = region->transport();
  }
  const uint64_t bytes = region ? chunk.shared().bytes() : chunk.data().size();

  const uint64_t offset = Claim(chunk, bytes);
  const Tensor& tensor = tensors_.at(chunk.tensor());
  region ? StoreBytes(copier.backend(), tensor, offset, shared, bytes)
         : copier.Store(tensor, offset, chunk.data());

  const MutexLock lock(mutex_);
  streamed_.at(chunk.tensor()).landed.Add(offset, offset + bytes);
  missing_ -= bytes;
  *landed_ += bytes;
  changed_.notify_all();
}

void Incoming::Abort(const Error& error) {
  const MutexLock lock(mutex_);
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

bool Incoming::aborted() const {
  const MutexLock lock(mutex_);
  return failure_.has_value();
}

bool Incoming::Wait(std::chrono::milliseconds time, const std::function<bool()>& done) const {
  const MutexLock lock(mutex_);
  const auto over = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return failure_ || done(); };
  // A timed wait of 0 would still sleep for a tick.
  const bool in_time = time.count() > 0 ? changed_.wait_for(mutex_, time, over) : done();
  if (failure_) throw Error(*failure_);
  return in_time;
}

bool Incoming::WaitFor(const std::string& name, int64_t bytes,
                       std::chrono::milliseconds time) const {
  return Wait(time, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto found = streamed_.find(name);
    return found == streamed_.end() || found->second.landed.prefix() >= bytes;
  });
}

bool Incoming::WaitForAll(std::chrono::milliseconds time) const {
  return Wait(time, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return missing_ == 0; });
}

void Incoming::RequireAll() const {
  const MutexLock lock(mutex_);
  for (const auto& [name, progress] : streamed_) {
    if (const int64_t bytes = tensors_.at(name).bytes(); progress.landed.prefix() != bytes) {
      Refuse("{}: got {} bytes, want {}", name, progress.landed.prefix(), bytes);
    }
  }
}

}  // namespace lossd::wire
