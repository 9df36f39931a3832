// One client of the soak. It uses the server in every way, does itself harm, and checks each reply.
#pragma once

#include <atomic>
#include <chrono>
#include <random>

#include "lossd/error.h"
#include "tests/soak/menu.h"

namespace lossd::soak {

// A line for soak.py, which counts them. One that starts with "problem" fails the soak.
void Say(const std::string& line);

// Used by one thread at a time.
class Trainer {
 public:
  Trainer(const Menu& menu, std::string address, ClientOptions options, Device device,
          uint64_t seed);

  // A `calm` round does no harm, so that it may lose no sum and no step.
  void Round(bool calm);
  // Drops its tenant's named heads, and disconnects.
  void Leave();
  // How long the round has taken so far; 0 between rounds. For any thread.
  double BusySeconds() const;

 private:
  bool Chance(double share) { return std::bernoulli_distribution(share)(random_); }
  void CutAConnection();
  void MissTheServer();
  void Explain(const Error& error);

  Request Plain(int version) const;
  // Runs Backward if there is one.
  void Check(const char* way, int version, const Request& request, const Result& result);
  void Judge(const char* way, int version, const TensorMap& outputs, const TensorMap& gradients);

  void ChooseAWay();
  // Any plan that suits the request.
  void ForceAPlan(Request& request);
  void Rewrite();
  void Overlap();
  void Sum(bool threaded);
  void Poison();
  void ShareAHead();
  void SwapAHead();

  const Menu& menu_;
  const std::string address_;
  const ClientOptions options_;
  Context context_;
  const std::unique_ptr<Backend> backend_;
  std::mt19937_64 random_;
  std::discrete_distribution<size_t> pick_;
  std::optional<Client> client_;
  const Dish* dish_ = nullptr;
  int version_ = 0;
  bool calm_ = false;
  bool misses_server_ = false;
  std::atomic<std::chrono::steady_clock::time_point> began_ = {};
};

}  // namespace lossd::soak
