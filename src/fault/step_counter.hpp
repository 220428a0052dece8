// The state behind `Exchange::step`. When ranks regroup after a failure, it decides which of the program's
// steps they restart from.
#pragma once

#include <algorithm>
#include <atomic>
#include <optional>

#include "bootstrap/agree.hpp"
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
  void note_failure(bool between_calls, bool graphs) {
    if (!failure_) failure_ = {calls_, between_calls ? 1U : 0U, graphs ? 1U : 0U};
  }

  /// Collective, while the ranks regroup. Takes the lowest step of the ranks that are not `returning`.
  /// Returns false if the program sets no step and the ranks may be in different ones.
  bool agree(const Group& group, bool returning) {
    struct Record {
      std::int64_t step;
      // A rank that has seen no failure goes on with its next call, like a rank whose next call raised the
      // failure.
      Position position;
      std::uint16_t is_set;
      std::uint16_t failed;
      std::uint32_t returning;
    };
    std::vector<Record> all = ferry::agree(group, [&] {
      return Record{step_, failure_.value_or(Position{calls_}), is_set_, failure_.has_value(), returning};
    });
    if (!std::ranges::all_of(all, &Record::returning)) {
      std::erase_if(all, [](const Record& record) { return record.returning != 0; });
    }
    step_ = std::ranges::min(all, {}, &Record::step).step;
    if (all.size() == 1 || std::ranges::any_of(all, &Record::is_set) ||
        std::ranges::none_of(all, &Record::failed)) {
      return true;
    }
    return all[0].position.graphs == 0 &&
           std::ranges::count(all, all[0].position, &Record::position) == std::ssize(all);
  }

  /// Call this once the ranks have regrouped.
  void restart() {
    calls_ = 0;
    failure_.reset();
  }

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
