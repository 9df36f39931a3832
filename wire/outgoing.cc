#include "wire/outgoing.h"

#include <algorithm>

namespace lossd::wire {
namespace {

// The two sides' copies through host memory overlap piece by piece. On one GPU they cannot.
constexpr int64_t kSharedPieceBytes = 16 << 20;

}  // namespace

void Outgoing::Add(const std::string& name, const Tensor& tensor, Backend& backend,
                   v1::Tensor& message, bool stream, int turn) {
  if (!stream && tensor.bytes() <= kInlineBytes) {
    SetInline(tensor, backend, message);
    inline_bytes_ += tensor.bytes();
    return;
  }
  SetLayout(tensor, message);
  message.set_streamed(true);
  sources_[name] = {tensor, turn, region_bytes_};
  streamed_bytes_ += tensor.bytes();
  region_bytes_ += RoomFor(tensor.bytes());
}

void Outgoing::Stage(const Region& region, Backend& backend) {
  for (auto& [name, source] : sources_) {
    char* place = region.data() + source.region_offset;
    backend.Copy(place, source.tensor.data, source.tensor.bytes());
    source.tensor.data = place;
  }
}

void Outgoing::Begin(std::shared_ptr<const Region> region) {
  region_ = std::move(region);
  const int64_t most = !region_           ? kChunkBytes
                       : region_->on_host ? kSharedPieceBytes
                                          : region_bytes_;
  for (const auto& source : sources_) {
    const int64_t bytes = source.second.tensor.bytes();
    for (int64_t offset = 0; offset < bytes; offset += most) {
      pieces_.push_back({&source, offset, std::min(most, bytes - offset)});
    }
  }
  const auto order = [](const Piece& piece) {
    const Source& source = piece.source->second;
    return std::pair(source.turn, static_cast<double>(piece.offset) / source.tensor.bytes());
  };
  std::stable_sort(pieces_.begin(), pieces_.end(),
                   [&](const Piece& a, const Piece& b) { return order(a) < order(b); });
}

void Outgoing::Release(const std::string& name, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (const auto found = sources_.find(name); found != sources_.end()) {
    found->second.released = bytes;
  }
  changed_.notify_all();
}

void Outgoing::ReleaseAll() {
  for (const auto& [name, source] : sources_) Release(name, source.tensor.bytes());
}

bool Outgoing::Next(Mover& mover, v1::Chunk& chunk) {
  std::unique_lock lock(mutex_);
  if (taken_ == pieces_.size()) return false;
  const Piece piece = pieces_[taken_++];
  const Source& source = piece.source->second;
  changed_.wait(lock, [&] { return failure_ || source.released >= piece.offset + piece.bytes; });
  if (failure_) return false;
  lock.unlock();

  chunk.set_tensor(piece.source->first);
  chunk.set_offset(piece.offset);
  if (region_) {
    v1::Chunk::Shared& shared = *chunk.mutable_shared();
    shared.set_region(region_->id);
    shared.set_offset(source.region_offset + piece.offset);
    shared.set_bytes(piece.bytes);
    // It may have been staged or computed there.
    if (source.tensor.data != region_->data() + source.region_offset) {
      LoadBytes(mover.backend(), source.tensor, piece.offset, region_->At(shared), piece.bytes);
    }
  } else {
    mover.Load(source.tensor, piece.offset, piece.bytes, *chunk.mutable_data());
  }
  return true;
}

void Outgoing::Sent() {
  const std::lock_guard lock(mutex_);
  if (++sent_ == pieces_.size()) changed_.notify_all();
}

bool Outgoing::WaitUntilSent(std::chrono::milliseconds time) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, time, [this] { return failure_ || sent_ == pieces_.size(); });
  if (sent_ == pieces_.size()) return true;
  if (failure_) throw Error(*failure_);
  return false;
}

void Outgoing::Abort(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

}  // namespace lossd::wire
