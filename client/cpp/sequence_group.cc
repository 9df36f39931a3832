#include "lossd/sequence_group.h"

#include "base/fail.h"
#include "client/cpp/session.h"
#include "client/cpp/shard_step.h"
#include "engine/sequence_group/share.h"
#include "lossd/client.h"

namespace lossd {

SequenceGroup::SequenceGroup(Executor& executor, int rank, AllGather all_gather)
    : executor_(executor), rank_(rank), all_gather_(std::move(all_gather)) {}

void SequenceGroup::Abort(const AllGather& all_gather, const Error& error) {
  all_gather(MakeFailedShare(error));
}

Result SequenceGroup::Forward(const Request& request, const Context& context) {
  auto* client = dynamic_cast<Client*>(&executor_);
  Result result;
  std::string share;
  try {
    if (request.scores_only) Refuse("scores_only: got true, want false in a sequence group");
    Request scoring = request;
    scoring.scores_only = true;
    result = executor_.Forward(scoring, context);
    share =
        MakeShare(request, result.outputs, *OpenBackend(context.placement),
                  {.served = client != nullptr && client->session_->options().training_metrics});
  } catch (const Error& error) {
    Abort(all_gather_, error);
    throw;
  } catch (const std::bad_alloc&) {
    Abort(all_gather_, OutOfMemory("out of host memory"));
    throw;
  }

  const std::vector<std::string> shares = all_gather_(share);
  if (rank_ < 0 || rank_ >= std::ssize(shares) || shares[rank_] != share) {
    Refuse("rank: got {}, want the place of this rank's bytes among the {} that were gathered",
           rank_, shares.size());
  }
  const WholeLoss whole(shares);
  result.outputs = whole.outputs();
  if (result.step) result.step = std::make_shared<ShardStep>(result.step, whole.GradientsOf(rank_));
  if (client == nullptr) {
    result.report.set_bad_step(whole.BadStepOf(rank_));
  } else if (const std::optional<v1::Training> training = whole.TrainingOf(rank_)) {
    try {
      client->Report(*training, context);
    } catch (const Error& error) {
      // The other ranks have their results, so this one must not fail alone.
      result.warnings.push_back(
          fmt::format("the server's metrics lack a step of this group: {}", error.what()));
    }
  }
  return result;
}

}  // namespace lossd
