#include "client/cpp/stream.h"

#include <algorithm>
#include <thread>

#include "wire/reason.h"

namespace lossd {
namespace {

using std::chrono::system_clock;

Reason ReasonOf(const grpc::Status& status, const grpc::ClientContext& rpc) {
  const auto& trailers = rpc.GetServerTrailingMetadata();
  if (const auto sent = trailers.find(wire::kReasonKey); sent != trailers.end()) {
    return wire::ParseReason({sent->second.data(), sent->second.size()});
  }
  // Servers of the first release send no reason. Their texts start with these fields.
  const Error error(static_cast<Code>(status.error_code()), status.error_message());
  for (const auto& [code, field, reason] :
       {std::tuple(Code::kResourceExhausted, "overloaded", Reason::kOverloaded),
        {Code::kNotFound, "lease", Reason::kLeaseNotFound},
        {Code::kNotFound, "named_head", Reason::kNamedHeadNotFound},
        {Code::kNotFound, "accumulator", Reason::kAccumulatorNotFound}}) {
    if (error.code() == code && error.about(field)) return reason;
  }
  return Reason::kNone;
}

// The server's own text comes first, as it starts with what is at fault.
[[noreturn]] void Throw(const grpc::Status& status, Reason reason, const std::string& address) {
  const auto code = static_cast<Code>(status.error_code());
  const std::string& text = status.error_message();
  if (code == Code::kInvalidArgument) throw Error(code, text);
  // The client never waits for the status of a call that it has cancelled itself.
  if (code == Code::kUnavailable || code == Code::kCancelled) {
    Fail(Code::kUnavailable, "cannot reach lossd at {}: {}", address, text);
  }
  Fail(code, reason, "{} (lossd at {})", text, address);
}

// Takes the events that are left in a queue that has been shut down. False if the time ran out.
bool EmptyQueue(grpc::CompletionQueue& queue, system_clock::time_point until) {
  void* tag = nullptr;
  for (bool ok = false;;) {
    const auto next = queue.AsyncNext(&tag, &ok, until);
    if (next != grpc::CompletionQueue::GOT_EVENT) return next == grpc::CompletionQueue::SHUTDOWN;
  }
}

}  // namespace

Deadline::Deadline(Seconds limit, Context caller)
    : time(system_clock::now() +
           std::chrono::duration_cast<std::chrono::microseconds>(std::min(limit, Seconds(1e9)))),
      context(std::move(caller)) {}

Deadline Deadline::AtMost(Seconds limit) const {
  Deadline shorter(limit, context);
  shorter.time = std::min(shorter.time, time);
  return shorter;
}

Rpc::Rpc(const Channel& channel, Deadline deadline, std::unique_ptr<State> state)
    : channel_(channel), state_(std::move(state)), deadline_(std::move(deadline)) {
  if (!channel.token.empty()) {
    state_->context.AddMetadata("authorization", "Bearer " + channel.token);
  }
}

Rpc::~Rpc() {
  State* const state = state_.release();
  if (Forked()) return;
  if (started_ && !finished_) state->context.TryCancel();
  state->queue.Shutdown();
  const auto dispose = [state] {
    EmptyQueue(state->queue, system_clock::time_point::max());
    delete state;
  };
  if (!pending_ || EmptyQueue(state->queue, system_clock::now() + kInterruptPoll)) {
    dispose();
    return;
  }
  try {
    std::thread(dispose).detach();  // It ends with the stall, or when keepalive gives the link up.
  } catch (const std::system_error&) {
    // Out of threads. Leaking the call is the lesser harm.
  }
}

bool Rpc::Wait() {
  void* tag = nullptr;
  bool ok = false;
  pending_ = true;
  try {
    do {
      deadline_.context.CheckInterrupt();
      RefuseIfForked();  // That may have run a signal handler, which may have forked.
      if (deadline_.expired()) {
        Fail(Code::kDeadlineExceeded, "lossd at {} did not answer in time", channel_.address);
      }
    } while (state_->queue.AsyncNext(&tag, &ok, system_clock::now() + kInterruptPoll) !=
             grpc::CompletionQueue::GOT_EVENT);
  } catch (...) {
    if (!Forked()) state_->context.TryCancel();
    throw;
  }
  pending_ = false;
  return ok;
}

void Rpc::WaitForStatus() {
  Wait();
  finished_ = true;
  const grpc::Status& status = state_->status;
  if (state_->context.GetServerTrailingMetadata().contains(wire::kDrainingKey)) {
    channel_.draining = true;
    if (status.error_code() == grpc::UNAVAILABLE) {
      throw Draining(fmt::format("{} (lossd at {})", status.error_message(), channel_.address));
    }
  }
  if (!status.ok()) Throw(status, ReasonOf(status, state_->context), channel_.address);
}

}  // namespace lossd
