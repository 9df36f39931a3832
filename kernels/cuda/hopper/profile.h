// Measured on an H100 SXM: about 700 TFLOP/s in bf16, 3 TB/s and 132 multiprocessors.
#pragma once

#include "kernels/profile.h"

namespace lossd::cuda::hopper {

inline constexpr DeviceProfile kH100 = {
    .tile = 256,
    .wave_elements = 128 * 128 * 256,  // 128 tiles of 128 by 256
    .ridge_rows = 128,
    .accumulate_depth = 1024,
    .launch_cost = 2e9,
    .largest_tile_bytes = int64_t{1536} << 20,
    .blas_rows = 2048,
    .fused_rows = 32768,
    .ample_rows = 4096,
    .sampled_bytes = int64_t{512} << 20,
    .gather_cost_fp32 = 16,
    .gather_cost_16_bit = 128,
    .split_from = 8e9,
    .split_bytes = int64_t{192} << 20,
    .fp8_speed = 1.9,
    .formula_depth = 1 << 17,
};

}  // namespace lossd::cuda::hopper
