// Finds the rows that a combine sums, for both modes. On an expert's rank they are the input rows of a task,
// whose sum is a partial. On the token's rank they are those partials, or rows that it reads in place.
#pragma once

#include "kernels/plan/row_offsets.hpp"
#include "kernels/reduce/direct_rows.hpp"
#include "kernels/reduce/saved_inputs.hpp"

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
  int32_t packed = 0;  ///< Whether they follow each other. Otherwise each lies at its peer index.
};

/// An `Operand::group` that differs from that of any rank or node.
inline constexpr int32_t kOneGroup = kMaxRanks;

/// Where this rank keeps its rows and their weights.
template <class Warp>
FERRY_WORK RowOffsets own_row_offsets(const WarpContext<Warp>& ctx, const CombineCall& call) {
  const int64_t weights = call.weights != nullptr ? ctx.node.layout.weights_offset(ctx.slot_index()) : 0;
  return {0, call.direct_offset, call.input_stride, weights, {}, false};
}

/// Copies the weights into the window, for peers that read this rank's rows in place. All warps share this.
template <class Warp>
FERRY_WORK void publish_weights(WarpContext<Warp>& ctx, const CombineCall& call) {
  Warp& warp = ctx.warp;
  float* to = at_offset<float>(ctx.node.windows[ctx.node.rank], own_row_offsets(ctx, call).weights_offset);
  FERRY_ROLLED
  for (int64_t row = warp.index() * Warp::kLanes + warp.lane(); row < call.rows;
       row += warp.num_warps() * Warp::kLanes) {
    to[row] = call.weights[row];
  }
}

/// For all warps, at the start of a high-throughput combine. Returns whether they have written any weights,
/// which a barrier must then follow.
template <class Order, class Warp>
FERRY_WORK bool prepare_weights(WarpContext<Warp>& ctx, const CombineCall& call) {
  const bool publishes = call.direct_offset != RowOffsets::kNotDirect && call.weights != nullptr;
  const bool matches =
      Order::rows_apart(call) && call.token_weights.given_ids != nullptr && call.halves.sends();
  if (publishes) publish_weights(ctx, call);
  if (matches) CombineInputs<Warp>(ctx, call).match_weights();
  return publishes || matches;
}

/// `Order` is an `Orders`: see summation.hpp. With `kInRounds`, a partial has no flag. After a local pass
/// it lies in the send buffer of the expert's rank: see high_throughput/buffered_combine.hpp.
template <class Warp, class Order, bool kInRounds = false>
class Operands {
 public:
  /// `own_rows_in_ring`: whether this rank's rows for its own tokens lie in the ring, like any other rank's.
  /// With `tagged`, all partials lie in the tagged area in place of the ring. For `low_latency`, see
  /// `PeerRowOffsets`.
  FERRY_WORK Operands(WarpContext<Warp>& ctx, const CombineCall& call, bool own_rows_in_ring = false,
                      bool tagged = false, bool low_latency = false)
      : row_offsets(ctx, call.route, low_latency),
        ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        me_(ctx.node.rank),
        read_in_place_(own_rows_in_ring ? kNobody : me_),
        tagged_(tagged) {}

  PeerRowOffsets<Warp> row_offsets;

  /// Whether `record` lies in a peer's window.
  FERRY_WORK bool reads_peers() const { return kInRounds && call_.buffer.has_local_pass(); }

  FERRY_WORK void send_row_offsets(bool flag) { row_offsets.send(own_row_offsets(ctx_, call_), 0, flag); }

  FERRY_WORK Operand own(int64_t row) const {
    return {call_.input + row * call_.input_stride, call_.weights != nullptr ? call_.weights[row] : 1.0F,
            me_};
  }

  /// The weight that the token's rank gives a column. No header follows the matching of a whole call's
  /// weights if its partials are tagged, so the warp then matches this one for itself.
  FERRY_WORK float token_weight(int32_t token, int32_t column) const {
    const CombineCall::TokenWeights& weights = call_.token_weights;
    if (tagged_ && weights.given_ids != nullptr && call_.halves.sends()) {
      return CombineInputs<Warp>(ctx_, call_).match(token, column).weight;
    }
    return weights.values != nullptr ? weights.values[int64_t{token} * shape_.num_topk + column] : 1;
  }

  FERRY_WORK Token token(int32_t index, Ring::Position ring_pos) const {
    return {index, route_.topk_entries_of(index), route_.chosen[index], ring_pos};
  }

  /// Writes the partials of the tasks in `lanes`, as many at once as their rows fill the lanes.
  template <class Reducer>
  FERRY_WORK void write_partials(Reducer& reducer, uint32_t lanes, const Task& mine, Records records,
                                 Part part) const {
    const bool apart = Order::rows_apart(call_);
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
  FERRY_WORK int32_t partials_of(const Task& task) const { return Order::rows_apart(call_) ? task.count : 1; }
  /// The last column among the rows of one of a task's partials.
  FERRY_WORK int32_t column_of(const Task& task, int32_t partial) const {
    return route_.target(task, Order::rows_apart(call_) ? partial : task.count - 1).column;
  }

  FERRY_WORK Operand bias(int32_t token, int32_t index) const {
    return {(index == 0 ? call_.biases.first : call_.biases.second) + token * call_.row_bytes, 1.0F,
            kOneGroup + (Order::rows_apart(call_) ? 0 : index)};
  }

  FERRY_WORK const CombineCall& call() const { return call_; }

  /// These two give the operands of a token's sum in the call's order.
  FERRY_WORK int32_t count(const Token& token) const {
    return Order::visit(call_, [&](auto order) { return order.count(*this, token); });
  }
  template <class Remote>
  FERRY_WORK Awaited at(const Token& token, int32_t index, Remote remote) const {
    if (index >= count(token)) return {};
    return Order::visit(call_, [&](auto order) { return order.operand(*this, token, index, remote); });
  }
  /// The same, with the first `biases` biases before them.
  template <class Remote>
  FERRY_WORK Awaited after_biases(int32_t biases, const Token& token, int32_t index, Remote remote) const {
    return index < biases ? Awaited{bias(token.index, index)} : at(token, index - biases, remote);
  }

  /// The partial from the rank of the token's top-k entry `index`, if that is its first entry on that rank.
  FERRY_WORK Awaited partial(const Token& token, int32_t index) const {
    if (!row_offsets.first_on_rank(token.topk_entries, index) ||
        !row_offsets.takes(token.topk_entries, index, token.chosen)) {
      return {};
    }
    return in_ring(token, index, shape_.peer_index(shape_.rank_of(token.topk_entries[index].expert), index));
  }

  /// A quantised call reads only records from its peers.
  template <class Reducer>
  FERRY_WORK void count_read(const Awaited& awaited) {
    if (awaited.rank == kNobody || awaited.operand.in_ring || awaited.operand.row == nullptr) return;
    const bool weighted =
        !row_offsets.has_direct_rows(awaited.rank) && row_offsets.of(awaited.rank).weights_offset != 0 &&
        !(kInRounds && row_offsets.of(awaited.rank).direct_offset == RowOffsets::kNotDirect);
    count_link(ctx_, awaited.rank, sum_bytes<Reducer>(call_) + (weighted ? 4 : 0));
  }

  FERRY_WORK bool is_in_ring(TopkEntry entry) const {
    const int32_t rank = shape_.rank_of(entry.expert);
    return tagged_ || (rank != read_in_place_ && !row_offsets.has_direct_rows(rank) &&
                       row_offsets.of(rank).direct_offset == RowOffsets::kNotDirect);
  }

  /// `first` is the token's first top-k entry on the rank, which decides the flag.
  FERRY_WORK Awaited in_ring(const Token& token, int32_t first, int32_t peer_index) const {
    const int32_t rank = shape_.rank_of(token.topk_entries[first].expert);
    const Slot slot = ctx_.slot(me_);
    if (tagged_) {
      return {
          {slot.tagged + call_.tagged.offset_of(token.index, peer_index), 1.0F, rank, true}, nullptr, rank};
    }
    const Operand operand{.row = record(token, rank, peer_index),
                          .group = rank,
                          .in_ring = !reads_peers(),
                          .remote = reads_peers(),
                          .is_record = true};
    if constexpr (kInRounds) return {operand, nullptr, rank};
    return {operand, slot.flags + call_.ring.peer_flag(token.ring_pos, shape_.peer_index(rank, first)), rank};
  }

  /// The record that holds a rank's partial for one of this rank's tokens.
  FERRY_WORK std::byte* record(const Token& token, int32_t rank, int32_t peer_index) const {
    std::byte* data = ctx_.slot(me_).data;
    if (reads_peers()) {
      const SendBuffer& buffer = call_.buffer;
      return buffer.record(ctx_.node, rank, buffer.table_entry(data, token.index, peer_index));
    }
    return data + call_.ring.record_offset(token.ring_pos, peer_index);
  }

  FERRY_WORK Awaited in_place(TopkEntry entry) const {
    const int32_t rank = shape_.rank_of(entry.expert);
    if (row_offsets.has_direct_rows(rank)) {
      const DirectRows rows = load_direct_rows(ctx_, shape_, entry.expert);
      return {
          {rows.row(ctx_.node.windows[rank], entry.position), 1.0F, rank, false, rank != me_}, nullptr, rank};
    }
    const int64_t row = row_offsets.row_of(entry);
    if (rank == me_) return {own(row), nullptr, rank};
    const RowOffsets& offsets = row_offsets.of(rank);
    std::byte* window = ctx_.node.windows[rank];
    // Nothing uses the weight before the row has arrived, so the two share one trip over the link.
    const float weight =
        offsets.weights_offset != 0 ? at_offset<float>(window, offsets.weights_offset)[row] : 1;
    return {{window + offsets.direct_offset + row * offsets.direct_stride, weight, rank, false, true},
            nullptr,
            rank};
  }

  /// What a token's top-k entry `index` adds to its sum.
  FERRY_WORK Awaited of_entry(const Token& token, int32_t index) const {
    const TopkEntry entry = token.topk_entries[index];
    if (is_in_ring(entry)) return partial(token, index);
    if (!row_offsets.kept(entry) ||
        !(shape_.by_expert || row_offsets.first_on_rank(token.topk_entries, index))) {
      return {};
    }
    return in_place(entry);
  }

 private:
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
  const int32_t read_in_place_;  ///< The rank whose rows are always read in place, if any.
  const bool tagged_;
};

}  // namespace ferry
