#include "wire/outgoing.h"

#include <algorithm>

namespace lossd::wire {
namespace {

// A host region is filled in pieces, so that the receiver copies one out while the sender copies
// the next in. Two processes on one GPU take turns anyway, so there each tensor is one piece.
constexpr int64_t kSharedPieceBytes = 16 << 20;

}  // namespace

void Outgoing::Add(const std::string& name, const Tensor& tensor, Backend& backend,
                   v1::Tensor& message, bool stream, int order) {
  if (!stream && tensor.bytes() <= kInlineBytes) {
    SetInline(tensor, backend, message);
    inline_bytes_ += tensor.bytes();
    return;
  }
  SetLayout(tensor, message);
  message.set_streamed(true);
  sources_[name] = {tensor, order, region_bytes_};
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
  const auto position = [](const Piece& piece) {
    const Source& source = piece.source->second;
    return std::pair(source.order, static_cast<double>(piece.offset) / source.tensor.bytes());
  };
  std::stable_sort(pieces_.begin(), pieces_.end(),
                   [&](const Piece& a, const Piece& b) { return position(a) < position(b); });
}

void Outgoing::Release(const std::string& name, int64_t bytes) {
  const MutexLock lock(mutex_);
  released_[name] = bytes;
  changed_.notify_all();
}

void Outgoing::ReleaseAll() {
  for (const auto& [name, source] : sources_) Release(name, source.tensor.bytes());
}

const Outgoing::Piece* Outgoing::TakePiece() {
  const MutexLock lock(mutex_);
  if (taken_ == pieces_.size()) return nullptr;
  const Piece& piece = pieces_[taken_++];
  while (!failure_ && released_[piece.source->first] < piece.offset + piece.bytes) {
    changed_.wait(mutex_);
  }
  return failure_ ? nullptr : &piece;
}

bool Outgoing::Next(Copier& copier, v1::Chunk& chunk) {
  const Piece* taken = TakePiece();
  if (taken == nullptr) return false;
  const Piece& piece = *taken;
  const Source& source = piece.source->second;
  chunk.set_tensor(piece.source->first);
  chunk.set_offset(piece.offset);
  if (region_) {
    v1::Chunk::Shared& shared = *chunk.mutable_shared();
    shared.set_region(region_->id);
    shared.set_offset(source.region_offset + piece.offset);
    shared.set_bytes(piece.bytes);
    // No copy is needed if the tensor was staged or computed in the region.
    if (source.tensor.data != region_->data() + source.region_offset) {
      LoadBytes(copier.backend(), source.tensor, piece.offset, region_->At(shared), piece.bytes);
    }
  } else {
    copier.Load(source.tensor, piece.offset, piece.bytes, *chunk.mutable_data());
  }
  return true;
}

void Outgoing::Sent() {
  const MutexLock lock(mutex_);
  if (++sent_ == pieces_.size()) changed_.notify_all();
}

bool Outgoing::WaitUntilSent(std::chrono::milliseconds time) {
  const MutexLock lock(mutex_);
  changed_.wait_for(mutex_, time, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return failure_ || sent_ == pieces_.size();
  });
  if (sent_ == pieces_.size()) return true;
  if (failure_) throw Error(*failure_);
  return false;
}

void Outgoing::Abort(const Error& error) {
  const MutexLock lock(mutex_);
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

}  // namespace lossd::wire
