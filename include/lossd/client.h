// Computes losses on a lossd server. This header brings in the rest of the C++ interface too.
#pragma once

#include <future>

#include "lossd/calls.h"
#include "lossd/engine.h"
#include "lossd/error.h"
#include "lossd/executor.h"
#include "lossd/gradient_sum.h"
#include "lossd/options.h"
#include "lossd/sequence_group.h"
#include "lossd/v1/service.pb.h"

namespace lossd {

class Session;

// The tensors are on the context's device.
struct HeadParts {
  Tensor weight;
  std::optional<Tensor> bias = {};
  double logit_scale = 1;
  std::optional<double> softcap = {};
};

// Stands for a named head wherever a weight goes, and brings its bias, scale and softcap. Each
// Forward reads the name's latest version, and has a warning in its Result if that is not what the
// client last put, found or read. Change `dtype` to have the server convert the weight.
struct RemoteHead : Tensor {
  explicit RemoteHead(v1::Head found);

  // A handle to the content that `info` describes, which it names in `head->id`. Once the name has
  // other content, Forward throws kFailedPrecondition.
  RemoteHead Pinned() const;
  // Whether these are the weight and the bias that `info` describes, in type and in every byte.
  // They are hashed on the context's device, and nothing is sent.
  bool Holds(const Tensor& weight, const std::optional<Tensor>& bias,
             const Context& context = {}) const;

  v1::Head info;                    // as when the handle was made
  std::vector<std::string> missed;  // from PutHead: the replicas that could not be reached
};

// Weights are hashed on every call and sent only if the server lacks them. If the server has
// restarted, a call connects again and resends what was lost, even between Forward and Backward.
// With several addresses it stays with one replica until that fails or shuts down, and then moves
// to another, where it refuses a named head that differs from the one it last used. Thread-safe.
// Steps keep the connection open for as long as they live. Destroying a client, a step or a sum
// never waits for the network.
class Client : public Executor {
 public:
  // `address` is HOST:PORT or unix:PATH, or several with commas between them. Connects and probes
  // the transports for the context's device, or throws.
  explicit Client(const std::string& address, const ClientOptions& options = {},
                  const Context& context = {});

  Result Forward(const Request& request, const Context& context) override;
  // Returns at once. Borrowed tensors must stay as they are until the result is ready, and the
  // context is used from another thread. So the future's destructor waits for the call, as that of
  // any std::async does: end the call through `context.interrupted` first.
  std::future<Result> ForwardAsync(Request request, Context context);

  // A new version replaces the old one once it is complete. PutHead and DropHead go to every
  // replica that can be reached.
  RemoteHead PutHead(const std::string& name, const HeadParts& parts, const Context& context = {});
  // These two throw kNotFound.
  RemoteHead FindHead(const std::string& name, const Context& context = {});
  void DropHead(const std::string& name, const Context& context = {});
  std::vector<RemoteHead> ListHeads(const Context& context = {});
  // The id of the content that this client last put, found or read under the name, or "".
  std::string LastSeenId(const std::string& name) const;

  // Feeds the training metrics of this client's run. One short try, as a lost point is no harm.
  void Report(const v1::Training& training, const Context& context = {});
  v1::StatusResponse Status(const Context& context = {});

  // The address of the server in use, or of the next to be tried.
  std::string replica() const;
  // The one that tensors on the context's device take. Never kAuto.
  Transport transport(const Context& context = {});
  Traffic traffic() const;

  // Of one server. Needs no client, and takes no lease.
  static v1::StatusResponse StatusOf(const std::string& address, const ClientOptions& options = {});

 private:
  friend class SequenceGroup;  // reports a step only if the options allow

  explicit Client(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  // Runs `work` with a short-lived client of each replica but `own`. Returns those that are away.
  std::vector<std::string> OnOtherReplicas(const std::string& own, const Context& context,
                                           const std::function<void(Client&)>& work);

  std::shared_ptr<Session> session_;
};

}  // namespace lossd
