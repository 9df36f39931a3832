#include "client/cpp/courier.h"

#include <future>

namespace lossd {

Courier::Courier(Session& session, Connection& connection, Backend& backend,
                 const Patience& patience)
    : session_(session),
      connection_(connection),
      backend_(backend),
      patience_(patience),
      device_(session.MovingDevice(backend.device())),
      transport_(connection.regions().TransportFor(device_, patience)),
      mover_(device_) {}

v1::Route Courier::Route(int64_t result_bytes) {
  v1::Route route;
  route.set_receive_by_lanes(true);
  route.set_send_by_lanes(!shares_memory() && outgoing_.streamed_bytes() >= wire::kLanesFromBytes);
  if (result_bytes == 0) return route;
  mapping_ = connection_.regions().Borrow(device_, std::max(result_bytes, outgoing_.region_bytes()),
                                          patience_);
  if (mapping_) route.set_result_region(mapping_->region->id);
  return route;
}

void Courier::Stage() {
  if (transport_ != Transport::kCudaIpc) return;
  Borrow();
  if (!mapping_) return;
  Backend& copier = mover_.backend();
  if (!backend_.device().is_cpu()) copier.WaitFor(*backend_.Record());
  outgoing_.Stage(*mapping_->region, copier);
  staged_.emplace(copier.Record());
}

void Courier::Borrow() {
  if (mapping_) return;
  mapping_ = connection_.regions().Borrow(device_, outgoing_.region_bytes(), patience_);
}

void Courier::Begin() {
  Borrow();
  outgoing_.Begin(mapping_ ? mapping_->region : nullptr);
  if (staged_) {
    staged_->Wait();
  } else if (outgoing_.streamed_bytes() > 0) {
    backend_.Synchronize();  // The copies run on other streams than the one that made the tensors.
  }
  outgoing_.ReleaseAll();
}

std::shared_ptr<const wire::Region> Courier::RegionOf(uint64_t id) const {
  if (!mapping_ || mapping_->region->id != id) {
    Fail(Code::kInternal, "the server wrote to region {}, which is not this call's", id);
  }
  return mapping_->region;
}

void Courier::Done() {
  staged_.reset();
  if (mapping_) connection_.regions().Return(std::move(mapping_));
}

void Courier::SendByLanes(uint64_t transfer) {
  RunLanes(transfer, outgoing_.streamed_bytes(), [this](Lane& lane, wire::Mover& mover) {
    for (v1::LaneRequest message; outgoing_.Next(mover, *message.mutable_chunk());) {
      if (!lane.Write(message)) return;
    }
    lane.Close();
  });
}

void Courier::ReceiveByLanes(uint64_t transfer, wire::Incoming& incoming, int64_t bytes) {
  RunLanes(transfer, bytes, [&](Lane& lane, wire::Mover& mover) {
    for (v1::LaneResponse message; lane.Read(message);) incoming.Put(message.chunk(), mover);
  });
}

// A lane whose transfer has failed ends quietly, and the call's own stream says why.
void Courier::RunLanes(uint64_t transfer, int64_t bytes,
                       const std::function<void(Lane&, wire::Mover&)>& work) {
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
    Patience patience = patience_;
    patience.context = {.interrupted = [&] { return stop.load(); }};
    wire::Mover mover(device_);
    Lane lane(connection_.Lane(index), &Stub::PrepareAsyncLane, patience);
    v1::LaneRequest first;
    first.mutable_begin()->set_lease(connection_.lease());
    first.mutable_begin()->set_transfer(transfer);
    if (lane.Write(first)) work(lane, mover);
    try {
      lane.Finish();
    } catch (const Error& error) {
      if (index == 0 || error.code() != Code::kNotFound) throw;
      connection_.GiveUpLanes();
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
      while (lane.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
        patience_.context.CheckInterrupt();
      }
    }
  });
  lanes.clear();  // Waits for them.
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lossd
