#include "client/cpp/tensor_transport.h"

#include <future>

namespace lossd {

TensorTransport::TensorTransport(Session& session, Connection& connection, Backend& backend,
                                 const Deadline& deadline)
    : session_(session),
      connection_(connection),
      backend_(backend),
      deadline_(deadline),
      device_(session.MovingDevice(backend.device())),
      kind_(connection.regions().TransportFor(device_, deadline)),
      copier_(device_) {}

v1::Route TensorTransport::Route(int64_t result_bytes) {
  if (result_bytes > 0) {
    mapping_ = connection_.regions().Borrow(
        device_, std::max(result_bytes, outgoing_.region_bytes()), deadline_);
    if (!mapping_) kind_ = Transport::kGrpc;
  }
  v1::Route route;
  route.set_receive_by_lanes(true);
  route.set_send_by_lanes(!shares_memory() && outgoing_.streamed_bytes() >= wire::kLanesFromBytes);
  if (mapping_) route.set_result_region(mapping_->region->id);
  return route;
}

void TensorTransport::Stage() {
  if (kind_ != Transport::kCudaIpc) return;
  Borrow();
  if (!mapping_) return;
  Backend& side = copier_.backend();
  if (!backend_.device().is_cpu()) side.WaitFor(*backend_.Record());
  outgoing_.Stage(*mapping_->region, side);
  staged_.emplace(side.Record());
}

void TensorTransport::Borrow() {
  if (mapping_ || !shares_memory()) return;
  mapping_ = connection_.regions().Borrow(device_, outgoing_.region_bytes(), deadline_);
}

void TensorTransport::Begin() {
  Borrow();
  outgoing_.Begin(mapping_ ? mapping_->region : nullptr);
  if (staged_) {
    staged_->Wait();
  } else if (outgoing_.streamed_bytes() > 0) {
    backend_.Synchronize();  // The copies run on other streams than the one that made the tensors.
  }
  outgoing_.ReleaseAll();
}

std::shared_ptr<const wire::Region> TensorTransport::RegionOf(uint64_t id) const {
  if (!mapping_ || mapping_->region->id != id) {
    Fail(Code::kInternal, "the server wrote to region {}, which is not this call's", id);
  }
  return mapping_->region;
}

void TensorTransport::Done() {
  staged_.reset();
  if (mapping_) connection_.regions().Return(std::move(mapping_));
}

void TensorTransport::SendByLanes(uint64_t transfer) {
  RunLanes(transfer, outgoing_.streamed_bytes(), [this](Lane& lane, wire::Copier& copier) {
    for (v1::LaneRequest message; outgoing_.Next(copier, *message.mutable_chunk());) {
      if (!lane.Write(message)) return;
    }
    lane.Close();
  });
}

void TensorTransport::ReceiveByLanes(uint64_t transfer, wire::Incoming& incoming, int64_t bytes) {
  RunLanes(transfer, bytes, [&](Lane& lane, wire::Copier& copier) {
    for (v1::LaneResponse message; lane.Read(message);) incoming.Put(message.chunk(), copier);
  });
}

// A lane whose transfer has failed ends quietly, and the call's own stream says why.
void TensorTransport::RunLanes(uint64_t transfer, int64_t bytes,
                               const std::function<void(Lane&, wire::Copier&)>& work) {
  std::atomic<bool> stop = false;
  std::exception_ptr failure;  // written by whoever sets `stop`
  const auto guarded = [&](const std::function<void()>& body) {
    try {
      body();
    } catch (...) {
      if (!stop.exchange(true)) failure = std::current_exception();
    }
  };
  const auto run = [&](int index) {
    Deadline deadline = deadline_;
    deadline.context = {.interrupted = [&] { return stop.load(); }};
    wire::Copier copier(device_);
    Lane lane(connection_.Lane(index), &Stub::PrepareAsyncLane, deadline);
    v1::LaneRequest first;
    first.mutable_begin()->set_lease(connection_.lease().id());
    first.mutable_begin()->set_transfer(transfer);
    if (lane.Write(first)) work(lane, copier);
    try {
      lane.Finish();
    } catch (const Error& error) {
      if (index == 0 || error.code() != Code::kNotFound) throw;
      connection_.DisableLanes();
      Fail(Code::kNotFound, "lane: reached another server than the lease's");
    }
  };

  std::vector<std::future<void>> lanes;
  guarded([&] {
    const int64_t count =
        std::min<int64_t>(connection_.lanes(), CeilDiv(bytes, 2 * wire::kChunkBytes));
    for (int index = 0; index < count; ++index) {
      lanes.push_back(std::async(std::launch::async, [&, index] { guarded([&] { run(index); }); }));
    }
    for (const std::future<void>& lane : lanes) {
      while (lane.wait_for(kInterruptPoll) != std::future_status::ready) {
        deadline_.context.CheckInterrupt();
        RefuseIfForked();
      }
    }
  });
  // A signal handler may have forked, and the child has none of the threads.
  if (Forked()) std::ignore = new auto(std::move(lanes));
  lanes.clear();  // Waits for them.
  RefuseIfForked();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lossd
