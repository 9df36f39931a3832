// Lets one piece of arithmetic compile for both the host and the GPU.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define LOSSD_HD __host__ __device__ __forceinline__
// For a rare path, which should not take registers from the loop around it.
#define LOSSD_COLD __host__ __device__ __noinline__ inline
#else
#define LOSSD_HD inline
#define LOSSD_COLD inline
#endif

#ifdef __CUDA_ARCH__
#define LOSSD_UNROLL _Pragma("unroll")
#else
#define LOSSD_UNROLL
#endif

namespace lossd {

// A product that the compiler may not fuse with an addition. It would do so in some copies of an
// unrolled loop and not in others, and a row's bits would then depend on its place in a tile.
LOSSD_HD float UnfusedProduct(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// e^x with a relative error of about 2^-22 * (1 + |x|). The GPU flushes subnormal results to 0.
LOSSD_HD float FastExp(float x) {
#ifdef __CUDA_ARCH__
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.4426950408889634f));
  return y;
#else
  return std::exp(x);
#endif
}

// ln x with an absolute error of about 2^-21 near 1 and 3 ulp elsewhere. x is not subnormal.
LOSSD_HD float FastLog(float x) {
#ifdef __CUDA_ARCH__
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y * 0.6931471805599453f;
#else
  return std::log(x);
#endif
}

// The smaller number, or `a` if that is NaN, which fminf would drop. `b` is not NaN.
LOSSD_HD float MinKeepingNan(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b ? b : a;
#endif
}

// Asks a GPU for the cache line at `address`. A CPU's own prefetcher does as well.
LOSSD_HD void PrefetchToL2([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

LOSSD_HD constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
LOSSD_HD constexpr int64_t RoundUp(int64_t a, int64_t multiple) {
  return CeilDiv(a, multiple) * multiple;
}

}  // namespace lossd
