// How low-latency calls cross the network. A rank sends one packet to its relay on each other node. That is
// one message, or up to `kOutboxes` in a combine, and its header says whether the rank is ready for
// low-latency mode. In its receive half the relay unpacks it: it copies the messages to where its node can
// read them, hands the inboxes back, and sends the call header to its node on the sender's behalf.
//
// A channel is a queue, so unpacking takes the packets of earlier calls too, and a high-throughput call first
// unpacks those of all calls.
//
// In a call that may skip ranks, unpacking also waits for the node's other relays, and fetches what a silent
// one has left out.
#pragma once

#include "kernels/internode/channels.hpp"
#include "kernels/internode/fetching.hpp"

namespace ferry {

template <class Warp>
FERRY_WORK bool wait_for_remote_headers(WarpContext<Warp>& ctx) {
  Warp& warp = ctx.warp;
  const int32_t first = ctx.node.ranks;
  const int32_t remote_ranks = ctx.node.group_ranks - first;
  for (Deadline deadline;;) {
    int32_t relay = kNobody;
    for_each(warp, remote_ranks, [&](int32_t i) {
      if (has_header_from(ctx, first + i) || ctx.skipped(first + i)) return;
      relay = ctx.cluster().remote_ranks[first + i].relay;
    });
    if (warp.ballot(relay != kNobody) == 0) break;
    if (!idle_for(ctx, deadline, relay)) return false;
  }
  warp.acquire();
  int32_t other_call = kNobody;
  for_each(warp, remote_ranks, [&](int32_t i) {
    if (made_other_call(ctx, first + i)) other_call = first + i;
  });
  return fail_if_any(ctx, other_call, Failure::kMismatch);
}

/// For all warps: lets the senders drop the packets that they keep for this rank, up to this call.
template <class Warp>
FERRY_WORK void say_unpacked(WarpContext<Warp>& ctx, uint64_t call) {
  if (!ctx.node.net.layout.keeps_packets() || ctx.warp.index() != 0) return;
  if (ctx.warp.lane() == 0) ProxyEndpoint<Warp>(ctx).say_unpacked(call);
}

template <class Warp>
class PacketChannels;

struct Unpacked {
  bool ok;
  uint64_t arrivals;  ///< See `WarpContext`.
};

/// It is static because a plugin's sources, which are linked, differ in their limits on registers.
template <class Warp>
static FERRY_OUT_OF_LINE Unpacked unpack_out_of_line(WarpArgument<Warp> warp, const Node& node, Halves halves,
                                                     bool skips, uint64_t arrivals, uint64_t last) {
  WarpContext<Warp> ctx(warp, node, halves);
  ctx.skips = skips;
  ctx.arrivals = arrivals;
  // Packets say themselves how long they are.
  const RouteView no_route;
  const bool ok = PacketChannels<Warp>(ctx, no_route).unpack(last);
  flush_link_bytes(ctx);
  return {ok, ctx.arrivals};
}

/// `PacketChannels::unpack` where there is rarely any packet. Each inlined copy would be a tenth of a kernel.
template <class Warp>
FERRY_WORK bool unpack_rarely(WarpContext<Warp>& ctx, uint64_t last) {
  const Unpacked unpacked =
      unpack_out_of_line<Warp>(ctx.warp, ctx.node, ctx.halves, ctx.skips, ctx.arrivals, last);
  ctx.arrivals = unpacked.arrivals;
  return unpacked.ok;
}

/// All warps call each method, unless it says otherwise.
template <class Warp>
class PacketChannels {
 public:
  /// Each packet of the call has an index of `length` entries, and a message for each of their `chunks`.
  FERRY_WORK PacketChannels(WarpContext<Warp>& ctx, const RouteView& route,
                            Chunks chunks = {Chunks::kMaxChunkTokens}, int32_t length = 0)
      : channels(ctx, route, chunks), ctx_(ctx), warp_(ctx.warp), messages_(chunks.count(length)) {}

  static constexpr bool kAcross = true;

  Channels<Warp> channels;

  /// Must precede `await_outboxes`. It unpacks the oldest open calls, if the inboxes cannot hold this call's
  /// packets beside theirs. All ranks do so before they wait for anything of this call, so its messages get
  /// their credits however long the receive halves are put off. Two open calls always fit.
  FERRY_WORK bool make_room() {
    static_assert(kInboxes >= 2 * kOutboxes);
    int32_t messages = messages_;
    FERRY_ROLLED
    for (uint64_t call = ctx_.epoch - 1; call >= first_open(ctx_.epoch); --call) {
      messages += queued_messages(call);
      if (messages > kInboxes) return !sees_error(ctx_) && unpack_rarely(ctx_, call);
    }
    return true;
  }

  /// For any warp.
  FERRY_WORK bool await_outboxes() {
    return channels.await_outboxes(for_every_message(channels.relays()), messages_ - 1);
  }

  /// For one warp, like `Channels::put`. `ready_tokens` is also the length of the packet's index, and
  /// `bytes_of(message, records)` is the size of a message.
  template <class BytesOf>
  FERRY_WORK void send_packets(uint64_t signature, int32_t ready_tokens, BytesOf bytes_of) {
    PeerSet relays = channels.relays();
    relays.own_batch = ready_tokens;
    FERRY_ROLLED
    for (int32_t message = 0; message < messages_; ++message) {
      channels.put(
          relays, message, signature, ready_tokens >= 0,
          [&](int32_t /*index*/, int32_t records) {
            return ready_tokens >= 0 ? bytes_of(message, records) : int64_t{sizeof(MessageHeader)};
          },
          messages_);
    }
    channels.end_step();
    if (warp_.lane() == 0) ctx_.state.queued[ctx_.slot_index()] = {ctx_.epoch, signature, messages_};
  }

  /// Unpacks the packets of all calls up to the epoch `last`.
  FERRY_WORK bool unpack(uint64_t last) {
    FERRY_ROLLED
    for (uint64_t call = first_open(last); call <= last; ++call) {
      if (queued_messages(call) == 0) continue;
      PacketFetcher<Warp> fetcher(ctx_, call);
      int64_t used = 0;
      if (!copy(call, used) || !grid_barrier(ctx_)) return false;
      if (warp_.index() == 0) {
        announce(call);
        if (ctx_.skips && !fetcher.begin(used)) return false;
      }
      if (!grid_barrier(ctx_) || (ctx_.skips && !fetcher.finish())) return false;
      say_unpacked(ctx_, call);
    }
    return true;
  }

  /// For the last warp. A rank may exit after its last call, so its packets must have arrived by then.
  FERRY_WORK void complete() {
    if (ctx_.halves.sends() || ctx_.epoch == ctx_.state.epoch) {
      channels.await_delivery(channels.relays());
    }
  }

  /// Waits for the headers of all nodes, and unpacks the packets that came with them. The first warp of each
  /// block then calls `on_header(source, ready_tokens)` for each, and adds the time since `start` to any
  /// `wait_ns`.
  template <class OnHeader>
  FERRY_WORK bool receive_headers(OnHeader on_header, int64_t* wait_ns, int64_t start) {
    if (!wait_for_headers(ctx_) || !unpack(ctx_.epoch)) return false;
    ctx_.any_skipped = ctx_.skips && ctx_.node.net.net_region->fetch.any_skipped != 0;
    if (warp_.warp_in_block() != 0) return true;
    if (!wait_for_remote_headers(ctx_)) return false;
    for_each(warp_, ctx_.node.group_ranks, [&](int32_t source) {
      on_header(source, ready_tokens_of(ctx_, source));
      if (wait_ns != nullptr && source >= ctx_.node.ranks) {
        wait_ns[ctx_.group_rank(source)] += warp_.now_ns() - start;
      }
    });
    return true;
  }

  /// For one lane: where a message of a rank of another node lies once it is unpacked.
  FERRY_WORK std::byte* packet_of(int32_t position, int32_t message = 0) const {
    const int32_t holder =
        was_fetched(position) ? ctx_.node.rank : ctx_.cluster().remote_ranks[position].relay;
    return ctx_.packets_at(holder, ctx_.epoch) + offset_of(position, message);
  }

 protected:
  /// The same within the packets of the rank that holds it.
  FERRY_WORK int64_t offset_of(int32_t position, int32_t message) const {
    const NetworkRegion& region = *ctx_.node.net.net_region;
    const auto* lines = was_fetched(position) ? region.fetch.lines : region.packet_lines;
    return lines[ctx_.slot_index()][position][message] * kLineBytes;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const int32_t messages_;

 private:
  FERRY_WORK static uint64_t first_open(uint64_t last) { return last < kSlots ? 1 : last - (kSlots - 1); }

  FERRY_WORK int32_t queued_messages(uint64_t call) const {
    const QueuedPackets& queued = ctx_.state.queued[call % kSlots];
    return queued.epoch == call ? queued.messages : 0;
  }

  FERRY_WORK bool was_fetched(int32_t position) const {
    return ctx_.any_skipped &&
           ctx_.node.net.net_region->fetch.calls[ctx_.slot_index()][position] == ctx_.epoch;
  }

  FERRY_WORK NetworkRegion* region_of(int32_t rank) const {
    return at_offset<NetworkRegion>(ctx_.node.windows[rank], ctx_.node.layout.net_region_offset());
  }

  /// Whatever their batches, all peers get as many messages in a call.
  FERRY_WORK static PeerSet for_every_message(PeerSet peer_set) {
    peer_set.batches = nullptr;
    peer_set.own_batch = kMaxTokens;
    return peer_set;
  }

  /// The first warp takes the remote sources in turn, so that it can time the wait for each.
  FERRY_WORK bool await_remote_sources(const PeerSet& peer_set, int32_t message) {
    const bool times = warp_.index() == 0;
    FERRY_ROLLED
    for (int32_t first = 0; first < peer_set.count; first += times ? 1 : peer_set.count) {
      const PeerSet awaited{peer_set.peers + first, times ? 1 : peer_set.count, nullptr, 0, true};
      const int64_t start = times ? warp_.now_ns() : 0;
      if (!channels.await_arrivals(awaited, message)) return false;
      if (!times || warp_.lane() != 0) continue;
      warp_.add(ctx_.state.counters.wait_ns + ctx_.group_rank(peer_set.peers[first].position),
                static_cast<uint64_t>(warp_.now_ns() - start));
    }
    return true;
  }

  FERRY_WORK PeerSet incoming_packets() const {
    PeerSet peer_set = channels.remote_sources();
    peer_set.packets = true;
    return peer_set;
  }

  /// Copies the messages of the oldest call in the queue, and adds their size to `used`. They lie one after
  /// another, since together they are far smaller than if each were as large as it can be.
  FERRY_WORK bool copy(uint64_t call, int64_t& used) {
    const PeerSet peer_set = incoming_packets();
    int32_t messages = 1;
    FERRY_ROLLED
    for (int32_t message = 0; message < messages; ++message) {
      if (!await_remote_sources(peer_set, message)) return false;
      FERRY_ROLLED
      for (int32_t source_index = 0; source_index < peer_set.count; ++source_index) {
        const Peer source = peer_set.peers[source_index];
        if (ctx_.skips && warp_.ballot(!channels.has(peer_set, source_index, message) ||
                                       !channels.has_arrived(source, message)) != 0) {
          continue;
        }
        const MessageHeader got = channels.head_in(source, message).header;
        if (!check(call, source, got, ctx_.connections().packets_bytes - used)) return false;
        messages = max<int32_t>(messages, got.messages);
        std::byte* to = ctx_.packets_at(ctx_.node.rank, call) + used;
        const std::byte* from = channels.inbox(source, message);
        for_share(warp_, round_up(got.bytes, 16),
                  [&](int64_t offset, int64_t bytes) { warp_.copy(to + offset, from + offset, bytes); });
        if (warp_.index() == 0) {
          ctx_.for_each_present([&](int32_t rank) {
            region_of(rank)->packet_lines[call % kSlots][source.position][message] =
                static_cast<int32_t>(used / kLineBytes);
            count_link(ctx_, rank, sizeof(int32_t));
          });
        }
        used += round_up(got.bytes, kLineBytes);
      }
    }
    return true;
  }

  /// Packets differ in their number of messages only after a rank was skipped: see low_latency_combine.hpp.
  FERRY_WORK bool check(uint64_t call, Peer source, const MessageHeader& got, int64_t room) {
    const QueuedPackets& own = ctx_.state.queued[call % kSlots];
    const bool differs = ((got.signature ^ own.signature) & ~Signature::kMarks) != 0;
    // A rank that made another call may never send the next message.
    if (got.epoch != call || (differs && (own.messages > 1 || got.messages > 1))) {
      return fail(ctx_, Failure::kMismatch, source.position);
    }
    const bool ok = is_in_range(got, ctx_.node.net.layout) && got.bytes <= room &&
                    (ctx_.skips || got.messages == own.messages);
    return ok || fail(ctx_, Failure::kCorrupt, source.position);
  }

  FERRY_WORK void announce(uint64_t call) {
    const PeerSet peer_set = incoming_packets();
    const int32_t ranks = ctx_.node.ranks;
    warp_.release();
    for_each(warp_, peer_set.count * ranks, [&](int32_t i) {
      const Peer source = peer_set.peers[i / ranks];
      const int32_t rank = i % ranks;
      if (ctx_.excluded(rank) || ctx_.left_out() || ctx_.to_skip(rank) || channels.is_closed(source)) return;
      store_remote_header(ctx_, rank, source.position, channels.head_in(source, 0).header);
      count_link(ctx_, rank, sizeof(CallHeader));
    });
    channels.credit(peer_set, 0);
    if (warp_.lane() == 0) ctx_.state.queued[call % kSlots].epoch = 0;
    channels.end_step();
    warp_.wake_peers();
  }
};

/// For all warps, at the start of a high-throughput call across nodes: unpacks all packets that are queued.
template <class Warp>
FERRY_WORK bool clear_channels(WarpContext<Warp>& ctx) {
  if (!wait_for_headers(ctx)) return false;
  const uint64_t last = max(ctx.epoch, ctx.state.epoch);
  if (!unpack_rarely(ctx, last)) return false;
  say_unpacked(ctx, last);
  return true;
}

/// The same for a dispatch. If this step opens the call, it first tells all nodes that this rank falls back.
template <class Warp>
FERRY_WORK bool clear_channels(WarpContext<Warp>& ctx, const PlanCall& call) {
  if (call.opens) {
    PacketChannels<Warp> packets(ctx, call.route);
    if (!packets.make_room()) return false;
    if (ctx.warp.index() == 0) {
      const uint64_t signature = signature_of(ctx, call);
      send_ready_header(ctx, signature, CallHeader::kFallBack);
      if (!packets.await_outboxes()) return false;
      packets.send_packets(signature, CallHeader::kFallBack,
                           [](int32_t /*message*/, int32_t /*records*/) { return int64_t{0}; });
    }
    if (!grid_barrier(ctx)) return false;
  }
  return clear_channels(ctx);
}

}  // namespace ferry
