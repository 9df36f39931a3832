#include "server/rpc/running.h"

#include "engine/losses/registry.h"
#include "server/shard/leader.h"

namespace lossd {
namespace {

// A GPU is kept this many chunks ahead and no more, so that a cancelled call stops soon.
constexpr size_t kChunksAhead = 3;

Context ContextFor(ServerCall& call, const Placement& placement, bool piecewise) {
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
  return {
      .placement = placement, .interrupted = interrupted, .piecewise = piecewise, .served = true};
}

// Of one row's product with a model's head.
double RowFlops(const OpenStep& open, const Model& model) {
  return model.weight.empty() ? 0 : 2.0 * Elements(open.request.inputs.at(model.weight).shape);
}

int GradientProducts(const OpenStep& open) {
  const Model& model = open.loss->task().model;
  return int{open.request.gradients.contains(model.hidden)} +
         int{open.request.gradients.contains(model.weight)};
}

}  // namespace

Awaited RunForward(ServerCall& call, OpenStep& open, bool piecewise, const wire::Incoming* arriving,
                   Result& result) {
  const auto await = [&](const std::string& input, int64_t bytes) {
    while (!arriving->WaitFor(input, bytes, std::chrono::milliseconds(2))) {
      call.CheckCancelled();
      if (open.worker->queued() > 0) throw Starved();
    }
  };
  const auto job = [&](Engine& engine, const Placement& placement) {
    Context context = ContextFor(call, placement, piecewise);
    if (arriving != nullptr) context.await = await;
    result = call.group != nullptr ? call.group->Forward(engine, open.request, context)
                                   : engine.Forward(open.request, context);
  };
  Awaited running = open.worker->Run(call.tenant, job, [&] { return call.cancelled(); });
  open.step = std::move(result.step);
  open.loss = result.loss;
  open.sampled = result.report.plan() == v1::Execution::SAMPLED;

  const Task& task = open.loss->task();
  double per_row = 0;
  for (const Model* model : task.models()) per_row += RowFlops(open, *model);
  if (result.report.plan() == v1::Execution::ROW_CHUNKS) {
    per_row += GradientProducts(open) * RowFlops(open, task.model);
  }
  call.record.flops = per_row * task.rows();
  call.record.tokens = task.rows();
  call.record.skipped_rows = std::max<int64_t>(Elements(task.shape) - task.rows(), 0);
  return running;
}

Awaited RunBackward(ServerCall& call, OpenStep& open, const TensorMap& upstream, bool piecewise,
                    Gradients& gradients, const std::function<void(Backend&)>& then,
                    const decltype(Context::place)& place, bool accept_entries) {
  const auto job = [&](Engine& /*engine*/, const Placement& placement) {
    Context context = ContextFor(call, placement, piecewise);
    context.place = place;
    context.accept_entries = accept_entries;
    gradients = open.step->Backward(open.request.inputs, upstream, context);
    if (then) then(*OpenBackend(placement));
  };
  Awaited running = open.worker->Run(call.tenant, job, [&] { return call.cancelled(); });

  const Task& task = open.loss->task();
  const v1::Report& report = gradients.report;
  if (report.plan() == v1::Execution::SAMPLED) {
    call.record.flops += GradientProducts(open) * 2.0 * report.sampling().entries_per_row() *
                         open.request.inputs.at(task.model.weight).cols() * report.rows();
  } else if (report.plan() != v1::Execution::ROW_CHUNKS) {
    const int products = GradientProducts(open) + int{report.plan() == v1::Execution::RECOMPUTE};
    call.record.flops += products * RowFlops(open, task.model) * report.rows();
  }
  call.record.skipped_rows += task.rows() - report.rows();
  return running;
}

bool IsSmall(const Request& request, int64_t workspace_bytes) {
  double rows = 0;
  double row_bytes = 0;
  for (const auto& [name, tensor] : request.inputs) {
    if (IsHeadInput(name, tensor.shape)) {
      row_bytes += 12.0 * tensor.rows();
    } else if (tensor.shape.size() > 1) {
      rows = std::max<double>(rows, tensor.rows());
      row_bytes += 8.0 * tensor.cols();
    }
  }
  // That plan holds an fp32 weight gradient however few the rows are, and tiny chunks take long.
  const v1::Execution& execution = request.execution;
  return rows * row_bytes <= workspace_bytes && execution.plan() != v1::Execution::ROW_CHUNKS &&
         !execution.has_max_rows() && !execution.has_max_columns();
}

}  // namespace lossd
