// A blocking gRPC stream that can be interrupted.
#pragma once

#include <grpcpp/grpcpp.h>

#include <chrono>

#include "kernels/fail.h"
#include "server/engine/executor.h"

namespace lossd {

using Seconds = std::chrono::duration<double>;

// How long an operation may take, and who may cut it short.
struct Patience {
  std::chrono::system_clock::time_point deadline;
  Context context;

  Patience(Seconds limit, Context caller)
      : deadline(
            std::chrono::system_clock::now() +
            std::chrono::duration_cast<std::chrono::microseconds>(std::min(limit, Seconds(1e9)))),
        context(std::move(caller)) {}
};

// Throws the status as an Error that names the server, unless the caller is at fault.
[[noreturn]] inline void Throw(const grpc::Status& status, const std::string& address) {
  const auto code = static_cast<Code>(status.error_code());
  if (code == Code::kInvalidArgument) throw Error(code, status.error_message());
  Fail(code, "{} {}: {}", code == Code::kUnavailable ? "cannot reach lossd at" : "lossd at",
       address, status.error_message());
}

// gRPC's own blocking calls cannot poll, so this drives a private completion queue from the
// calling thread. Destroying an unfinished stream cancels it.
template <class Request, class Response>
class Stream {
 public:
  // `prepare` is a stub's PrepareAsync method.
  template <class Stub, class Prepare>
  Stream(Stub& stub, Prepare prepare, std::string address, Patience patience)
      : address_(std::move(address)),
        patience_(std::move(patience)),
        call_((stub.*prepare)(&rpc_, &queue_)) {}

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  ~Stream() {
    if (started_ && !finished_) rpc_.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  void set_patience(Patience patience) { patience_ = std::move(patience); }

  // These return false once the stream has ended. Finish then says why.
  bool Write(const Request& message) {
    if (!std::exchange(started_, true)) {
      call_->StartCall(this);
      if (!Wait()) return false;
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

  void Finish() {
    call_->Finish(&status_, this);
    Wait();
    finished_ = true;
    if (!status_.ok()) Throw(status_, address_);
  }

  // For a stream that ended before its reply.
  [[noreturn]] void Broken() {
    for (Response rest; Read(rest);) {
    }
    Finish();
    Fail(Code::kInternal, "lossd at {}: the reply is incomplete", address_);
  }

 private:
  bool Wait() {
    using std::chrono::system_clock;
    void* tag = nullptr;
    bool ok = false;
    try {
      do {
        patience_.context.CheckInterrupt();
        if (system_clock::now() > patience_.deadline) {
          Fail(Code::kDeadlineExceeded, "lossd at {} did not answer in time", address_);
        }
      } while (queue_.AsyncNext(&tag, &ok, system_clock::now() + std::chrono::milliseconds(20)) !=
               grpc::CompletionQueue::GOT_EVENT);
    } catch (...) {
      // The pending operation points at the caller's message, so it must end before that does.
      rpc_.TryCancel();
      queue_.Next(&tag, &ok);
      throw;
    }
    return ok;
  }

  std::string address_;
  Patience patience_;
  grpc::ClientContext rpc_;
  grpc::CompletionQueue queue_;
  grpc::Status status_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> call_;
  bool started_ = false;
  bool finished_ = false;
};

}  // namespace lossd
