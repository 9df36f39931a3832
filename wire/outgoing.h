// Announces tensors, and hands out their chunks to whichever stream asks next.
#pragma once

#include <chrono>
#include <condition_variable>

#include "base/mutex.h"
#include "lossd/error.h"
#include "wire/copier.h"
#include "wire/region.h"
#include "wire/tensors.h"

namespace lossd::wire {

// The sending end of one call's tensors. First one thread calls Add for each and then Begin, which
// cuts them into chunks. From then on it is thread-safe: a chunk is released once its bytes are
// final, taken by Next, and at last reported as Sent. The call owns it, and shares it with its
// lanes.
class Outgoing {
 public:
  // Puts a small tensor into the message, unless `stream`, and announces a large one. Tensors are
  // sent in rising `order`, and those of equal order interleaved.
  void Add(const std::string& name, const Tensor& tensor, Backend& backend, v1::Tensor& message,
           bool stream = false, int order = 0);

  int64_t bytes() const { return inline_bytes_ + streamed_bytes_; }
  int64_t streamed_bytes() const { return streamed_bytes_; }
  // What a region needs to hold the streamed tensors.
  int64_t region_bytes() const { return region_bytes_; }
  static int64_t RoomFor(int64_t bytes) { return RoundUp(bytes, 256); }

  // Enqueues the copies into a region that Begin will be given. They must be done before Next.
  void Stage(const Region& region, Backend& backend);

  // Chunks are references into `region` if there is one, else data.
  void Begin(std::shared_ptr<const Region> region = nullptr);

  // Says that a tensor's first `bytes` are final, and can be read on any device stream.
  void Release(const std::string& name, int64_t bytes);
  void ReleaseAll();

  // Makes the next chunk, once it is released. False if none is left, or after Abort.
  bool Next(Copier& copier, v1::Chunk& chunk);
  // Says that a chunk from Next has been written.
  void Sent();
  // Whether all were sent in time. Throws the error of Abort.
  bool WaitUntilSent(std::chrono::milliseconds time);
  void Abort(const Error& error);

 private:
  struct Source {
    Tensor tensor;
    int order;
    int64_t region_offset;
  };
  struct Piece {
    const std::pair<const std::string, Source>* source;
    int64_t offset;
    int64_t bytes;
  };

  // Waits until the next piece is released. Null if none is left, or after Abort.
  const Piece* TakePiece();

  std::map<std::string, Source> sources_;
  std::vector<Piece> pieces_;
  std::shared_ptr<const Region> region_;
  int64_t inline_bytes_ = 0;
  int64_t streamed_bytes_ = 0;
  int64_t region_bytes_ = 0;

  Mutex mutex_;
  std::condition_variable_any changed_;
  std::map<std::string, int64_t> released_ ABSL_GUARDED_BY(mutex_);  // bytes, by tensor
  size_t taken_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t sent_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Error> failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lossd::wire
