#include "kernels/cuda/backend.h"
#include "kernels/cuda/warp.cuh"

namespace lossd::cuda {
namespace {

constexpr int kThreads = 512;

// The first `pairs` pairs of words are read 16 bytes at a time, and the rest byte by byte.
__global__ void __launch_bounds__(kThreads)
    HashWords(const void* data, int64_t bytes, int64_t pairs, int64_t first,
              unsigned long long* total) {
  const int64_t rank = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t size = int64_t{gridDim.x} * kThreads;
  Digest digest;
#pragma unroll 4
  for (int64_t i = rank; i < pairs; i += size) {
    const ulonglong2 words = static_cast<const ulonglong2*>(data)[i];
    digest.Add(words.x, first + 2 * i);
    digest.Add(words.y, first + 2 * i + 1);
  }
  for (int64_t i = 2 * pairs + rank; i < CeilDiv(bytes, 8); i += size) {
    digest.Add(Digest::Word(data, bytes, i), first + i);
  }
  MergeLanes(digest);
  if (threadIdx.x % kWarp == 0) {
    atomicAdd(total, digest.low);
    atomicAdd(total + 1, digest.high);
  }
}

}  // namespace

Digest CudaBackend::Hash(const void* data, int64_t bytes, int64_t first_word) {
  const Buffer total = Allocate(sizeof(Digest));
  Zero(total->data(), sizeof(Digest));
  const int64_t pairs = reinterpret_cast<uintptr_t>(data) % 16 == 0 ? bytes / 16 : 0;
  HashWords<<<4 * gpu_.properties.multiProcessorCount, kThreads, 0, stream_>>>(
      data, bytes, pairs, first_word, static_cast<unsigned long long*>(total->data()));
  Check(cudaGetLastError(), "launching a hash");
  Digest digest;
  Download(&digest, total->data(), sizeof digest);
  return digest;
}

}  // namespace lossd::cuda
