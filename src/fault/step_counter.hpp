// The state behind `Exchange::step`. When ranks regroup after a failure, it decides which of the program's
// steps they restart from.
#pragma once

#include <atomic>
#include <optional>

#include "ferry/group.hpp"

namespace ferry {

class StepCounter {
 public:
  /// Any thread may call these two.
  std::int64_t get() const { return step_; }
  void set(std::int64_t step) {
    step_ = step;
    is_set_ = true;
  }

  /// Counts a call, or one half of a call, that returns to the program.
  void count_call() { ++calls_; }
  /// Records that the program learns of a failure, either from its next call or `between_calls`. With
  /// `graphs`, the program may have queued any number of steps that the host has not counted.
  void note_failure(bool between_calls, bool graphs);

  /// Collective, while the ranks regroup. Takes the lowest step of the ranks that are not `returning`.
  /// Returns false if the program sets no step and the ranks may be in different ones.
  bool agree(const Group& group, bool returning);
  /// Call this once the ranks have regrouped.
  void restart();

 private:
  /// Ranks that run the same program and are at the same position are in the same step.
  struct Position {
    std::uint64_t calls = 0;
    std::uint64_t between_calls = 0;
    std::uint64_t graphs = 0;

    bool operator==(const Position&) const = default;
  };

  std::atomic<std::int64_t> step_ = 0;
  std::atomic<bool> is_set_ = false;
  std::uint64_t calls_ = 0;
  std::optional<Position> failure_;
};

}  // namespace ferry
