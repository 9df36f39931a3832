// Devices and the ownership of their memory.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace lossd {

struct Device {
  int cuda_index = -1;  // negative for the CPU

  bool is_cpu() const { return cuda_index < 0; }
  std::string name() const { return is_cpu() ? "cpu" : "cuda:" + std::to_string(cuda_index); }
  bool operator==(const Device&) const = default;
  bool operator<(const Device& other) const { return cuda_index < other.cuda_index; }
};

// One allocation, aligned to at least 64 bytes. GPU memory is freed in stream order, so a block
// may be dropped while work that uses it is still queued on the stream that it was taken for.
class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;
  virtual void* data() const = 0;
};

using Buffer = std::shared_ptr<Block>;

// Lets a host program, such as PyTorch, supply the memory.
class Allocator {
 public:
  virtual ~Allocator() = default;
  // Throws OutOfMemory when there is none left. Null leaves this one to lossd.
  virtual Buffer Allocate(int64_t bytes) = 0;
};

// Where a caller's tensors live, and how to queue work behind the work that made them.
struct Placement {
  Device device = {};
  void* stream = nullptr;          // a cudaStream_t; null is the default stream
  Allocator* allocator = nullptr;  // null: lossd's own
};

// Host memory, uninitialised.
Buffer AllocateOnHost(int64_t bytes);

}  // namespace lossd
