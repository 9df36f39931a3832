// The one sequence in which the leader's threads use the group.
#pragma once

#include <condition_variable>

#include "server/shard/group.h"

namespace lossd::shard {

// Ranks must make their collectives in the same order, so threads take turns, first come first
// served. Thread-safe.
class Orders {
 public:
  // Names a matrix or a step on the other ranks, which free it once this is destroyed.
  class Id {
   public:
    explicit Id(Orders& orders) : orders_(orders), number_(++orders.last_id_) {}
    Id(const Id&) = delete;
    ~Id() { orders_.Release(number_); }
    uint64_t number() const { return number_; }

   private:
    Orders& orders_;
    uint64_t number_;
  };

  explicit Orders(Group& group);
  ~Orders();

  Group& group() const { return group_; }

  // Gives all ranks the order, and does this rank's part of it together with them.
  void ToAll(talk::Order order, const std::function<void()>& part);
  // `part` must not fail before it has sent or received.
  void ToOne(int rank, const talk::Order& order, const std::function<void()>& part);

 private:
  void InTurn(const std::function<void()>& work);
  void TellAll(talk::Order order);
  void Release(uint64_t id);
  void ReleaseWhenIdle();

  Group& group_;
  std::atomic<uint64_t> last_id_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t tickets_ = 0;            // guarded by mutex_
  uint64_t served_ = 0;             // guarded by mutex_
  std::vector<uint64_t> released_;  // guarded by mutex_; the ranks have not been told yet
  bool stopping_ = false;           // guarded by mutex_
  std::thread releaser_;
};

}  // namespace lossd::shard
