#include "lossd/gradient_sum.h"

#include "client/cpp/remote_step.h"
#include "client/cpp/shard_step.h"
#include "kernels/arrays.h"

namespace lossd {
namespace {

// A handle to an accumulator on a server. Destroying it releases that, unless it was collected.
class ServerSum {
 public:
  explicit ServerSum(std::shared_ptr<Connection> on) : connection(std::move(on)) {}
  ServerSum(const ServerSum&) = delete;
  ServerSum& operator=(const ServerSum&) = delete;
  ~ServerSum() {
    if (terms_ > 0) --connection->sums;
    if (!collected_) connection->lease().ReleaseAccumulator(id);
  }

  int64_t terms() const { return terms_; }
  void NoteAdded() { connection->sums += terms_++ == 0 ? 1 : 0; }
  void NoteCollected() { collected_ = true; }

  const std::shared_ptr<Connection> connection;
  const uint64_t id = connection->NewId();

 private:
  int64_t terms_ = 0;
  bool collected_ = false;
};

// The terms so far. They are on a server, but for those fetched from one that the client has left.
struct Terms {
  std::string head;  // the id of the weight
  std::shared_ptr<ServerSum> server;
  std::optional<Tensor> fetched;  // fp32, on the host
};

// `gradient` plus `earlier`, on the host, which has more room for them than a trainer's GPU.
Tensor SumOnHost(const Tensor& gradient, const std::optional<Tensor>& earlier, DType dtype,
                 Backend& backend) {
  return SumOf(*OpenBackend({}), OnHost(backend, gradient), earlier ? &*earlier : nullptr, dtype);
}

}  // namespace

// A call works on a copy of `terms`, so that Discard need not wait for it.
struct GradientSum::State {
  CallLock calls;
  Mutex mutex;
  Terms terms ABSL_GUARDED_BY(mutex);
  int64_t discards ABSL_GUARDED_BY(mutex) = 0;
  // Written under the lock.
  std::atomic<int64_t> count = 0;
  std::atomic<bool> lost = false;
};

GradientSum::GradientSum() : state_(std::make_unique<State>()) {}
GradientSum::~GradientSum() {
  if (Forked()) std::ignore = state_.release();
}

int64_t GradientSum::terms() const { return state_->count; }
bool GradientSum::lost() const { return state_->lost; }

Gradients GradientSum::Add(Step& step, const std::string& input, const TensorMap& inputs,
                           const TensorMap& upstream, const Context& context) {
  return Run(step, input, std::nullopt, inputs, upstream, context);
}

Gradients GradientSum::Collect(Step& step, const std::string& input, DType dtype,
                               const TensorMap& inputs, const TensorMap& upstream,
                               const Context& context) {
  return Run(step, input, dtype, inputs, upstream, context);
}

void GradientSum::Discard() {
  if (Forked()) return;  // The sum is the parent's, and one of its threads may have held the lock.
  const MutexLock lock(state_->mutex);
  state_->terms = {};
  state_->count = 0;
  state_->lost = false;
  ++state_->discards;
}

Gradients GradientSum::Run(Step& step, const std::string& input, std::optional<DType> collect,
                           const TensorMap& inputs, const TensorMap& upstream,
                           const Context& context) {
  if (const auto* shard = dynamic_cast<ShardStep*>(&step)) {
    const TensorMap of_scores = shard->gradients.Upstream(upstream, context.placement);
    return Run(*shard->scoring, input, collect, inputs, of_scores, context);
  }
  const auto refuse_lost = [&](const char* cause) {
    Fail(Code::kFailedPrecondition,
         "{}: the sum of {} gradients was lost, as {}; clear all gradients, and repeat the "
         "micro-batches",
         input, state_->count.load(), cause);
  };
  auto* remote = dynamic_cast<RemoteStep*>(&step);
  if (remote == nullptr || remote->HeadOf(input).empty()) {
    Refuse("input: got '{}', want a weight of a step on a server", input);
  }
  const CallLock::Held turn(state_->calls, context);
  Terms terms;
  int64_t discards = 0;
  {
    const MutexLock lock(state_->mutex);
    if (state_->lost) refuse_lost("an earlier call failed");
    terms = state_->terms;
    discards = state_->discards;
  }

  std::shared_ptr<ServerSum> target = terms.server;
  bool fetches = false;
  const auto accumulation_for = [&](const std::shared_ptr<Connection>& connection) {
    // Each attempt at a first term gets a new accumulator, as an earlier one may have got through.
    if (!terms.server) target = std::make_shared<ServerSum>(connection);
    if (connection != target->connection) refuse_lost("the server or the connection has changed");
    if (terms.head.empty()) terms.head = remote->HeadOf(input);
    if (terms.head != remote->HeadOf(input)) {
      refuse_lost("the weight changed before it was collected");
    }
    v1::Accumulation accumulation;
    accumulation.set_accumulator(target->id);
    accumulation.set_input(input);
    accumulation.set_terms(target->terms());
    // A sum leaves a draining server at once, as the last micro-batch may come too late.
    fetches = collect || connection->draining() || connection->failed;
    const DType dtype = collect && !terms.fetched ? *collect : DType::kF32;
    if (fetches) accumulation.set_collect(static_cast<v1::DType>(dtype));
    return accumulation;
  };
  try {
    Gradients gradients = remote->Backward(inputs, upstream, context, accumulation_for,
                                           target ? target->connection : nullptr);
    fetches ? target->NoteCollected() : target->NoteAdded();
    terms.server = fetches ? nullptr : target;
    if (fetches && (!collect || terms.fetched)) {
      const std::unique_ptr<Backend> backend = OpenBackend(context.placement);
      terms.fetched = SumOnHost(gradients.tensors.at(input), terms.fetched,
                                collect.value_or(DType::kF32), *backend);
      gradients.tensors.erase(input);
      if (collect) gradients.tensors[input] = OnDevice(*backend, *terms.fetched);
    }
    const MutexLock lock(state_->mutex);
    if (state_->discards != discards) {
      Fail(Code::kFailedPrecondition, "{}: the sum was discarded during this call", input);
    }
    state_->terms = collect ? Terms() : terms;
    state_->count = collect ? 0 : state_->count + 1;
    return gradients;
  } catch (...) {
    if (Forked()) throw;
    const MutexLock lock(state_->mutex);
    state_->terms = {};
    state_->lost = state_->count > 0;
    throw;
  }
}

}  // namespace lossd
