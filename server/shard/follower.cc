#include "server/shard/follower.h"

#include <spdlog/spdlog.h>

#include "kernels/arrays.h"
#include "lossd/error.h"
#include "server/shard/slices.h"
#include "server/shard/steps.h"
#include "wire/tensors.h"

namespace lossd::shard {
namespace {

using control::Command;

// Executes the leader's commands in order, on one thread. It holds this rank's slices and open
// steps, by the ids that the leader gave them, until a command releases them.
class Follower {
 public:
  explicit Follower(const Options& options)
      : group_(options, Join(options)),
        context_{{{options.device, CreateStream(options.device), options.allocator}}},
        backend_(OpenBackend(context_.placement)) {
    spdlog::info("rank {} of {} has joined, on {}", options.rank, options.size,
                 options.device.name());
  }

  void Run() {
    for (bool dirty = false;;) {
      try {
        Command command;
        if (group_.control.ReceiveCommand(command, SecondsFromNow(kIdleSecondsBeforeTrim))) {
          dirty = true;
          Execute(command);
        } else if (std::exchange(dirty, false)) {
          backend_->Trim();
        }
      } catch (const Error& error) {
        if (group_.control.watchdog().shutting_down()) return;
        // Any other error has reached the leader through a vote, and fails only that call.
        if (group_.control.watchdog().failure() || error.code() == Code::kDataLoss) throw;
      }
    }
  }

 private:
  void Execute(const Command& command) {
    for (const uint64_t id : command.release()) {
      matrices_.erase(id);
      steps_.erase(id);
    }
    if (command.has_store() || command.has_load()) {
      const Command::Part& part = command.has_store() ? command.store() : command.load();
      const Tensor& matrix = matrices_.at(part.matrix());
      const auto bytes = BytesOf(matrix).subspan(part.offset(), part.bytes());
      if (command.has_store()) {
        group_.communicator.Receive(*backend_, matrix.owner, bytes, 0);
      } else {
        group_.communicator.Send(*backend_, matrix.owner, bytes, 0);
      }
      group_.communicator.Join(*backend_);
    } else if (command.action_case() != Command::ACTION_NOT_SET) {
      group_.votes.Together([&] { ExecuteOnAll(command); });
    }
  }

  void ExecuteOnAll(const Command& command) {
    if (command.has_allocate()) {
      matrices_[command.id()] =
          AllocateSlice(group_, *backend_, wire::LayoutOf("head", command.allocate()));
    } else if (command.has_hash()) {
      ShardedHash(group_, *backend_, matrices_.at(command.hash()));
    } else if (command.has_plus()) {
      const Command::Sum& sum = command.plus();
      matrices_[command.id()] = SumOf(*backend_, matrices_.at(sum.first()),
                                      sum.second() != 0 ? &matrices_.at(sum.second()) : nullptr,
                                      static_cast<DType>(sum.dtype()));
    } else if (command.has_add()) {
      AddTo(*backend_, matrices_.at(command.add().first()), matrices_.at(command.add().second()));
    } else if (command.has_forward()) {
      Forward(command.id(), command.forward());
    } else {
      EngineContext context = context_;
      context.accept_entries = command.backward().accept_entries();
      const EngineGradients gradients =
          steps_.at(command.backward().step())
              ->Backward({}, TensorsOf(command.backward().upstream()), context);
      for (const auto& [name, gradient] : gradients.tensors) {
        if (gradient.slice) matrices_[command.id()] = gradient;
      }
    }
  }

  void Forward(uint64_t id, const Command::Forward& command) {
    if (!engine_) engine_.emplace(command.workspace_bytes());
    Request request{command.loss(), TensorsOf(command.inputs()), {}, command.execution()};
    for (const auto& [name, dtype] : command.gradients()) {
      request.gradients[name] = static_cast<DType>(dtype);
    }
    if (command.has_sampling()) request.sampling = command.sampling();
    if (command.has_fp8()) request.fp8 = command.fp8();
    request.scores_only = command.scores_only();
    EngineResult result = ShardedForward(group_, *engine_, std::move(request), context_);
    if (result.step) steps_[id] = std::move(result.step);
  }

  TensorMap TensorsOf(const google::protobuf::Map<std::string, control::Input>& inputs) {
    TensorMap tensors;
    for (const auto& [name, input] : inputs) {
      Tensor& tensor = tensors[name] =
          input.matrix() != 0 ? matrices_.at(input.matrix())
                              : Allocated(*backend_, wire::LayoutOf(name, input.layout()));
      if (!input.has_head()) continue;
      const control::Input::Head& given = input.head();
      NamedHead head{given.name(), "", std::nullopt, given.logit_scale(), given.softcap()};
      if (given.has_bias()) head.bias = Allocated(*backend_, wire::LayoutOf("bias", given.bias()));
      tensor.head = std::make_shared<NamedHead>(std::move(head));
    }
    return tensors;
  }

  Group group_;
  const EngineContext context_;
  const std::unique_ptr<Backend> backend_;
  std::optional<StepRunner> engine_;  // with the leader's workspace
  std::map<uint64_t, Tensor> matrices_;
  std::map<uint64_t, std::shared_ptr<EngineStep>> steps_;
};

}  // namespace

void Follow(const Options& options) { Follower(options).Run(); }

}  // namespace lossd::shard
