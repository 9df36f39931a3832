// Turns the ids that a row names into its members: each id once, in ascending order.
//
// A row names ids in slots: its target, its top ids, its score ids and its support, in that order.
// The slots of all rows are listed, sorted by row and id, and merged. A row's members then lie
// where its slots began, and the places that repeats have left over hold -1.
//
// These kernels, like all that have a `count`, are run as kernel(i) for each i below it. Here that
// is one thread a row, which keeps every sum in a fixed order.
#pragma once

#include "kernels/rows/score.h"

namespace lossd {

// [positions, cols] ids of any integer type, in which -1 pads. Without columns it is absent.
struct IdMatrix {
  const void* data = nullptr;
  DType dtype = DType::kI64;
  int cols = 0;

  LOSSD_HD int64_t At(int64_t position, int col) const {
    const int64_t at = position * cols + col;
    if (dtype == DType::kI64) return static_cast<const int64_t*>(data)[at];
    if (dtype == DType::kI32) return static_cast<const int32_t*>(data)[at];
    if (dtype == DType::kI16) return static_cast<const int16_t*>(data)[at];
    if (dtype == DType::kI8) return static_cast<const int8_t*>(data)[at];
    return static_cast<const uint8_t*>(data)[at];
  }
};

// What each row names.
struct Slots {
  const int32_t* positions;  // [rows]
  const int32_t* targets;    // [rows]
  IdMatrix top;
  IdMatrix scores;
  IdMatrix support;

  LOSSD_HD int first_score() const { return 1 + top.cols; }
  LOSSD_HD int first_support() const { return first_score() + scores.cols; }
};

struct SlotCount {
  enum class Fault : int32_t { kNone, kScoreId, kSupportId, kTargetOutsideSupport };

  int32_t scores;  // that are not padding
  int32_t support;
  Fault fault;
  int32_t col;  // of an id outside the vocabulary
  int64_t id;
};

// Counts and checks the score ids and the support.
struct CountSlots {
  int64_t count;
  Slots slots;
  int64_t vocab;
  SlotCount* out;

  LOSSD_HD void operator()(int64_t row) const {
    SlotCount own{};
    const int32_t position = slots.positions[row];
    const auto is_id = [&](int64_t id, int col, SlotCount::Fault fault) {
      if ((id < -1 || id >= vocab) && own.fault == SlotCount::Fault::kNone) {
        own.fault = fault;
        own.col = col;
        own.id = id;
      }
      return id >= 0 ? 1 : 0;
    };
    for (int col = 0; col < slots.scores.cols; ++col) {
      own.scores += is_id(slots.scores.At(position, col), col, SlotCount::Fault::kScoreId);
    }
    const int32_t target = slots.targets[row];
    bool has_target = false;
    for (int col = 0; col < slots.support.cols; ++col) {
      const int64_t id = slots.support.At(position, col);
      own.support += is_id(id, col, SlotCount::Fault::kSupportId);
      has_target |= id == target;
    }
    if (own.support > 0 && !has_target && own.fault == SlotCount::Fault::kNone) {
      own.fault = SlotCount::Fault::kTargetOutsideSupport;
    }
    out[row] = own;
  }
};

// Lists the slots that are not padding. A key is row * vocab + id.
struct ListSlots {
  int64_t count;
  Slots slots;
  int64_t vocab;
  const int32_t* starts;  // [rows + 1]
  uint64_t* keys;
  int32_t* numbers;  // of the slots, within their row

  LOSSD_HD void operator()(int64_t row) const {
    int32_t at = starts[row];
    const auto put = [&](int64_t id, int number) {
      if (id < 0) return;
      keys[at] = row * vocab + id;
      numbers[at++] = number;
    };
    const auto put_all = [&](const IdMatrix& ids, int first) {
      const int32_t position = slots.positions[row];
      for (int col = 0; col < ids.cols; ++col) put(ids.At(position, col), first + col);
    };
    put(slots.targets[row], 0);
    put_all(slots.top, 1);
    put_all(slots.scores, slots.first_score());
    put_all(slots.support, slots.first_support());
  }
};

// Sorts pairs in place, by keys of at most `bits` bits. Each backend has its own.
struct SortPairs {
  int64_t size;
  int bits;
  uint64_t* keys;
  int32_t* values;
};

struct MemberRow {
  int32_t begin;
  int32_t end;
  // Those that are columns of this rank's slice.
  int32_t own_begin;
  int32_t own_end;
  bool has_support;
};

struct Members {
  static constexpr uint8_t kScored = 1;
  static constexpr uint8_t kInSupport = 2;

  MemberRow* rows;
  int32_t* tokens;
  uint8_t* flags;
  // [rows, 1 + tops + scores]: the member in each slot before the support's, or -1 for padding.
  int32_t* by_slot;
  int tops;
  int scores;

  LOSSD_HD int32_t* SlotsOf(int64_t row) const { return by_slot + row * (1 + tops + scores); }
  // Whether the row's log-probabilities are normalised over a set that has this member.
  LOSSD_HD bool InDomain(const MemberRow& row, int32_t member) const {
    return !row.has_support || (flags[member] & kInSupport) != 0;
  }
};

struct MergeSlots {
  int64_t count;
  int64_t vocab;
  const int32_t* starts;
  const uint64_t* keys;  // sorted, with `numbers`
  const int32_t* numbers;
  int32_t first_token;  // of this rank's slice
  int32_t end_token;
  Members out;
  int32_t* member_rows;  // out: each member's row

  LOSSD_HD void operator()(int64_t row) const {
    const int first_score = 1 + out.tops;
    const int first_support = first_score + out.scores;
    int32_t* by_slot = out.SlotsOf(row);
    for (int slot = 0; slot < first_support; ++slot) by_slot[slot] = -1;
    const int32_t begin = starts[row];
    const int32_t end = starts[row + 1];
    MemberRow own{begin, begin, begin, begin, false};
    int32_t last = -1;
    uint8_t flags = 0;
    for (int32_t at = begin; at < end; ++at) {
      const auto token = static_cast<int32_t>(keys[at] - row * vocab);
      if (token != last) {
        out.tokens[own.end++] = last = token;
        flags = 0;
        if (token < first_token) own.own_begin = own.end;
        if (token < end_token) own.own_end = own.end;
      }
      const int slot = numbers[at];
      if (slot >= first_support) {
        flags |= Members::kInSupport;
        own.has_support = true;
      } else {
        if (slot >= first_score) flags |= Members::kScored;
        by_slot[slot] = own.end - 1;
      }
      out.flags[own.end - 1] = flags;
      member_rows[at] = static_cast<int32_t>(row);
    }
    for (int32_t at = own.end; at < end; ++at) out.tokens[at] = -1;
    out.rows[row] = own;
  }
};

// Sets the bit of each member that this rank has, in words that are zero.
struct MarkMembers {
  int64_t count;
  const MemberRow* rows;
  const int32_t* tokens;
  int32_t first_token;
  uint32_t* words;  // as in BitRows
  int64_t stride;

  LOSSD_HD void operator()(int64_t row) const {
    const MemberRow own = rows[row];
    int word = -1;
    uint32_t bits = 0;
    for (int32_t member = own.own_begin; member < own.own_end; ++member) {
      const int col = tokens[member] - first_token;
      bits = (col / 32 == word ? bits : 0) | 1u << col % 32;
      word = col / 32;
      words[row * stride + word] = bits;
    }
  }
};

// out[i] = hidden[sources[row i]] . weight[token i], summed in plain fp32. It is 0 for a token that
// this rank does not have. Each backend has its own.
struct DotTokens {
  int64_t size;
  const int32_t* rows;  // null: i itself
  const int32_t* sources;
  const int32_t* tokens;
  int token_stride;
  Matrix hidden;
  Matrix weight;   // of any type, and read as if cast to that of `hidden`
  Matrix adapter;  // see LogitOptions
  int32_t first_token;
  float* out;

  LOSSD_HD Row HiddenOf(int64_t i) const { return hidden[sources[rows != nullptr ? rows[i] : i]]; }
  // The token's row of `weight` or `adapter`.
  LOSSD_HD Row RowOf(const Matrix& matrix, int64_t i) const {
    const int64_t col = int64_t{tokens[i * token_stride]} - first_token;
    return col >= 0 && col < matrix.rows ? matrix[col] : Row{};
  }
};

// The same numbers, taken from a GEMM's products of the rows from `first_row` on.
struct GatherProducts {
  int64_t count;
  const int32_t* rows;
  const int32_t* tokens;
  Matrix products;
  int64_t first_row;
  int32_t first_token;
  float* out;

  LOSSD_HD void operator()(int64_t i) const {
    const int col = tokens[i] - first_token;
    out[i] = col >= 0 ? products[rows[i] - first_row].Get(col) : 0;
  }
};

}  // namespace lossd
