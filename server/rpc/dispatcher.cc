#include "server/rpc/dispatcher.h"

#include <spdlog/spdlog.h>

#include "server/telemetry/logging.h"
#include "wire/reason.h"

namespace lossd {
namespace {

std::string_view Metadata(const grpc::ServerContext& rpc, const char* key) {
  const auto found = rpc.client_metadata().find(key);
  if (found == rpc.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// A stream holds its thread for as long as its client likes, even before its first message. Null
// for a unary call, whose message has come before it gets a thread.
Charge ChargeForStream(Admission& admission, Tenant tenant, const std::string& method) {
  static const auto* const service = v1::StatusRequest::descriptor()->file()->service(0);
  if (!service->FindMethodByName(method)->client_streaming()) return nullptr;
  return admission.Stream(tenant, /*lane=*/method == "Lane");
}

std::optional<Error> Caught(const std::function<void()>& body) {
  try {
    body();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return OutOfMemory("out of host memory");
  } catch (const std::exception& error) {
    return Error(Code::kInternal, error.what());
  }
}

}  // namespace

grpc::Status Dispatcher::Run(const char* method, grpc::ServerContext& rpc,
                             const std::function<void(ServerCall&)>& handler, Record when) {
  const auto start = std::chrono::steady_clock::now();
  CallRecord record{.method = method, .peer = rpc.peer()};
  record.request_id = Metadata(rpc, "x-request-id");
  if (record.request_id.empty()) record.request_id = std::to_string(++last_request_id_);
  bool counted = true;
  // A long-lived stream calls this early. It then has no effect when the handler returns.
  const auto end_record = [&] {
    if (!std::exchange(counted, false)) return;
    record.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (record.code || when == Record::kAlways) server_.telemetry.Record(record);
    --in_flight_;
  };
  ++in_flight_;
  const std::optional<Error> failure = Caught([&] {
    const Access::Grant grant =
        server_.access.Identify(Metadata(rpc, "authorization"), [&] { rpc.TryCancel(); });
    const Charge stream = ChargeForStream(server_.admission, grant.tenant, method);
    ServerCall call(server_, rpc, grant.tenant, record, end_record);
    handler(call);
  });
  server_.Reclaim();
  if (failure) {
    record.code = failure->code();
    // The text may quote any bytes that the client sent, and it goes to terminals and logs.
    record.error = Printable(failure->what());
    if (failure->reason() != Reason::kNone) {
      rpc.AddTrailingMetadata(wire::kReasonKey, wire::NameOfReason(failure->reason()));
    }
  }
  if (server_.leases.draining()) rpc.AddTrailingMetadata(wire::kDrainingKey, "1");
  end_record();
  if (record.code == Code::kDataLoss && server_.healthy.exchange(false)) on_fatal_();
  return failure ? grpc::Status(static_cast<grpc::StatusCode>(*record.code), record.error)
                 : grpc::Status::OK;
}

void Dispatcher::Drain(std::chrono::system_clock::time_point deadline) const {
  using std::chrono::system_clock;
  const auto wait_while = [](system_clock::time_point until, const std::function<bool()>& holds) {
    while (holds() && system_clock::now() < until) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  };
  const auto holders = [this] {
    return std::ranges::count_if(server_.leases.List(kEveryone), &Lease::HoldsWork);
  };
  // Calls are counted before and after, as a step passes from a call to its lease and back. On a
  // failed device, steps and sums cannot finish.
  const auto busy = [&] {
    return in_flight_ > 0 || (server_.healthy && holders() > 0) || in_flight_ > 0;
  };
  server_.leases.BeginDrain();
  if (!busy()) return;
  wait_while(deadline, busy);
  if (const auto left = holders(); left > 0 && server_.healthy) {
    spdlog::warn("--drain-seconds is up, and {} clients lose their open steps or sums", left);
  }
  // The last replies may still be in socket buffers or shared memory.
  wait_while(std::min(deadline, system_clock::now() + std::chrono::seconds(1)),
             [this] { return server_.healthy && !server_.leases.List(kEveryone).empty(); });
}

}  // namespace lossd
