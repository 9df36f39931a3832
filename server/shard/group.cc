#include "server/shard/group.h"

#include <algorithm>

#include "base/fail.h"

namespace lossd::shard {
namespace {

// Marks an error that all ranks have been told of.
struct Settled {};

template <class Base>
struct Known : Base, Settled {
  using Base::Base;
};

talk::Vote FailureOf(const std::exception& failure) {
  const auto* error = dynamic_cast<const Error*>(&failure);
  talk::Vote vote;
  vote.set_code(static_cast<int>(error != nullptr ? error->code() : Code::kInternal));
  vote.set_error(failure.what());
  vote.set_out_of_memory(dynamic_cast<const OutOfMemory*>(&failure) != nullptr ||
                         dynamic_cast<const std::bad_alloc*>(&failure) != nullptr);
  return vote;
}

// A broken device matters most, and a shortage, which is tried again, least.
int Gravity(const talk::Vote& vote) {
  if (vote.code() == 0) return 0;
  if (vote.out_of_memory()) return 1;
  return vote.code() == static_cast<int>(Code::kDataLoss) ? 3 : 2;
}

void Count(talk::Vote& verdict, talk::Vote vote, int rank) {
  if (vote.code() == 0 && verdict.code() == 0 && vote.subject() != verdict.subject()) {
    vote = FailureOf(std::logic_error(
        fmt::format("the ranks disagree: '{}' against '{}'", verdict.subject(), vote.subject())));
  }
  if (Gravity(vote) > Gravity(verdict)) {
    verdict = vote;
    verdict.set_error(fmt::format("{} (on rank {})", vote.error(), rank));
  } else {
    verdict.mutable_data()->MergeFrom(vote.data());
  }
}

}  // namespace

Group::Group(const Options& options, std::vector<Member> members)
    : options_(options),
      members_(std::move(members)),
      side_{options.device, CreateStream(options.device)},
      watch_(members_, options) {
  const std::unique_ptr<Backend> current = OpenBackend(side_);
  const Exchange exchange = [this](const std::string& text) { return Meet("setting up", text); };
  watch_.SetDeadline(In(options.join_seconds));
  Together([&] {
    const std::string host = members_.empty() ? "127.0.0.1" : members_.front().orders.host();
    collectives_ = options.device.is_cpu() ? OpenGloo(options, host, exchange)
                                           : OpenNccl(options, side_.stream, exchange);
  });
  watch_.SetDeadline(Clock::time_point::max());
}

std::map<std::string, Group::Traffic> Group::traffic() const {
  const std::lock_guard lock(mutex_);
  return traffic_;
}

void Group::OrLose(int rank, const std::function<void()>& call) {
  try {
    if (!watch_.failure()) return call();
  } catch (const std::exception& error) {
    // The watch may know better who is at fault, or that this is a goodbye.
    for (const auto until = In(0.5); !watch_.failure() && Clock::now() < until;) {
      std::this_thread::sleep_until(In(0.005));
    }
    watch_.Lose(rank, error.what());
  }
  throw Known<Error>(Code::kUnavailable, watch_.failure().value_or(""));
}

void Group::Tell(int rank, const talk::Order& order) {
  OrLose(rank, [&] { members_[rank - 1].orders.Send(order); });
}

bool Group::Hear(talk::Order& order, Clock::time_point deadline) {
  const Link& link = members_.front().orders;
  if (!link.Ready(deadline)) return false;
  OrLose(0, [&] { link.Receive(order, Clock::time_point::max()); });
  return true;
}

talk::Vote Group::Cast(const talk::Vote& own) {
  talk::Vote verdict = own;
  if (rank() > 0) {
    OrLose(0, [&] {
      members_.front().orders.Send(own);
      members_.front().orders.Receive(verdict, Clock::time_point::max());
    });
  } else {
    const auto deadline = In(collectives_ ? options_.timeout_seconds : options_.join_seconds);
    for (const Member& member : members_) {
      talk::Vote vote;
      OrLose(member.rank, [&] { member.orders.Receive(vote, deadline); });
      Count(verdict, std::move(vote), member.rank);
    }
    for (const Member& member : members_) OrLose(member.rank, [&] { member.orders.Send(verdict); });
  }
  if (verdict.code() == 0) return verdict;
  // Collectives that have started will finish, as all ranks met before each.
  if (last_) std::exchange(last_, nullptr)->Wait();
  in_use_.clear();
  if (verdict.out_of_memory()) throw Known<OutOfMemory>(verdict.error());
  throw Known<Error>(static_cast<Code>(verdict.code()), verdict.error());
}

std::vector<std::string> Group::Meet(const std::string& subject, const std::string& data) {
  talk::Vote own;
  own.set_subject(subject);
  own.add_data(data);
  const talk::Vote verdict = Cast(own);
  return {verdict.data().begin(), verdict.data().end()};
}

void Group::Together(const std::function<void()>& work) {
  try {
    work();
  } catch (const Settled&) {
    throw;
  } catch (const std::exception& error) {
    Cast(FailureOf(error));  // The others hear of it at their next meeting, whichever that is.
  }
  Meet("done");
}

void Group::Adopt(std::span<char> bytes) {
  Meet(fmt::format("adopt {}", bytes.size()), {bytes.begin(), bytes.end()})
      .front()
      .copy(bytes.data(), bytes.size());
}

bool Group::All(bool condition) {
  const std::vector<std::string> all = Meet("all", condition ? "yes" : "no");
  return std::count(all.begin(), all.end(), "yes") == count();
}

void Group::RequireSame(uint64_t digest) { Meet(fmt::format("digest {:x}", digest)); }

std::shared_ptr<const Event> Group::Start(const char* name, Backend& backend, const Buffer& owner,
                                          int64_t bytes, const std::function<void()>& call) {
  OrLose(Watch::kUnknownRank, [&] {
    const std::unique_ptr<Backend> side = OpenBackend(side_);
    side->WaitFor(*backend.Record());
    in_use_.push_back(owner);
    watch_.SetDeadline(In(options_.timeout_seconds + 1));
    call();
    watch_.SetDeadline(Clock::time_point::max());
    watch_.Expect(last_ = side->Record());
  });
  const std::lock_guard lock(mutex_);
  ++traffic_[name].calls;
  traffic_[name].bytes += bytes;
  return last_;
}

Buffer Group::Gather(Backend& backend, const Buffer& own, int64_t bytes) {
  Buffer all = backend.Allocate(count() * bytes);
  Meet(fmt::format("gather {}", bytes));
  backend.WaitFor(*Start("all_gather", backend, nullptr, count() * bytes,
                         [&] { collectives_->AllGather(own->data(), all->data(), bytes); }));
  return all;
}

void Group::Sum(Backend& backend, const Buffer& owner, std::span<float> numbers) {
  Meet(fmt::format("sum {}", numbers.size()));
  Start("reduce", backend, owner, numbers.size_bytes(), [&] { collectives_->Sum(numbers); });
}

void Group::Join(Backend& backend) {
  if (last_) backend.WaitFor(*std::exchange(last_, nullptr));
  in_use_.clear();
}

std::shared_ptr<const Event> Group::Broadcast(Backend& backend, const Buffer& owner,
                                              std::span<char> bytes) {
  return Start("broadcast", backend, owner, bytes.size(),
               [&] { collectives_->Broadcast(bytes.data(), bytes.size()); });
}

void Group::Send(Backend& backend, const Buffer& owner, std::span<char> bytes, int to) {
  Start("send", backend, owner, bytes.size(),
        [&] { collectives_->Send(bytes.data(), bytes.size(), to); });
}

void Group::Receive(Backend& backend, const Buffer& owner, std::span<char> bytes, int from) {
  Start("receive", backend, owner, bytes.size(),
        [&] { collectives_->Receive(bytes.data(), bytes.size(), from); });
}

}  // namespace lossd::shard
