// A server in this process, with faults that enter through its allocator.

#include <spdlog/spdlog.h>

#include <random>

#include "lossd/calls.h"
#include "lossd/client.h"
#include "lossd/engine.h"
#include "lossd/gradient_sum.h"
#include "server/rpc/access.h"
#include "server/rpc/server.h"
#include "tests/cpp/helpers.h"
#include "wire/incoming.h"

namespace lossd {
namespace {

class FaultyAllocator : public Allocator {
 public:
  Buffer Allocate(int64_t bytes) override {
    if (broken) throw Error(Code::kDataLoss, "the device is broken");
    if (allowed.fetch_sub(1) <= 0) throw OutOfMemory("out of memory");
    return AllocateOnHost(bytes);
  }

  std::atomic<int64_t> allowed = INT64_MAX;  // allocations
  std::atomic<bool> broken = false;
};

template <class Call>
std::optional<Code> CodeOf(Call call) {
  try {
    call();
    return std::nullopt;
  } catch (const Error& error) {
    return error.code();
  }
}

class ServiceTest : public testing::Test {
 protected:
  static ServerOptions Quiet(ServerOptions options) {
    spdlog::set_level(spdlog::level::off);
    options.listen = "127.0.0.1:0";
    options.telemetry.listen = "off";
    return options;
  }

  static TensorMap Ones() { return {{"loss", Scalar(1)}}; }
  std::vector<double> GradientBy(Executor& executor, const std::string& name = "lin_weight") {
    const Result result = executor.Forward(request_, {});
    return Convert<double>(result.step->Backward(request_.inputs, Ones(), {}).tensors.at(name));
  }

  Request request_ = calls::LinearCrossEntropy(
      {}, {Random(DType::kF32, {3, 8}, 1), Random(DType::kF32, {11, 8}, 2)},
      Numbers(DType::kI64, {3}, {7, -100, 0}));
  Engine engine_;
  FaultyAllocator allocator_;
  std::atomic<int> fatals_ = 0;
  Server server_{Quiet({.allocator = &allocator_, .on_fatal = [this] { ++fatals_; }})};
  Client client_{server_.address()};
};

TEST_F(ServiceTest, RunningOutOfMemoryAnywhereFailsOneCall) {
  int failures = 0;
  for (int allowed = 0; allowed < 100; ++allowed) {
    allocator_.allowed = allowed;
    const auto code = CodeOf([&] { EXPECT_EQ(GradientBy(client_), GradientBy(engine_)); });
    EXPECT_EQ(code.value_or(Code::kResourceExhausted), Code::kResourceExhausted);
    failures += code ? 1 : 0;
  }
  EXPECT_THAT(failures, testing::AllOf(testing::Gt(5), testing::Lt(100)));
  EXPECT_EQ(fatals_, 0);
  EXPECT_TRUE(client_.Status().ranks(0).healthy());
}

TEST_F(ServiceTest, ASumIsWholeOrLostWhereverMemoryRunsOut) {
  std::vector<double> twice = GradientBy(engine_);
  for (double& value : twice) value *= 2;
  int lost = 0;
  for (int allowed = 0; allowed < 40; ++allowed) {
    allocator_.allowed = INT64_MAX;
    GradientSum sum;
    sum.Add(*client_.Forward(request_, {}).step, "lin_weight", request_.inputs, Ones(), {});
    const Result last = client_.Forward(request_, {});
    const auto collect = [&] {
      const Gradients all =
          sum.Collect(*last.step, "lin_weight", DType::kF32, request_.inputs, Ones(), {});
      EXPECT_EQ(Convert<double>(all.tensors.at("lin_weight")), twice);
    };
    allocator_.allowed = allowed;
    if (!CodeOf(collect)) continue;
    ++lost;
    allocator_.allowed = INT64_MAX;
    EXPECT_EQ(CodeOf(collect), Code::kFailedPrecondition);
  }
  EXPECT_THAT(lost, testing::AllOf(testing::Gt(0), testing::Lt(40)));
}

TEST_F(ServiceTest, AFatalErrorIsReportedOnceAndTurnsHealthOff) {
  allocator_.broken = true;
  std::vector<std::future<Result>> waiting(4);
  for (auto& call : waiting) call = client_.ForwardAsync(request_, {});
  for (auto& call : waiting) EXPECT_EQ(CodeOf([&] { call.get(); }), Code::kDataLoss);
  EXPECT_EQ(fatals_, 1);
  EXPECT_FALSE(client_.Status().ranks(0).healthy());
}

TEST_F(ServiceTest, ANamedHeadStandsForItsWeight) {
  request_.gradients.erase("lin_weight");
  const std::vector<double> want = GradientBy(engine_, "_input");
  EXPECT_EQ(client_.PutHead("teacher", {request_.inputs.at("lin_weight")}).info.version(), 1);
  request_.inputs["lin_weight"] = static_cast<Tensor>(client_.FindHead("teacher"));
  EXPECT_EQ(GradientBy(client_, "_input"), want);
  EXPECT_EQ(CodeOf([&] { GradientBy(engine_, "_input"); }), Code::kInvalidArgument);
  client_.DropHead("teacher");
  EXPECT_TRUE(client_.ListHeads().empty());
}

TEST(RangesTest, AgreeWithABitForEachByte) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp,cert-msc32-c)
  for (int round = 0; round < 200; ++round) {
    wire::Ranges ranges;
    std::vector<bool> taken(41);
    for (int step = 0; step < 60; ++step) {
      const int begin = static_cast<int>(random() % 36);
      const int end = begin + static_cast<int>(random() % 5);
      const bool free = std::count(taken.begin() + begin, taken.begin() + end, true) == 0;
      ASSERT_EQ(ranges.Add(begin, end), free);
      if (free) std::fill(taken.begin() + begin, taken.begin() + end, true);
      ASSERT_EQ(ranges.prefix(), std::find(taken.begin(), taken.end(), false) - taken.begin());
    }
  }
}

TEST(AccessTest, OnlyThisHostsAddressesAreOnThisHost) {
  for (const char* peer : {"unix:", "ipv4:127.0.0.1:1", "ipv4:127.8.0.9:50051"}) {
    EXPECT_TRUE(IsOnThisHost(peer)) << peer;
  }
  for (const char* peer :
       {"", "ipv4:", "ipv4:203.0.113.7:1", "ipv6:%5B2001:db8::1%5D:1", "ipv6:["}) {
    EXPECT_FALSE(IsOnThisHost(peer)) << peer;
  }
}

}  // namespace
}  // namespace lossd
