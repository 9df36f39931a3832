// Blocking gRPC calls that can be interrupted.
#pragma once

#include <grpcpp/grpcpp.h>

#include <chrono>

#include "base/fail.h"
#include "lossd/executor.h"
#include "lossd/options.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd {

using Seconds = std::chrono::duration<double>;
using Stub = v1::Lossd::Stub;

// When an operation must give up, and the caller's context, which can interrupt it sooner.
struct Deadline {
  std::chrono::system_clock::time_point time;
  Context context;

  Deadline(Seconds limit, Context caller);
  // The earlier of this deadline and `limit` from now.
  Deadline AtMost(Seconds limit) const;
  bool expired() const { return std::chrono::system_clock::now() > time; }
};

// Throws in the child of a process that had already used gRPC, which cannot work there.
void RefuseIfForked();
bool Forked();

// One connection to a server, made on first use.
class Channel {
 public:
  Channel(std::string server, const ClientOptions& options);

  const std::string address;
  const std::string token;
  const std::unique_ptr<Stub> stub;
};

// gRPC's own blocking calls cannot poll, so this drives a private completion queue from the
// calling thread. Destroying an unfinished call cancels it.
class Rpc {
 public:
  Rpc(const Channel& channel, Deadline deadline);
  Rpc(const Rpc&) = delete;
  Rpc& operator=(const Rpc&) = delete;

  void set_deadline(Deadline deadline) { deadline_ = std::move(deadline); }

 protected:
  ~Rpc() = default;
  // For the destructor of a subclass, whose members the call may still point at.
  void End();
  // Waits for the one operation that is pending. False if the call has ended.
  bool Wait();
  // Waits for the operation that fills `status_`, and throws that as an Error unless it is OK.
  void WaitForStatus();

  const std::string address_;
  grpc::ClientContext rpc_;
  grpc::CompletionQueue queue_;
  grpc::Status status_;
  bool started_ = false;

 private:
  Deadline deadline_;
  bool finished_ = false;
};

// A bidirectional stream. The call starts with the first Write. For one thread at a time.
template <class Request, class Response>
class Stream : public Rpc {
 public:
  // `prepare` is a stub's PrepareAsync method.
  template <class Prepare>
  Stream(const Channel& channel, Prepare prepare, Deadline deadline)
      : Rpc(channel, std::move(deadline)), call_(((*channel.stub).*prepare)(&rpc_, &queue_)) {}
  ~Stream() { End(); }

  // These return false once the stream has ended. Finish then says why.
  bool Write(const Request& message) {
    if (!std::exchange(started_, true)) {
      rpc_.set_initial_metadata_corked(true);  // It goes out with the first message.
      call_->StartCall(nullptr);
    }
    call_->Write(message, this);
    return Wait();
  }
  bool Close() {
    call_->WritesDone(this);
    return Wait();
  }
  bool Read(Response& message) {
    call_->Read(&message, this);
    return Wait();
  }

  // Passes over any messages that are left.
  void Finish() {
    for (Response rest; Read(rest);) {
    }
    call_->Finish(&status_, this);
    WaitForStatus();
  }

  // For a stream that ended before its reply: throws the server's error, or else kInternal.
  [[noreturn]] void FailIncomplete() {
    Finish();
    Fail(Code::kInternal, "lossd at {}: the reply is incomplete", address_);
  }

 private:
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> call_;
};

template <class Response>
class Unary : public Rpc {
 public:
  using Rpc::Rpc;
  ~Unary() { End(); }

  // `start` is a stub's Async method.
  template <class Start, class Request>
  Response Call(Stub& stub, Start start, const Request& request) {
    started_ = true;
    Response response;
    const auto call = (stub.*start)(&rpc_, request, &queue_);
    call->Finish(&response, &status_, this);
    WaitForStatus();
    return response;
  }
};

template <class Response, class Start, class Request>
Response CallUnary(const Channel& channel, Start start, const Request& request,
                   const Deadline& deadline) {
  return Unary<Response>(channel, deadline).Call(*channel.stub, start, request);
}

}  // namespace lossd
