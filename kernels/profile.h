// What the planner knows of a device's speed. Sizes change a result only by rounding.
#pragma once

#include <cstdint>

namespace lossd {

struct DeviceProfile {
  // GEMM kernels work on tiles of up to this many rows and columns.
  int64_t tile;
  // The elements of a GEMM's output that occupy every multiprocessor once: one wave of tiles.
  int64_t wave_elements;
  // A GEMM of this many rows takes twice as long a row as a large one, as it still reads the whole
  // weight.
  double ridge_rows;
  // A GEMM of this depth takes as long as reading and writing the fp32 sum that it adds to.
  int64_t accumulate_depth;
  // The cost of starting a kernel, in multiply-adds.
  double launch_cost;
  // A larger tile of recomputed logits is no faster, and would evict what other steps keep.
  int64_t largest_tile_bytes;

  // The rows to score at a time. BLAS writes their fp32 logits. A fused kernel does not, and the
  // limit only bounds its partial sums and the wait before an interrupt is noticed.
  int64_t blas_rows;
  int64_t fused_rows;

  // A chunk of more rows than this is scored hardly any faster.
  int64_t ample_rows;

  // The limit on a chunk that is sampled.
  int64_t sampled_bytes;
  // How many dense entries cost as much as one gathered entry, in fp32 and in a 16-bit type.
  double gather_cost_fp32;
  double gather_cost_16_bit;

  // An fp32 GEMM of at least this many multiply-adds is faster on tensor cores, with up to this
  // much scratch memory. See split_gemm.h. 0 if there are none.
  double split_from;
  int64_t split_bytes;

  // How many times as fast a GEMM is in FP8 as in a 16-bit type. With 0, the FP8 plan runs only
  // when it is forced.
  double fp8_speed;

  // The device would idle while the host runs a formula. That takes about as long as one wave of a
  // GEMM of this depth. 0 if the host is the device.
  int64_t formula_depth;
};

}  // namespace lossd
