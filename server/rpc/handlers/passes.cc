#include "server/rpc/handlers/passes.h"

#include "engine/losses/bad_step.h"
#include "engine/losses/registry.h"
#include "engine/planner/execution.h"
#include "server/shard/leader.h"

namespace lossd {
namespace {

// A GPU is kept this many chunks ahead and no more, so that a cancelled call stops soon.
constexpr size_t kChunksAhead = 3;

EngineContext ContextFor(ServerCall& call, const Placement& placement, bool streamed) {
  call.EndStage(&CallRecord::queue_seconds);
  call.CheckCancelled();
  const auto interrupted = [&call, placement,
                            ahead = std::deque<std::shared_ptr<const Event>>()]() mutable {
    ahead.push_back(OpenBackend(placement)->Record());
    if (ahead.size() > kChunksAhead) {
      ahead.front()->Wait();
      ahead.pop_front();
    }
    return call.cancelled();
  };
  EngineContext context{{placement, interrupted}};
  context.streamed = streamed;
  context.served = true;
  return context;
}

}  // namespace

PendingWork RunForward(ServerCall& call, OpenStep& open, bool streamed,
                       const wire::Incoming* arriving, EngineResult& result) {
  const auto await = [&](const std::string& input, int64_t bytes) {
    while (!arriving->WaitFor(input, bytes, std::chrono::milliseconds(2))) {
      call.CheckCancelled();
      if (call.server.WorkerOf(open).queued() > 0) throw InputStall();
    }
  };
  const auto job = [&](StepRunner& engine, const Placement& placement) {
    EngineContext context = ContextFor(call, placement, streamed);
    if (arriving != nullptr) context.await = await;
    result = call.server.group != nullptr
                 ? call.server.group->Forward(engine, open.request, context)
                 : engine.Forward(open.request, context);
  };
  PendingWork running =
      call.server.WorkerOf(open).Run(call.tenant, job, [&] { return call.cancelled(); });
  open.step = std::move(result.step);
  open.loss = result.loss;
  open.sampled = KeptEntries(result.report);

  const Task& task = open.loss->task();
  call.record.flops = result.flops;
  call.record.tokens = task.rows();
  call.record.skipped_rows = std::max<int64_t>(Elements(task.shape) - task.rows(), 0);
  return running;
}

PendingWork RunBackward(ServerCall& call, OpenStep& open, const TensorMap& upstream,
                        const BackwardSettings& settings, EngineGradients& gradients) {
  const auto job = [&](StepRunner& /*engine*/, const Placement& placement) {
    EngineContext context = ContextFor(call, placement, settings.streamed);
    context.place = settings.place;
    context.accept_entries = settings.accept_entries;
    gradients = open.step->Backward(open.request.inputs, upstream, context);
    if (settings.then) settings.then(*OpenBackend(placement));
  };
  PendingWork running =
      call.server.WorkerOf(open).Run(call.tenant, job, [&] { return call.cancelled(); });

  call.record.flops += gradients.flops;
  call.record.skipped_rows += open.loss->task().rows() - gradients.report.rows();
  return running;
}

void RecordForward(ServerCall& call, const OpenStep& open, const EngineResult& result) {
  if (!open.repeat) {
    v1::Training training = result.loss->Observe(*result.scores);
    training.set_evaluation(open.request.gradients.empty());
    if (const auto& bad = result.scores->bad) {
      *training.mutable_bad_step() = Locate(result.loss->task(), *bad);
    }
    call.server.Observe(open.run, training, {call.tenant, open.rank, call.record.request_id});
  }
  call.server.activity.AddForward(call.tenant, call.record.tokens);
}

void RecordBackward(ServerCall& call, const OpenStep& open, const v1::Report& report) {
  if (open.request.gradients.empty()) return;  // a Compute that had no Backward
  call.server.telemetry.ObserveBackward(open.run, open.repeat ? 0 : open.loss->task().rows(),
                                        report);
}

}  // namespace lossd
