// Planning a high-throughput dispatch across nodes: the `Relay` part of plan/plan.hpp. A source sends its
// relay on each node its counts, and its top-k entries for that node. The relay checks them and writes them
// to the source's staging area, where the node reads them as it reads the lists of its own ranks.
#pragma once

#include "kernels/internode/packets.hpp"
#include "kernels/plan/lists.hpp"

namespace ferry {

template <class Warp>
class ListRelay {
 public:
  static constexpr bool kAcross = true;

  FERRY_WORK ListRelay(WarpContext<Warp>& ctx, const PlanCall& call)
      : ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        chunks_{call.lists.tokens()},
        channels_(ctx, call.route, chunks_, call.step == PlanStep::kLists ? 1 : 0) {}

  /// For all warps, before the first message of the call.
  FERRY_WORK bool open() { return clear_channels(ctx_, call_); }

  FERRY_WORK bool await_outboxes(int32_t round) {
    return channels_.await_outboxes(channels_.relays(), round);
  }

  /// Where the counts for a rank of another node go: one per expert, and then its tokens.
  FERRY_WORK int32_t* counts_for(int32_t position) const {
    const Peer relay = ctx_.cluster().relays[ctx_.cluster().remote_ranks[position].node];
    return ListMessage::counts_in(channels_.outbox(relay, 0)) +
           (position - relay.node_first) * counts_per_rank();
  }

  /// Packs a tile of this rank's tokens for every other node. A lane takes a token.
  FERRY_WORK void pack(int32_t round, int32_t tile) {
    const PeerSet relays = channels_.relays();
    const int32_t length = chunks_.length(route_.tokens, round);
    for (int32_t base = tile * kTileTokens; base < min(length, (tile + 1) * kTileTokens);
         base += Warp::kLanes) {
      const int32_t at = base + warp_.lane();
      const int32_t token = round * chunks_.tokens + min(at, length - 1);
      const TopkEntry* topk_entries = route_.topk_entries_of(token);
      int32_t next = route_.chosen[token];
      const int32_t end = at < length ? route_.chosen_anywhere[token] : next;
      for (int32_t index = 0; index < relays.count; ++index) {
        const Peer relay = relays.peers[index];
        const int32_t first_expert = relay.node_first * shape_.experts_per_rank;
        const int32_t begin = next;
        while (next < end &&
               topk_entries[next].expert < first_expert + relay.node_ranks * shape_.experts_per_rank) {
          ++next;
        }
        const Scanned<int32_t> sums = scan(warp_, next - begin);
        const int32_t reserved = warp_.lane() == 0 ? channels_.reserve(relay, round, sums.total) : 0;
        const int32_t first = warp_.shuffle(reserved, 0) + sums.before;
        if (at >= length) continue;

        const ListMessage layout = layout_of(relay.node_ranks, length);
        std::byte* message = channels_.outbox(relay, round);
        warp_.store(layout.runs_in(message) + at, {first, next - begin});
        for (int32_t i = begin; i < next; ++i) {
          TopkEntry topk_entry = topk_entries[i];
          topk_entry.expert = static_cast<int16_t>(topk_entry.expert - first_expert);
          const float weight =
              call_.weighted ? call_.weights[int64_t{token} * shape_.num_topk + topk_entry.column] : 0;
          warp_.store(layout.entries_in(message) + first + i - begin, {topk_entry, weight});
        }
      }
    }
  }

  /// For all warps, after a barrier that follows `pack`: sends this round's lists, and unpacks those of the
  /// remote sources. It ends with a barrier.
  FERRY_WORK bool exchange(int32_t round) {
    const bool is_leader = warp_.index() == warp_.num_warps() - 1;
    const PeerSet relays = channels_.relays();
    const PeerSet remote_sources = channels_.remote_sources();
    if (is_leader) {
      channels_.put(relays, round, signature_from(ctx_, ctx_.node.rank), false,
                    [&](int32_t index, int32_t entries) {
                      return layout_of(relays.peers[index].node_ranks, chunks_.length(route_.tokens, round))
                          .bytes(entries);
                    });
    }
    const bool counted = call_.step == PlanStep::kAll && round == 0;
    if (!channels_.await_inboxes(remote_sources, round, !counted)) return false;

    // The work items of a remote source are its tiles, and then its counts.
    const int32_t work_items = call_.lists.tiles + 1;
    for (int32_t source_index = 0; source_index < remote_sources.count; ++source_index) {
      if (!channels_.has(remote_sources, source_index, round)) continue;
      const Peer remote_source = remote_sources.peers[source_index];
      const MessageHeader header = channels_.head_in(remote_source, round).header;
      const int32_t length = chunks_.length(header.tokens, round);
      const int32_t tiles = ceil_div(length, kTileTokens);
      const ReceivedLists received{remote_source.position, channels_.inbox(remote_source, round),
                                   layout_of(shape_.node_ranks, length), header};
      bool ok = header.records >= 0 && header.records <= length * shape_.num_topk;
      for (int32_t work_item = (warp_.index() + source_index * work_items) % warp_.num_warps();
           work_item <= tiles; work_item += warp_.num_warps()) {
        if (work_item < tiles) ok = unpack(received, work_item, ok);
        if (work_item == tiles && counted) ok = pass_counts(received) && ok;
      }
      if (!fail_if_any(ctx_, ok ? kNobody : remote_source.position)) return false;
    }
    if (!grid_barrier(ctx_)) return false;
    if (is_leader) channels_.credit(remote_sources, round);
    return true;
  }

  FERRY_WORK void end_step() { channels_.end_step(); }

 private:
  struct ReceivedLists {
    int32_t source;
    std::byte* message;
    ListMessage layout;
    MessageHeader header;
  };

  /// The `Routing` of `write_lists`, once it has been checked.
  struct ReceivedTile {
    FERRY_WORK int32_t count_of(int32_t token) const { return runs[token].count; }
    FERRY_WORK uint32_t mask_of(int32_t rank) const {
      // The masks were set by atomic operations, which a plain load might not see.
      return warp.load_flag(reinterpret_cast<const int32_t*>(&sent_runs[rank].mask));
    }
    FERRY_WORK TopkEntry entry_at(int32_t token, int32_t index) const {
      return warp.load(entries + runs[token].first + index).topk_entry;
    }
    FERRY_WORK float weight_at(int32_t token, int32_t index, TopkEntry /*topk_entry*/) const {
      return entries[runs[token].first + index].weight;
    }

    Warp& warp;
    const ListMessage::Run* runs;
    const ListMessage::Entry* entries;
    ListRun* sent_runs;
    int32_t tokens;
  };

  FERRY_WORK int32_t counts_per_rank() const { return shape_.experts_per_rank + 1; }
  FERRY_WORK ListMessage layout_of(int32_t node_ranks, int32_t length) const {
    return {node_ranks * counts_per_rank(), length};
  }

  /// Passes a remote source's counts on to the ranks of this node. Like the methods below, it returns whether
  /// all that this lane read was in range.
  FERRY_WORK bool pass_counts(const ReceivedLists& received) {
    const int64_t tokens = received.header.tokens;
    bool ok = true;
    for_each(warp_, received.layout.counts, [&](int32_t i) {
      const int32_t rank = i / counts_per_rank();
      if (ctx_.excluded(rank)) return;
      const int32_t count = ListMessage::counts_in(received.message)[i];
      const int32_t index = i % counts_per_rank();
      SlotHead& head = *ctx_.slot(rank).head;
      head.count(shape_, received.source, index) = count;
      if (index == 0) head.tokens[received.source] = received.header.tokens;
      ok = ok && count >= 0 && count <= tokens * (index < shape_.experts_per_rank ? shape_.num_topk : 1);
      count_link(ctx_, rank, sizeof count);
    });
    return ok;
  }

  FERRY_WORK bool unpack(const ReceivedLists& received, int32_t tile, bool ok) {
    const Lists lists = call_.lists.in(ctx_.staging(received.source).data, shape_);
    const ReceivedTile routing{warp_, received.layout.runs_in(received.message) + tile * kTileTokens,
                               received.layout.entries_in(received.message),
                               lists.sent_runs + tile * shape_.node_ranks,
                               min(kTileTokens, received.layout.length - tile * kTileTokens)};
    for_each(warp_, shape_.node_ranks, [&](int32_t rank) { routing.sent_runs[rank].mask = 0; });
    warp_.sync();
    for_each(warp_, routing.tokens,
             [&](int32_t token) { ok = ok && check_token(routing, token, received.header.records); });
    warp_.sync();
    if (warp_.ballot(!ok) == 0) write_lists(ctx_, call_, lists, received.source, tile, routing);
    return ok;
  }

  /// It also sets the token's bit in the mask of each of its ranks.
  FERRY_WORK bool check_token(const ReceivedTile& routing, int32_t token, int32_t records) {
    const ListMessage::Run run = warp_.load(routing.runs + token);
    if (run.count < 0 || run.count > shape_.num_topk || run.first < 0 || run.first > records - run.count) {
      return false;
    }
    int32_t previous = -1;
    for (int32_t i = 0; i < run.count; ++i) {
      const TopkEntry topk_entry = warp_.load(routing.entries + run.first + i).topk_entry;
      const int32_t rank = shape_.rank_of(max<int32_t>(topk_entry.expert, 0));
      if (topk_entry.expert < 0 || rank >= shape_.node_ranks || rank < previous || topk_entry.position < 0 ||
          topk_entry.column < 0 || topk_entry.column >= shape_.num_topk ||
          shape_.local_expert(topk_entry.expert) >= shape_.experts_on(ctx_.cluster().rank_at[rank])) {
        return false;
      }
      if (rank != previous) warp_.set_bits(&routing.sent_runs[rank].mask, 1U << token);
      previous = rank;
    }
    return true;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Chunks chunks_;
  Channels<Warp> channels_;
};

}  // namespace ferry
