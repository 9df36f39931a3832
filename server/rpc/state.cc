#include "server/rpc/state.h"

#include <spdlog/spdlog.h>

#include "base/fail.h"
#include "base/files.h"
#include "base/size.h"
#include "kernels/fused.h"
#include "lossd/engine.h"
#include "server/shard/leader.h"
#include "server/store/checkpoint/load.h"
#include "server/telemetry/logging.h"

namespace lossd {
namespace {

// The express worker's workspace, which comes on top of --workspace. It holds the logits of about
// 300 tokens of a usual vocabulary.
constexpr int64_t kExpressBytes = 512 << 20;

int64_t MemoryOf(Device device, const Capacity& capacity) {
  return device.is_cpu() ? capacity.host_bytes : OpenBackend({device})->info().memory_bytes;
}

// GPU ranks each bring their own memory, while CPU ranks usually share one host's.
int64_t GroupMemory(const ServerOptions& options, const Capacity& capacity) {
  const bool apart = options.group != nullptr && !options.device.is_cpu();
  return MemoryOf(options.device, capacity) * (apart ? options.group->size() : 1);
}

int64_t WorkspaceFor(const ServerOptions& options, const Capacity& capacity) {
  const int64_t half = MemoryOf(options.device, capacity) / 2;
  return options.workspace_bytes.value_or(
      options.device.is_cpu() ? std::min(half, kDefaultWorkspace) : half);
}

std::vector<Token> TokensOf(const ServerOptions& options) {
  if (options.token_file.empty()) return {};
  return ParseTokenFile(options.token_file, ReadFile("--token-file", options.token_file));
}

}  // namespace

void FillHead(const Head& head, v1::Head& message) {
  message.set_id(head.id);
  message.set_version(head.version);
  message.set_dtype(static_cast<v1::DType>(head.weight.dtype));
  message.mutable_shape()->Assign(head.weight.shape.begin(), head.weight.shape.end());
  const NamedHead* named = head.weight.head.get();
  if (named == nullptr) return;
  message.set_name(named->name);
  message.set_has_bias(named->bias.has_value());
  message.set_logit_scale(named->logit_scale);
  if (named->softcap != 0) message.set_softcap(named->softcap);
  if (!head.source.empty()) message.set_source(head.source);
}

ServerState::ServerState(const ServerOptions& options, std::string folder)
    : device(options.device),
      allocator(options.allocator),
      group(options.group),
      socket_folder(std::move(folder)),
      capacity(MeasureCapacity()),
      access(TokensOf(options)),
      admission(options.limits, GroupMemory(options, capacity), capacity),
      named_heads(options.limits.heads),
      cache(options.cache_bytes.value_or(GroupMemory(options, capacity) / 4)),
      worker(device, WorkspaceFor(options, capacity), options.allocator),
      express(device, std::min(WorkspaceFor(options, capacity), kExpressBytes), options.allocator),
      telemetry(options.telemetry, [this] { return Describe(kEveryone); }) {
  telemetry_ready_ = true;
  LoadHeads(options.heads);
}

void ServerState::LoadHeads(const std::vector<std::string>& specs) {
  using Clock = std::chrono::steady_clock;
  const wire::Copier copier(device);
  std::set<std::string> names;
  for (const std::string& spec : specs) {
    const std::string name = spec.substr(0, spec.find('='));
    if (!names.insert(name).second) Refuse("--head: got the name '{}' twice, want it once", name);
    auto shown = Clock::time_point();
    const auto progress = [&](const std::string& tensor, int64_t done, int64_t bytes) {
      if (done == bytes || Clock::now() - shown < std::chrono::seconds(1)) return;
      shown = Clock::now();
      spdlog::info("head {}: reading {}, {}% of {}", name, Printable(tensor), 100 * done / bytes,
                   FormatSize(bytes));
    };
    checkpoint::Loaded loaded = checkpoint::Load(spec, copier.backend(), progress, HeadPlacer());
    for (const std::string& warning : loaded.warnings) {
      spdlog::warn("head {}: {}", name, Printable(warning));
    }
    admission.CheckHead(name, loaded.weight);
    Head head = MakeNamedHead(loaded.weight, loaded.head, copier.backend());
    head.source = Printable(loaded.source);
    spdlog::info("head {}: loaded {}, {} {}, {} bias, logit scale {}, softcap {}", name,
                 head.source, NameOf(head.weight.dtype), lossd::Describe(head.weight.shape),
                 loaded.head.bias ? "with" : "no", loaded.head.logit_scale,
                 loaded.head.softcap == 0 ? "none" : fmt::to_string(loaded.head.softcap));
    named_heads.Put(kEveryone, std::move(head));
  }
}

PlaceHead ServerState::HeadPlacer() const {
  if (group == nullptr) return nullptr;
  return std::bind_front(&shard::Leader::Place, group);
}

void ServerState::Reclaim() {
  cache.MakeRoom(0);
  worker.NoteFreed();
}

bool ServerState::ReplaceTokens(const std::vector<Token>& tokens) {
  const Access::Change change = access.Replace(tokens);
  for (const Tenant tenant : change.gone) named_heads.DropAll(tenant);
  Reclaim();
  return change.any;
}

void ServerState::Observe(const std::string& run, const v1::Training& training,
                          const Origin& origin) {
  telemetry.Observe(run, training, origin);
  activity.AddRun(origin.tenant, run);
}

v1::StatusResponse ServerState::Describe(Tenant tenant) {
  const std::unique_ptr<Backend> backend = OpenBackend({device});
  v1::StatusResponse status;
  status.set_version(LOSSD_VERSION);
  status.set_uptime_seconds(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count());
  status.set_device(device.name());
  status.set_device_model(backend->info().model);
  if (backend->fused() != nullptr) status.add_kernels(backend->fused()->name());
  status.add_kernels(backend->name());
  v1::StatusResponse::Rank& rank = *status.add_ranks();
  rank.set_device(device.name());
  rank.set_healthy(healthy);
  if (group != nullptr) group->Describe(status);
  if (tenant != kEveryone) status.clear_collectives();
  status.set_workspace_bytes(worker.engine().workspace_bytes());
  status.set_memory_total_bytes(MemoryOf(device, capacity));
  if (tenant == kEveryone) {
    if (healthy) status.set_memory_used_bytes(backend->UsedBytes());
    status.set_kept_bytes(worker.engine().kept_bytes() + express.engine().kept_bytes());
    status.set_queued(worker.queued() + express.queued());
  }

  for (const auto& lease : leases.List(tenant)) {
    status.set_leases(status.leases() + 1);
    status.set_steps(status.steps() + lease->steps.size());
    status.set_accumulators(status.accumulators() + lease->sums.size());
    for (const auto& region : lease->regions.List()) {
      status.set_shared_bytes(status.shared_bytes() + region->bytes);
    }
  }
  for (const HeadPtr& head : named_heads.List(tenant)) FillHead(*head, *status.add_heads());
  for (const HeadPtr& head : cache.List(tenant)) FillHead(*head, *status.add_heads());
  const HeadCache::Counts counts = cache.CountsOf(tenant);
  status.set_cache_bytes(counts.bytes);
  status.set_cache_hits(counts.hits);
  status.set_cache_misses(counts.misses);
  status.set_cache_evictions(counts.evictions);

  const auto only = tenant == kEveryone ? std::nullopt : std::optional(tenant);
  activity.Describe(tenant, telemetry_ready_ ? telemetry.Runs(only) : std::vector<v1::RunSummary>(),
                    status);
  return status;
}

}  // namespace lossd
