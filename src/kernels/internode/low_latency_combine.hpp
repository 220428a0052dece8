// A low-latency combine across nodes: the `Remote` part of low_latency/combine.hpp.
//
// Each rank sends its partials for another node in one packet. The token's rank sums those of each node as a
// group, which gives the bits that a sum on that node would. The packet's messages hold the batch that
// the exchange is sized for, whatever the routing. A rank whose partials outgrow them falls back.
//
// A packet's index follows the largest batch of the dispatch. Ranks can differ on that if the rank that had
// it fell silent, so once any rank is skipped, each packet is read by the length that its header gives.
#pragma once

#include "kernels/internode/packets.hpp"
#include "kernels/reduce/operands.hpp"

namespace ferry {

template <class Warp, class Order>
class RemoteCombine : public PacketChannels<Warp> {
 public:
  FERRY_WORK RemoteCombine(WarpContext<Warp>& ctx, const CombineCall& call)
      : RemoteCombine(ctx, call, min(call.route.totals->max_tokens, max(call.low_latency_tokens, 0))) {}

  int32_t suspect = kNobody;  ///< A rank in whose packet this lane found an index out of range.

  /// The length of a packet's index, which is [rank of the node][token].
  FERRY_WORK int32_t length() const { return ctx_.node.net.max_node_ranks * max_tokens_; }
  /// Whether a source's index can have this length.
  FERRY_WORK bool accepts(int32_t source, int32_t theirs) const {
    if (!ctx_.any_skipped) return theirs == length();
    const int32_t max_tokens = theirs / ctx_.node.net.max_node_ranks;
    return ctx_.skipped(source) || (theirs == max_tokens * ctx_.node.net.max_node_ranks &&
                                    max_tokens >= route_.tokens && max_tokens <= call_.low_latency_tokens);
  }
  /// Whether this rank would rather have each node sum its partials, and so falls back.
  FERRY_WORK bool declines() const { return max_tokens_ > call_.packets.own_tokens; }

  /// For all warps: waits for the outboxes, and clears their indices.
  FERRY_WORK bool open() {
    if (!this->make_room() || !this->await_outboxes()) return false;
    if (declines()) return true;
    const PeerSet relays = channels.relays();
    for (int32_t i = warp_.index(); i < relays.count * messages_; i += warp_.num_warps()) {
      static_assert(RowMessage::kNoRecord == 0xffff);
      MessageHead& head = channels.head_out(relays.peers[i / messages_], i % messages_);
      warp_.fill(reinterpret_cast<std::byte*>(head.indices), 0xff,
                 own_index().length_of(i % messages_) * int64_t{2});
    }
    return grid_barrier(ctx_);
  }

  /// For one lane: where the partials of a task for another node go. Null if their message is full or not
  /// wanted. The lane may ask again.
  template <class Operands>
  FERRY_WORK Records add_records(const Operands& operands, const Task& task) {
    const int32_t count = operands.partials_of(task);
    const Peer relay = ctx_.cluster().relays[ctx_.cluster().remote_ranks[task.source].node];
    if (ctx_.to_skip(task.source) || !channels.may_pack_for(relay)) return {};
    const Entry entry = own_index().entry_of(task.source - relay.node_first, task.token);
    uint16_t& index = channels.head_out(relay, entry.message).indices[entry.index];
    const int32_t first =
        index != RowMessage::kNoRecord ? index : channels.reserve(relay, entry.message, count);
    if (!fits(own_index(), entry.message, first + count)) return {};
    std::byte* records =
        channels.outbox(relay, entry.message) + record_offset(own_index(), entry.message, first);
    index = static_cast<uint16_t>(first);
    if (Order::forwarded(call_)) {
      ColumnSet columns{};
      FERRY_ROLLED
      for (int32_t i = 0; i < count; ++i) columns.add(operands.column_of(task, i));
      warp_.store(at_offset<ColumnSet>(records, call_.tail_offset()), columns);
    }
    return {records, static_cast<int32_t>(call_.message.record_bytes), 1};
  }

  /// For the last warp of the send half. Returns what its header is to say.
  FERRY_WORK int32_t send(uint64_t signature) {
    const PeerSet relays = channels.relays();
    bool full = declines();
    for_each(warp_, relays.count * messages_, [&](int32_t i) {
      full = full || !fits(own_index(), i % messages_,
                           channels.records_for(relays.peers[i / messages_], i % messages_));
    });
    const int32_t ready_tokens = warp_.ballot(full) != 0 ? CallHeader::kFallBack : length();
    this->send_packets(signature, ready_tokens, [&](int32_t message, int32_t records) {
      return record_offset(own_index(), message, records);
    });
    return ready_tokens;
  }

  FERRY_WORK RemoteRank remote_rank_of(TopkEntry entry) const {
    return ctx_.cluster().remote_ranks[route_.shape.rank_of(entry.expert)];
  }

  FERRY_WORK int32_t entries_on_earlier_nodes(const Token& token) {
    const int32_t local = token.chosen;
    int32_t early = 0;
    for_each(warp_, route_.chosen_anywhere[token.index] - local, [&](int32_t i) {
      early += remote_rank_of(token.topk_entries[local + i]).node < ctx_.connections().nodes_before;
    });
    return total(warp_, early);
  }

  /// An operand of a sum that has a level for nodes, in the group of its node. The route lists this node's
  /// top-k entries first, but they are summed after those of the `earlier` nodes.
  template <class Operands>
  FERRY_WORK Operand operand_by_node(const Operands& operands, const Token& token, int32_t i,
                                     int32_t earlier) {
    const int32_t index = i < earlier ? token.chosen + i : (i < earlier + token.chosen ? i - earlier : i);
    if (index < token.chosen) {
      Operand operand = operands.partial(token, index).operand;
      operand.group = ctx_.connections().relays;
      return operand;
    }
    if (!operands.row_offsets.first_on_rank(token.topk_entries, index)) return {};
    return {.row = received_row(token.index, token.topk_entries[index]),
            .group = remote_rank_of(token.topk_entries[index]).node,
            .is_record = true};
  }

  /// What a rank of another node sent for a top-k entry, or null.
  FERRY_WORK const std::byte* received_row(int32_t token, TopkEntry entry) {
    const int32_t rank = route_.shape.rank_of(entry.expert);
    if (ctx_.any_skipped && ctx_.skipped(rank)) return nullptr;
    const Index index = ctx_.any_skipped ? index_of(ready_tokens_of(ctx_, rank)) : own_index();
    const Entry listed = index.entry_of(ctx_.node.rank, token);
    const int32_t message = listed.message;
    const std::byte* packet = this->packet_of(rank, message);
    const int64_t room = ctx_.connections().packets_bytes - this->offset_of(rank, message);
    const auto in_range = [&](int32_t record) {
      return fits(index, message, record + 1) && record_offset(index, message, record + 1) <= room;
    };
    int32_t record = RowMessage::indices_in(packet)[listed.index];
    if (Order::forwarded(call_) && record != RowMessage::kNoRecord && in_range(record)) {
      record = record_of_column(warp_, call_, packet, index.length_of(message), record, entry.column);
    }
    if (record == RowMessage::kNoRecord) return nullptr;
    if (in_range(record)) return packet + record_offset(index, message, record);
    suspect = rank;
    return nullptr;
  }

 private:
  using PacketChannels<Warp>::channels;
  using PacketChannels<Warp>::ctx_;
  using PacketChannels<Warp>::messages_;
  using PacketChannels<Warp>::warp_;

  /// Where a token is in a packet's index.
  struct Entry {
    int32_t message;
    int32_t index;
  };

  /// The shape of a packet's index.
  struct Index {
    int32_t max_tokens;
    int32_t length;
    Chunks chunks;

    /// `rank` is within the token's node.
    FERRY_WORK Entry entry_of(int32_t rank, int32_t token) const {
      const int32_t entry = rank * max_tokens + token;
      const int32_t message = small_quotient(entry, chunks.tokens);
      return {message, entry - message * chunks.tokens};
    }
    FERRY_WORK int32_t length_of(int32_t message) const { return chunks.length(length, message); }
  };

  FERRY_WORK RemoteCombine(WarpContext<Warp>& ctx, const CombineCall& call, int32_t max_tokens)
      : PacketChannels<Warp>(ctx, call.route,
                             call.packets.chunks(max_tokens, ctx.node.net.max_node_ranks * max_tokens),
                             ctx.node.net.max_node_ranks * max_tokens),
        call_(call),
        route_(call.route),
        max_tokens_(max_tokens) {}

  FERRY_WORK Index own_index() const { return {max_tokens_, length(), channels.chunks()}; }
  FERRY_WORK Index index_of(int32_t entries) const {
    const int32_t max_tokens = entries / ctx_.node.net.max_node_ranks;
    return {max_tokens, entries, call_.packets.chunks(max_tokens, entries)};
  }
  FERRY_WORK int64_t record_offset(const Index& index, int32_t message, int32_t record) const {
    return call_.message.offset_of(index.length_of(message), record);
  }
  FERRY_WORK bool fits(const Index& index, int32_t message, int32_t records) const {
    return records < RowMessage::kNoRecord &&
           record_offset(index, message, records) <= ctx_.node.net.layout.message_bytes;
  }

  const CombineCall& call_;
  const RouteView& route_;
  const int32_t max_tokens_;
};

}  // namespace ferry
