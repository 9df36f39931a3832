// Collectives between CPU ranks. It is built as liblossd_gloo.so, which ../gloo.cc loads.

#include <gloo/allgather.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/reduce.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>

#include <map>

#include "server/shard/collectives.h"

namespace lossd::shard {
namespace {

// Every rank sets its keys in the same order before it reads the others', so a set is an exchange.
class Store : public gloo::rendezvous::Store {
 public:
  explicit Store(const Exchange& exchange) : exchange_(exchange) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    const std::vector<std::string> keys = exchange_(key);
    const std::vector<std::string> values = exchange_({data.begin(), data.end()});
    for (size_t i = 0; i < keys.size(); ++i) known_[keys[i]] = {values[i].begin(), values[i].end()};
  }
  std::vector<char> get(const std::string& key) override { return known_.at(key); }
  void wait(const std::vector<std::string>& /*keys*/) override {}

 private:
  const Exchange& exchange_;
  std::map<std::string, std::vector<char>> known_;
};

class Gloo : public Collectives {
 public:
  Gloo(const Options& options, const std::string& host, const Exchange& exchange) {
    auto device = gloo::transport::tcp::CreateDevice(host.c_str());
    const auto context = std::make_shared<gloo::rendezvous::Context>(options.rank, options.size);
    // Longer than the Watchdog's timeout, as only its error says which rank is at fault.
    context->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(
        SecondsFromNow(options.timeout_seconds + 1) - Clock::now()));
    Store store(exchange);
    context->connectFullMesh(store, device);
    context_ = context;
  }

  void Broadcast(void* data, int64_t bytes) override {
    gloo::BroadcastOptions options(context_);
    options.setOutput(static_cast<char*>(data), bytes);
    options.setRoot(0);
    gloo::broadcast(options);
  }

  void AllGather(void* own, void* all, int64_t bytes_each) override {
    gloo::AllgatherOptions options(context_);
    options.setInput(static_cast<char*>(own), bytes_each);
    options.setOutput(static_cast<char*>(all), bytes_each * context_->size);
    gloo::allgather(options);
  }

  void Sum(std::span<float> numbers) override {
    gloo::ReduceOptions options(context_);
    options.setOutput(numbers.data(), numbers.size());
    options.setRoot(0);
    options.setReduceFunction([](void* out, const void* a, const void* b, size_t count) {
      gloo::sum<float>(out, a, b, count);
    });
    gloo::reduce(options);
  }

  void Send(void* data, int64_t bytes, int to) override {
    const auto buffer = context_->createUnboundBuffer(data, bytes);
    buffer->send(to, 0);
    buffer->waitSend();
  }

  void Receive(void* data, int64_t bytes, int from) override {
    const auto buffer = context_->createUnboundBuffer(data, bytes);
    buffer->recv(from, 0);
    buffer->waitRecv();
  }

 private:
  std::shared_ptr<gloo::Context> context_;
};

Collectives* Open(const Options& options, const std::string& host, const Exchange& exchange) {
  return new Gloo(options, host, exchange);
}

}  // namespace
}  // namespace lossd::shard

extern "C" __attribute__((visibility("default")))
const lossd::shard::GlooPlugin lossd_gloo_plugin = {lossd::shard::Open};
