// The heads and batches of all workloads, made before the clock starts.
#pragma once

#include <atomic>

#include "bench/load/batch.h"

namespace lossd::load {

// A weight in each of its versions.
struct StockHead {
  std::string name;  // on the server, if heads are named
  std::vector<Model> models;
  std::vector<Tensor> weights;  // on the clients' device; none for a loss without a head
  std::atomic<int64_t> swaps = 0;

  const Tensor& weight() const { return weights[swaps % weights.size()]; }
};

struct StockItem {
  StockHead* head = nullptr;
  StockHead* other = nullptr;  // null if the loss has no second model
  std::vector<RowTable> tables;
  std::vector<Batch> batches;
};

// Get and SwapHeads must not run at once. Items may be read by any thread at any time.
class Stock {
 public:
  explicit Stock(const Settings& settings);
  // Drops the named heads.
  ~Stock();

  const StockItem& Get(const Workload& workload);
  // Moves every trained head to its other version, as an optimiser step would.
  void SwapHeads();

 private:
  StockHead& HeadOf(const Workload& workload, bool other);

  const Settings& settings_;
  const Context context_;
  const std::unique_ptr<Backend> backend_;
  const std::string prefix_;
  std::optional<Client> client_;  // puts the named heads
  std::map<std::string, StockHead> heads_;
  std::map<std::string, StockItem> items_;
};

}  // namespace lossd::load
