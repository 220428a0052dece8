// The operands of a combine's sums: where each lies, and when the experts have written it.
#pragma once

#include "kernels/plan/row_offsets.hpp"

namespace ferry {

/// An operand of a token's sum, and the flag that says it has arrived.
struct Awaited {
  Operand operand;
  const uint64_t* flag = nullptr;
  int32_t rank = kNobody;  ///< Of this node, whose row or partial it is.
};

/// A token's top-k entries. Those on this node come first.
struct Token {
  int32_t index;
  const TopkEntry* topk_entries;
  int32_t chosen;
  Ring::Position ring_pos;
};

/// Where a task's partials go.
struct Records {
  std::byte* first = nullptr;
  int32_t stride = 0;
  int32_t packed = 0;  ///< Whether they follow each other, and not each take their peer index.
};

template <class Warp>
class Operands {
 public:
  /// `own_rows_in_ring`: whether this rank's rows for its own tokens lie in the ring, like any other rank's.
  FERRY_WORK Operands(WarpContext<Warp>& ctx, const CombineCall& call, bool own_rows_in_ring = false)
      : row_offsets(ctx, call.route),
        ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        me_(ctx.node.rank),
        read_in_place_(own_rows_in_ring ? kNobody : me_) {}

  PeerRowOffsets<Warp> row_offsets;

  FERRY_WORK void send_row_offsets(bool flag) {
    row_offsets.send({0,
                      call_.direct_offset,
                      call_.input_stride,
                      call_.weights != nullptr ? weights_offset() : 0,
                      {},
                      false},
                     0, flag);
  }

  /// For peers that read this rank's rows in place. The warps share the rows.
  FERRY_WORK void publish_weights() {
    const int64_t step = int64_t{warp_.num_warps()} * Warp::kLanes;
    FERRY_UNROLL
    for (int64_t row = warp_.index() * Warp::kLanes + warp_.lane(); row < call_.rows; row += step) {
      at_offset<float>(ctx_.node.windows[me_], weights_offset())[row] = call_.weights[row];
    }
  }

  FERRY_WORK Operand own(int64_t row) const {
    return {call_.input + row * call_.input_stride, call_.weights != nullptr ? call_.weights[row] : 1.0F,
            me_};
  }

  FERRY_WORK Token token(int32_t index, Ring::Position ring_pos) const {
    return {index, route_.topk_entries_of(index), route_.chosen[index], ring_pos};
  }

  /// Writes the partials of the tasks in `lanes`, as many at once as their rows fill the lanes.
  template <class Reducer>
  FERRY_WORK void write_partials(Reducer& reducer, uint32_t lanes, const Task& mine, Records records,
                                 Part part) const {
    const bool apart = call_.rows_apart();
    const auto record_for = [&](const Records& to, const Task& task, int32_t i, Target target) {
      return to.first +
             (to.packed ? (apart ? i : 0) : (apart ? target.column : task.peer_index)) * int64_t{to.stride};
    };
    while (lanes != 0) {
      const int32_t first_count = warp_.shuffle(int32_t{mine.count}, lowest_bit(lanes));
      if (!call_.aligned || ((Warp::kLanes == 1 || !call_.narrow) && first_count > Warp::kLanes)) {
        const Task task = warp_.shuffle(mine, lowest_bit(lanes));
        const Records to = warp_.shuffle(records, lowest_bit(lanes));
        FERRY_ROLLED
        for (int32_t first = 0; first < partials_of(task); ++first) {
          reducer.template reduce<Sum::kPartial>(
              apart ? 1 : task.count, [&](int32_t i) { return own(route_.target(task, first + i).row); },
              record_for(to, task, first, route_.target(task, first)), part);
        }
        lanes &= lanes - 1;
        continue;
      }

      int32_t owner = 0;
      int32_t index = -1;
      for (int32_t used = 0; lanes != 0; lanes &= lanes - 1) {
        const int32_t count = warp_.shuffle(int32_t{mine.count}, lowest_bit(lanes));
        if (used + count > Warp::kLanes) break;
        if (warp_.lane() >= used && warp_.lane() < used + count) {
          owner = lowest_bit(lanes);
          index = warp_.lane() - used;
        }
        used += count;
      }
      const Task task = warp_.shuffle(mine, owner);
      const Records to = warp_.shuffle(records, owner);
      PartialOperand operand;
      if (index >= 0) {
        const Target target = route_.target(task, index);
        const Operand row = own(target.row);
        operand = {row.row, row.weight, apart || index == task.count - 1,
                   record_for(to, task, index, target)};
      }
      reducer.sum_partials(operand, part);
    }
  }
  FERRY_WORK int32_t partials_of(const Task& task) const { return call_.rows_apart() ? task.count : 1; }
  /// The last column of one of them.
  FERRY_WORK int32_t column_of(const Task& task, int32_t partial) const {
    return route_.target(task, call_.rows_apart() ? partial : task.count - 1).column;
  }

  FERRY_WORK Operand bias(int32_t token, int32_t index) const {
    return {(index == 0 ? call_.first_bias : call_.second_bias) + token * call_.row_bytes, 1.0F,
            kOneGroup + (call_.rows_apart() ? 0 : index)};
  }

  /// Of the sum of a token on this node, without its biases. If relays pass partials on, of its whole sum.
  FERRY_WORK int32_t count(const Token& token) const {
    if (call_.summation == Summation::kFlat) return route_.chosen_anywhere[token.index];
    return call_.rows_apart() ? shape_.num_topk : token.chosen;
  }

  /// If relays pass partials on, `remote(topk_entry)` is the one whose last column is the top-k entry's, or
  /// null.
  template <class Remote>
  FERRY_WORK Awaited at(const Token& token, int32_t position, Remote remote) const {
    if (position >= count(token)) return {};
    if (call_.summation == Summation::kByRank) return of(token, position);
    if (!call_.rows_apart()) {
      const int32_t index = index_by_column({token.index, token.topk_entries, count(token), {}}, position);
      if (!call_.passes_on() || index < token.chosen) return of(token, index);
      return {{remote(token.topk_entries[index]), 1.0F, shape_.rank_of(token.topk_entries[index].expert)}};
    }

    const int32_t chosen = route_.chosen_anywhere[token.index];
    const float weight = call_.topk_weights != nullptr
                             ? call_.topk_weights[int64_t{token.index} * shape_.num_topk + position]
                             : 1;
    const int32_t index = index_of_column(token.topk_entries, chosen, position);
    if (index < 0 ||
        !(shape_.by_expert || index + 1 == chosen || row_offsets.leads(token.topk_entries, index + 1))) {
      return {};
    }
    const TopkEntry topk_entry = token.topk_entries[index];
    const bool left_out = bits_of(weight) == GivenRouting::kLeftOut;
    if (index >= token.chosen) return {{left_out ? nullptr : remote(topk_entry), weight, kOneGroup}};
    if (!row_offsets.kept(topk_entry)) return {};
    int32_t first = index;
    while (!row_offsets.leads(token.topk_entries, first)) --first;
    Awaited awaited = is_in_ring(topk_entry) ? in_ring(token, first, position) : in_place(topk_entry);
    awaited.operand.weight = weight;
    awaited.operand.group = kOneGroup;
    // Its flag is still awaited, or the row could arrive after a later token has taken its place.
    if (left_out) awaited.operand = {};
    return awaited;
  }

  /// The partial of the rank of a token's top-k entry `index`, which stands at its first top-k entry there.
  FERRY_WORK Awaited partial(const Token& token, int32_t index) const {
    if (!row_offsets.leads(token.topk_entries, index) ||
        !row_offsets.takes(token.topk_entries, index, token.chosen)) {
      return {};
    }
    return in_ring(token, index, shape_.peer_index(shape_.rank_of(token.topk_entries[index].expert), index));
  }

  FERRY_WORK void count_read(const Awaited& awaited) {
    if (awaited.rank == kNobody || awaited.operand.in_ring || awaited.operand.row == nullptr) return;
    ctx_.count_link(awaited.rank,
                    call_.row_bytes + (row_offsets.of(awaited.rank).weights_offset != 0 ? 4 : 0));
  }

  /// -1 if the column chose nothing.
  FERRY_WORK static int32_t index_of_column(const TopkEntry* topk_entries, int32_t chosen, int32_t column) {
    int32_t index = -1;
    FERRY_UNROLL
    for (int32_t i = 0; i < chosen; ++i) index = topk_entries[i].column == column ? i : index;
    return index;
  }

  /// If relays pass partials on: the record of a column in a message from another node, given the token's
  /// `first`. `RowMessage::kNoRecord` if there is none. The caller checks that both lie within the message.
  FERRY_WORK int32_t record_of_column(const std::byte* message, int32_t length, int32_t first,
                                      int32_t column) const {
    const ColumnSet columns = warp_.load(reinterpret_cast<const ColumnSet*>(
        message + call_.message.offset_of(length, first) + call_.scalars_offset));
    return columns.has(column) ? first + columns.before(column) : RowMessage::kNoRecord;
  }

  /// Collective: whether the experts have written the rows of this lane's task. An acquire must follow.
  FERRY_WORK bool written(const Task& task) const {
    bool all = true;
    FERRY_ROLLED
    for (int32_t i = 0; warp_.ballot(all && i < task.count) != 0; ++i) {
      if (all && i < task.count) all = signalled(signal_of(route_.target(task, i).row));
    }
    return all;
  }

  FERRY_WORK bool await_all_experts() {
    return call_.signals == nullptr || ctx_.await_experts([&] {
      const int32_t* starts = route_.first_rows_of(ctx_.position_of(0));
      bool all = true;
      for_each(warp_, experts() * call_.expert_signals, [&](int32_t signal) {
        const int32_t expert = signal / call_.expert_signals;
        const int32_t before = signal % call_.expert_signals * call_.signal_rows;
        all = all && (route_.extents[expert].end - starts[expert] <= before || signalled(signal));
      });
      return warp_.ballot(!all) == 0;
    });
  }

 private:
  /// Unlike that of any rank or node.
  static constexpr int32_t kOneGroup = kMaxRanks;

  FERRY_WORK bool is_in_ring(TopkEntry topk_entry) const {
    const int32_t rank = shape_.rank_of(topk_entry.expert);
    return rank != read_in_place_ && row_offsets.of(rank).direct_offset == RowOffsets::kNotDirect;
  }

  /// `first` is the token's first top-k entry on the rank, which decides the flag.
  FERRY_WORK Awaited in_ring(const Token& token, int32_t first, int32_t peer_index) const {
    const int32_t rank = shape_.rank_of(token.topk_entries[first].expert);
    const Slot slot = ctx_.slot(me_);
    return {{slot.data + call_.ring.record_offset(token.ring_pos, peer_index), 1.0F, rank, true},
            slot.flags + call_.ring.peer_flag(token.ring_pos, shape_.peer_index(rank, first)),
            rank};
  }

  FERRY_WORK Awaited in_place(TopkEntry topk_entry) const {
    const int32_t rank = shape_.rank_of(topk_entry.expert);
    const int64_t row = row_offsets.row_of(topk_entry);
    if (rank == me_) return {own(row), nullptr, rank};
    const RowOffsets& offsets = row_offsets.of(rank);
    std::byte* window = ctx_.node.windows[rank];
    const float weight =
        offsets.weights_offset != 0 ? at_offset<float>(window, offsets.weights_offset)[row] : 1;
    return {{window + offsets.direct_offset + row * offsets.direct_stride, weight, rank}, nullptr, rank};
  }

  /// What a token's top-k entry `index` adds to its sum.
  FERRY_WORK Awaited of(const Token& token, int32_t index) const {
    const TopkEntry topk_entry = token.topk_entries[index];
    if (is_in_ring(topk_entry)) return partial(token, index);
    if (!row_offsets.kept(topk_entry) || !(shape_.by_expert || row_offsets.leads(token.topk_entries, index)))
      return {};
    return in_place(topk_entry);
  }

  /// A token's top-k entries on one rank.
  struct Run {
    int32_t end;
    int32_t last_column;  ///< That is kept, or else its first.
  };
  FERRY_WORK Run run_from(const Token& token, int32_t first) const {
    const bool dropped =
        !call_.passes_on() && row_offsets.of(shape_.rank_of(token.topk_entries[first].expert)).dropped;
    Run run{first + 1, token.topk_entries[first].column};
    FERRY_ROLLED
    for (; run.end < token.chosen && !row_offsets.leads(token.topk_entries, run.end); ++run.end) {
      if (!dropped || row_offsets.kept(token.topk_entries[run.end])) {
        run.last_column = token.topk_entries[run.end].column;
      }
    }
    return run;
  }

  /// The top-k entry at `position` once the ranks are in the order of their last columns.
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

  FERRY_WORK int64_t weights_offset() const { return ctx_.node.layout.weights_offset(ctx_.slot_index()); }

  FERRY_WORK int32_t experts() const { return shape_.experts_on(ctx_.node.group_rank); }
  FERRY_WORK bool signalled(int32_t signal) const {
    return warp_.load_flag(call_.signals + signal) == call_.signal_value;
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

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
  const int32_t read_in_place_;  ///< The rank whose rows always are.
};

}  // namespace ferry
