// Memory that the server owns and a client on its host maps.
#pragma once

#include <functional>
#include <string>

#include "kernels/backend.h"
#include "lossd/v1/tensor.pb.h"

namespace lossd::wire {

// An open file descriptor, or none.
class Descriptor {
 public:
  Descriptor() = default;
  // Throws errno's meaning, after `what`, if `number` is negative.
  Descriptor(int number, const char* what);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return number_; }

 private:
  int number_ = -1;
};

// One side's mapping of the memory that a Share call made. Chunks name it by `id`.
struct Region {
  uint64_t id = 0;
  int64_t bytes = 0;
  Buffer memory;
  bool on_host = true;

  char* data() const { return static_cast<char*>(memory->data()); }
  const char* transport() const { return on_host ? "shm" : "cuda_ipc"; }
  // Where a reference points. Refuses one that is not wholly inside.
  char* At(const v1::Chunk::Shared& reference) const;
};

// An anonymous file that cannot shrink, so that neither side can make the other fault, and that
// vanishes with its last user.
Descriptor NewSharedFile(int64_t bytes);

// Maps the file, pinned for the backend's device where that is allowed.
Buffer MapSharedFile(const Descriptor& file, int64_t bytes, Backend& backend);

// Passes a file descriptor over a Unix socket of its own, to the first process that sends the proof
// from the Share reply. The server makes one and calls Give; the client calls Take.
class Handover {
 public:
  // Listens in `folder`, as a client in another container may share only that folder with the
  // server. If that is empty or fails, it listens in the abstract namespace.
  explicit Handover(const std::string& folder);
  Handover(const Handover&) = delete;
  Handover& operator=(const Handover&) = delete;
  ~Handover();

  const std::string& address() const { return address_; }
  // Throws if nobody comes in time, or once `cancelled`.
  void Give(const Descriptor& file, const std::string& proof,
            const std::function<bool()>& cancelled) const;

  static Descriptor Take(const std::string& address, const std::string& proof);

 private:
  std::string address_;
  Descriptor socket_;
};

// Unguessable, in hexadecimal.
std::string RandomText(int digits);

}  // namespace lossd::wire
