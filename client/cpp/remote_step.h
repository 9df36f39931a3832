// A step that a server computes.
#pragma once

#include "client/cpp/call_lock.h"
#include "client/cpp/session.h"
#include "engine/losses/loss.h"

namespace lossd {

// The client's side of one step. It keeps no tensor, only their ids and shapes. While the server
// holds the step, Backward sends just the upstream gradients. Otherwise (after a restart, a move to
// another replica, or an earlier Backward) it first repeats Forward from the inputs that it is
// given. The caller owns it through Result::step. Backward calls from several threads take turns.
class RemoteStep : public Step {
 public:
  // Gives the accumulation for a Backward on this connection, or throws.
  using AccumulationFor = std::function<v1::Accumulation(const std::shared_ptr<Connection>&)>;

  explicit RemoteStep(std::shared_ptr<Session> session);
  ~RemoteStep() override;

  // Call it once. The caller sets the result's `step`.
  Result Forward(const Request& request, const Context& context);

  std::vector<std::string> Needs() const override { return needs_; }
  Gradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                     const Context& context) override {
    return Backward(inputs, upstream, context, nullptr, nullptr);
  }
  // Runs on `home`, if given, wherever Forward ran: the connection that holds the sum.
  Gradients Backward(const TensorMap& inputs, const TensorMap& upstream, const Context& context,
                     const AccumulationFor& accumulation_for, std::shared_ptr<Connection> home);

  // The id of the head that Forward read as this input, or nothing.
  std::string HeadOf(const std::string& input) const;

 private:
  struct Prepared;
  class ServerStep;

  static Prepared Prepare(const Request& request, Backend& backend);
  Prepared Repeat(const TensorMap& inputs, Backend& backend) const;
  Result Send(const std::shared_ptr<Connection>& connection, const Prepared& prepared,
              Backend& backend, const Deadline& deadline);
  void RequireSameHeads(const Connection& connection, const Request& request,
                        const Deadline& deadline) const;
  Gradients Fetch(const TensorMap& upstream, const std::optional<v1::Accumulation>& accumulation,
                  bool accept_entries, Backend& backend, const Deadline& deadline);
  // The hidden states, if the server may send entries in place of the weight's gradient.
  const Tensor* HiddenForEntries(const TensorMap& inputs, const Backend& backend) const;
  // Replaces any such entries by the gradient.
  void FormWeightGradient(const Tensor& hidden, Backend& backend, TensorMap& gradients) const;

  const std::shared_ptr<Session> session_;
  CallLock calls_;
  Request request_;  // with no inputs but the named heads
  std::vector<std::string> needs_;
  TensorMap layouts_;                              // the inputs as they came, without their memory
  std::optional<Model> sampled_;                   // the trained model, if Forward has sampled
  std::map<std::string, std::string> heads_;       // ids, by input
  std::map<std::string, int64_t> gradient_sizes_;  // in elements, as they are sent
  std::vector<int32_t> live_;
  std::unique_ptr<ServerStep> server_step_;  // null if the server does not hold the step
};

}  // namespace lossd
