// Checked access to a request's tensors. Every refusal names the input.
#pragma once

#include <functional>
#include <set>

#include "engine/losses/loss.h"
#include "engine/losses/roles.h"
#include "kernels/backend.h"

namespace lossd {

using Warnings = std::vector<std::string>;

// For inputs that are still arriving: returns once the first `bytes` of one are in place.
using Await = std::function<void(const std::string& input, int64_t bytes)>;

// Numbers given per position, per sequence or once, read by position.
class Broadcast {
 public:
  explicit Broadcast(double value = 0) : values_{value} {}
  Broadcast(std::vector<double> values, int64_t positions_each)
      : values_(std::move(values)), positions_each_(positions_each) {}
  // One value for each sequence, which `offsets` delimit.
  static Broadcast BySequence(std::span<const double> values, std::span<const int64_t> offsets);

  double operator[](int32_t position) const {
    return values_[positions_each_ == 1 ? position : position / positions_each_];
  }
  bool per_position() const { return positions_each_ == 1 && !by_sequence_; }

 private:
  std::vector<double> values_;
  int32_t positions_each_ = INT32_MAX;
  bool by_sequence_ = false;  // although it is stored by position
};

class Inputs {
 public:
  // Tensors are on the host or on the backend's device.
  Inputs(const google::protobuf::Message& options, Roles roles, const TensorMap& tensors,
         Backend& backend, Warnings& warnings, Await await)
      : options_(options),
        roles_(std::move(roles)),
        tensors_(tensors),
        backend_(backend),
        warnings_(warnings),
        await_(std::move(await)) {}

  // The empty name stands for an input that the loss does not take.
  bool Has(const std::string& name) const { return !name.empty() && tensors_.contains(name); }

  // Each of these refuses a missing input, or one whose shape is not among `shapes`.
  const Tensor& Get(const std::string& name, const std::vector<Shape>& shapes);
  std::vector<double> Numbers(const std::string& name, const std::vector<Shape>& shapes);
  std::vector<int64_t> Integers(const std::string& name, const Shape& shape);
  // The number of ids at each position. They stay on their device.
  int64_t IdsEach(const std::string& name, const Shape& positions, int64_t most);
  // `shapes` are leading parts of `positions`, perhaps followed by ones.
  Broadcast Spread(const std::string& name, const Shape& positions,
                   const std::vector<Shape>& shapes);
  // One number for each sequence or for each position. Call it after ReadSequences.
  Broadcast SpreadOverSequences(const std::string& name, const Task& task);

  // These read the inputs and options that the loss's Roles name.
  // Sets task.model and task.shape. `rank` is that of the hidden states, or 0 for any.
  void ReadModel(Task& task, int rank);
  // As ReadModel, for padded or packed sequences. Also sets task.sequence_offsets.
  void ReadSequences(Task& task);
  // Sets task.other, for the same positions and, unless it may be wider, the same vocabulary.
  // Without a weight among its roles, it is a given matrix with a column for each token.
  void ReadOther(Task& task, bool may_be_wider = false);
  // For a loss on given [N, V] matrices: sets task.model, task.shape and perhaps task.other.
  void ReadMatrices(Task& task);
  // Refuses a trained head that is named and has a scale or softcap. `advice` ends the message.
  void RequirePlainHead(const std::string& advice) const;
  // Sets Task::logit_sums. Packed hidden states must then come with their sequences' sums.
  void ReadSequenceSums(Task& task);

  // Marks inputs as known but unread, with a warning if any is present and there is a `reason`.
  void Skip(const std::vector<std::string>& names, const std::string& reason);
  // Likewise for the inputs of Roles::other.
  void SkipOther(const std::string& reason);
  // Warns if an option is set, although the inputs leave it no use.
  void SkipOption(const std::string& name, const std::string& reason);
  void Warn(std::string warning) { warnings_.push_back(std::move(warning)); }

  // Refuses any input that was neither read nor skipped.
  void RefuseUnknown() const;
  const std::set<std::string>& skipped() const { return skipped_; }

 private:
  const Tensor& Require(const std::string& name);
  const Tensor& RequireMatrix(const std::string& name, int rank);
  Model ReadHead(const ModelRoles& names, const Tensor& hidden);
  // The trained model's named head, if it has a scale or a softcap.
  const NamedHead* TransformingHead() const;
  Tensor Fetch(const std::string& name, const std::vector<Shape>& shapes);

  const google::protobuf::Message& options_;
  const Roles roles_;
  const TensorMap& tensors_;
  Backend& backend_;
  Warnings& warnings_;
  Await await_;
  std::set<std::string> read_;
  std::set<std::string> skipped_;
};

// A flat position as an index into `shape`, such as "[1, 7]".
std::string DescribeIndex(const Shape& shape, int64_t position);

// Appends a row whose target comes from the input `name`. Refuses an id outside the vocabulary.
void AddRow(Task& task, int64_t position, int64_t target, const std::string& name);

// One row for each position whose label is not `ignore_index`.
void AddLabelledRows(Task& task, Inputs& inputs, const std::string& labels, int64_t ignore_index);

// One row for each position whose `mask` is not 0, or for all if there is no mask. Targets come
// from `ids`, if it is named.
void AddUnmaskedRows(Task& task, Inputs& inputs, const std::string& mask, const std::string& ids);

// As AddLabelledRows, but the labels only mask and may be missing.
void AddRowsMaskedByLabels(Task& task, Inputs& inputs, const std::string& labels,
                           int64_t ignore_index);

}  // namespace lossd
