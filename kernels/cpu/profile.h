// The CPU is tiled as a GPU is, so that its tests take the same paths. The commented values and
// the zeros are its own.
#pragma once

#include "kernels/profile.h"

namespace lossd::cpu {

inline constexpr DeviceProfile kProfile = {
    .tile = 256,
    .wave_elements = 128 * 128 * 256,
    .ridge_rows = 128,
    .accumulate_depth = 1024,
    .launch_cost = 2e9,
    .largest_tile_bytes = int64_t{1536} << 20,
    .blas_rows = 512,  // More only cost page faults.
    .fused_rows = 32768,
    .ample_rows = 4096,
    .sampled_bytes = int64_t{512} << 20,
    .gather_cost_fp32 = 16,
    .gather_cost_16_bit = 16,  // 16-bit values are widened first.
    .split_from = 0,
    .split_bytes = 0,
    .fp8_speed = 0,
    .formula_depth = 0,
};

}  // namespace lossd::cpu
