// One rank's end of a group: meetings over the links, and collectives on a stream of their own.
#pragma once

#include <map>

#include "engine/votes.h"
#include "kernels/communicator.h"
#include "ranks.pb.h"
#include "server/shard/collectives.h"
#include "server/shard/watch.h"

namespace lossd::shard {

// For one thread at a time, but for `watch` and `traffic`. Once a rank is lost, every call throws
// kUnavailable.
class Group : public Votes, public Communicator {
 public:
  struct Traffic {
    int64_t calls = 0;
    int64_t bytes = 0;
  };

  Group(const Options& options, std::vector<Member> members);

  int rank() const { return options_.rank; }
  int count() const override { return options_.size; }
  const std::vector<Member>& members() const { return members_; }
  Watch& watch() { return watch_; }
  // By collective.
  std::map<std::string, Traffic> traffic() const;

  // For the leader.
  void Tell(int rank, const talk::Order& order);
  // For the others. False if none came in time.
  bool Hear(talk::Order& order, Clock::time_point deadline);

  // Gives every rank's data to all. They must have come about the same subject.
  std::vector<std::string> Meet(const std::string& subject, const std::string& data = "");

  void Together(const std::function<void()>& work) override;
  void Adopt(std::span<char> bytes) override;
  bool All(bool condition) override;
  void RequireSame(uint64_t digest) override;
  Buffer Gather(Backend& backend, const Buffer& own, int64_t bytes) override;
  void Sum(Backend& backend, const Buffer& owner, std::span<float> numbers) override;
  void Join(Backend& backend) override;

  // These hold no meeting, so nothing may fail between the last one, or the order, and them. They
  // start behind the backend's work so far, and keep `owner` until Join.
  std::shared_ptr<const Event> Broadcast(Backend& backend, const Buffer& owner,
                                         std::span<char> bytes);
  void Send(Backend& backend, const Buffer& owner, std::span<char> bytes, int to);
  void Receive(Backend& backend, const Buffer& owner, std::span<char> bytes, int from);

 private:
  talk::Vote Cast(const talk::Vote& own);
  std::shared_ptr<const Event> Start(const char* name, Backend& backend, const Buffer& owner,
                                     int64_t bytes, const std::function<void()>& call);
  // Any failure of `call` ends the group.
  void OrLose(int rank, const std::function<void()>& call);

  const Options options_;
  const std::vector<Member> members_;
  const Placement side_;
  Watch watch_;
  std::unique_ptr<Collectives> collectives_;
  std::shared_ptr<const Event> last_;  // behind the collectives that have not been joined
  std::vector<Buffer> in_use_;         // by those

  mutable std::mutex mutex_;
  std::map<std::string, Traffic> traffic_;  // guarded by mutex_
};

}  // namespace lossd::shard
