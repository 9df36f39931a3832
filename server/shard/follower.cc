#include "server/shard/follower.h"

#include <spdlog/spdlog.h>

#include "kernels/arrays.h"
#include "lossd/error.h"
#include "server/shard/slices.h"
#include "server/shard/steps.h"
#include "wire/tensors.h"

namespace lossd::shard {
namespace {

using talk::Order;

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
        Order order;
        if (group_.Hear(order, In(kIdleSecondsBeforeTrim))) {
          dirty = true;
          Obey(order);
        } else if (std::exchange(dirty, false)) {
          backend_->Trim();
        }
      } catch (const Error& error) {
        if (group_.watch().dismissed()) return;
        // Any other error was settled with the leader, which tells the client.
        if (group_.watch().failure() || error.code() == Code::kDataLoss) throw;
      }
    }
  }

 private:
  void Obey(const Order& order) {
    for (const uint64_t id : order.release()) {
      matrices_.erase(id);
      steps_.erase(id);
    }
    if (order.has_store() || order.has_load()) {
      const Order::Part& part = order.has_store() ? order.store() : order.load();
      const Tensor& matrix = matrices_.at(part.matrix());
      const auto bytes = BytesOf(matrix).subspan(part.offset(), part.bytes());
      (group_.*(order.has_store() ? &Group::Receive : &Group::Send))(*backend_, matrix.owner, bytes,
                                                                     0);
      group_.Join(*backend_);
    } else if (order.action_case() != Order::ACTION_NOT_SET) {
      group_.Together([&] { Share(order); });
    }
  }

  void Share(const Order& order) {
    if (order.has_allocate()) {
      matrices_[order.id()] =
          AllocateSlice(group_, *backend_, wire::LayoutOf("head", order.allocate()));
    } else if (order.has_hash()) {
      HashTogether(group_, *backend_, matrices_.at(order.hash()));
    } else if (order.has_plus()) {
      const Order::Sum& sum = order.plus();
      matrices_[order.id()] = SumOf(*backend_, matrices_.at(sum.first()),
                                    sum.second() != 0 ? &matrices_.at(sum.second()) : nullptr,
                                    static_cast<DType>(sum.dtype()));
    } else if (order.has_add()) {
      AddTo(*backend_, matrices_.at(order.add().first()), matrices_.at(order.add().second()));
    } else if (order.has_forward()) {
      Forward(order.id(), order.forward());
    } else {
      EngineContext context = context_;
      context.accept_entries = order.backward().accept_entries();
      const EngineGradients gradients =
          steps_.at(order.backward().step())
              ->Backward({}, TensorsOf(order.backward().upstream()), context);
      for (const auto& [name, gradient] : gradients.tensors) {
        if (gradient.slice) matrices_[order.id()] = gradient;
      }
    }
  }

  void Forward(uint64_t id, const Order::Forward& order) {
    if (!engine_) engine_.emplace(order.workspace_bytes());
    Request request{order.loss(), TensorsOf(order.inputs()), {}, order.execution()};
    for (const auto& [name, dtype] : order.gradients()) {
      request.gradients[name] = static_cast<DType>(dtype);
    }
    if (order.has_sampling()) request.sampling = order.sampling();
    EngineResult result = ForwardTogether(group_, *engine_, std::move(request), context_);
    if (result.step) steps_[id] = std::move(result.step);
  }

  TensorMap TensorsOf(const google::protobuf::Map<std::string, talk::Input>& inputs) {
    TensorMap tensors;
    for (const auto& [name, input] : inputs) {
      Tensor& tensor = tensors[name] =
          input.matrix() != 0 ? matrices_.at(input.matrix())
                              : Allocated(*backend_, wire::LayoutOf(name, input.layout()));
      if (!input.has_head()) continue;
      const talk::Input::Head& given = input.head();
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
