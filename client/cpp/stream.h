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

// How long an operation may take, and who may cut it short.
struct Patience {
  std::chrono::system_clock::time_point deadline;
  Context context;

  Patience(Seconds limit, Context caller);
  // Whichever ends first.
  Patience AtMost(Seconds limit) const;
  bool over() const { return std::chrono::system_clock::now() > deadline; }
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
  Rpc(const Channel& channel, Patience patience);
  Rpc(const Rpc&) = delete;
  Rpc& operator=(const Rpc&) = delete;

  void set_patience(Patience patience) { patience_ = std::move(patience); }

 protected:
  ~Rpc() = default;
  // For the destructor of a subclass, whose members the call may still point at.
  void End();
  // For the one operation that is pending. False if the call has ended.
  bool Wait();
  // For the operation that fills `status_`. Throws it as an Error, unless it is OK.
  void WaitForStatus();

  const std::string address_;
  grpc::ClientContext rpc_;
  grpc::CompletionQueue queue_;
  grpc::Status status_;
  bool started_ = false;

 private:
  Patience patience_;
  bool finished_ = false;
};

template <class Request, class Response>
class Stream : public Rpc {
 public:
  // `prepare` is a stub's PrepareAsync method.
  template <class Prepare>
  Stream(const Channel& channel, Prepare prepare, Patience patience)
      : Rpc(channel, std::move(patience)), call_(((*channel.stub).*prepare)(&rpc_, &queue_)) {}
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

  // For a stream that ended before its reply.
  [[noreturn]] void Broken() {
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
Response Ask(const Channel& channel, Start start, const Request& request,
             const Patience& patience) {
  return Unary<Response>(channel, patience).Call(*channel.stub, start, request);
}

}  // namespace lossd
