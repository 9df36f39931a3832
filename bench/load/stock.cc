#include "bench/load/stock.h"

#include <fmt/format.h>

#include <random>

#include "kernels/arrays.h"
#include "lossd/error.h"

namespace lossd::load {
namespace {

constexpr int kRaggedBatches = 4;
// Of the models behind the matrices of a loss without a head.
constexpr int64_t kMatrixHidden = 16;

}  // namespace

Stock::Stock(const Settings& settings)
    : settings_(settings),
      context_{{settings.device, CreateStream(settings.device)}},
      backend_(OpenBackend(context_.placement)),
      // Other copies of this program may be loading the same server.
      prefix_(fmt::format("lossd-load-{:08x}", std::random_device()())) {
  if (!settings.named_heads) return;
  ClientOptions options = settings.client;
  options.transport = settings.points[0].mix[0].transport;
  client_.emplace(settings.address, options, context_);
}

Stock::~Stock() {
  for (const auto& [key, head] : heads_) {
    try {
      if (!head.name.empty()) client_->DropHead(head.name, context_);
    } catch (const Error& error) {
      fmt::print(stderr, "lossd-load: could not drop the head {}: {}\n", head.name, error.what());
    }
  }
}

StockHead& Stock::HeadOf(const Workload& workload, bool other) {
  const bool has_head = FindLoss(workload.loss).has_head();
  const std::string key =
      fmt::format("{}-{}-{}x{}", other ? "frozen" : "policy", NameOf(workload.dtype),
                  workload.vocab, has_head ? workload.hidden : 0);
  StockHead& head = heads_[key];
  if (!head.models.empty()) return head;
  const int versions = has_head && !other && settings_.swap_seconds > 0 ? 2 : 1;
  for (int version = 0; version < versions; ++version) {
    head.models.emplace_back(2 * settings_.seed + (other ? 1 : 0), version,
                             has_head ? workload.hidden : kMatrixHidden, workload.vocab,
                             workload.dtype);
    if (has_head) head.weights.push_back(OnDevice(*backend_, head.models.back().Weight()));
  }
  if (has_head && client_) {
    client_->PutHead(prefix_ + "-" + key, {head.weight()}, context_);
    head.name = prefix_ + "-" + key;
  }
  return head;
}

const StockItem& Stock::Get(const Workload& workload) {
  StockItem& item = items_[fmt::format("{} {} {} {} {}", workload.loss, workload.tokens,
                                       workload.hidden, workload.vocab, NameOf(workload.dtype))];
  if (!item.batches.empty()) return item;
  const LossCase& loss = FindLoss(workload.loss);
  item.head = &HeadOf(workload, false);
  if (loss.has_other) item.other = &HeadOf(workload, true);
  for (const Model& model : item.head->models) {
    item.tables.emplace_back(loss, model, loss.has_other ? item.other->models.data() : nullptr,
                             workload.dtype);
  }
  for (int i = 0; i < (settings_.ragged > 0 ? kRaggedBatches : 1); ++i) {
    item.batches.emplace_back(workload, settings_, item.tables, settings_.seed * kRaggedBatches + i,
                              *backend_);
  }
  backend_->Synchronize();  // The clients read these on streams of their own.
  return item;
}

void Stock::SwapHeads() {
  for (auto& [key, head] : heads_) {
    if (head.weights.size() < 2) continue;
    const Tensor& next = head.weights[(head.swaps + 1) % head.weights.size()];
    if (client_) client_->PutHead(head.name, {next}, context_);
    ++head.swaps;
  }
}

}  // namespace lossd::load
