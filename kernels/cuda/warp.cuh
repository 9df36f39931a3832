// Reductions within a warp, for any state that has a Merge.
#pragma once

#include <cstdint>
#include <cstring>

namespace lossd::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

// Merges each aligned run of kLanes lanes into its first lane. The whole warp must call it.
template <int kLanes = kWarp, class State>
__device__ __forceinline__ void MergeLanes(State& state) {
  static_assert(sizeof(State) % 4 == 0);
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    uint32_t words[sizeof(State) / 4];
    memcpy(words, &state, sizeof state);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_down_sync(kAllLanes, word, distance);
    State other;
    memcpy(&other, words, sizeof other);
    state.Merge(other);
  }
}

}  // namespace lossd::cuda
