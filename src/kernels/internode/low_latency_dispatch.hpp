// A low-latency dispatch across nodes: the `Remote` part of low_latency/dispatch_send.hpp and
// dispatch_receive.hpp.
//
// The packet for another node has the lists of the whole batch, but only the rows that go to that node. Warps
// add those in any order, so the packet starts with an index from tokens to records.
#pragma once

#include "kernels/internode/packets.hpp"

namespace ferry {

template <class Warp>
class RemoteDispatch : public PacketChannels<Warp> {
 public:
  FERRY_WORK RemoteDispatch(WarpContext<Warp>& ctx, const DispatchCall& call)
      : PacketChannels<Warp>(ctx, call.plan.route), call_(call) {}

  /// The packet for one of the other nodes.
  FERRY_WORK std::byte* outbox(int32_t node) const { return channels.outbox(ctx_.cluster().relays[node], 0); }
  FERRY_WORK bool may_pack_for(int32_t node) const {
    return channels.may_pack_for(ctx_.cluster().relays[node]);
  }

  /// For one lane. Returns the token's record in that packet, or null unless `goes_to(first_rank, ranks)`.
  template <class GoesTo>
  FERRY_WORK std::byte* add_record(int32_t node, int32_t token, const Packet& layout, GoesTo goes_to) {
    const Peer relay = ctx_.cluster().relays[node];
    const bool goes = goes_to(relay.node_first, relay.node_ranks) && channels.may_pack_for(relay);
    const int32_t index = goes ? channels.reserve(relay, 0, 1) : RowMessage::kNoRecord;
    channels.head_out(relay, 0).indices[token] = static_cast<uint16_t>(index);
    return goes ? outbox(node) + layout.record_at(index, call_.record_bytes) : nullptr;
  }

  /// For the last warp of the send half.
  FERRY_WORK void send(uint64_t signature, int32_t ready_tokens, const Packet& layout) {
    this->send_packets(signature, ready_tokens, [&](int32_t /*message*/, int32_t records) {
      return layout.record_at(records, call_.record_bytes);
    });
  }

  /// Whether a packet of so many tokens is possible. Nothing from the network is trusted.
  FERRY_WORK bool accepts(int32_t tokens) const {
    return tokens <= call_.packet_tokens &&
           fits(Packet(call_.plan.route.shape, call_.summary, tokens, true), 0);
  }

  /// For one warp: copies the remote sources' summaries for this rank from their packets to `summaries`, by
  /// position.
  FERRY_WORK bool read_summaries(int32_t* summaries) {
    const Shape& shape = call_.plan.route.shape;
    const int32_t words = call_.summary.words;
    int32_t suspect = kNobody;
    for_each(ctx_.warp, (shape.ranks - shape.node_ranks) * words, [&](int32_t i) {
      const int32_t source = shape.node_ranks + small_quotient(i, words);
      const int32_t index = i - (source - shape.node_ranks) * words;
      int32_t word = ready_tokens_of(ctx_, source);
      if (index != Summary::batch_at(shape) && !ctx_.excluded(source) &&
          !(ctx_.any_skipped && ctx_.skipped(source))) {
        const Packet layout(shape, call_.summary, word, true);
        word = at_offset<int32_t>(this->packet_of(source),
                                  layout.summaries_at)[ctx_.node.group_rank * words + index];
        count_link(ctx_, ctx_.cluster().remote_ranks[source].relay, sizeof word);
      }
      if (index < Summary::batch_at(shape) && (word < 0 || word > PlanScratch::kMaxTopkEntries)) {
        suspect = source;
      }
      summaries[source * words + index] = word;
    });
    return fail_if_any(ctx_, suspect);
  }

  /// The record of a token in a source's packet. If that is out of range, it returns -1 and sets `suspect`.
  FERRY_WORK int32_t find_record(int32_t source, int32_t token, const Packet& layout,
                                 int32_t& suspect) const {
    const int32_t record = RowMessage::indices_in(this->packet_of(source))[token];
    if (fits(layout, record + 1)) return record;
    suspect = source;
    return -1;
  }

 private:
  using PacketChannels<Warp>::channels;
  using PacketChannels<Warp>::ctx_;

  FERRY_WORK bool fits(const Packet& layout, int32_t records) const {
    return layout.record_at(records, call_.record_bytes) <= ctx_.node.net.layout.message_bytes;
  }

  const DispatchCall& call_;
};

}  // namespace ferry
