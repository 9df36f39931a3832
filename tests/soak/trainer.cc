#include "tests/soak/trainer.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <netinet/in.h>
#include <unistd.h>

#include <filesystem>
#include <future>
#include <thread>

#include "engine/losses/roles.h"
#include "kernels/arrays.h"
#include "lossd/gradient_sum.h"
#include "tests/soak/forms.h"

namespace lossd::soak {
namespace {

using Clock = std::chrono::steady_clock;

// Shares of the rounds.
constexpr double kCancels = 0.03;
constexpr double kCuts = 0.005;

Tensor Scaled(const Tensor& tensor, double factor, Backend& backend) {
  std::vector<double> values = Convert<double>(OnHost(backend, tensor));
  for (double& value : values) value *= factor;
  return OnDevice(backend, HostTensor(tensor.dtype, tensor.shape, values));
}

std::string GradientNamed(const Request& request, bool of_weight) {
  for (const auto& [name, dtype] : request.gradients) {
    if (name.ends_with("weight") == of_weight) return name;
  }
  return "";
}

}  // namespace

void Say(const std::string& line) {
  const std::string whole = line + "\n";
  if (write(STDOUT_FILENO, whole.data(), whole.size()) < 0) _exit(1);
}

Trainer::Trainer(const Menu& menu, std::string address, ClientOptions options, Device device,
                 uint64_t seed)
    : menu_(menu),
      address_(std::move(address)),
      options_(std::move(options)),
      context_{{device, CreateStream(device)}},
      backend_(OpenBackend(context_.placement)),
      random_(seed),
      pick_(menu.shares().begin(), menu.shares().end()) {}

double Trainer::BusySeconds() const {
  const Clock::time_point began = began_;
  if (began == Clock::time_point()) return 0;
  return std::chrono::duration<double>(Clock::now() - began).count();
}

void Trainer::Round(bool calm) {
  calm_ = calm;
  began_ = Clock::now();
  dish_ = &menu_.dishes()[pick_(random_)];
  if (Chance(0.1)) version_ = 1 - version_;  // as an optimiser's step would
  if (!calm && Chance(kCuts)) CutAConnection();
  // The client polls before each operation on a stream, so this stops it at every stage in turn.
  if (!calm && Chance(kCancels)) {
    context_.interrupted = [polls = std::make_shared<std::atomic<int>>(random_() % 24)] {
      return --*polls < 0;
    };
  }
  try {
    if (!client_) client_.emplace(address_, options_, context_);
    ChooseAWay();
    misses_server_ = false;
  } catch (const Error& error) {
    Explain(error);
  }
  context_.interrupted = nullptr;
  began_ = Clock::time_point();
}

void Trainer::Leave() {
  client_.reset();
  Client client(address_, {.transport = Transport::kGrpc, .token = options_.token});
  for (const RemoteHead& head : client.ListHeads()) {
    try {
      client.DropHead(head.info.name());
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound) throw;  // Another client was quicker.
    }
  }
}

// One of this process's connections to the server: most likely another client's, in mid-call.
void Trainer::CutAConnection() {
  const int port = std::stoi(address_.substr(address_.rfind(':') + 1));
  std::vector<int> files;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    files.push_back(std::stoi(entry.path().filename()));
  }
  std::shuffle(files.begin(), files.end(), random_);
  const auto leads_there = [&](int file) {
    sockaddr_in6 peer{};  // The port is in the same place for IPv4.
    socklen_t size = sizeof peer;
    return getpeername(file, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
           peer.sin6_family != AF_UNIX && ntohs(peer.sin6_port) == port;
  };
  const auto found = std::find_if(files.begin(), files.end(), leads_there);
  if (found == files.end()) return;
  const int copy = fcntl(*found, F_DUPFD_CLOEXEC, 0);  // The number may get another use meanwhile.
  if (leads_there(copy) && shutdown(copy, SHUT_RDWR) == 0) Say("fault cut");
  close(copy);
}

// A new client fails at once while the server is away, and so does a call to a group that has lost
// a rank. Counting each try would measure how long the restart takes.
void Trainer::MissTheServer() {
  if (!std::exchange(misses_server_, true)) Say("failed server away");
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

// Only a fault that was injected may fail a call.
void Trainer::Explain(const Error& error) {
  const std::string text = error.what();
  const auto is = [&](Code code, const char* words) {
    return error.code() == code && text.find(words) != std::string::npos;
  };
  if (error.code() == Code::kCancelled && context_.interrupted) return Say("fault cancel");
  if (is(Code::kResourceExhausted, "injected")) return Say("failed out of memory");
  if (is(Code::kUnavailable, "")) return MissTheServer();
  if (is(Code::kNotFound, "named_head:")) return Say("failed named head lost");
  if (!calm_ && is(Code::kFailedPrecondition, "has been replaced")) return Say("failed step lost");
  if (!calm_ && is(Code::kFailedPrecondition, "gradients was lost")) return Say("failed sum lost");
  Say(fmt::format("problem {} over {}: error {}: {}", dish_->label, NameOf(options_.transport),
                  static_cast<int>(error.code()), text));
}

Request Trainer::Plain(int version) const {
  return dish_->batches[version].With(dish_->trained.versions[version], dish_->frozen.versions[0]);
}

void Trainer::Check(const char* way, int version, const Request& request, const Result& result) {
  const TensorMap& upstream = dish_->batches[version].upstream();
  Judge(way, version, result.outputs,
        result.step ? result.step->Backward(request.inputs, upstream, context_).tensors
                    : TensorMap());
}

void Trainer::Judge(const char* way, int version, const TensorMap& outputs,
                    const TensorMap& gradients) {
  const auto fault = dish_->batches[version].Fault(outputs, gradients, *backend_);
  Say(fault ? fmt::format("problem {}, {} over {}: wrong: {}", dish_->label, way,
                          NameOf(options_.transport), *fault)
            : fmt::format("right {} {}", NameOf(options_.transport), way));
}

void Trainer::ChooseAWay() {
  const bool has_head = dish_->loss.has_head();
  const bool trains_head = has_head && dish_->wanted == load::Wanted::kAll;
  const bool differentiates = dish_->wanted != load::Wanted::kNone;
  if (trains_head && Chance(0.15)) return Sum(/*threaded=*/Chance(0.4));
  if (has_head && !trains_head && Chance(0.02)) return SwapAHead();
  if (has_head && !trains_head && Chance(0.3)) return ShareAHead();
  if (differentiates && Chance(0.1)) return Overlap();
  if (has_head && differentiates && Chance(0.02)) return Poison();
  if (has_head && dish_->small && Chance(0.2)) return Rewrite();

  Request request = Plain(version_);
  if (has_head && differentiates && Chance(0.3)) {
    ForceAPlan(request);
  } else if (has_head && differentiates && Chance(0.1)) {
    request.execution.set_plan(v1::Execution::SAMPLED);
    request.sampling.emplace().set_threshold(0x1p-60);  // keeps every entry, so it can be judged
  } else if (has_head && differentiates && Chance(0.2) &&
             request.inputs.at(RolesOf(request.loss).model.hidden).dtype != DType::kF32) {
    // Its error is within what a 16-bit type is allowed.
    request.execution.set_plan(v1::Execution::FP8);
    request.fp8.emplace();
  }
  const Result result = client_->Forward(request, context_);
  if (differentiates && Chance(0.03)) return Say("fault dropped graph");
  Check("plain", version_, request, result);
  if (differentiates && Chance(0.05)) Check("twice", version_, request, result);
}

void Trainer::ForceAPlan(Request& request) {
  using v1::Execution;
  std::vector plans = {Execution::RECOMPUTE};
  if (dish_->small) {
    plans.insert(plans.end(), {Execution::KEEP, Execution::KEEP_PART});
    if (dish_->batches[version_].upstream().contains("loss"))
      plans.push_back(Execution::ROW_CHUNKS);
    if (dish_->wanted == load::Wanted::kHidden && dish_->loss.comparison == nullptr) {
      plans.push_back(Execution::FROZEN_HEAD);
    }
    request.execution.set_max_rows(7);
    request.execution.set_max_columns(64);
  }
  request.execution.set_plan(plans[random_() % plans.size()]);
}

// The same request with inputs that leave its answer as it is.
void Trainer::Rewrite() {
  Request request = Plain(version_);
  const bool has_sequences = !RolesOf(request.loss).sequences.by_token.empty();
  if (request.loss.has_logprobs() && Chance(0.5)) AddUnusedSets(request, *backend_);
  if ((request.loss.has_logprobs() || request.loss.has_grpo()) && Chance(0.5)) {
    AddFullSupports(request, *backend_);
    if (!request.gradients.empty() && Chance(0.5))
      request.execution.set_plan(v1::Execution::SPARSE);
  }
  if (has_sequences && Chance(0.5)) Pack(request);
  if (Chance(0.5)) SplitOffAdapter(request, *backend_);
  SequenceGroup alone(*client_, 0, [](const std::string& own) { return std::vector{own}; });
  Executor& executor = has_sequences && Chance(0.5) ? static_cast<Executor&>(alone) : *client_;

  const Result result = executor.Forward(request, context_);
  const TensorMap& upstream = dish_->batches[version_].upstream();
  TensorMap gradients;
  if (result.step) gradients = result.step->Backward(request.inputs, upstream, context_).tensors;
  JoinAdapter(request, gradients, *backend_);
  Judge("rewritten", version_, result.outputs, gradients);
}

// Two open steps, on two versions of the weight.
void Trainer::Overlap() {
  const std::array requests = {Plain(0), Plain(1)};
  const std::array results = {client_->Forward(requests[0], context_),
                              client_->Forward(requests[1], context_)};
  for (const int version : {version_, 1 - version_}) {
    Check("overlapping", version, requests[version], results[version]);
  }
}

// The terms add up to the first, unless one is lost or counted twice. If `threaded`, all but the
// last come at once from threads that share the client and the sum.
void Trainer::Sum(bool threaded) {
  Request request = Plain(version_);
  const std::string weight = GradientNamed(request, true);
  const DType dtype = std::exchange(request.gradients.at(weight), DType::kF32);
  const auto upstream_times = [&](double factor) {
    TensorMap upstream = dish_->batches[version_].upstream();
    for (auto& [name, tensor] : upstream) tensor = Scaled(tensor, factor, *backend_);
    return upstream;
  };
  GradientSum sum;
  const auto add = [&](const TensorMap& upstream) {
    const Result result = client_->Forward(request, context_);
    return sum.Add(*result.step, weight, request.inputs, upstream, context_).tensors;
  };
  const std::launch policy = threaded ? std::launch::async : std::launch::deferred;
  std::array terms = {std::async(policy, add, upstream_times(1)),
                      std::async(policy, add, upstream_times(2))};
  TensorMap gradients;
  // The failure of one thread spoils the sum for the other, whose error then hides the cause.
  std::optional<Error> spoilt;
  for (std::future<TensorMap>& term : terms) {
    try {
      gradients.merge(term.get());  // The first gradient of each name stays.
    } catch (const Error& error) {
      if (std::string(error.what()).find("an earlier call failed") == std::string::npos) throw;
      spoilt = error;
    }
  }
  if (spoilt) throw Error(*spoilt);
  const Result last = client_->Forward(request, context_);
  gradients.merge(
      sum.Collect(*last.step, weight, dtype, request.inputs, upstream_times(-2), context_).tensors);
  Judge(threaded ? "summed by threads" : "summed", version_, last.outputs, gradients);
}

// Leaves NaN in memory that other clients' calls are about to use.
void Trainer::Poison() {
  Request request = Plain(version_);
  const std::string name = GradientNamed(request, false);
  request.inputs[name] = Scaled(request.inputs[name], NAN, *backend_);
  const Result result = client_->Forward(request, context_);
  const Gradients gradients =
      result.step->Backward(request.inputs, dish_->batches[version_].upstream(), context_);
  const auto values = Convert<double>(OnHost(*backend_, gradients.tensors.at(name)));
  Say(std::ranges::any_of(values, [](double value) { return std::isnan(value); })
          ? "fault NaN input"
          : fmt::format("problem {}: NaN inputs gave a finite gradient", dish_->label));
}

// A name that all of the tenant's clients read and replace. A reply must be of one version.
void Trainer::ShareAHead() {
  const auto named = [&](const Weights& weights, int version) -> Tensor {
    for (const RemoteHead& head : client_->ListHeads(context_)) {
      if (head.info.name() == weights.name) return head;
    }
    return client_->PutHead(weights.name, {weights.versions[version]}, context_);
  };
  const Request request = dish_->batches[Dish::kEither].With(
      named(dish_->trained, version_), dish_->loss.has_other ? named(dish_->frozen, 0) : Tensor());
  const Result result = client_->Forward(request, context_);
  if (Chance(0.03)) {
    client_->PutHead(dish_->trained.name, {dish_->trained.versions[random_() % 2]}, context_);
    Say("fault head swap");
  }
  Check("named", Dish::kEither, request, result);
}

// A name of its own, so that it knows which version each step must have.
void Trainer::SwapAHead() {
  const std::string name = fmt::format("own-{}-{:x}", getpid(), random_());
  std::array<Request, 2> requests;
  std::array<Result, 2> results;
  for (const int version : {0, 1}) {
    const Tensor head = client_->PutHead(name, {dish_->trained.versions[version]}, context_);
    requests[version] = dish_->batches[version].With(head, dish_->frozen.versions[0]);
    results[version] = client_->Forward(requests[version], context_);
  }
  Say("fault head swap");
  client_->DropHead(name, context_);
  for (const int version : {0, 1}) Check("swapped", version, requests[version], results[version]);
}

}  // namespace lossd::soak
