// Which rows of a head each rank has, and what all ranks do together with such matrices.
#pragma once

#include "lossd/tensor.h"
#include "server/shard/group.h"

namespace lossd::shard {

// The first ranks have a row more if `rows` does not divide. So rank 0, which plans, has the most.
Slice SliceOf(int64_t rows, int rank, int ranks);

// This rank's rows, uninitialised.
Tensor AllocateSlice(const Group& group, Backend& backend, Tensor layout);

// What the whole matrix would hash to on one device.
Digest ShardedHash(Group& group, Backend& backend, const Tensor& matrix);

// A copy of `wide` whose slices begin where those of a head of `rows` rows do. The last rank gets
// the extra rows. Only the rows near the boundaries move between ranks.
Tensor Reshard(Group& group, Backend& backend, const Tensor& wide, int64_t rows);

inline std::span<char> BytesOf(const Tensor& tensor) {
  return {static_cast<char*>(tensor.data), static_cast<size_t>(tensor.held_bytes())};
}

}  // namespace lossd::shard
