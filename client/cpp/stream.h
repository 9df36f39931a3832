// Blocking gRPC calls that can be interrupted.
#pragma once

#include <chrono>

#include "base/fail.h"
#include "client/cpp/channel.h"
#include "client/cpp/forks.h"
#include "lossd/executor.h"

namespace lossd {

using Seconds = std::chrono::duration<double>;

// How often a wait asks its Context whether to give up.
inline constexpr std::chrono::milliseconds kInterruptPoll(20);

// When an operation must give up, and the caller's context, which can interrupt it sooner.
struct Deadline {
  std::chrono::system_clock::time_point time;
  Context context;

  Deadline(Seconds limit, Context caller);
  // The earlier of this deadline and `limit` from now.
  Deadline AtMost(Seconds limit) const;
  bool expired() const { return std::chrono::system_clock::now() > time; }
};

// A server that is shutting down has turned the call away. It is still there, for the steps and
// sums that it holds.
class Draining : public Error {
 public:
  explicit Draining(const std::string& message) : Error(Code::kUnavailable, message) {}
};

// gRPC's own blocking calls cannot poll, so this drives a private completion queue from the
// calling thread. After a wait has thrown, the call is cancelled and can only be destroyed.
// Destroying an unfinished call cancels it too, and does not wait for the network.
class Rpc {
 public:
  Rpc(const Rpc&) = delete;
  Rpc& operator=(const Rpc&) = delete;

  void set_deadline(Deadline deadline) { deadline_ = std::move(deadline); }
  // The address that the call has reached, as a URI.
  std::string peer() const { return state_->context.peer(); }

 protected:
  // All that a pending operation points at. gRPC ends even a cancelled write only once its socket
  // has taken the bytes, so on a stalled link this outlives the Rpc.
  struct State {
    virtual ~State() = default;

    grpc::ClientContext context;
    grpc::CompletionQueue queue;
    grpc::Status status;
  };

  // The channel outlives this.
  Rpc(const Channel& channel, Deadline deadline, std::unique_ptr<State> state);
  ~Rpc();

  // Waits for the one operation that is pending. False if the call has ended.
  bool Wait();
  // Waits for the operation that fills the status, and throws that as an Error unless it is OK.
  void WaitForStatus();

  const Channel& channel_;
  std::unique_ptr<State> state_;
  bool started_ = false;

 private:
  Deadline deadline_;
  bool pending_ = false;
  bool finished_ = false;
};

// A bidirectional stream. The call starts with the first Write. For one thread at a time.
template <class Request, class Response>
class Stream : public Rpc {
 public:
  // `prepare` is a stub's PrepareAsync method.
  template <class Prepare>
  Stream(const Channel& channel, Prepare prepare, Deadline deadline)
      : Rpc(channel, std::move(deadline), std::make_unique<StreamState>()) {
    state().call = ((*channel.stub).*prepare)(&state().context, &state().queue);
  }

  // These return false once the stream has ended. Finish then says why.
  bool Write(const Request& message) {
    if (!std::exchange(started_, true)) {
      state().context.set_initial_metadata_corked(true);  // It goes out with the first message.
      state().call->StartCall(nullptr);
    }
    state().call->Write(message, &state());  // This copies the message.
    return Wait();
  }
  bool Close() {
    state().call->WritesDone(&state());
    return Wait();
  }
  bool Read(Response& message) {
    state().call->Read(&state().received, &state());
    if (!Wait()) return false;
    message.Swap(&state().received);
    return true;
  }

  // Passes over any messages that are left.
  void Finish() {
    for (Response rest; Read(rest);) {
    }
    state().call->Finish(&state().status, &state());
    WaitForStatus();
  }

  // For a stream that ended before its reply: throws the server's error, or else kInternal.
  [[noreturn]] void FailIncomplete() {
    Finish();
    Fail(Code::kInternal, "lossd at {}: the reply is incomplete", channel_.address);
  }

 private:
  struct StreamState : State {
    std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> call;
    Response received;
  };

  StreamState& state() { return static_cast<StreamState&>(*state_); }
};

template <class Response>
class Unary : public Rpc {
 public:
  Unary(const Channel& channel, Deadline deadline)
      : Rpc(channel, std::move(deadline), std::make_unique<UnaryState>()) {}

  // `start` is a stub's Async method.
  template <class Start, class Request>
  Response Call(Start start, const Request& request) {
    auto& state = static_cast<UnaryState&>(*state_);
    started_ = true;
    state.call = ((*channel_.stub).*start)(&state.context, request, &state.queue);
    state.call->Finish(&state.received, &state.status, &state);
    WaitForStatus();
    return std::move(state.received);
  }

 private:
  struct UnaryState : State {
    std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> call;
    Response received;
  };
};

template <class Response, class Start, class Request>
Response CallUnary(const Channel& channel, Start start, const Request& request,
                   const Deadline& deadline) {
  return Unary<Response>(channel, deadline).Call(start, request);
}

}  // namespace lossd
