#include "kernels/cpu/backend.h"

#include <malloc.h>
#include <omp.h>
#include <unistd.h>

#include <cstring>

namespace lossd::cpu {

CpuBackend::CpuBackend(Allocator* allocator) : allocator_(allocator) {
  // OpenMP's threads do not survive a fork, and it would wait for them for ever.
  static const pid_t first_user = getpid();
  if (getpid() != first_user) omp_set_num_threads(1);
}

DeviceInfo CpuBackend::info() const {
  return {std::to_string(omp_get_max_threads()) + " threads",
          sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE)};
}

Buffer CpuBackend::Allocate(int64_t bytes) {
  return allocator_ != nullptr ? allocator_->Allocate(bytes) : AllocateOnHost(bytes);
}

void CpuBackend::Trim() { malloc_trim(0); }

void CpuBackend::Upload(void* to, const void* host, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, host, bytes);
}

void CpuBackend::Download(void* host, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(host, from, bytes);
}

void CpuBackend::Zero(void* data, int64_t bytes) {
  if (bytes > 0) std::memset(data, 0, bytes);
}

}  // namespace lossd::cpu
