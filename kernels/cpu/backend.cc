#include "kernels/cpu/backend.h"

#include <malloc.h>
#include <omp.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>

#include "kernels/cpu/profile.h"
#include "lossd/error.h"

namespace lossd::cpu {
namespace {

std::atomic<int64_t> most_threads = INT64_MAX;

class Reached : public Event {
  void Wait() const override {}
  bool Passed() const override { return true; }
};

}  // namespace

void LimitThreads(int64_t threads) { most_threads = threads; }

CpuBackend::CpuBackend(Allocator* allocator) : allocator_(allocator) {
  // OpenMP keeps this setting for each calling thread.
  if (omp_get_max_threads() > most_threads) omp_set_num_threads(static_cast<int>(most_threads));
  // OpenMP's threads do not survive a fork, and it would wait for them for ever.
  static const pid_t first_user = getpid();
  if (getpid() != first_user) omp_set_num_threads(1);
}

const DeviceProfile& CpuBackend::profile() const { return kProfile; }

DeviceInfo CpuBackend::info() const {
  return {std::to_string(omp_get_max_threads()) + " threads",
          sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE)};
}

Buffer CpuBackend::Allocate(int64_t bytes) {
  if (Buffer given = allocator_ != nullptr ? allocator_->Allocate(bytes) : nullptr) return given;
  return AllocateOnHost(bytes);
}

void CpuBackend::Trim() { malloc_trim(0); }

int64_t CpuBackend::UsedBytes() const {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGE_SIZE);
}

Buffer CpuBackend::AllocatePinned(int64_t bytes) { return AllocateOnHost(bytes); }

std::shared_ptr<void> CpuBackend::Pin(void* /*host*/, int64_t /*bytes*/) { return nullptr; }

Buffer CpuBackend::Export(int64_t /*bytes*/, std::string& /*handle*/) {
  throw Error(Code::kFailedPrecondition, "the server computes on the CPU");
}

Buffer CpuBackend::Import(const std::string& /*handle*/) {
  throw Error(Code::kFailedPrecondition, "the tensors are on the CPU");
}

std::shared_ptr<const Event> CpuBackend::Record() { return std::make_shared<Reached>(); }

void CpuBackend::Copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void CpuBackend::Upload(void* to, const void* host, int64_t bytes) { Copy(to, host, bytes); }

void CpuBackend::Download(void* host, const void* from, int64_t bytes) { Copy(host, from, bytes); }

void CpuBackend::Zero(void* data, int64_t bytes) {
  if (bytes > 0) std::memset(data, 0, bytes);
}

}  // namespace lossd::cpu
