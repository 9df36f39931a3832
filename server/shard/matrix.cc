#include "server/shard/matrix.h"

#include <algorithm>

#include "kernels/arrays.h"
#include "lossd/error.h"
#include "server/shard/slices.h"

namespace lossd::shard {
namespace {

// The most of another rank's rows that pass through the leader's memory at a time.
constexpr int64_t kRelayBytes = 64 << 20;

// Without `spread`, so that operations on it stay on this rank.
Tensor OwnPart(Tensor tensor) {
  tensor.spread = nullptr;
  return tensor;
}

// Holds the leader's slice, and the id of the followers'. The Tensors that refer to it own it.
class SpreadMatrix : public Spread {
 public:
  explicit SpreadMatrix(CommandQueue& commands)
      : commands_(commands), group_(commands.group()), id_(commands) {}

  uint64_t id() const { return id_.number(); }
  void SetOwn(const Tensor& own) { own_ = own; }

  void Store(Backend& backend, int64_t offset, const void* from, int64_t bytes) override {
    ForPieces(backend, offset, bytes, [&](const Piece& piece) {
      backend.Copy(piece.here.data(), static_cast<const char*>(from) + piece.skipped,
                   piece.here.size());
      if (piece.rank == 0) return;
      control::Command command;
      *command.mutable_store() = piece.part;
      commands_.ToOne(piece.rank, command, [&] {
        group_.communicator.Send(backend, piece.owner, piece.here, piece.rank);
        group_.communicator.Join(backend);
        NoteRelayed(piece);
      });
    });
  }

  void Load(Backend& backend, int64_t offset, void* to, int64_t bytes) override {
    ForPieces(backend, offset, bytes, [&](const Piece& piece) {
      if (piece.rank > 0) {
        control::Command command;
        *command.mutable_load() = piece.part;
        commands_.ToOne(piece.rank, command, [&] {
          group_.communicator.Receive(backend, piece.owner, piece.here, piece.rank);
          group_.communicator.Join(backend);
          NoteRelayed(piece);
        });
      }
      backend.Copy(static_cast<char*>(to) + piece.skipped, piece.here.data(), piece.here.size());
    });
  }

  Digest Hash(Backend& backend) override {
    control::Command command;
    command.set_hash(id());
    Digest digest;
    commands_.ToAll(command, [&] { digest = ShardedHash(group_, backend, own_); });
    return digest;
  }

  Tensor Plus(Backend& backend, const Tensor* other, DType dtype) override {
    control::Command command;
    command.mutable_plus()->set_first(id());
    command.mutable_plus()->set_second(other != nullptr ? IdOf(*other) : 0);
    command.mutable_plus()->set_dtype(static_cast<int>(dtype));
    return MakeSpread(commands_, command, [&] { return SumOf(backend, own_, other, dtype); });
  }

  // It allocates nothing, so only a broken device can fail it on some ranks alone.
  void Add(Backend& backend, const Tensor& other) override {
    control::Command command;
    command.mutable_add()->set_first(id());
    command.mutable_add()->set_second(IdOf(other));
    commands_.ToAll(command, [&] { AddTo(backend, own_, other); });
  }

 private:
  struct Piece {
    int rank;
    control::Command::Part part;
    int64_t skipped;       // of the bytes that were asked for
    std::span<char> here;  // the leader's own rows, or room for another rank's
    Buffer owner;
  };

  // Within the piece's turn. A matrix is always stored or loaded whole, each byte once.
  void NoteRelayed(const Piece& piece) {
    relayed_ = (relayed_ + std::ssize(piece.here)) % (own_.bytes() - own_.held_bytes());
    if (relayed_ == 0) return commands_.turns().ExpectNoMore(id());
    commands_.turns().ExpectMore(id(), std::ssize(piece.here));
  }

  void ForPieces(Backend& backend, int64_t offset, int64_t bytes,
                 const std::function<void(const Piece&)>& move) {
    const int64_t row_bytes = own_.cols() * SizeOf(own_.dtype);
    try {
      for (int rank = 0; rank < group_.size; ++rank) {
        const Slice slice = SliceOf(own_.rows(), rank, group_.size);
        const int64_t end = std::min(offset + bytes, slice.end() * row_bytes);
        for (int64_t at = std::max(offset, slice.first * row_bytes); at < end; at += kRelayBytes) {
          const int64_t size = std::min(kRelayBytes, end - at);
          Piece piece{rank, {}, at - offset, {}, rank == 0 ? own_.owner : backend.Allocate(size)};
          char* here = static_cast<char*>(piece.owner->data()) + (rank == 0 ? at : 0);
          piece.here = {here, here + size};
          piece.part.set_matrix(id());
          piece.part.set_offset(at - slice.first * row_bytes);
          piece.part.set_bytes(size);
          move(piece);
        }
      }
    } catch (const OutOfMemory&) {
      backend.Synchronize();  // Copies may still be using the caller's memory.
      throw;
    }
    backend.Synchronize();
  }

  CommandQueue& commands_;
  Group& group_;
  CommandQueue::Id id_;
  Tensor own_;
  int64_t relayed_ = 0;  // of the other ranks' bytes, in the transfer that is under way
};

}  // namespace

Tensor MakeSpread(CommandQueue& commands, control::Command command,
                  const std::function<Tensor()>& make) {
  // First, so that ranks which have made theirs free it if another fails.
  auto spread = std::make_shared<SpreadMatrix>(commands);
  command.set_id(spread->id());
  Tensor tensor;
  commands.ToAll(std::move(command), [&] { tensor = make(); });
  spread->SetOwn(OwnPart(tensor));
  tensor.spread = std::move(spread);
  return tensor;
}

uint64_t IdOf(const Tensor& matrix) { return dynamic_cast<SpreadMatrix&>(*matrix.spread).id(); }

}  // namespace lossd::shard
