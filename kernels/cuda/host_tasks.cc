// Host functions in stream order, with their data going through pinned memory.

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <utility>

#include "base/mutex.h"
#include "kernels/cuda/backend.h"

namespace lossd::cuda {
namespace {

struct Pinned {
  int gpu;
  int64_t bytes;
  char* data = nullptr;
  cudaEvent_t used = nullptr;  // after its last use
};

// Pinning takes milliseconds, so blocks are kept. There are as many as were ever in flight at once.
class PinnedPool {
 public:
  static PinnedPool& Get() {
    static auto& pool = *new PinnedPool;
    return pool;
  }

  Pinned Take(int gpu, int64_t bytes) {
    {
      const MutexLock lock(mutex_);
      const auto found = std::find_if(blocks_.begin(), blocks_.end(), [&](const Pinned& block) {
        return block.gpu == gpu && block.bytes >= bytes &&
               cudaEventQuery(block.used) == cudaSuccess;
      });
      if (found != blocks_.end()) {
        const Pinned block = *found;
        blocks_.erase(found);
        return block;
      }
    }
    Pinned block{gpu, static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(bytes, 4 << 20)))};
    Check(cudaMallocHost(&block.data, block.bytes), "pinning host memory");
    Check(cudaEventCreateWithFlags(&block.used, cudaEventDisableTiming), "creating an event");
    return block;
  }

  // The block is free once all that is now queued on `stream` has run.
  void Return(const Pinned& block, cudaStream_t stream) {
    if (cudaEventRecord(block.used, stream) != cudaSuccess) return;
    const MutexLock lock(mutex_);
    blocks_.push_back(block);
  }

 private:
  Mutex mutex_;
  std::list<Pinned> blocks_ ABSL_GUARDED_BY(mutex_);
};

// The task with its device addresses replaced by pinned ones.
void CUDART_CB RunStaged(void* staged) {
  const std::unique_ptr<HostTask> task(static_cast<HostTask*>(staged));
  task->RunDetached();
}

}  // namespace

void CudaBackend::Enqueue(HostTask task) {
  int64_t bytes = 0;
  for (const auto& input : task.inputs) bytes += RoundUp(input.bytes, 64);
  for (const auto& output : task.outputs) bytes += RoundUp(output.size(), 64);
  const Pinned block = PinnedPool::Get().Take(gpu_.index, bytes);
  const absl::Cleanup give_back = [&] { PinnedPool::Get().Return(block, stream_); };

  char* next = block.data;
  const auto take = [&](int64_t size) { return std::exchange(next, next + RoundUp(size, 64)); };
  for (auto& input : task.inputs) {
    char* staged = take(input.bytes);
    Copy(staged, std::exchange(input.from, staged), input.bytes);
  }
  const std::vector<std::span<char>> on_device = task.outputs;
  for (auto& output : task.outputs) output = {take(output.size()), output.size()};
  const std::vector<std::span<char>> staged = task.outputs;

  auto owned = std::make_unique<HostTask>(std::move(task));
  Check(cudaLaunchHostFunc(stream_, RunStaged, owned.get()), "queueing a host function");
  static_cast<void>(owned.release());  // RunStaged frees it
  for (size_t i = 0; i < staged.size(); ++i) {
    Copy(on_device[i].data(), staged[i].data(), staged[i].size());
  }
}

}  // namespace lossd::cuda
