#include "server/shard/slices.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/arrays.h"

namespace lossd::shard {
namespace {

// A slice may begin and end inside a word of the hash. The leader puts those words together.
struct SliceHash {
  struct Edge {
    int64_t index = -1;
    uint64_t bits = 0;
  };
  Digest inner;
  std::array<Edge, 2> edges;
};

int64_t RowBytes(const Tensor& matrix) { return matrix.cols() * SizeOf(matrix.dtype); }

SliceHash HashSlice(Backend& backend, const Tensor& matrix) {
  const int64_t begin = matrix.held().first * RowBytes(matrix);
  const int64_t end = begin + matrix.held_bytes();
  const auto at = [&](int64_t byte) { return BytesOf(matrix).data() + (byte - begin); };
  const auto edge = [&](int64_t from, int64_t to) {
    SliceHash::Edge found{.index = from < to ? from / 8 : -1};
    backend.Download(reinterpret_cast<char*>(&found.bits) + from % 8, at(from), to - from);
    return found;
  };
  const int64_t first = std::min(RoundUp(begin, 8), end);
  const int64_t last = std::max(end / 8 * 8, first);
  return {backend.Hash(at(first), last - first, first / 8), {edge(begin, first), edge(last, end)}};
}

}  // namespace

Slice SliceOf(int64_t rows, int rank, int ranks) {
  const int64_t longer = rows % ranks;
  return {rows / ranks * rank + std::min<int64_t>(rank, longer),
          rows / ranks + (rank < longer ? 1 : 0)};
}

Tensor AllocateSlice(const Group& group, Backend& backend, Tensor layout) {
  layout.slice = SliceOf(layout.rows(), group.rank, group.size);
  return Allocated(backend, std::move(layout));
}

Digest ShardedHash(Group& group, Backend& backend, const Tensor& matrix) {
  SliceHash part = HashSlice(backend, matrix);
  Digest total;
  std::map<int64_t, uint64_t> words;
  for (const std::string& bytes :
       group.votes.AllGather("hash", {reinterpret_cast<const char*>(&part), sizeof part})) {
    bytes.copy(reinterpret_cast<char*>(&part), sizeof part);
    total.Merge(part.inner);
    for (const SliceHash::Edge& edge : part.edges) {
      if (edge.index >= 0) words[edge.index] |= edge.bits;
    }
  }
  for (const auto& [index, word] : words) total.Add(word, index);
  return total;
}

Tensor Reshard(Group& group, Backend& backend, const Tensor& wide, int64_t rows) {
  const int ranks = group.size;
  const auto wanted = [&](int rank) {
    Slice slice = SliceOf(rows, rank, ranks);
    if (rank == ranks - 1) slice.rows = wide.rows() - slice.first;
    return slice;
  };
  Tensor cut = wide;
  cut.slice = wanted(group.rank);
  cut = Allocated(backend, cut);
  group.votes.Barrier("cut");
  for (int from = 0; from < ranks; ++from) {
    for (int to = 0; to < ranks; ++to) {
      const Slice has = SliceOf(wide.rows(), from, ranks);
      const int64_t first = std::max(has.first, wanted(to).first);
      const int64_t bytes = (std::min(has.end(), wanted(to).end()) - first) * RowBytes(wide);
      if (bytes <= 0 || (from != group.rank && to != group.rank)) continue;
      const auto part = [&](const Tensor& of) {
        return BytesOf(of).subspan((first - of.held().first) * RowBytes(of), bytes);
      };
      if (from == to) {
        backend.Copy(part(cut).data(), part(wide).data(), bytes);
      } else if (from == group.rank) {
        group.communicator.Send(backend, wide.owner, part(wide), to);
      } else {
        group.communicator.Receive(backend, cut.owner, part(cut), from);
      }
    }
  }
  group.communicator.Join(backend);
  return cut;
}

}  // namespace lossd::shard
