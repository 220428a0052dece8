// The terms of a combine's sums: where each lies, and when the experts have written it.
#pragma once

#include "kernels/plan/row_offsets.hpp"

namespace ferry {

/// A term of a token's sum, and the flag that says it has arrived.
struct Awaited {
  Term term;
  const uint64_t* flag = nullptr;
  int32_t rank = kNobody;  ///< Of this node, whose row or partial it is.
};

/// A token's choices. Those on this node come first.
struct Token {
  int32_t index;
  const Choice* choices;
  int32_t chosen;
  Ring::Spot spot;
};

/// Where a job's partials go.
struct Records {
  std::byte* first = nullptr;
  int32_t stride = 0;
  int32_t packed = 0;  ///< Whether they follow each other, and not each take their seat.
};

template <class Team>
class Terms {
 public:
  /// `stages_own`: whether this rank's rows for its own tokens lie in the ring, like any other rank's.
  FERRY_WORK Terms(Worker<Team>& worker, const CombineCall& call, bool stages_own = false)
      : placements(worker, call.route),
        worker_(worker),
        team_(worker.team),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        me_(worker.node.rank),
        read_in_place_(stages_own ? kNobody : me_) {}

  Placements<Team> placements;

  FERRY_WORK void send_placements(bool flag) {
    placements.send({0,
                     call_.direct_offset,
                     call_.input_stride,
                     call_.weights != nullptr ? factors_offset() : 0,
                     {},
                     false},
                    0, flag);
  }

  /// For peers that read this rank's rows in place. The workers share the rows.
  FERRY_WORK void publish_factors() {
    const int64_t step = int64_t{team_.workers()} * Team::kLanes;
    FERRY_UNROLL
    for (int64_t row = team_.worker() * Team::kLanes + team_.lane(); row < call_.rows; row += step) {
      at_offset<float>(worker_.node.windows[me_], factors_offset())[row] = call_.weights[row];
    }
  }

  FERRY_WORK Term own(int64_t row) const {
    return {call_.input + row * call_.input_stride, call_.weights != nullptr ? call_.weights[row] : 1.0F,
            me_};
  }

  FERRY_WORK Token token(int32_t index, Ring::Spot spot) const {
    return {index, route_.choices_of(index), route_.chosen[index], spot};
  }

  /// Writes the partials of the jobs in `lanes`, as many at once as their rows fill the lanes.
  template <class Mover>
  FERRY_WORK void write_partials(Mover& mover, uint32_t lanes, const Job& mine, Records records,
                                 Part part) const {
    const bool apart = call_.rows_apart();
    const auto record_for = [&](const Records& to, const Job& job, int32_t i, Target target) {
      return to.first +
             (to.packed ? (apart ? i : 0) : (apart ? target.column : job.seat)) * int64_t{to.stride};
    };
    while (lanes != 0) {
      const int32_t first_count = team_.shuffle(int32_t{mine.count}, lowest_bit(lanes));
      if (!call_.aligned || ((Team::kLanes == 1 || !call_.narrow) && first_count > Team::kLanes)) {
        const Job job = team_.shuffle(mine, lowest_bit(lanes));
        const Records to = team_.shuffle(records, lowest_bit(lanes));
        FERRY_ROLLED
        for (int32_t first = 0; first < partials_of(job); ++first) {
          mover.template fan_in<Sum::kPartial>(
              apart ? 1 : job.count, [&](int32_t i) { return own(route_.target(job, first + i).row); },
              record_for(to, job, first, route_.target(job, first)), part);
        }
        lanes &= lanes - 1;
        continue;
      }

      int32_t owner = 0;
      int32_t index = -1;
      for (int32_t used = 0; lanes != 0; lanes &= lanes - 1) {
        const int32_t count = team_.shuffle(int32_t{mine.count}, lowest_bit(lanes));
        if (used + count > Team::kLanes) break;
        if (team_.lane() >= used && team_.lane() < used + count) {
          owner = lowest_bit(lanes);
          index = team_.lane() - used;
        }
        used += count;
      }
      const Job job = team_.shuffle(mine, owner);
      const Records to = team_.shuffle(records, owner);
      Addend addend;
      if (index >= 0) {
        const Target target = route_.target(job, index);
        const Term term = own(target.row);
        addend = {term.row, term.weight, apart || index == job.count - 1, record_for(to, job, index, target)};
      }
      mover.sum_partials(addend, part);
    }
  }
  FERRY_WORK int32_t partials_of(const Job& job) const { return call_.rows_apart() ? job.count : 1; }
  /// The last column of one of them.
  FERRY_WORK int32_t column_of(const Job& job, int32_t partial) const {
    return route_.target(job, call_.rows_apart() ? partial : job.count - 1).column;
  }

  FERRY_WORK Term bias(int32_t token, int32_t index) const {
    return {(index == 0 ? call_.first_bias : call_.second_bias) + token * call_.row_bytes, 1.0F,
            kOneGroup + (call_.rows_apart() ? 0 : index)};
  }

  /// Of the sum of a token on this node, without its biases. If relays pass partials on, of its whole sum.
  FERRY_WORK int32_t count(const Token& token) const {
    if (call_.summation == Summation::kFlat) return route_.chosen_anywhere[token.index];
    return call_.rows_apart() ? shape_.width : token.chosen;
  }

  /// If relays pass partials on, `remote(choice)` is the one whose last column is the choice's, or null.
  template <class Remote>
  FERRY_WORK Awaited at(const Token& token, int32_t position, Remote remote) const {
    if (position >= count(token)) return {};
    if (call_.summation == Summation::kByRank) return of(token, position);
    if (!call_.rows_apart()) {
      const int32_t index = index_by_column({token.index, token.choices, count(token), {}}, position);
      if (!call_.passes_on() || index < token.chosen) return of(token, index);
      return {{remote(token.choices[index]), 1.0F, shape_.rank_of(token.choices[index].expert)}};
    }

    const int32_t chosen = route_.chosen_anywhere[token.index];
    const float weight = call_.topk_weights != nullptr
                             ? call_.topk_weights[int64_t{token.index} * shape_.width + position]
                             : 1;
    const int32_t index = index_of_column(token.choices, chosen, position);
    if (index < 0 ||
        !(shape_.by_expert || index + 1 == chosen || placements.leads(token.choices, index + 1))) {
      return {};
    }
    const Choice choice = token.choices[index];
    const bool left_out = bits_of(weight) == GivenRouting::kLeftOut;
    if (index >= token.chosen) return {{left_out ? nullptr : remote(choice), weight, kOneGroup}};
    if (!placements.kept(choice)) return {};
    int32_t first = index;
    while (!placements.leads(token.choices, first)) --first;
    Awaited awaited = is_staged(choice) ? staged(token, first, position) : in_place(choice);
    awaited.term.weight = weight;
    awaited.term.group = kOneGroup;
    // Its flag is still awaited, or the row could arrive after a later token has taken its place.
    if (left_out) awaited.term = {};
    return awaited;
  }

  /// The partial of the rank of a token's choice `index`, which stands at its first choice there.
  FERRY_WORK Awaited partial(const Token& token, int32_t index) const {
    if (!placements.leads(token.choices, index) || !placements.takes(token.choices, index, token.chosen)) {
      return {};
    }
    return staged(token, index, shape_.seat(shape_.rank_of(token.choices[index].expert), index));
  }

  FERRY_WORK void count_read(const Awaited& awaited) {
    if (awaited.rank == kNobody || awaited.term.staged || awaited.term.row == nullptr) return;
    worker_.count_link(awaited.rank,
                       call_.row_bytes + (placements.of(awaited.rank).factors_offset != 0 ? 4 : 0));
  }

  /// -1 if the column chose nothing.
  FERRY_WORK static int32_t index_of_column(const Choice* choices, int32_t chosen, int32_t column) {
    int32_t index = -1;
    FERRY_UNROLL
    for (int32_t i = 0; i < chosen; ++i) index = choices[i].column == column ? i : index;
    return index;
  }

  /// If relays pass partials on: the record of a column in a message from another node, given the token's
  /// `first`. `RowMessage::kAbsent` if there is none. The caller checks that both lie within the message.
  FERRY_WORK int32_t record_of_column(const std::byte* message, int32_t length, int32_t first,
                                      int32_t column) const {
    const ColumnSet columns = team_.load(reinterpret_cast<const ColumnSet*>(
        message + call_.message.offset_of(length, first) + call_.scalars_offset));
    return columns.has(column) ? first + columns.before(column) : RowMessage::kAbsent;
  }

  /// Collective: whether the experts have written the rows of this lane's job. An acquire must follow.
  FERRY_WORK bool written(const Job& job) const {
    bool all = true;
    FERRY_ROLLED
    for (int32_t i = 0; team_.ballot(all && i < job.count) != 0; ++i) {
      if (all && i < job.count) all = signalled(signal_of(route_.target(job, i).row));
    }
    return all;
  }

  FERRY_WORK bool await_all_experts() {
    return call_.signals == nullptr || worker_.await_experts([&] {
      const int32_t* starts = route_.first_rows_of(worker_.position_of(0));
      bool all = true;
      for_each(team_, experts() * call_.expert_signals, [&](int32_t signal) {
        const int32_t expert = signal / call_.expert_signals;
        const int32_t before = signal % call_.expert_signals * call_.signal_rows;
        all = all && (route_.extents[expert].end - starts[expert] <= before || signalled(signal));
      });
      return team_.ballot(!all) == 0;
    });
  }

 private:
  /// Unlike that of any rank or node.
  static constexpr int32_t kOneGroup = kMaxRanks;

  FERRY_WORK bool is_staged(Choice choice) const {
    const int32_t rank = shape_.rank_of(choice.expert);
    return rank != read_in_place_ && placements.of(rank).direct_offset == Placement::kStaged;
  }

  /// `first` is the token's first choice on the rank, which decides the flag.
  FERRY_WORK Awaited staged(const Token& token, int32_t first, int32_t seat) const {
    const int32_t rank = shape_.rank_of(token.choices[first].expert);
    const Slot slot = worker_.slot(me_);
    return {{slot.data + call_.ring.record_offset(token.spot, seat), 1.0F, rank, true},
            slot.flags + call_.ring.seat_flag(token.spot, shape_.seat(rank, first)),
            rank};
  }

  FERRY_WORK Awaited in_place(Choice choice) const {
    const int32_t rank = shape_.rank_of(choice.expert);
    const int64_t row = placements.row_of(choice);
    if (rank == me_) return {own(row), nullptr, rank};
    const Placement& placement = placements.of(rank);
    std::byte* window = worker_.node.windows[rank];
    const float weight =
        placement.factors_offset != 0 ? at_offset<float>(window, placement.factors_offset)[row] : 1;
    return {{window + placement.direct_offset + row * placement.direct_stride, weight, rank}, nullptr, rank};
  }

  /// What a token's choice `index` adds to its sum.
  FERRY_WORK Awaited of(const Token& token, int32_t index) const {
    const Choice choice = token.choices[index];
    if (is_staged(choice)) return partial(token, index);
    if (!placements.kept(choice) || !(shape_.by_expert || placements.leads(token.choices, index))) return {};
    return in_place(choice);
  }

  /// A token's choices on one rank.
  struct Run {
    int32_t end;
    int32_t last_column;  ///< That is kept, or else its first.
  };
  FERRY_WORK Run run_from(const Token& token, int32_t first) const {
    const bool dropped =
        !call_.passes_on() && placements.of(shape_.rank_of(token.choices[first].expert)).dropped;
    Run run{first + 1, token.choices[first].column};
    FERRY_ROLLED
    for (; run.end < token.chosen && !placements.leads(token.choices, run.end); ++run.end) {
      if (!dropped || placements.kept(token.choices[run.end])) {
        run.last_column = token.choices[run.end].column;
      }
    }
    return run;
  }

  /// The choice at `position` once the ranks are in the order of their last columns.
  FERRY_WORK int32_t index_by_column(const Token& token, int32_t position) const {
    FERRY_ROLLED
    for (int32_t first = 0;;) {
      const Run run = run_from(token, first);
      int32_t index = first + position;
      FERRY_ROLLED
      for (int32_t other = 0; other < token.chosen;) {
        const Run theirs = run_from(token, other);
        if (theirs.last_column < run.last_column) index -= theirs.end - other;
        other = theirs.end;
      }
      if ((index >= first && index < run.end) || run.end == token.chosen) return index;
      first = run.end;
    }
  }

  FERRY_WORK int64_t factors_offset() const {
    return worker_.node.layout.factors_offset(worker_.slot_index());
  }

  FERRY_WORK int32_t experts() const { return shape_.experts_on(worker_.node.group_rank); }
  FERRY_WORK bool signalled(int32_t signal) const {
    return team_.observe(call_.signals + signal) == call_.signal_value;
  }

  /// Outside the masked layout, that of the first expert whose rows end after this one.
  FERRY_WORK int32_t signal_of(int32_t row) const {
    if (route_.expert_rows > 0) {
      return row / route_.expert_rows * call_.expert_signals + row % route_.expert_rows / call_.signal_rows;
    }
    int32_t low = 0;
    for (int32_t high = experts() - 1; low < high;) {
      const int32_t middle = (low + high) / 2;
      if (route_.extents[middle].end > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  Worker<Team>& worker_;
  Team& team_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
  const int32_t read_in_place_;  ///< The rank whose rows always are.
};

}  // namespace ferry
