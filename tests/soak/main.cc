// The processes of the soak. soak.py gives them orders, one a line, and they end with its pipe.
//
//   lossd_soak SEED serve FLAGS...   `lossd serve`, except that some allocations fail
//   lossd_soak SEED clients ...      some trainers, a thread each

#include <dlfcn.h>
#include <fmt/format.h>
#include <malloc.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/fail.h"
#include "base/mutex.h"
#include "server/cli/commands.h"
#include "server/rpc/server.h"
#include "tests/soak/trainer.h"

namespace lossd::soak {
namespace {

constexpr double kCallSeconds = 60;

// Fails in bursts, as the engine gets over a single failure by trying again with less.
class FailingAllocator : public Allocator {
 public:
  explicit FailingAllocator(uint64_t seed) : random_(seed) {}

  Buffer Allocate(int64_t /*bytes*/) override {
    if (broken) throw Error(Code::kDataLoss, "injected failure of the device");
    const MutexLock lock(mutex_);
    if (burst_ == 0) {
      if (random_() % (3000 * ranks) != 0) return nullptr;
      burst_ = 1 + random_() % 6;
      Say("fault allocation");
    }
    --burst_;
    throw OutOfMemory("injected shortage of memory");
  }

  std::atomic<bool> broken = false;
  // Every rank allocates for every call, and any of them fails it, so they share the rate.
  uint64_t ranks = 1;

 private:
  Mutex mutex_;
  std::mt19937_64 random_ ABSL_GUARDED_BY(mutex_);
  uint64_t burst_ ABSL_GUARDED_BY(mutex_) = 0;
};

// What this process's memory pool has taken from the GPU. The card's total includes other programs.
// Through the driver, so that this program builds without CUDA.
uint64_t PoolBytes(Device device) {
  if (device.is_cpu()) return 0;
  const std::unique_ptr<Backend> backend = OpenBackend({device});
  const auto ask = [](const char* function, auto... arguments) {
    void* found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), function);
    if (reinterpret_cast<int (*)(decltype(arguments)...)>(found)(arguments...) == 0) return;
    Fail(Code::kInternal, "{} failed", function);
  };
  constexpr int kMempoolHandle = 17;      // a CUpointer_attribute
  constexpr int kReservedMemCurrent = 5;  // a CUmemPool_attribute
  static void* pool = nullptr;
  if (pool == nullptr) {
    const Buffer sample = backend->Allocate(1);
    backend->Synchronize();
    ask("cuPointerGetAttribute", &pool, kMempoolHandle, sample->data());
  }
  uint64_t bytes = 0;
  ask("cuMemPoolGetAttribute", pool, kReservedMemCurrent, &bytes);
  return bytes;
}

// An order is "break", or a device's name, which is answered with its pool's size.
void AnswerBesideTheServer(FailingAllocator* allocator) {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // They are the server's.
  for (std::string order; std::getline(std::cin, order);) {
    try {
      if (order == "break") allocator->broken = true;
      Say(fmt::format("done {}", allocator->broken ? 0 : PoolBytes(ParseDevice(order))));
    } catch (const Error& error) {
      Say(fmt::format("problem {}\ndone 0", error.what()));
    }
  }
  kill(getpid(), SIGTERM);
}

struct Crew {
  std::string address;
  std::string device;
  std::vector<std::string> members;  // TOKEN:TRANSPORT
};

// The orders are "run", "calm" (run, and do no harm), "pause" and "leave".
[[noreturn]] void RunClients(const Crew& crew, uint64_t seed) {
  mallopt(M_ARENA_MAX, 1);  // The only one that gives all its free memory back.
  const Device device = ParseDevice(crew.device);
  const Menu menu(device, 0);  // All clients have the same weights, as data-parallel ranks do.
  std::deque<Trainer> trainers;
  for (const std::string& member : crew.members) {
    const size_t colon = member.find(':');
    const ClientOptions options{.call_seconds = kCallSeconds,
                                .transport = ParseTransport("member", member.substr(colon + 1)),
                                .token = member.substr(0, colon),
                                .run = "soak"};
    trainers.emplace_back(menu, crew.address, options, device, 64 * seed + trainers.size());
  }
  std::thread([&] {
    const auto hangs = [](const Trainer& each) { return each.BusySeconds() > 2 * kCallSeconds; };
    while (std::ranges::none_of(trainers, hangs)) sleep(1);
    Say("problem a call hangs, long after its deadline");
  }).detach();

  std::vector<std::jthread> running;
  for (std::string order; std::getline(std::cin, order); Say("done 0")) {
    for (std::jthread& thread : running) thread.request_stop();
    running.clear();
    for (Trainer& trainer : trainers) {
      if (order == "leave") trainer.Leave();
      if (order != "run" && order != "calm") continue;
      running.emplace_back([&trainer, calm = order == "calm"](const std::stop_token& stop) {
        while (!stop.stop_requested()) trainer.Round(calm);
      });
    }
    if (order == "leave") OpenBackend({})->Trim();
  }
  _exit(0);
}

}  // namespace
}  // namespace lossd::soak

int main(int argc, char** argv) {
  using namespace lossd::soak;  // NOLINT(google-build-using-namespace)
  // Through stdio, the wait for an order would hold a lock that exit takes from glibc 2.38 on.
  std::ios::sync_with_stdio(false);
  try {
    const uint64_t seed = argc > 1 ? std::strtoull(argv[1], nullptr, 10) : 0;
    FailingAllocator allocator(seed);
    CLI::App app("Run by soak.py.", "lossd_soak");
    app.add_option("seed")->required();
    app.require_subcommand(1);
    int status = 0;
    lossd::AddServe(app, status, &allocator);
    app.get_subcommand("serve")->add_option("--failing-ranks", allocator.ranks);
    app.get_subcommand("serve")->preparse_callback(
        [&](size_t /*arguments*/) { std::thread(AnswerBesideTheServer, &allocator).detach(); });
    Crew crew;
    CLI::App* clients = app.add_subcommand("clients");
    clients->add_option("address", crew.address)->required();
    clients->add_option("device", crew.device)->required();
    clients->add_option("members", crew.members)->required();
    clients->final_callback([&] { RunClients(crew, seed); });
    CLI11_PARSE(app, argc, argv);
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lossd_soak: %s\n", error.what());
    return 1;
  }
}
