// The PutHead call.

#include <absl/cleanup/cleanup.h>

#include "server/rpc/handlers/handlers.h"
#include "server/rpc/tensor_transfer.h"

namespace lossd {
namespace {

// Stores a weight: under a name, or in the cache. A weight that the cache has, or that another call
// is uploading, is not received again. After the reply, the open stream pins the head.
class PutHeadHandler {
 public:
  PutHeadHandler(ServerCall& call, PutHeadStream& stream)
      : call_(call),
        server_(call.server),
        stream_(stream),
        begin_(call.ReadBegin(stream)),
        lease_(server_.leases.FindForNewWork(call.tenant, begin_.lease())) {}

  void Run() {
    Charge slot = server_.admission.Call(call_.tenant);
    const HeadPtr head = begin_.has_name() ? PutNamed() : PutCached();
    slot = nullptr;
    const Charge pin = begin_.has_name() ? nullptr : Pin(head);
    const uint64_t pin_id = pin ? lease_->pins.Add(head) : 0;
    const absl::Cleanup unpin = [&] { lease_->pins.Take(pin_id); };
    call_.MarkLongLived();
    v1::PutHeadResponse response;
    FillHead(*head, *response.mutable_head());
    ServerCall::Write(stream_, response);
    // Blocks until the client ends the stream.
    if (v1::PutHeadRequest extra; stream_.Read(&extra)) {
      Refuse("part: got a message after the weight was complete, want none");
    }
  }

 private:
  Charge Pin(const HeadPtr& head) {
    return server_.deadlocks.Guard(lease_.get(), {.cached = {head}},
                                   [&] { return server_.admission.Pinned(call_.tenant, *head); });
  }

  HeadPtr PutCached() {
    if (begin_.has_bias() || begin_.has_logit_scale() || begin_.has_softcap()) {
      Refuse("name: got none, want one for a head with a bias, logit scale or softcap");
    }
    HeadCache& cache = server_.cache;
    HeadPtr head = cache.Find(call_.tenant, begin_.id(), lease_.get());
    // Before the upload, so that the new version can have the old one's memory.
    if (begin_.replaces() != begin_.id())
      cache.Release(call_.tenant, begin_.replaces(), lease_.get());
    if (head) return head;

    const wire::Announced announced = {{"weight", &begin_.weight()}};
    const Tensor layout = wire::LayoutOf("weight", begin_.weight());
    CheckWeight(layout);
    const int64_t bytes = wire::DeclaredBytes(announced);
    server_.admission.CheckHead("weight", layout);

    const auto progress = std::make_shared<std::atomic<int64_t>>();
    if (HeadPtr theirs = AwaitOtherUpload(progress)) return theirs;
    const Charge charge = server_.deadlocks.Guard(
        lease_.get(), {bytes}, [&] { return server_.admission.Bytes(call_.tenant, bytes); });
    cache.MakeRoom(bytes);
    Tensor weight = Receive(announced, progress).at("weight");
    const std::string id = CheckedId(weight);
    return cache.Add(call_.tenant, id, std::move(weight), lease_.get());
  }

  // Data-parallel ranks bring the same weight at the same moment, so the first uploads it and the
  // others wait. Null if this call must upload it: it is the first, or the first has stalled.
  HeadPtr AwaitOtherUpload(const HeadCache::Progress& own) {
    using Clock = std::chrono::steady_clock;
    constexpr auto kStalled = std::chrono::seconds(5);
    int64_t seen = 0;
    for (auto moved = Clock::now(); begin_.has_id() && Clock::now() - moved < kStalled;) {
      const int64_t landed = server_.cache.Claim(call_.tenant, begin_.id(), own).value_or(-1);
      if (HeadPtr head = server_.cache.Find(call_.tenant, begin_.id(), lease_.get())) return head;
      if (landed < 0) break;
      if (std::exchange(seen, landed) != landed) moved = Clock::now();
      call_.CheckCancelled();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return nullptr;
  }

  HeadPtr PutNamed() {
    wire::Announced announced = {{"weight", &begin_.weight()}};
    NamedHead named{begin_.name(), "", std::nullopt, begin_.logit_scale(), begin_.softcap()};
    if (begin_.has_softcap()) RequirePositive("softcap", begin_.softcap());
    if (begin_.has_bias()) {
      announced["bias"] = &begin_.bias();
      named.bias = wire::LayoutOf("bias", begin_.bias());
    }
    const Tensor layout = wire::LayoutOf("weight", begin_.weight());
    CheckNamedHead(layout, named);
    server_.admission.CheckHead("weight", layout);
    server_.named_heads.CheckRoom(call_.tenant, begin_.name());
    const int64_t bytes = wire::DeclaredBytes(announced);
    Charge charge = server_.deadlocks.Guard(
        lease_.get(), {bytes}, [&] { return server_.admission.LastingBytes(call_.tenant, bytes); });

    const TensorMap tensors = Receive(announced);
    if (begin_.has_id()) CheckedId(tensors.at("weight"));
    if (begin_.has_bias()) named.bias = tensors.at("bias");
    Head head = MakeNamedHead(tensors.at("weight"), std::move(named), call_.backend());
    head.charge = std::move(charge);
    call_.CheckCancelled();  // A client that gave up may have put a later version since.
    return server_.named_heads.Put(call_.tenant, std::move(head));
  }

  // Asks for the chunks, and returns the tensors once they are whole.
  TensorMap Receive(const wire::Announced& announced, wire::Incoming::Counter landed = nullptr) {
    TensorReceiver receiver(call_, *lease_, announced, begin_.route(), {"weight"},
                            std::move(landed));
    v1::PutHeadResponse ask;
    if (receiver.transfer() != 0) ask.set_transfer(receiver.transfer());
    ServerCall::Write(stream_, ask);
    receiver.Finish(stream_, /*to_the_end=*/false);
    call_.EndStage(&CallRecord::receive_seconds);
    return receiver.incoming().tensors();
  }

  std::string CheckedId(const Tensor& weight) {
    std::string id = ContentId(call_.backend(), weight);
    if (begin_.has_id() && begin_.id() != id) {
      Refuse("weight: got bytes with id {}, want {}; did it change while it was being sent?", id,
             begin_.id());
    }
    return id;
  }

  ServerCall& call_;
  ServerState& server_;
  PutHeadStream& stream_;
  const v1::PutHeadRequest::Begin begin_;
  const std::shared_ptr<Lease> lease_;
};

}  // namespace

void ServePutHead(ServerCall& call, PutHeadStream& stream) { PutHeadHandler(call, stream).Run(); }

}  // namespace lossd
