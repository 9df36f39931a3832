#include "engine/sequence_group/joined_shares.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "engine/losses/registry.h"
#include "engine/losses/scores_only.h"
#include "engine/sequence_group/share.h"
#include "share.pb.h"

namespace lossd {
namespace {

using namespace score_names;  // NOLINT(google-build-using-namespace)
using sequence_group::Share;
using Ranks = std::vector<JoinedShares::Rank>;
using Parts = std::vector<Tensor>;  // one tensor from each rank

template <class Got, class Want>
[[noreturn]] void Contradicts(std::string_view field, size_t rank, const Got& got, const Want& want,
                              size_t other_rank = 0) {
  Refuse("{}: got {} on rank {} of the sequence group, want {} as on rank {}", field, got, rank,
         want, other_rank);
}

Tensor Load(const v1::Tensor& message) {
  Tensor tensor = HostTensor(static_cast<DType>(message.dtype()),
                             {message.shape().begin(), message.shape().end()});
  if (tensor.bytes() != std::ssize(message.data())) {
    Fail(Code::kInternal, "a share's tensor has another size than its shape says");
  }
  std::ranges::copy(message.data(), tensor.values<char>().begin());
  return tensor;
}

int64_t VocabOf(const Share& share) {
  return Convert<int64_t>(Load(share.scores().at(kVocabSize)))[0];
}

std::vector<Share> Parse(std::span<const std::string> bytes) {
  std::vector<Share> shares(bytes.size());
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    Share& share = shares[rank];
    if (!share.ParseFromString(bytes[rank]) || (!share.has_error_code() && !share.has_loss())) {
      Refuse("sequence_group: got other bytes from rank {}, want those of lossd's call there",
             rank);
    }
    if (share.has_error_code()) {
      throw OnOtherRank({static_cast<Code>(share.error_code()), share.error()}, rank);
    }
  }
  return shares;
}

// An option that is not set equals one that is set to its default.
void RequireSameOptions(const v1::Loss& got, const v1::Loss& want, size_t rank) {
  if (got.kind_case() != want.kind_case()) Contradicts("loss", rank, NameOf(got), NameOf(want));
  const auto* kind = v1::Loss::descriptor()->FindFieldByNumber(want.kind_case());
  const auto options = [&](const v1::Loss& loss) -> const google::protobuf::Message& {
    return v1::Loss::GetReflection()->GetMessage(loss, kind);
  };
  google::protobuf::util::MessageDifferencer differencer;
  differencer.set_message_field_comparison(google::protobuf::util::MessageDifferencer::EQUIVALENT);
  for (int index = 0; index < kind->message_type()->field_count(); ++index) {
    const auto* field = kind->message_type()->field(index);
    if (!differencer.CompareWithFields(options(got), options(want), {field}, {field})) {
      Contradicts(field->name(), rank, "another value", "the same");
    }
  }
}

void RequireSameCall(const std::vector<Share>& shares) {
  const Share& first = shares.front();
  const std::string weight = RolesOf(first.loss()).model.weight;
  std::map<std::string, size_t> first_with_id;  // by input
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    const Share& share = shares[rank];
    RequireSameOptions(share.loss(), first.loss(), rank);
    if (share.offsets_size() != first.offsets_size()) {
      Contradicts("sequences", rank, share.offsets_size() - 1, first.offsets_size() - 1);
    }
    const Shape got{VocabOf(share), share.hidden_size()};
    const Shape want{VocabOf(first), first.hidden_size()};
    if (got != want) Contradicts(weight + ".shape", rank, Describe(got), Describe(want));
    // In the order of their names, which a proto's map lacks, so that all ranks blame the same one.
    for (const auto& [name, id] :
         std::map<std::string, std::string>(share.head_ids().begin(), share.head_ids().end())) {
      const size_t other = first_with_id.try_emplace(name, rank).first->second;
      const std::string& other_id = shares[other].head_ids().at(name);
      if (id != other_id) Contradicts(name, rank, "the head " + id, other_id, other);
    }
  }
}

// Nothing if no rank has the input.
Parts PartsOfInput(const std::vector<Share>& shares, const std::string& name) {
  const bool given = shares.front().inputs().contains(name);
  Parts parts;
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    if (shares[rank].inputs().contains(name) != given) {
      Contradicts(name, rank, given ? "nothing" : "a tensor", given ? "a tensor" : "nothing");
    }
    if (given) parts.push_back(Load(shares[rank].inputs().at(name)));
  }
  return parts;
}

bool IsByToken(const Tensor& part, const JoinedShares::Rank& rank) {
  return part.shape == rank.shape ||
         (rank.shape.size() == 1 && part.shape == Shape{1, rank.shape[0]});
}

bool IsBySequence(const Tensor& part, const JoinedShares::Rank& rank) {
  const int64_t sequences = std::ssize(rank.starts);
  return part.shape == Shape{sequences} || part.shape == Shape{sequences, 1};
}

// The first rank for which `holds(its part, the rank)` is false.
template <class Holds>
std::optional<size_t> FirstExcept(const Parts& parts, const Ranks& ranks, Holds holds) {
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    if (!holds(parts[rank], ranks[rank])) return rank;
  }
  return std::nullopt;
}

std::optional<size_t> FirstThatDiffers(const Parts& parts) {
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  const std::vector<double> first = Convert<double>(parts.front());
  for (size_t rank = 1; rank < parts.size(); ++rank) {
    if (!std::ranges::equal(Convert<double>(parts[rank]), first, same)) return rank;
  }
  return std::nullopt;
}

Tensor JoinCommon(const std::string& name, const Parts& parts) {
  if (const auto rank = FirstThatDiffers(parts))
    Contradicts(name, *rank, "other values", "the same");
  return parts.front();
}

// T is the stored form of `dtype`.
template <class T>
Tensor Interleave(DType dtype, const Parts& parts, const Ranks& ranks) {
  int64_t positions = 0;
  for (const auto& rank : ranks) positions += rank.offsets.back();
  Tensor whole = HostTensor(dtype, {1, positions});
  for (size_t index = 0; index < ranks.size(); ++index) {
    const JoinedShares::Rank& rank = ranks[index];
    const std::vector<T> values = Convert<T>(parts[index]);
    for (size_t sequence = 0; sequence < rank.starts.size(); ++sequence) {
      std::copy(values.begin() + rank.offsets[sequence],
                values.begin() + rank.offsets[sequence + 1],
                whole.values<T>().begin() + rank.starts[sequence]);
    }
  }
  return whole;
}

Tensor JoinByToken(const std::string& name, const Parts& parts, const Ranks& ranks) {
  if (const auto rank = FirstExcept(parts, ranks, IsByToken)) {
    Refuse("{}.shape: got {} on rank {} of the sequence group, want {}, one value a token", name,
           Describe(parts[*rank].shape), *rank, Describe(ranks[*rank].shape));
  }
  const bool floats = std::ranges::any_of(parts, IsFloat, &Tensor::dtype);
  return floats ? Interleave<double>(DType::kF64, parts, ranks)
                : Interleave<int64_t>(DType::kI64, parts, ranks);
}

// A small shard's shape may fit both readings, and the other ranks then decide. If it does so on
// all, [B] is by sequence as in a single call, and so is [B, 1] unless its values differ.
Tensor JoinByTokenOrSequence(const std::string& name, const Parts& parts, const Ranks& ranks) {
  if (FirstExcept(parts, ranks, IsBySequence)) return JoinByToken(name, parts, ranks);
  const auto is_column = [](const Tensor& part, const JoinedShares::Rank& rank) {
    return part.shape.size() == 2 && IsByToken(part, rank);
  };
  const bool by_token = !FirstExcept(parts, ranks, is_column) && FirstThatDiffers(parts);
  return by_token ? JoinByToken(name, parts, ranks) : JoinCommon(name, parts);
}

// Sets each rank's `starts`, and returns the offsets of the whole sequences.
Tensor PlaceParts(Ranks& ranks) {
  const int64_t sequences = std::ssize(ranks.front().offsets) - 1;
  Tensor offsets = HostTensor(DType::kI64, {sequences + 1});
  int64_t end = 0;
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    for (JoinedShares::Rank& rank : ranks) {
      rank.starts.push_back(end);
      end += rank.offsets[sequence + 1] - rank.offsets[sequence];
    }
    offsets.values<int64_t>()[sequence + 1] = end;
  }
  return offsets;
}

TensorMap JoinScores(const std::vector<Share>& shares, const Ranks& ranks) {
  TensorMap scores;
  for (const char* name : {kLogp, kSecondLogp, kReferenceLogp, kEntropy}) {
    const auto has = [&](const Share& share) { return share.scores().contains(name); };
    if (std::ranges::none_of(shares, has)) continue;
    Parts parts;
    for (size_t rank = 0; rank < shares.size(); ++rank) {
      parts.push_back(has(shares[rank]) ? Load(shares[rank].scores().at(name))
                                        : HostTensor(DType::kF32, ranks[rank].shape));
    }
    scores[name] = JoinByToken(name, parts, ranks);
  }
  if (!shares.front().scores().contains(kLogitSums)) return scores;
  const std::span<double> sums =
      (scores[kLogitSums] = HostTensor(DType::kF64, {std::ssize(ranks.front().starts)}))
          .values<double>();
  for (const Share& share : shares) {
    const std::vector<double> part = Convert<double>(Load(share.scores().at(kLogitSums)));
    std::ranges::transform(sums, part, sums.begin(), std::plus());
  }
  return scores;
}

}  // namespace

JoinedShares::JoinedShares(std::span<const std::string> shares) {
  const std::vector<Share> parsed = Parse(shares);
  RequireSameCall(parsed);
  loss = parsed.front().loss();
  for (const Share& share : parsed) {
    const auto& shape = share.scores().at(kLogp).shape();
    ranks.push_back({.shape = {shape.begin(), shape.end()},
                     .offsets = {share.offsets().begin(), share.offsets().end()},
                     .starts = {},
                     .has_second_logp = share.scores().contains(kSecondLogp),
                     .served = share.served()});
    wants_gradients |= share.wants_gradients();
  }
  inputs[kOffsetsInput] = PlaceParts(ranks);

  const Roles roles = RolesOf(loss);
  const auto join = [&](const std::vector<std::string>& names, auto how) {
    for (const std::string& name : names) {
      if (const Parts parts = PartsOfInput(parsed, name); !parts.empty()) {
        inputs[name] = how(name, parts, ranks);
      }
    }
  };
  join(roles.sequences.by_token, JoinByToken);
  join(roles.sequences.by_token_or_sequence, JoinByTokenOrSequence);
  join(roles.sequences.common, [](const std::string& name, const Parts& parts, const Ranks&) {
    return JoinCommon(name, parts);
  });
  scores = JoinScores(parsed, ranks);

  const auto add_layouts = [&](const ModelRoles& model) {
    inputs[model.hidden] = {DType::kF32, {1, scores.at(kLogp).cols(), 1}};
    inputs[model.weight] = {DType::kF32, {VocabOf(parsed.front()), 1}};
  };
  add_layouts(roles.model);
  if (scores.contains(kReferenceLogp)) add_layouts(roles.other);
}

}  // namespace lossd
