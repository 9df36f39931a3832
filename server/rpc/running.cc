#include "server/rpc/running.h"

#include "engine/losses/registry.h"
#include "engine/planner/execution.h"
#include "server/shard/leader.h"

namespace lossd {
namespace {

// A GPU is kept this many chunks ahead and no more, so that a cancelled call stops soon.
constexpr size_t kChunksAhead = 3;

EngineContext ContextFor(ServerCall& call, const Placement& placement, bool in_blocks) {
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
  context.streamed = in_blocks;
  context.served = true;
  return context;
}

}  // namespace

Awaited RunForward(ServerCall& call, OpenStep& open, bool in_blocks, const wire::Incoming* arriving,
                   EngineResult& result) {
  const auto await = [&](const std::string& input, int64_t bytes) {
    while (!arriving->WaitFor(input, bytes, std::chrono::milliseconds(2))) {
      call.CheckCancelled();
      if (open.worker->queued() > 0) throw Starved();
    }
  };
  const auto job = [&](StepRunner& engine, const Placement& placement) {
    EngineContext context = ContextFor(call, placement, in_blocks);
    if (arriving != nullptr) context.await = await;
    result = call.group != nullptr ? call.group->Forward(engine, open.request, context)
                                   : engine.Forward(open.request, context);
  };
  Awaited running = open.worker->Run(call.tenant, job, [&] { return call.cancelled(); });
  open.step = std::move(result.step);
  open.loss = result.loss;
  open.sampled = KeptEntries(result.report);

  const Task& task = open.loss->task();
  call.record.flops = result.flops;
  call.record.tokens = task.rows();
  call.record.skipped_rows = std::max<int64_t>(Elements(task.shape) - task.rows(), 0);
  return running;
}

Awaited RunBackward(ServerCall& call, OpenStep& open, const TensorMap& upstream, bool in_blocks,
                    EngineGradients& gradients, const std::function<void(Backend&)>& then,
                    const decltype(EngineContext::place)& place, bool accept_entries) {
  const auto job = [&](StepRunner& /*engine*/, const Placement& placement) {
    EngineContext context = ContextFor(call, placement, in_blocks);
    context.place = place;
    context.accept_entries = accept_entries;
    gradients = open.step->Backward(open.request.inputs, upstream, context);
    if (then) then(*OpenBackend(placement));
  };
  Awaited running = open.worker->Run(call.tenant, job, [&] { return call.cancelled(); });

  call.record.flops += gradients.flops;
  call.record.skipped_rows += open.loss->task().rows() - gradients.report.rows();
  return running;
}

}  // namespace lossd
