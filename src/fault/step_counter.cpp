// The all-gather in which regrouping ranks agree on their step.
#include "fault/step_counter.hpp"

#include <algorithm>

#include "bootstrap/agree.hpp"

namespace ferry {

void StepCounter::note_failure(bool between_calls, bool graphs) {
  if (!failure_) failure_ = {calls_, between_calls ? 1U : 0U, graphs ? 1U : 0U};
}

bool StepCounter::agree(const Group& group, bool returning) {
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

void StepCounter::restart() {
  calls_ = 0;
  failure_.reset();
}

}  // namespace ferry
