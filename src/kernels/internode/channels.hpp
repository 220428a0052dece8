// How the kernels send messages to other nodes and receive them: the outboxes, inboxes and credits of
// common/wire.hpp. Every step across nodes uses it. An `Endpoint` posts the writes: see proxy_endpoint.hpp.
//
// Messages are numbered from the start of the step. Nothing that arrives is trusted: this file checks the
// message header, and its callers check each index.
#pragma once

#include "kernels/internode/proxy_endpoint.hpp"

namespace ferry {

/// The peers that a step sends to, or those that it receives from.
struct PeerSet {
  const Peer* peers;
  int32_t count;
  const int32_t* batches;  ///< Batch sizes by position, if the messages are about the peers' tokens.
  int32_t own_batch;       ///< The size of this rank's batch, if they are about its tokens.
  bool packets = false;    ///< Whether each peer's first message says how many it sends.

  FERRY_WORK int32_t batch(int32_t index) const {
    return batches != nullptr ? batches[peers[index].position] : own_batch;
  }
};

/// Methods that take a `PeerSet` are collective, and leave out a peer whose batch has no such chunk.
template <class Warp>
class Channels {
 public:
  /// `first_chunk` is that of the step's first message.
  FERRY_WORK Channels(WarpContext<Warp>& ctx, const RouteView& route, Chunks chunks, int32_t first_chunk = 0)
      : ctx_(ctx),
        warp_(ctx.warp),
        net_(ctx.node.net),
        endpoint_(ctx),
        route_(route),
        chunks_(chunks),
        first_chunk_(first_chunk) {}

  FERRY_WORK Chunks chunks() const { return chunks_; }
  FERRY_WORK PeerSet relays() const {
    return {net_.net_region->cluster.relays, connections().relays, nullptr, route_.tokens};
  }
  FERRY_WORK PeerSet remote_sources() const {
    return {net_.net_region->cluster.remote_sources, connections().remote_sources, route_.source_tokens, 0};
  }

  /// A packet that falls back has all its messages, since the receiver counts on their number.
  FERRY_WORK bool has(const PeerSet& peer_set, int32_t index, int32_t chunk) const {
    const Peer peer = peer_set.peers[index];
    if (peer_set.packets) {
      return !ctx_.left_out() &&
             (chunk == 0 || (has_arrived(peer, 0) && chunk < head_in(peer, 0).header.messages));
    }
    if (chunk <= 0) return chunk == 0;
    return chunk * chunks_.tokens < peer_set.batch(index) || peer_set.batch(index) == CallHeader::kFallBack;
  }

  // In a call that may skip ranks, the proxy closes the channel to a silent peer, which ends all waits on it.

  FERRY_WORK bool is_closed(Peer peer) const {
    return ctx_.skips && (warp_.load_flag(&state(peer).arrived) & ProxyFifo::kClosed) != 0;
  }
  /// After `await_arrivals`, it is the same for all warps.
  FERRY_WORK bool has_arrived(Peer peer, int32_t chunk) const {
    return !ctx_.skips ||
           (warp_.load_flag(&state(peer).arrived) & ~ProxyFifo::kClosed) > incoming(peer, chunk);
  }
  /// After `await_outboxes`: false if the peer's whole node is silent. Its outboxes must then stay as they
  /// are, since a write from one may be stuck, and nobody there could warn its receiver.
  FERRY_WORK bool may_pack_for(Peer peer) const {
    return !ctx_.skips || (warp_.load_flag(&state(peer).released) & ProxyFifo::kClosed) == 0;
  }

  FERRY_WORK std::byte* outbox(Peer peer, int32_t chunk) const {
    return connections().net_buffer + net_.layout.outbox(peer.channel, outgoing(peer, chunk));
  }
  FERRY_WORK std::byte* inbox(Peer peer, int32_t chunk) const {
    return connections().net_buffer + net_.layout.inbox(peer.channel, incoming(peer, chunk));
  }
  FERRY_WORK MessageHead& head_out(Peer peer, int32_t chunk) const {
    return state(peer).outgoing[outgoing(peer, chunk) % kOutboxes];
  }
  FERRY_WORK const MessageHead& head_in(Peer peer, int32_t chunk) const {
    return endpoint_.head_in(peer, incoming(peer, chunk));
  }

  FERRY_WORK int32_t& records_for(Peer peer, int32_t chunk) const {
    return state(peer).records[chunk % kOutboxes];
  }
  /// Reserves `count` records in a message that is being packed, and returns the index of the first.
  FERRY_WORK int32_t reserve(Peer peer, int32_t chunk, int32_t count) {
    return warp_.add(&records_for(peer, chunk), count);
  }

  FERRY_WORK bool await_outboxes(const PeerSet& peer_set, int32_t chunk) {
    const ChannelEvent event =
        net_.layout.keeps_packets() ? ChannelEvent::kReleases : ChannelEvent::kDeliveries;
    return await(peer_set, chunk, event, kOutboxes, [&](Peer peer) { return outgoing(peer, chunk); });
  }

  FERRY_WORK bool await_arrivals(const PeerSet& peer_set, int32_t chunk) {
    return await(peer_set, chunk, ChannelEvent::kArrivals, 0,
                 [&](Peer peer) { return incoming(peer, chunk); });
  }

  /// Waits for the messages and checks their headers. Without `batches_known`, the headers are what tells
  /// this rank the peers' batch sizes.
  FERRY_WORK bool await_inboxes(const PeerSet& peer_set, int32_t chunk, bool batches_known = true) {
    if (!await_arrivals(peer_set, chunk)) return false;
    int32_t other_call = kNobody;
    int32_t corrupt = kNobody;
    for_each_peer(peer_set, chunk, [&](Peer peer, int32_t index) {
      const MessageHeader got = head_in(peer, chunk).header;
      if (!accept_signature(ctx_, got.signature) || got.epoch != ctx_.epoch) other_call = peer.position;
      if (batches_known ? got.tokens != peer_set.batch(index) : got.tokens < 0 || got.tokens > kMaxTokens) {
        corrupt = peer.position;
      }
    });
    return fail_if_any(ctx_, other_call, Failure::kMismatch) && fail_if_any(ctx_, corrupt);
  }

  /// Sends the messages. For one warp, after a barrier that follows all other warps' writes to them.
  /// `bytes_of(index, records)` is a message's size, and `messages` their number if they make a packet.
  template <class BytesOf>
  FERRY_WORK void put(const PeerSet& peer_set, int32_t chunk, uint64_t own_signature, bool indexed,
                      BytesOf bytes_of, int32_t messages = 1) {
    const auto head_bytes = [&](int32_t index) {
      return indexed ? RowMessage::head_bytes(chunks_.length(peer_set.batch(index), chunk))
                     : int32_t{sizeof(MessageHeader)};
    };
    // Another node receives from only one rank of this node, so that rank passes on the marks of all.
    const uint64_t marks = marks_received(ctx_);
    const uint64_t signature = marks != 0 ? (own_signature & ~Signature::kMarks) | marks : own_signature;
    for_each_peer(peer_set, chunk, [&](Peer peer, int32_t index) {
      const int32_t records = records_for(peer, chunk);
      head_out(peer, chunk).header = {signature,
                                      ctx_.epoch,
                                      peer_set.batch(index),
                                      records,
                                      static_cast<int16_t>(head_bytes(index)),
                                      static_cast<int16_t>(messages),
                                      static_cast<int32_t>(bytes_of(index, records))};
    });
    warp_.sync();
    for (int32_t index = 0; index < peer_set.count; ++index) {
      if (has(peer_set, index, chunk) &&
          (!ctx_.skips || warp_.ballot(!may_pack_for(peer_set.peers[index])) == 0)) {
        warp_.copy(outbox(peer_set.peers[index], chunk), &head_out(peer_set.peers[index], chunk),
                   head_bytes(index));
      }
    }
    // At system scope, so that it holds for a proxy, and for the NIC that reads the outbox.
    warp_.release();
    for_each_peer(peer_set, chunk, [&](Peer peer, int32_t /*index*/) {
      const int32_t bytes = head_out(peer, chunk).header.bytes;
      if (!ctx_.skips) {
        endpoint_.put(peer, bytes);
      } else if (may_pack_for(peer)) {
        ProxyEndpoint<Warp>(ctx_).put_kept(peer, bytes, packet_id(ctx_.epoch, chunk));
      }
      records_for(peer, chunk) = 0;
      ++state(peer).sent_now;
    });
    endpoint_.send();
  }

  FERRY_WORK void put_rows(const PeerSet& peer_set, int32_t chunk, const RowMessage& message) {
    put(peer_set, chunk, signature_from(ctx_, ctx_.node.rank), true, [&](int32_t index, int32_t records) {
      return message.offset_of(chunks_.length(peer_set.batch(index), chunk), records);
    });
  }

  /// Hands the inboxes back. For one warp, after a barrier that follows all reads of the messages. For
  /// packets it takes all their messages, which are the only ones of the step.
  FERRY_WORK void credit(const PeerSet& peer_set, int32_t chunk) {
    for_each_peer(peer_set, chunk, [&](Peer peer, int32_t /*index*/) {
      // What else has arrived on a closed channel is passed over.
      state(peer).received_now +=
          is_closed(peer) ? kInboxes : (peer_set.packets ? head_in(peer, 0).header.messages : 1);
    });
    warp_.release();
    for_each_peer(peer_set, chunk, [&](Peer peer, int32_t /*index*/) {
      const int32_t messages = is_closed(peer) ? 0 : (peer_set.packets ? state(peer).received_now : 1);
      FERRY_ROLLED
      for (int32_t i = 0; i < (peer_set.packets ? kOutboxes : 1); ++i) {
        if (i < messages) endpoint_.credit(peer);
      }
    });
  }

  /// For the last warp of a step.
  FERRY_WORK void end_step() {
    warp_.sync();
    for_each(warp_, connections().channels, [&](int32_t channel) {
      ChannelState& done = connections().states[channel];
      done.sent += done.sent_now;
      done.received += done.received_now;
      done.sent_now = done.received_now = 0;
    });
    warp_.sync();
  }

  /// After `end_step`. A rank may exit once its call is over, so its messages must have arrived by then.
  FERRY_WORK bool await_delivery(const PeerSet& peer_set) {
    return await(peer_set, 0, ChannelEvent::kDeliveries, 1, [&](Peer peer) { return state(peer).sent; });
  }

 private:
  FERRY_WORK const Connections& connections() const { return net_.net_region->cluster.connections; }

  FERRY_WORK ChannelState& state(Peer peer) const { return connections().states[peer.channel]; }
  FERRY_WORK uint64_t outgoing(Peer peer, int32_t chunk) const {
    return state(peer).sent + chunk - first_chunk_;
  }
  FERRY_WORK uint64_t incoming(Peer peer, int32_t chunk) const {
    return state(peer).received + chunk - first_chunk_;
  }

  template <class Visit>
  FERRY_WORK void for_each_peer(const PeerSet& peer_set, int32_t chunk, Visit visit) {
    for_each(warp_, peer_set.count, [&](int32_t index) {
      if (has(peer_set, index, chunk)) visit(peer_set.peers[index], index);
    });
  }

  /// Waits until each peer's count of the `event`, with `slack` added, exceeds `number(peer)`. The counts are
  /// costly to fetch: if all warps polled the FIFO across PCIe they would crowd out the rows, and a
  /// GPU-initiated transport may have to ask its NIC. So one waiting warp fetches them, and the others poll
  /// its copy.
  template <class Number>
  FERRY_WORK bool await(const PeerSet& peer_set, int32_t chunk, ChannelEvent event, uint64_t slack,
                        Number number) {
    const auto ready = [&](Peer peer) {
      const ChannelState& seen = state(peer);
      const uint64_t* sent = event == ChannelEvent::kDeliveries ? &seen.delivered : &seen.released;
      const uint64_t count = warp_.load_flag(event == ChannelEvent::kArrivals ? &seen.arrived : sent);
      return (ctx_.skips ? count : count & ~ProxyFifo::kClosed) + slack > number(peer);
    };
    const auto target_of = [&](int32_t index) {
      const Peer peer = peer_set.peers[index];
      return ChannelTarget{peer.channel,
                           has(peer_set, index, chunk) ? max(number(peer) + 1, slack) - slack : 0};
    };
    uint64_t* watched = endpoint_.lock(event);
    bool watching = false;
    for (Deadline deadline;;) {
      if (watching) endpoint_.fetch(event, peer_set.count, target_of);
      int32_t missing = kNobody;
      for_each_peer(peer_set, chunk, [&](Peer peer, int32_t /*index*/) {
        if (missing == kNobody && !ready(peer)) missing = peer.position;
      });
      if (warp_.ballot(missing != kNobody) == 0) break;
      if (!watching &&
          warp_.ballot(warp_.lane() == 0 && warp_.load_flag(watched) == 0 && warp_.claim(watched)) != 0) {
        watching = true;
        warp_.acquire();
      } else if (!idle_for(ctx_, deadline, missing, Wait::kForNetwork)) {
        return false;
      }
    }
    if (watching) {
      warp_.release();
      if (warp_.lane() == 0) warp_.signal(watched, 0);
    }
    warp_.acquire();
    return true;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const Network& net_;
  typename EndpointOf<Warp>::Type endpoint_;
  const RouteView& route_;
  const Chunks chunks_;
  const int32_t first_chunk_;
};

/// If relays forward partials: the record of a column in a combine's message, given the token's `first`
/// record. `RowMessage::kNoRecord` if there is none. The caller checks that both lie within the message.
template <class Warp>
FERRY_WORK int32_t record_of_column(Warp& warp, const CombineCall& call, const std::byte* message,
                                    int32_t length, int32_t first, int32_t column) {
  const ColumnSet columns = warp.load(reinterpret_cast<const ColumnSet*>(
      message + call.message.offset_of(length, first) + call.tail_offset()));
  return columns.has(column) ? first + columns.before(column) : RowMessage::kNoRecord;
}

}  // namespace ferry
