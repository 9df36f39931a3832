// A step that a server computes.
#pragma once

#include "client/cpp/session.h"
#include "engine/losses/loss.h"

namespace lossd {

class RemoteStep : public Step {
 public:
  // Gives the accumulation for a Backward on this connection, or throws.
  using Order = std::function<v1::Accumulation(const std::shared_ptr<Connection>&)>;

  explicit RemoteStep(std::shared_ptr<Session> session);
  ~RemoteStep() override;

  // Once. Leaves `step` to the caller.
  Result Forward(const Request& request, const Context& context);

  std::vector<std::string> Needs() const override { return needs_; }
  Gradients Backward(const TensorMap& inputs, const TensorMap& upstream,
                     const Context& context) override {
    return Backward(inputs, upstream, context, nullptr);
  }
  Gradients Backward(const TensorMap& inputs, const TensorMap& upstream, const Context& context,
                     const Order& order);

  // The id of the head that Forward read as this input, or nothing.
  std::string HeadOf(const std::string& input) const;

 private:
  struct Prepared;
  class Ticket;

  static Prepared Prepare(const Request& request, Backend& backend);
  Prepared Repeat(const TensorMap& inputs, Backend& backend) const;
  Result Send(const std::shared_ptr<Connection>& connection, const Prepared& prepared,
              Backend& backend, const Patience& patience);
  void RequireSameHeads(const Connection& connection, const Request& request,
                        const Patience& patience) const;
  Gradients Fetch(const TensorMap& upstream, const std::optional<v1::Accumulation>& accumulation,
                  bool accept_entries, Backend& backend, const Patience& patience);
  // The hidden states, if the server may send entries in place of the weight's gradient.
  const Tensor* HiddenForEntries(const TensorMap& inputs, const Backend& backend) const;
  // Replaces any such entries by the gradient.
  void FormWeightGradient(const Tensor& hidden, Backend& backend, TensorMap& gradients) const;

  const std::shared_ptr<Session> session_;
  Request request_;  // with no inputs but the named heads
  std::vector<std::string> needs_;
  TensorMap layouts_;                              // the inputs as they came, without their memory
  std::optional<Model> sampled_;                   // the trained model, if Forward has sampled
  std::map<std::string, std::string> heads_;       // ids, by input
  std::map<std::string, int64_t> gradient_sizes_;  // in elements, as they are sent
  std::vector<int32_t> live_;
  std::unique_ptr<Ticket> ticket_;
};

}  // namespace lossd
