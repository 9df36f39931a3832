#include "lossd/client.h"

#include <grpcpp/grpcpp.h>
#include <spdlog/spdlog.h>

#include "client/cpp/packing.h"
#include "engine/losses/registry.h"
#include "lossd/calls.h"
#include "lossd/engine.h"
#include "lossd/v1/service.grpc.pb.h"
#include "server/rpc/server.h"
#include "tests/cpp/helpers.h"

namespace lossd {
namespace {

class ClientTest : public DeviceTest {
 protected:
  // Outputs and gradients by name.
  std::map<std::string, std::vector<double>> Run(Executor& executor, const Request& request) {
    const Context context{{GetParam()}};
    Result result = executor.Forward(request, context);
    TensorMap upstream;
    for (const char* name : {"loss", "logp", "divergence", "ce", "tvd"}) {
      if (result.outputs.contains(name))
        upstream[name] = Random(DType::kF32, result.outputs[name].shape, 9);
    }
    result.outputs.merge(result.step->Backward(request.inputs, upstream, context).tensors);
    std::map<std::string, std::vector<double>> values;
    for (const auto& [name, tensor] : result.outputs) values[name] = Get(tensor);
    return values;
  }
};
LOSSD_ON_EACH_DEVICE(ClientTest);

TEST_P(ClientTest, EveryLossHasACallAndAServerMatchesTheEngine) {
  spdlog::set_level(spdlog::level::warn);
  const Server server({.listen = "127.0.0.1:0", .device = GetParam(), .telemetry = {"off"}});
  Client client(server.address());
  Engine engine;
  std::set<int> kinds;
  for (const Request& request : OneOfEachLoss(*backend_)) {
    const auto want = Run(engine, request);
    EXPECT_EQ(Run(client, request), want) << request.loss.DebugString();
    EXPECT_THAT(want.at(request.gradients.begin()->first), testing::Contains(testing::Ne(0)));
    kinds.insert(request.loss.kind_case());
  }
  EXPECT_EQ(kinds.size(), v1::Loss::descriptor()->field_count());
  EXPECT_EQ(Client::StatusOf(server.address()).steps(), 0);
}

TEST_P(ClientTest, SetsOfTokensGiveTheSameOnAServer) {
  const Server server({.listen = "127.0.0.1:0", .device = GetParam(), .telemetry = {"off"}});
  Client client(server.address());
  Engine engine;
  const auto ids = [&](const Shape& shape, const std::vector<double>& values) {
    return Put(HostTensor(DType::kI32, shape, values));
  };
  v1::LogprobsOptions options;
  options.set_top_k(3);
  const Request request = calls::Logprobs(
      options, {Put(Random(DType::kF32, {2, 8}, 1)), Put(Random(DType::kF32, {20, 8}, 2))},
      ids({2}, {4, 7}), {},
      {.temperatures = ids({2}, {1, 2}),
       .score_ids = ids({2, 2}, {4, -1, 7, 7}),
       .support_ids = ids({2, 1}, {4, -1})});
  const auto got = Run(client, request);
  EXPECT_EQ(got, Run(engine, request));
  const double logp = got.at("logp")[1];
  EXPECT_LT(logp, 0);
  EXPECT_THAT(got.at("score_logp"), testing::ElementsAre(0, 0, logp, logp));
  EXPECT_EQ(got.at("top_ids").size(), 6);
}

TEST_P(ClientTest, AHandleWarnsOfNewContentAndAPinnedOneRefusesIt) {
  const Server server({.listen = "127.0.0.1:0", .device = GetParam(), .telemetry = {"off"}});
  const Context context{{GetParam()}};
  Client client(server.address());
  const Tensor first = Put(Random(DType::kF32, {20, 8}, 1));
  const Tensor second = Put(Random(DType::kF32, {20, 8}, 2));
  const Tensor hidden = Put(Random(DType::kF32, {3, 8}, 3));
  const auto score = [&](const Tensor& weight) {
    const calls::ModelInputs model{hidden, weight, {}, false, false};
    return client.Forward(calls::Logprobs({}, model, HostTensor(DType::kI64, {3})), context);
  };
  const RemoteHead head = client.PutHead("teacher", {first}, context);
  EXPECT_TRUE(head.Holds(first, {}, context));
  EXPECT_FALSE(head.Holds(second, {}, context));
  EXPECT_EQ(Get(score(head.Pinned()).outputs.at("logp")), Get(score(first).outputs.at("logp")));

  const RemoteHead newer = Client(server.address()).PutHead("teacher", {second}, context);
  EXPECT_THAT([&] { score(head.Pinned()); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("pinned to is gone")));
  EXPECT_THAT(score(head).warnings, testing::ElementsAre(testing::HasSubstr("has been replaced")));
  EXPECT_THAT(score(head).warnings, testing::IsEmpty());
  EXPECT_EQ(client.LastSeenId("teacher"), newer.info.id());
}

TEST_P(ClientTest, MaskedRowsAreDroppedBeforeTheyAreSent) {
  Request request = OneOfEachLoss(*backend_)[2];
  const auto loss = MakeLoss(request.loss, request.inputs, *backend_).loss;
  PackInputs(loss->task(), loss->task().LivePositions(), *backend_, request.inputs);
  EXPECT_EQ(request.inputs.at("_input").bytes(), 4 * 8 * 2);
  EXPECT_EQ(request.inputs.at("ref_input").bytes(), 4 * 8 * 2);
  EXPECT_EQ(request.inputs.at("_input_sums").shape, (Shape{2, 8}));
}

// Fails its first ListHeads with the given status and reason, and counts the calls and leases.
class FailsOnce : public v1::Lossd::Service {
 public:
  FailsOnce(grpc::Status status, std::string reason)
      : status_(std::move(status)), reason_(std::move(reason)) {}

  grpc::Status Lease(
      grpc::ServerContext* /*rpc*/,
      grpc::ServerReaderWriter<v1::LeaseResponse, v1::LeaseRequest>* stream) override {
    ++leases;
    stream->Write({});
    for (v1::LeaseRequest request; stream->Read(&request);) {
    }
    return grpc::Status::OK;
  }

  grpc::Status ListHeads(grpc::ServerContext* rpc, const v1::ListHeadsRequest* /*request*/,
                         v1::ListHeadsResponse* /*response*/) override {
    if (++calls > 1) return grpc::Status::OK;
    if (!reason_.empty()) rpc->AddTrailingMetadata("lossd-reason", reason_);
    return status_;
  }

  std::atomic<int> leases = 0;
  std::atomic<int> calls = 0;

 private:
  const grpc::Status status_;
  const std::string reason_;
};

TEST(RetryTest, FollowsTheReasonOrElseTheFirstReleasesText) {
  struct Case {
    grpc::StatusCode code;
    const char* text;
    const char* reason;
    bool retried;
    int leases = 1;
  };
  for (const Case& each :
       std::vector<Case>{{grpc::RESOURCE_EXHAUSTED, "any text", "OVERLOADED", true},
                         {grpc::NOT_FOUND, "any text", "LEASE_NOT_FOUND", true, 2},
                         {grpc::NOT_FOUND, "any text", "NAMED_HEAD_NOT_FOUND", false},
                         {grpc::NOT_FOUND, "any text", "ACCUMULATOR_NOT_FOUND", false},
                         {grpc::RESOURCE_EXHAUSTED, "overloaded: busy", "A_LATER_REASON", false},
                         {grpc::RESOURCE_EXHAUSTED, "overloaded: busy", "", true},
                         {grpc::RESOURCE_EXHAUSTED, "--max-tokens: too many", "", false},
                         {grpc::NOT_FOUND, "lease: gone", "", true, 2},
                         {grpc::NOT_FOUND, "named_head: gone", "", false},
                         {grpc::NOT_FOUND, "accumulator: gone", "", false},
                         {grpc::NOT_FOUND, "step: gone", "", true}}) {
    SCOPED_TRACE(std::string(each.text) + " " + each.reason);
    FailsOnce service({each.code, each.text}, each.reason);
    int port = 0;
    const auto server =
        grpc::ServerBuilder()
            .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
            .RegisterService(&service)
            .BuildAndStart();
    Client client("127.0.0.1:" + std::to_string(port), {.transport = Transport::kGrpc});
    if (each.retried) {
      client.ListHeads();
    } else {
      EXPECT_THAT([&] { client.ListHeads(); }, FailsWith(static_cast<Code>(each.code), each.text));
    }
    EXPECT_EQ(service.calls, each.retried ? 2 : 1);
    EXPECT_EQ(service.leases, each.leases);
  }
}

}  // namespace
}  // namespace lossd
