// Announces tensors, and hands out their chunks to whichever stream asks next.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "lossd/error.h"
#include "wire/mover.h"
#include "wire/region.h"
#include "wire/tensors.h"

namespace lossd::wire {

// One thread adds the tensors and calls Begin. From then on it is thread-safe.
class Outgoing {
 public:
  // Puts a small tensor into the message, unless `stream`, and announces a large one. Lower turns
  // are sent first, and tensors of one turn side by side.
  void Add(const std::string& name, const Tensor& tensor, Backend& backend, v1::Tensor& message,
           bool stream = false, int turn = 0);

  int64_t bytes() const { return inline_bytes_ + streamed_bytes_; }
  int64_t streamed_bytes() const { return streamed_bytes_; }
  // What a region needs to hold the streamed tensors.
  int64_t region_bytes() const { return region_bytes_; }
  static int64_t RoomFor(int64_t bytes) { return RoundUp(bytes, 256); }

  // Enqueues the copies into a region that Begin will be given. They must be done before Next.
  void Stage(const Region& region, Backend& backend);

  // Chunks are references into `region` if there is one, else data.
  void Begin(std::shared_ptr<const Region> region = nullptr);

  // No chunk is read before it has been released, after which any stream must be able to read it.
  void Release(const std::string& name, int64_t bytes);
  void ReleaseAll();

  // Makes the next chunk, once it is released. False if none is left, or after Abort.
  bool Next(Mover& mover, v1::Chunk& chunk);
  // Says that a chunk from Next has been written.
  void Sent();
  // Whether all were sent in time. Throws the error of Abort.
  bool WaitUntilSent(std::chrono::milliseconds time);
  void Abort(const Error& error);

 private:
  struct Source {
    Tensor tensor;
    int turn;
    int64_t region_offset;
    int64_t released = 0;  // guarded by mutex_
  };
  struct Piece {
    const std::pair<const std::string, Source>* source;
    int64_t offset;
    int64_t bytes;
  };

  std::map<std::string, Source> sources_;
  std::vector<Piece> pieces_;
  std::shared_ptr<const Region> region_;
  int64_t inline_bytes_ = 0;
  int64_t streamed_bytes_ = 0;
  int64_t region_bytes_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  size_t taken_ = 0;              // guarded by mutex_
  size_t sent_ = 0;               // guarded by mutex_
  std::optional<Error> failure_;  // guarded by mutex_
};

}  // namespace lossd::wire
