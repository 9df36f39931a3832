#include "server/shard/communicator.h"

#include "base/fail.h"

namespace lossd::shard {

RankCommunicator::RankCommunicator(const Options& options, ControlPlane& control, RankVotes& votes)
    : size_(options.size),
      timeout_seconds_(options.timeout_seconds),
      control_(control),
      votes_(votes),
      side_{options.device, CreateStream(options.device)} {
  const std::unique_ptr<Backend> current = OpenBackend(side_);
  const Exchange exchange = [&](const std::string& text) {
    return votes.AllGather("setting up", text);
  };
  control.watchdog().SetDeadline(SecondsFromNow(options.join_seconds));
  votes.Together([&] {
    const std::vector<Peer>& peers = control.peers();
    const std::string host = peers.empty() ? "127.0.0.1" : peers.front().control.host();
    collectives_ = options.device.is_cpu() ? OpenGloo(options, host, exchange)
                                           : OpenNccl(options, side_.stream, exchange);
    votes.set_timeout(options.timeout_seconds);
  });
  control.watchdog().SetDeadline(Clock::time_point::max());
  votes.set_on_failure([this] { Drain(); });
}

std::map<std::string, RankCommunicator::Traffic> RankCommunicator::traffic() const {
  const MutexLock lock(mutex_);
  return traffic_;
}

void RankCommunicator::Drain() {
  if (last_) std::exchange(last_, nullptr)->Wait();
  in_use_.clear();
}

std::shared_ptr<const Event> RankCommunicator::Start(const char* name, Backend& backend,
                                                     const Buffer& owner, int64_t bytes,
                                                     const std::function<void()>& call) {
  Watchdog& watchdog = control_.watchdog();
  control_.RunOrAbort(Watchdog::kUnknownRank, [&] {
    const std::unique_ptr<Backend> side = OpenBackend(side_);
    side->WaitFor(*backend.Record());
    in_use_.push_back(owner);
    watchdog.SetDeadline(SecondsFromNow(timeout_seconds_ + 1));
    call();
    watchdog.SetDeadline(Clock::time_point::max());
    watchdog.Expect(last_ = side->Record());
  });
  const MutexLock lock(mutex_);
  ++traffic_[name].calls;
  traffic_[name].bytes += bytes;
  return last_;
}

Buffer RankCommunicator::Gather(Backend& backend, const Buffer& own, int64_t bytes) {
  Buffer all = backend.Allocate(count() * bytes);
  votes_.Barrier(fmt::format("gather {}", bytes));
  backend.WaitFor(*Start("all_gather", backend, nullptr, count() * bytes,
                         [&] { collectives_->AllGather(own->data(), all->data(), bytes); }));
  return all;
}

void RankCommunicator::Sum(Backend& backend, const Buffer& owner, std::span<float> numbers) {
  votes_.Barrier(fmt::format("sum {}", numbers.size()));
  Start("reduce", backend, owner, numbers.size_bytes(), [&] { collectives_->Sum(numbers); });
}

void RankCommunicator::Join(Backend& backend) {
  if (last_) backend.WaitFor(*std::exchange(last_, nullptr));
  in_use_.clear();
}

std::shared_ptr<const Event> RankCommunicator::Broadcast(Backend& backend, const Buffer& owner,
                                                         std::span<char> bytes) {
  return Start("broadcast", backend, owner, bytes.size(),
               [&] { collectives_->Broadcast(bytes.data(), bytes.size()); });
}

void RankCommunicator::Send(Backend& backend, const Buffer& owner, std::span<char> bytes, int to) {
  Start("send", backend, owner, bytes.size(),
        [&] { collectives_->Send(bytes.data(), bytes.size(), to); });
}

void RankCommunicator::Receive(Backend& backend, const Buffer& owner, std::span<char> bytes,
                               int from) {
  Start("receive", backend, owner, bytes.size(),
        [&] { collectives_->Receive(bytes.data(), bytes.size(), from); });
}

}  // namespace lossd::shard
