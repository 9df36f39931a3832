// How much the system lets a server have, so that the server refuses before the system does.
#pragma once

#include <cstdint>

namespace lossd {

struct Capacity {
  int64_t host_bytes;  // the host's memory, or the cgroup's
  // Over all tenants. Each open stream holds a thread.
  int64_t threads;
  int64_t streams;
  // That many clients can all open their connections, with the default ClientOptions.
  int64_t clients;
  const char* clients_bound;  // which of the system's limits decides that
};

// From the process's limits and its cgroup, beside the files that it has open now.
Capacity MeasureCapacity();

// Connections get only the file descriptors below this. The rest stay free for shared memory,
// scrapes and the GPU's driver.
int64_t ConnectionDescriptorEnd();

// Raises the soft limits on open files and on locked memory, which RDMA needs, to the hard ones.
// Holds the CPU's kernels to the cgroup's quota, unless OMP_NUM_THREADS is set.
void FitProcessToSystem();

}  // namespace lossd
