#include "server/shard/orders.h"

#include "lossd/error.h"

namespace lossd::shard {

Orders::Orders(Group& group) : group_(group), releaser_([this] { ReleaseWhenIdle(); }) {}

Orders::~Orders() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  releaser_.join();
}

void Orders::InTurn(const std::function<void()>& work) {
  std::unique_lock lock(mutex_);
  const uint64_t ticket = tickets_++;
  const auto check = [this] {
    if (const auto failure = group_.watch().failure()) throw Error(Code::kUnavailable, *failure);
  };
  // The thread whose turn it is may be waiting for a lost rank for ever.
  while (
      !changed_.wait_for(lock, std::chrono::milliseconds(50), [&] { return served_ == ticket; })) {
    check();
  }
  lock.unlock();
  const auto next = [](Orders* orders) {
    const std::lock_guard again(orders->mutex_);
    ++orders->served_;
    orders->changed_.notify_all();
  };
  const std::unique_ptr<Orders, decltype(next)> turn(this, next);
  check();
  work();
}

void Orders::TellAll(talk::Order order) {
  {
    const std::lock_guard lock(mutex_);
    order.mutable_release()->Assign(released_.begin(), released_.end());
    released_.clear();
  }
  for (const Member& member : group_.members()) group_.Tell(member.rank, order);
}

void Orders::ToAll(talk::Order order, const std::function<void()>& part) {
  InTurn([&] {
    TellAll(std::move(order));
    group_.Together(part);
  });
}

void Orders::ToOne(int rank, const talk::Order& order, const std::function<void()>& part) {
  InTurn([&] {
    group_.Tell(rank, order);
    part();
  });
}

void Orders::Release(uint64_t id) {
  const std::lock_guard lock(mutex_);
  released_.push_back(id);
  changed_.notify_all();
}

void Orders::ReleaseWhenIdle() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !released_.empty(); });
    if (stopping_) return;
    lock.unlock();
    try {
      InTurn([this] { TellAll({}); });
    } catch (const Error&) {
      return;  // The group is lost, and its memory with it.
    }
  }
}

}  // namespace lossd::shard
