// The order in which passes and the pieces of a matrix get a sharded server.

#include "server/shard/turns.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>

namespace lossd::shard {
namespace {

// Another tenant runs passes without a pause.
class TurnsTest : public testing::Test {
 protected:
  // Returns the number of passes so far.
  int Relay(int64_t bytes) {
    turns_.Begin(Turns::Kind::kBrief, [] {});
    turns_.ExpectMore(1, bytes);
    const int passes = passes_;
    turns_.End();
    return passes;
  }

  Turns turns_;
  std::atomic<int> passes_ = 0;
  std::jthread other_{[this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      turns_.Begin(Turns::Kind::kPass, [] {});
      ++passes_;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      turns_.End();
    }
  }};
};

TEST_F(TurnsTest, PiecesThatKeepComingShareATurn) {
  const int before = Relay(16 << 20);
  for (int piece = 0; piece < 100; ++piece) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    Relay(16 << 20);
  }
  EXPECT_LE(passes_ - before, 5);  // Each stall of this host lets one in.
}

TEST_F(TurnsTest, PassesGoOnWhenATransferStalls) {
  const int before = Relay(int64_t{1} << 40);
  while (passes_ < before + 20) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_GE(Relay(1), before + 20);
}

TEST_F(TurnsTest, AnEndlessTransferLetsAPassIn) {
  const int before = Relay(16 << 20);
  const Clock::time_point deadline = SecondsFromNow(60);
  while (Relay(16 << 20) == before) {
    ASSERT_LT(Clock::now(), deadline);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace
}  // namespace lossd::shard
