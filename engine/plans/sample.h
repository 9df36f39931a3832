// Scores a step chunk by chunk, and keeps only a few entries of each row for its Backward.
#pragma once

#include <optional>

#include "engine/planner/planner.h"
#include "engine/scorers/scorer.h"
#include "engine/votes.h"
#include "kernels/sparse/draw.h"

namespace lossd {

class Sample {
 public:
  struct Line {
    const Pick* picks;  // on the device
    int32_t count;
  };

  // Must come before the rows are read. Waits for a last chunk that was deferred, and is false if
  // that had too little room.
  bool Settle(Backend& backend);

  float threshold = 0;
  std::vector<Line> rows;
  // A second draw of the first rows. How far the two lie apart tells the hidden gradient's error.
  std::vector<Line> twins;
  int64_t bytes = 0;
  bool cramped = false;  // the workspace set a deferred chunk's room

 private:
  friend class Sampler;

  // A chunk that was packed before its size was known.
  struct Deferred {
    DeviceArray<Tally> tallies;
    int64_t rows;
    int64_t slots;
    int64_t capacity;
  };

  // The picks are in the latest buffer, and the last `twin_rows` tallies are of twins.
  void AddLines(std::span<const Tally> tallies, int64_t twin_rows);

  std::vector<DeviceArray<Pick>> buffers_;
  std::optional<Deferred> deferred_;
};

// The entries in a row at which gathering takes as long as the two dense products.
double BreakEven(const BoundModel& model);

// Call its four methods in order. All ranks come to the same decisions.
class Sampler {
 public:
  // `side` is a second stream of the scorer's device. With `may_defer`, Finish need not wait for
  // the last chunk: see Sample::Settle.
  Sampler(Scorer& scorer, Votes* votes, int64_t rows, const v1::Sampling& sampling,
          const SampleTiling& tiling, bool may_defer, std::unique_ptr<Backend> side);

  // Scores the first chunk and waits for it. False if its rows are too flat to go on.
  bool Probe();
  // Enqueues the other chunks but for the last draw, and returns all rows' scores.
  Pending ScoreTheRest();
  void DrawTheLast();
  // Null if there came to be too many entries.
  std::shared_ptr<Sample> Finish();

  int64_t chunks() const { return chunks_; }
  v1::SamplingReport::Obstacle obstacle() const { return obstacle_; }

 private:
  void Score(RowRange rows);
  void Draw(RowRange rows, uint64_t key, int64_t first_slot_row);
  // Waits for the draws in flight, and packs them.
  void Collect();
  void Defer();
  void Pack(int64_t rows, int64_t capacity);

  Scorer& scorer_;
  Votes* votes_;
  Backend& backend_;
  std::unique_ptr<Backend> side_;
  const int64_t rows_;
  const SampleTiling tiling_;
  const bool defers_;
  const uint64_t key_;
  Scratch kept_;
  DeviceArray<Pick> picks_;
  DeviceArray<Tally> tallies_;
  RowRange undrawn_{0, 0};
  int64_t in_flight_ = 0;  // rows of `picks_`
  std::shared_ptr<const Event> drawn_;
  double most_entries_ = 0;  // that the rows so far could have had
  int64_t chunks_ = 0;
  Pending scores_;
  std::shared_ptr<Sample> sample_;  // null once it has been given up
  v1::SamplingReport::Obstacle obstacle_ = v1::SamplingReport::FLAT_ROWS;
};

}  // namespace lossd
