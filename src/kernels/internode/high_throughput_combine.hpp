// A high-throughput combine across nodes. It makes the sums of high_throughput/sums.hpp in rounds: see
// primitives/rounds.hpp, and the timeline in common/cluster.hpp. A round covers one slice of a chunk of every
// source's tokens, so that a staging area needs room for only a few rounds of partials. In each round a rank
//
//   finishes its own tokens of `kRoundLag` rounds ago, which leaves its node's sum in the output;
//   writes this round's partials, to the ring of a rank of its node or to a remote rank's staging area;
//   as a relay, sums its remote sources' partials of `kRoundLag` rounds ago into their messages;
//   merges the other nodes' sums into its output, `kChunksBehind` chunks behind that.
//
// The rounds order all of this, so within a node no partial needs a signal, and no ring a credit.
//
// Nodes slice chunks differently, but a merge waits only for a chunk that every node sent earlier.
//
// Some orders of summation have no level for nodes. A relay then forwards its remote sources' partials
// without summing them, and a token is finished in the round in which it would have been merged.
#pragma once

#include "kernels/high_throughput/sums.hpp"
#include "kernels/internode/channels.hpp"
#include "kernels/internode/task_cursor.hpp"
#include "kernels/reduce/deep_ep_orders.hpp"

namespace ferry {

template <class Warp, class Reducer, class Order>
class CombineRelay {
 public:
  FERRY_WORK CombineRelay(WarpContext<Warp>& ctx, Reducer& reducer, const CombineCall& call, Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        reducer_(reducer),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        message_(call.message),
        slices_(ceil_div(call.message.chunks.tokens, call.slice_tokens)),
        batch_(tuning.batch),
        sums_(ctx, reducer, call),
        channels_(ctx, call.route, call.message.chunks),
        rounds_(ctx) {}

  FERRY_WORK void run() {
    if (!sums_.start() || !wait_for_headers(ctx_)) return;
    const int32_t last = last_slice();
    TaskCursor<Warp> cursor(ctx_, route_.totals->tasks, batch_);
    const auto task_at = [&](int64_t item) { return warp_.load(route_.tasks + item); };

    for (int32_t round = 0; round < rounds(); ++round) {
      const int32_t summed = round - kRoundLag;
      const int32_t merged = round - merge_lag();
      if (!rounds_.open(round) || !finish(Order::forwarded(call_) ? merged : summed) ||
          !cursor.advance(start_of(round + 1), task_at,
                          [&](const Task& task, bool due) {
                            send_partials(task, due);
                            return true;
                          }) ||
          !sum_for_remote_sources(summed) ||
          (merged >= 0 && !merge(merged / slices_, start_of(merged), start_of(merged + 1)))) {
        return;
      }
      reducer_.flush();
      rounds_.close(round, [&] {
        if (merged >= 0 && ends_chunk(merged)) channels_.credit(channels_.relays(), merged / slices_);
        if (summed == last || (summed >= 0 && summed < last && ends_chunk(summed))) {
          channels_.put_rows(channels_.remote_sources(), summed / slices_, message_);
        }
      });
    }

    // What is left to merge fits the inboxes, so it needs no more rounds.
    if (!rounds_.open(rounds(), 1)) return;
    for (int32_t chunk = first_unmerged() / slices_; chunk <= last / slices_; ++chunk) {
      const int32_t begin = start_of(max(first_unmerged(), chunk * slices_));
      if (!merge(chunk, begin, start_of((chunk + 1) * slices_))) return;
    }
  }

  /// For the last warp.
  FERRY_WORK void complete() {
    for (int32_t chunk = first_unmerged() / slices_; chunk <= last_slice() / slices_; ++chunk) {
      channels_.credit(channels_.relays(), chunk);
    }
    channels_.end_step();
    if (channels_.await_delivery(channels_.remote_sources())) channels_.await_delivery(channels_.relays());
  }

 private:
  FERRY_WORK bool by_column() const { return Order::of(call_) == Summation::kByColumn; }
  FERRY_WORK int32_t merge_lag() const { return kChunksBehind * slices_ + kRoundLag; }
  FERRY_WORK int32_t rounds() const {
    return last_slice() + 1 + (Order::forwarded(call_) ? merge_lag() : kRoundLag);
  }
  FERRY_WORK int32_t first_unmerged() const { return max(0, rounds() - merge_lag()); }
  FERRY_WORK bool ends_chunk(int32_t slice) const { return slice % slices_ == slices_ - 1; }
  FERRY_WORK int32_t start_of(int32_t slice) const {
    return slice / slices_ * message_.chunks.tokens + slice % slices_ * call_.slice_tokens;
  }
  FERRY_WORK int32_t slice_of(int32_t token) const {
    return token / message_.chunks.tokens * slices_ + token % message_.chunks.tokens / call_.slice_tokens;
  }
  FERRY_WORK int32_t last_slice() const { return slice_of(max(route_.totals->max_tokens - 1, 0)); }

  /// A token's ring slot in a staging area, with a flag and a record for each peer index. The flag of a
  /// record that was written also says where its partial comes in the sum.
  struct StagingSlot {
    static constexpr uint64_t kOrders = kMaxTopk;

    uint64_t* flags;
    std::byte* records;
    uint64_t sequence;

    FERRY_WORK uint64_t flag_for(int32_t order) const { return sequence * kOrders + order; }
    FERRY_WORK bool taken(int32_t peer_index) const { return flags[peer_index] - flag_for(0) < kOrders; }
  };
  FERRY_WORK StagingSlot ring_slot_of(int32_t source, int32_t token) const {
    const int32_t slice = slice_of(token);
    const int64_t ring_slot = slice % kRoundsHeld * call_.slice_tokens + token - start_of(slice);
    const RecvStaging staging = ctx_.staging(source);
    return {staging.flags + ring_slot * call_.ring.num_peers,
            staging.data + ring_slot * call_.ring.slot_bytes, sequence(ctx_.epoch, slice)};
  }

  FERRY_WORK bool finish(int32_t slice) {
    if (slice < 0) return true;
    const int32_t chunk = slice / slices_;
    if (Order::forwarded(call_) && slice % slices_ == 0 &&
        !channels_.await_inboxes(channels_.relays(), chunk)) {
      return false;
    }
    const int32_t end = min(start_of(slice + 1), route_.tokens);
    // The last warps take these, since they are the least likely to have a remote source's token to sum.
    for (int32_t token = start_of(slice) + warp_.num_warps() - 1 - rounds_.first_work_item(); token < end;
         token += warp_.num_warps()) {
      int32_t suspect = kNobody;
      const auto remote = [&](TopkEntry entry) {
        return sum_from(node_of(entry), chunk, token, suspect, entry.column);
      };
      sums_.finish(token, Order::forwarded(call_), remote);
      if (!fail_if_any(ctx_, suspect)) return false;
    }
    return true;
  }

  FERRY_WORK void send_partials(Task mine, bool due) {
    const bool is_remote = due && mine.source >= shape_.node_ranks;
    const bool sends =
        is_remote || (due && mine.source != Task::kHole && mine.source != ctx_.node.rank && !sums_.direct());
    if (is_remote && Order::forwarded(call_)) {
      mine.peer_index = static_cast<uint8_t>(route_.last_column(mine));
    }
    const StagingSlot ring_slot = is_remote ? ring_slot_of(mine.source, mine.token) : StagingSlot{};
    Records records{ring_slot.records, static_cast<int32_t>(call_.ring.record_bytes), 0};
    if (sends && !is_remote) records = sums_.in_ring(mine.source, call_.ring.position_of(mine.token));
    const int32_t owner = is_remote ? ctx_.cluster().remote_ranks[mine.source].relay : mine.source;
    sums_.write_partials(warp_.ballot(sends), mine, records, owner);
    // The relay has no routing, so these flags tell it which records were written.
    FERRY_ROLLED
    for (int32_t i = 0; i < (is_remote ? sums_.operands.partials_of(mine) : 0); ++i) {
      const int32_t peer_index =
          Order::forwarded(call_) ? sums_.operands.column_of(mine, i) : mine.peer_index;
      ring_slot.flags[peer_index] = ring_slot.flag_for(by_column() ? route_.last_column(mine) : 0);
    }
    if (is_remote) count_link(ctx_, owner, sizeof *ring_slot.flags);
    warp_.sync();
  }

  FERRY_WORK bool sum_for_remote_sources(int32_t slice) {
    if (slice < 0) return true;
    const PeerSet remote_sources = channels_.remote_sources();
    const int32_t chunk = slice / slices_;
    if (slice % slices_ == 0 && !channels_.await_outboxes(remote_sources, chunk)) return false;
    const int32_t work_items = remote_sources.count * (start_of(slice + 1) - start_of(slice));
    for (int32_t work_item = rounds_.first_work_item(); work_item < work_items;
         work_item += warp_.num_warps()) {
      const int32_t token = start_of(slice) + work_item / remote_sources.count;
      const int32_t batch = remote_sources.batch(work_item % remote_sources.count);
      if (token < batch) {
        sum_for_remote_source(remote_sources.peers[work_item % remote_sources.count], chunk, token, batch);
      }
    }
    return true;
  }

  FERRY_WORK void sum_for_remote_source(Peer remote_source, int32_t chunk, int32_t token, int32_t batch) {
    const StagingSlot ring_slot = ring_slot_of(remote_source.position, token);
    const auto partial = [&](int32_t peer_index) {
      return peer_index >= 0 && ring_slot.taken(peer_index)
                 ? ring_slot.records + peer_index * call_.ring.record_bytes
                 : nullptr;
    };
    int32_t taken = 0;
    for_each(warp_, call_.ring.num_peers,
             [&](int32_t peer_index) { taken += ring_slot.taken(peer_index) ? 1 : 0; });
    const int32_t records = min(total(warp_, taken), Order::forwarded(call_) ? shape_.num_topk : 1);
    const int32_t first = warp_.shuffle(
        records > 0 && warp_.lane() == 0 ? channels_.reserve(remote_source, chunk, records) : 0, 0);
    if (warp_.lane() == 0) {
      channels_.head_out(remote_source, chunk).indices[token - chunk * message_.chunks.tokens] =
          records > 0 ? static_cast<uint16_t>(first) : RowMessage::kNoRecord;
    }
    if (records == 0) return;

    std::byte* sum = channels_.outbox(remote_source, chunk) +
                     message_.offset_of(message_.chunks.length(batch, chunk), first);
    ColumnSet forwarded_columns{};
    FERRY_ROLLED
    for (int32_t record = 0, next = 0; record < records; ++record, ++next) {
      while (Order::forwarded(call_) && !ring_slot.taken(next)) ++next;
      forwarded_columns.add(next);
      reducer_.template reduce<Sum::kNode>(
          Order::forwarded(call_) ? 1 : (by_column() ? shape_.num_topk : call_.ring.num_peers),
          [&](int32_t i) {
            std::byte* row = partial(by_column() ? peer_of_column(ring_slot, i) : next + i);
            return Operand{.row = row, .group = i, .in_ring = row != nullptr, .is_record = true};
          },
          sum + record * message_.record_bytes, {});
    }
    if (Order::forwarded(call_) && warp_.lane() == 0) {
      warp_.store(at_offset<ColumnSet>(sum, call_.tail_offset()), forwarded_columns);
    }
    const int32_t columns = shape_.max_columns();
    for_each(warp_, call_.scalars.present ? call_.ring.num_peers * columns : 0, [&](int32_t i) {
      std::byte* from = partial(i / columns);
      at_offset<float>(sum, call_.tail_offset())[i] =
          from != nullptr ? at_offset<float>(from, call_.tail_offset())[i % columns] : 0;
    });
  }

  /// The peer index of the partial whose last column is `column`, or -1.
  FERRY_WORK int32_t peer_of_column(const StagingSlot& ring_slot, int32_t column) const {
    int32_t found = -1;
    FERRY_ROLLED
    for (int32_t peer_index = 0; peer_index < call_.ring.num_peers; ++peer_index) {
      if (ring_slot.flags[peer_index] == ring_slot.flag_for(column)) found = peer_index;
    }
    return found;
  }

  /// The entry's node, as an index among the other nodes, or -1 for this one.
  FERRY_WORK int32_t node_of(TopkEntry entry) const {
    const int32_t rank = shape_.rank_of(entry.expert);
    return rank < shape_.node_ranks ? -1 : ctx_.cluster().remote_ranks[rank].node;
  }

  /// The sum that another node sent for a token, or the partial of a `column` that it forwarded. Null if it
  /// sent none.
  FERRY_WORK std::byte* sum_from(int32_t node, int32_t chunk, int32_t token, int32_t& suspect,
                                 int32_t column = -1) const {
    const Peer relay = ctx_.cluster().relays[node];
    std::byte* message = channels_.inbox(relay, chunk);
    const int32_t length = message_.chunks.length(route_.tokens, chunk);
    const int32_t records = column >= 0 ? length * shape_.num_topk : length;
    int32_t record = channels_.head_in(relay, chunk).indices[token - chunk * message_.chunks.tokens];
    if (column >= 0 && record < records) {
      record = record_of_column(warp_, call_, message, length, record, column);
    }
    if (record >= records && record != RowMessage::kNoRecord) suspect = relay.position;
    return record < records ? message + message_.offset_of(length, record) : nullptr;
  }

  static constexpr int32_t kNoNode = -2;

  /// The node whose sum comes at `position` in the token's total, numbered as by `node_of`.
  FERRY_WORK int32_t node_at(int32_t token, int32_t position) const {
    const int32_t before = ctx_.connections().nodes_before;
    if (!by_column()) return position == before ? -1 : position - (position > before ? 1 : 0);
    const TopkEntry* topk_entries = route_.topk_entries_of(token);
    const int32_t chosen = route_.chosen_anywhere[token];
    const int32_t index = entry_of_column(topk_entries, chosen, position);
    if (index < 0) return kNoNode;
    bool last = true;
    FERRY_ROLLED
    for (int32_t i = 0; i < chosen; ++i) {
      last = last &&
             (topk_entries[i].column <= position || node_of(topk_entries[i]) != node_of(topk_entries[index]));
    }
    return last ? node_of(topk_entries[index]) : kNoNode;
  }

  /// The `Operand::group` of the node at `position`.
  FERRY_WORK int32_t group_at(int32_t token, int32_t position) const {
    int32_t group = position;
    FERRY_ROLLED
    for (int32_t earlier = 0; earlier < (call_.terms != 0 ? position : 0); ++earlier) {
      if (node_at(token, earlier) == kNoNode) --group;
    }
    return group;
  }

  /// Writes one of a token's output rows. This node's sum lies in the last, so that one is written last.
  /// Summing in place is safe: a reducer reads each piece of its operands before it writes that piece.
  FERRY_WORK bool add_nodes(int32_t chunk, int32_t token, int32_t term, int32_t positions) {
    int32_t suspect = kNobody;
    const auto operand_of = [&](int32_t i) -> Operand {
      if (i < call_.biases.count) return sums_.operands.bias(token, i);
      const int32_t node = node_at(token, i - call_.biases.count);
      const int32_t group = group_at(token, i - call_.biases.count);
      if (node == kNoNode || !call_.is_in_term(group, term)) return {};
      if (node >= 0) return {.row = sum_from(node, chunk, token, suspect), .group = group, .is_record = true};
      return {route_.chosen[token] > 0 ? call_.output_row(token, call_.rows_per_token() - 1) : nullptr, 1.0F,
              group};
    };
    reducer_.template reduce<Sum::kFinal>(call_.biases.count + positions, operand_of,
                                          call_.output_row(token, term), {});
    if (call_.terms != 0) warp_.sync();
    return fail_if_any(ctx_, suspect);
  }

  FERRY_WORK bool merge(int32_t chunk, int32_t begin, int32_t end) {
    const PeerSet relays = channels_.relays();
    if (Order::forwarded(call_) || !channels_.has(relays, 0, chunk)) return true;
    if (begin == chunk * message_.chunks.tokens && !channels_.await_inboxes(relays, chunk)) return false;
    const int32_t num_warps = warp_.num_warps();
    for (int32_t token = begin + (rounds_.first_work_item() + num_warps / 2) % num_warps;
         token < min(end, route_.tokens); token += num_warps) {
      // This node's sum is quantised like the others', even if it is the only one.
      const bool changes = call_.biases.count != 0 || quantizes<Reducer>(call_) || call_.terms != 0;
      if (!changes && route_.chosen[token] == route_.chosen_anywhere[token]) continue;
      FERRY_ROLLED
      for (int32_t term = 0; term < call_.rows_per_token(); ++term) {
        if (!add_nodes(chunk, token, term, by_column() ? shape_.num_topk : relays.count + 1)) return false;
      }
      if (call_.scalars.present) {
        call_.scalars.summed ? add_scalars(chunk, token) : merge_scalars(chunk, token);
      }
    }
    return true;
  }

  FERRY_WORK void add_scalars(int32_t chunk, int32_t token) {
    for_each(warp_, shape_.num_topk, [&](int32_t column) {
      float& out = call_.scalars.out[int64_t{token} * shape_.num_topk + column];
      FERRY_ROLLED
      for (int32_t node = 0; node < ctx_.connections().relays; ++node) {
        int32_t checked = kNobody;
        std::byte* sum = sum_from(node, chunk, token, checked);
        const int32_t num_peers =
            sum != nullptr ? min<int32_t>(ctx_.cluster().relays[node].node_ranks, shape_.num_topk) : 0;
        FERRY_ROLLED
        for (int32_t peer_index = 0; peer_index < num_peers; ++peer_index) {
          out += at_offset<float>(sum, call_.tail_offset())[peer_index * shape_.num_topk + column];
        }
      }
    });
  }

  FERRY_WORK void merge_scalars(int32_t chunk, int32_t token) {
    const TopkEntry* topk_entries = route_.topk_entries_of(token);
    const int32_t local = route_.chosen[token];
    for_each(warp_, route_.chosen_anywhere[token] - local, [&](int32_t i) {
      const TopkEntry entry = topk_entries[local + i];
      const int32_t rank = shape_.rank_of(entry.expert);
      const int32_t node = ctx_.cluster().remote_ranks[rank].node;
      const Peer relay = ctx_.cluster().relays[node];
      int32_t checked = kNobody;
      std::byte* sum = sum_from(node, chunk, token, checked);
      if (sum == nullptr) return;
      int32_t lower = 0;  // Top-k entries on that node's lower ranks.
      for (int32_t other = local; other < local + i; ++other) {
        const int32_t theirs = shape_.rank_of(topk_entries[other].expert);
        lower += theirs >= relay.node_first && theirs < rank;
      }
      const int32_t peer_index = shape_.peer_index_among(relay.node_ranks, rank - relay.node_first, lower);
      call_.scalars.out[int64_t{token} * shape_.num_topk + entry.column] = at_offset<float>(
          sum, call_.tail_offset())[peer_index * shape_.max_columns() + shape_.local_column(entry)];
    });
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Reducer& reducer_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const RowMessage& message_;
  const int32_t slices_;  ///< In a chunk.
  const int32_t batch_;
  Sums<Warp, Reducer, Order, true> sums_;
  Channels<Warp> channels_;
  Rounds<Warp> rounds_;
};

}  // namespace ferry
