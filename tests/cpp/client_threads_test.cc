// What threads share in a client. Under TSan, these look for races too.

#include <spdlog/spdlog.h>

#include <atomic>

#include "lossd/client.h"
#include "server/rpc/server.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

class ClientThreadsTest : public testing::TestWithParam<Transport> {
 protected:
  static void SetUpTestSuite() { spdlog::set_level(spdlog::level::off); }

  static std::vector<double> WeightGradient(const Gradients& gradients) {
    return Convert<double>(gradients.tensors.at("lin_weight"));
  }

  std::vector<double> Step(Executor& executor, const Context& context = {}) const {
    return WeightGradient(
        executor.Forward(request_, context).step->Backward(request_.inputs, ones_, context));
  }

  // The weight is too large to travel inline.
  const Request request_ = calls::LinearCrossEntropy(
      {}, {Random(DType::kF32, {3, 128}, 1), Random(DType::kF32, {2100, 128}, 2)},
      Numbers(DType::kI64, {3}, {7, 0, 2099}));
  const TensorMap ones_ = {{"loss", Scalar(1)}};
  Engine engine_;
  const std::vector<double> want_ = Step(engine_);
  std::optional<Server> server_{
      ServerOptions{.listen = "127.0.0.1:0", .drain_seconds = 0, .telemetry = {"off"}}};
  Client client_{server_->address(), {.transport = GetParam()}};
};

TEST_P(ClientThreadsTest, StepsAreRunDroppedAndInterruptedSideBySide) {
  OnEachThread([&](int thread) {
    for (int turn = 0; turn < 3; ++turn) {
      [[maybe_unused]] const std::future<Result> dropped = client_.ForwardAsync(request_, {});
      std::atomic<int> polls = 0;
      try {
        EXPECT_EQ(Step(client_, {.interrupted = [&] { return ++polls > 3 * thread + turn; }}),
                  want_);
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), Code::kCancelled) << error.what();
      }
      EXPECT_EQ(Step(client_), want_);
      EXPECT_GT(client_.traffic().received, 0);
    }
  });
}

TEST_P(ClientThreadsTest, ASharedSumGetsEveryTermOnce) {
  GradientSum sum;
  OnEachThread([&](int /*thread*/) {
    for (int turn = 0; turn < 2; ++turn) {
      sum.Add(*client_.Forward(request_, {}).step, "lin_weight", request_.inputs, ones_, {});
      EXPECT_GT(sum.terms(), turn);
    }
  });
  std::vector<double> total = WeightGradient(sum.Collect(
      *client_.Forward(request_, {}).step, "lin_weight", DType::kF32, request_.inputs, ones_, {}));
  for (double& value : total) value /= 2 * kThreads + 1;
  EXPECT_THAT(total, testing::Pointwise(testing::DoubleNear(1e-6), want_));
}

TEST_P(ClientThreadsTest, StepsOfAllThreadsSurviveOneRestart) {
  std::array<Result, kThreads> open;
  OnEachThread([&](int thread) { open[thread] = client_.Forward(request_, {}); });
  const std::string address = server_->address();
  server_.emplace(ServerOptions{.listen = address, .drain_seconds = 0, .telemetry = {"off"}});
  OnEachThread([&](int thread) {
    EXPECT_EQ(WeightGradient(open[thread].step->Backward(request_.inputs, ones_, {})), want_);
    open[thread] = {};
  });
}

INSTANTIATE_TEST_SUITE_P(Over, ClientThreadsTest,
                         testing::Values(Transport::kGrpc, Transport::kShm));

}  // namespace
}  // namespace lossd
