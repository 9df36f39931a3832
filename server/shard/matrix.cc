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

class SpreadMatrix : public Spread {
 public:
  explicit SpreadMatrix(Orders& orders) : orders_(orders), group_(orders.group()), id_(orders) {}

  uint64_t id() const { return id_.number(); }
  void SetOwn(const Tensor& own) { own_ = own; }

  void Store(Backend& backend, int64_t offset, const void* from, int64_t bytes) override {
    ForPieces(backend, offset, bytes, [&](const Piece& piece) {
      backend.Copy(piece.here.data(), static_cast<const char*>(from) + piece.skipped,
                   piece.here.size());
      if (piece.rank == 0) return;
      talk::Order order;
      *order.mutable_store() = piece.part;
      orders_.ToOne(piece.rank, order, [&] {
        group_.Send(backend, piece.owner, piece.here, piece.rank);
        group_.Join(backend);
      });
    });
  }

  void Load(Backend& backend, int64_t offset, void* to, int64_t bytes) override {
    ForPieces(backend, offset, bytes, [&](const Piece& piece) {
      if (piece.rank > 0) {
        talk::Order order;
        *order.mutable_load() = piece.part;
        orders_.ToOne(piece.rank, order, [&] {
          group_.Receive(backend, piece.owner, piece.here, piece.rank);
          group_.Join(backend);
        });
      }
      backend.Copy(static_cast<char*>(to) + piece.skipped, piece.here.data(), piece.here.size());
    });
  }

  Digest Hash(Backend& backend) override {
    talk::Order order;
    order.set_hash(id());
    Digest digest;
    orders_.ToAll(order, [&] { digest = HashTogether(group_, backend, own_); });
    return digest;
  }

  Tensor Plus(Backend& backend, const Tensor* other, DType dtype) override {
    talk::Order order;
    order.mutable_plus()->set_first(id());
    order.mutable_plus()->set_second(other != nullptr ? IdOf(*other) : 0);
    order.mutable_plus()->set_dtype(static_cast<int>(dtype));
    return MakeSpread(orders_, order, [&] { return SumOf(backend, own_, other, dtype); });
  }

  // It allocates nothing, so only a broken device can fail it on some ranks alone.
  void Add(Backend& backend, const Tensor& other) override {
    talk::Order order;
    order.mutable_add()->set_first(id());
    order.mutable_add()->set_second(IdOf(other));
    orders_.ToAll(order, [&] { AddTo(backend, own_, other); });
  }

 private:
  struct Piece {
    int rank;
    talk::Order::Part part;
    int64_t skipped;       // of the bytes that were asked for
    std::span<char> here;  // the leader's own rows, or room for another rank's
    Buffer owner;
  };

  void ForPieces(Backend& backend, int64_t offset, int64_t bytes,
                 const std::function<void(const Piece&)>& move) {
    const int64_t row_bytes = own_.cols() * SizeOf(own_.dtype);
    try {
      for (int rank = 0; rank < group_.count(); ++rank) {
        const Slice slice = SliceOf(own_.rows(), rank, group_.count());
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

  Orders& orders_;
  Group& group_;
  Orders::Id id_;
  Tensor own_;
};

}  // namespace

Tensor MakeSpread(Orders& orders, talk::Order order, const std::function<Tensor()>& make) {
  // First, so that ranks which have made theirs free it if another fails.
  auto spread = std::make_shared<SpreadMatrix>(orders);
  order.set_id(spread->id());
  Tensor tensor;
  orders.ToAll(std::move(order), [&] { tensor = make(); });
  spread->SetOwn(OwnPart(tensor));
  tensor.spread = std::move(spread);
  return tensor;
}

uint64_t IdOf(const Tensor& matrix) { return dynamic_cast<SpreadMatrix&>(*matrix.spread).id(); }

}  // namespace lossd::shard
