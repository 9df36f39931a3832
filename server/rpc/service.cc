// What all calls share, and those that only report.

#include "server/rpc/service.h"

#include "base/files.h"
#include "kernels/fused.h"
#include "lossd/engine.h"
#include "server/shard/leader.h"
#include "server/telemetry/logging.h"
#include "server/telemetry/runs.h"
#include "wire/reason.h"

namespace lossd {
namespace {

// Beyond the workspace. Holds about 300 tokens of a usual vocabulary.
constexpr int64_t kExpressBytes = 512 << 20;
constexpr size_t kMostRunNames = 1024;

int64_t MemoryOf(Device device) { return OpenBackend({device})->info().memory_bytes; }

// CPU ranks usually share their memory.
int64_t GroupMemory(const ServerOptions& options) {
  const bool apart = options.group != nullptr && !options.device.is_cpu();
  return MemoryOf(options.device) * (apart ? options.group->size() : 1);
}

int64_t WorkspaceFor(const ServerOptions& options) {
  const int64_t half = MemoryOf(options.device) / 2;
  return options.workspace_bytes.value_or(
      options.device.is_cpu() ? std::min(half, kDefaultWorkspace) : half);
}

std::vector<std::string> TokensOf(const ServerOptions& options) {
  if (options.token_file.empty()) return {};
  const std::string text = ReadFile("--token-file", options.token_file);
  try {
    return ParseTokens(text);
  } catch (const Error& error) {
    Refuse("--token-file: {}: {}", options.token_file, error.what());
  }
}

std::string_view Metadata(const grpc::ServerContext& rpc, const char* key) {
  const auto found = rpc.client_metadata().find(key);
  if (found == rpc.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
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

Service::Service(const ServerOptions& options, std::string socket_folder,
                 std::function<void()> on_fatal)
    : device_(options.device),
      allocator_(options.allocator),
      group_(options.group),
      socket_folder_(std::move(socket_folder)),
      on_fatal_(std::move(on_fatal)),
      access_(TokensOf(options)),
      admission_(options.limits, GroupMemory(options)),
      named_(options.limits.heads),
      cache_(options.cache_bytes.value_or(GroupMemory(options) / 4)),
      worker_(device_, WorkspaceFor(options), options.allocator),
      express_(device_, std::min(WorkspaceFor(options), kExpressBytes), options.allocator),
      telemetry_(options.telemetry, [this] { return Describe(kEveryone); }) {
  runs_ = &telemetry_;
  LoadHeads(options.heads);
}

grpc::Status Service::Handle(const char* method, Rpc& rpc,
                             const std::function<void(ServerCall&)>& body, bool quiet) {
  const auto start = std::chrono::steady_clock::now();
  CallRecord record{.method = method, .peer = rpc.peer()};
  record.request_id = Metadata(rpc, "x-request-id");
  if (record.request_id.empty()) record.request_id = std::to_string(++requests_);
  bool open = true;
  const auto close = [&] {
    if (!std::exchange(open, false)) return;
    record.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (record.code || !quiet) telemetry_.Record(record);
    --in_flight_;
  };
  ++in_flight_;
  const std::optional<Error> failure = Caught([&] {
    ServerCall call(rpc, access_.Identify(Metadata(rpc, "authorization")), device_, allocator_,
                    record);
    call.on_linger = close;
    call.group = group_;
    body(call);
  });
  cache_.MakeRoom(0);
  worker_.NoteFreed();
  if (failure) {
    record.code = failure->code();
    // gRPC replaces the status of a reply whose metadata passes 8 KiB.
    record.error = Printable(failure->what());
    if (failure->reason() != Reason::kNone) {
      rpc.AddTrailingMetadata(wire::kReasonKey, wire::NameOfReason(failure->reason()));
    }
  }
  close();
  if (record.code == Code::kDataLoss && healthy_.exchange(false)) on_fatal_();
  return failure ? grpc::Status(static_cast<grpc::StatusCode>(*record.code), record.error)
                 : grpc::Status::OK;
}

void Service::Observe(Tenant tenant, const std::string& run, const v1::Training& training) {
  telemetry_.Observe(run, training);
  const std::lock_guard lock(mutex_);
  std::set<std::string>& runs = activity_[tenant].runs;
  if (runs.size() >= kMostRunNames) runs.clear();
  runs.insert(RunLabel(run));
}

grpc::Status Service::ReportTraining(Rpc* rpc, const v1::ReportTrainingRequest* request,
                                     v1::ReportTrainingResponse* /*response*/) {
  return Handle("ReportTraining", *rpc, [&](ServerCall& call) {
    RefuseMalformed(*request, /*allow_nan=*/true);
    call.record.run = request->run();
    Observe(call.tenant, request->run(), request->training());
  });
}

grpc::Status Service::GetStatus(Rpc* rpc, const v1::StatusRequest* /*request*/,
                                v1::StatusResponse* response) {
  return Handle("GetStatus", *rpc, [&](ServerCall& call) {
    *response = Describe(access_.open() ? kEveryone : call.tenant);
  });
}

v1::StatusResponse Service::Describe(Tenant tenant) {
  const std::unique_ptr<Backend> backend = OpenBackend({device_});
  v1::StatusResponse status;
  status.set_version(LOSSD_VERSION);
  status.set_uptime_seconds(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count());
  status.set_device(device_.name());
  status.set_device_model(backend->info().model);
  if (backend->fused() != nullptr) status.add_kernels(backend->fused()->name());
  status.add_kernels(backend->name());
  v1::StatusResponse::Rank& rank = *status.add_ranks();
  rank.set_device(device_.name());
  rank.set_healthy(healthy_);
  if (group_ != nullptr) group_->Describe(status);
  if (tenant != kEveryone) status.clear_collectives();
  status.set_workspace_bytes(worker_.engine().workspace_bytes());
  status.set_memory_total_bytes(backend->info().memory_bytes);
  if (tenant == kEveryone) {
    if (healthy_) status.set_memory_used_bytes(backend->UsedBytes());
    status.set_kept_bytes(worker_.engine().kept_bytes() + express_.engine().kept_bytes());
    status.set_queued(worker_.queued() + express_.queued());
  }

  for (const auto& lease : leases_.List(tenant)) {
    status.set_leases(status.leases() + 1);
    status.set_steps(status.steps() + lease->steps.size());
    status.set_accumulators(status.accumulators() + lease->sums.size());
    for (const auto& region : lease->regions.List()) {
      status.set_shared_bytes(status.shared_bytes() + region->bytes);
    }
  }
  for (const HeadPtr& head : named_.List(tenant)) Fill(*head, *status.add_heads());
  for (const HeadPtr& head : cache_.List(tenant)) Fill(*head, *status.add_heads());
  const HeadCache::Counts cache = cache_.CountsOf(tenant);
  status.set_cache_bytes(cache.bytes);
  status.set_cache_hits(cache.hits);
  status.set_cache_misses(cache.misses);
  status.set_cache_evictions(cache.evictions);

  Telemetry* telemetry = runs_;
  const auto runs = telemetry != nullptr ? telemetry->Runs() : std::vector<v1::RunSummary>();
  const std::lock_guard lock(mutex_);
  for (const auto& [owner, activity] : activity_) {
    if (tenant != kEveryone && tenant != owner) continue;
    status.set_forwards(status.forwards() + activity.forwards);
    status.set_tokens(status.tokens() + activity.tokens);
  }
  for (const v1::RunSummary& run : runs) {
    if (tenant == kEveryone || activity_[tenant].runs.contains(run.name()))
      *status.add_runs() = run;
  }
  return status;
}

void Service::Drain(std::chrono::system_clock::time_point deadline) const {
  while (in_flight_ > 0 && std::chrono::system_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace lossd
