#include "bench/load/caller.h"

#include <numeric>

namespace lossd::load {
namespace {

void AddStages(const v1::Report& report, Sample& sample) {
  sample.stages[2] += report.stages().receive_seconds();
  sample.stages[3] += report.stages().queue_seconds();
  sample.stages[4] += report.stages().compute_seconds();
  sample.stages[5] += report.stages().send_seconds();
}

}  // namespace

Caller::Caller(const Settings& settings, const Point& point, Stock& stock, Executor* engine,
               const Placement& placement, int index)
    : settings_(settings),
      point_(point),
      engine_(engine),
      placement_(placement),
      backend_(OpenBackend(placement)),
      replies_(point.mix.size()),
      last_seconds_(point.mix.size()),
      random_((settings.seed << 16) + index + 1) {
  std::vector<double> shares;
  for (const Workload& workload : point.mix) {
    items_.push_back(&stock.Get(workload));
    shares.push_back(workload.share);
    if (engine != nullptr) continue;
    ClientOptions options = settings.client;
    options.transport = workload.transport;
    options.rank = index;
    clients_.try_emplace(workload.transport, settings.address, options, Context{placement});
  }
  pick_ = {shares.begin(), shares.end()};
}

Tensor Caller::WeightOf(const StockHead* head, Transport transport, const Context& context) {
  if (head == nullptr || head->weights.empty()) return {};
  if (head->name.empty()) return head->weight();
  const int64_t swaps = head->swaps;
  const auto key = std::pair(head, transport);
  if (!found_.contains(key) || found_.at(key).first != swaps) {
    found_[key] = {swaps, clients_.at(transport).FindHead(head->name, context)};
  }
  return found_.at(key).second;
}

void Caller::Exchange(const Context& context, Clock::time_point planned, Sample& sample) {
  const Transport transport = point_.mix[sample.workload].transport;
  const StockItem& item = *items_[sample.workload];
  const Batch& batch = item.batches[random_() % item.batches.size()];
  Executor& executor = engine_ != nullptr ? *engine_ : clients_.at(transport);
  const Request request =
      batch.With(WeightOf(item.head, transport, context), WeightOf(item.other, transport, context));
  const Result result = executor.Forward(request, context);
  Gradients gradients;
  if (result.step) gradients = result.step->Backward(request.inputs, batch.upstream(), context);
  backend_->Synchronize();
  sample.seconds = SecondsBetween(planned, Clock::now());

  sample.tokens = batch.tokens();
  AddStages(result.report, sample);
  AddStages(gradients.report, sample);
  const double known = std::accumulate(sample.stages.begin(), sample.stages.end(), 0.0);
  sample.stages[engine_ != nullptr ? 4 : 1] += std::max(sample.seconds - known, 0.0);
  last_seconds_[sample.workload] = sample.seconds - sample.stages[0];

  const int64_t every = settings_.check_every;
  sample.checked = every > 0 && replies_[sample.workload]++ % every == 0;
  if (!sample.checked) return;
  if (const auto fault = batch.Fault(result.outputs, gradients.tensors, *backend_)) {
    sample.wrong = true;
    sample.problem = *fault;
  }
}

Sample Caller::Send(Clock::time_point planned) {
  const Clock::time_point start = Clock::now();
  Sample sample{.workload = pick_(random_)};
  sample.stages[0] = SecondsBetween(planned, start);
  Context context{placement_};
  std::uniform_real_distribution<double> uniform;
  if (uniform(random_) < settings_.cancel_share) {
    const auto at = After(start, uniform(random_) * last_seconds_[sample.workload]);
    context.interrupted = [at] { return Clock::now() >= at; };
  }
  try {
    Exchange(context, planned, sample);
  } catch (const Error& error) {
    sample.code = error.code();
    sample.abandoned = error.code() == Code::kCancelled && context.interrupted;
    if (!sample.abandoned) sample.problem = error.what();
  }
  return sample;
}

int64_t Caller::bytes_moved() const {
  int64_t bytes = 0;
  for (const auto& [transport, client] : clients_) {
    bytes += client.traffic().sent + client.traffic().received;
  }
  return bytes;
}

std::string Caller::TransportOf(size_t workload) {
  if (engine_ != nullptr) return "in_process";
  return NameOf(clients_.at(point_.mix[workload].transport).transport({placement_}));
}

}  // namespace lossd::load
