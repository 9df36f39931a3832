#include "lossd/client.h"

#include <spdlog/spdlog.h>

#include "client/cpp/packing.h"
#include "engine/losses/registry.h"
#include "lossd/calls.h"
#include "lossd/engine.h"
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
    for (const char* name : {"loss", "logp", "divergence"}) {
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

TEST_P(ClientTest, MaskedRowsAreDroppedBeforeTheyAreSent) {
  Request request = OneOfEachLoss(*backend_)[2];
  const auto loss = MakeLoss(request.loss, request.inputs, *backend_).loss;
  PackInputs(loss->task(), loss->task().LivePositions(), *backend_, request.inputs);
  EXPECT_EQ(request.inputs.at("_input").bytes(), 4 * 8 * 2);
  EXPECT_EQ(request.inputs.at("ref_input").bytes(), 4 * 8 * 2);
  EXPECT_EQ(request.inputs.at("_input_sums").shape, (Shape{2, 8}));
}

}  // namespace
}  // namespace lossd
