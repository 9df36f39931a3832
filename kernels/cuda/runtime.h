// CUDA errors as exceptions, and the state kept for each GPU.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "lossd/error.h"

namespace lossd::cuda {

// Throws OutOfMemory, or an Error whose code is kDataLoss if the context is lost for good.
void Check(cudaError_t status, const char* what);

// A driver function. Looking it up here spares the library a link to libcuda.
void* DriverFunction(const char* name);

struct Gpu {
  int index;
  cudaDeviceProp properties;
  cudaMemPool_t pool;
  CUcontext context;
  cudaStream_t beside;  // for a kernel that runs beside a product

  // Made on first use and never destroyed.
  static const Gpu& Get(int index);
};

// Makes a GPU current in this thread, and puts back what the caller had.
class CurrentGpu {
 public:
  explicit CurrentGpu(const Gpu& gpu);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  decltype(&cuCtxSetCurrent) set_;
  CUcontext previous_;
};

}  // namespace lossd::cuda
