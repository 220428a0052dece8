// How the ranks agree on a low-latency call, without a word of it between hosts. Each offers its packet or
// declines, every rank hears every offer, and so all draw the same conclusion.
//
// Across nodes an offer is the message header of a packet, which goes to the relay like any message. In its
// receive half the relay lands it: copies it to the staging area, hands the inbox back, and greets its node
// in the remote source's name. A channel is a queue, so landing takes the packets of earlier calls too, and a
// call that streams lands those of all calls first.
#pragma once

#include "kernels/internode/channels.hpp"
#include "kernels/primitives/signature.hpp"

namespace ferry {

/// For all warps, but where a method says otherwise.
template <class Warp>
class PacketChannels {
 public:
  FERRY_WORK PacketChannels(WarpContext<Warp>& ctx, const RouteView& route)
      : channels(ctx, route, {Chunks::kMaxChunkTokens}), ctx_(ctx), warp_(ctx.warp) {}

  Channels<Warp> channels;

  FERRY_WORK bool await_outboxes() { return channels.await_outboxes(channels.relays(), 0); }

  /// For one warp, as `Channels::put`. An offer is also the length of the message's index.
  template <class BytesOf>
  FERRY_WORK void send_packets(uint64_t signature, int32_t ready_tokens, BytesOf bytes_of) {
    ctx_.sign(signature);
    PeerSet relays = channels.relays();
    relays.own_batch = ready_tokens;
    channels.put(relays, 0, ready_tokens >= 0, [&](int32_t /*index*/, int32_t records) {
      return ready_tokens >= 0 ? bytes_of(records) : int64_t{sizeof(MessageHeader)};
    });
    channels.end_step();
    if (warp_.lane() == 0) ctx_.state.unpack_pending[ctx_.slot_index()] = ctx_.epoch;
  }

  /// Lands the packets of the calls up to `last`.
  FERRY_WORK bool unpack(uint64_t last) {
    int32_t count = 0;
    FERRY_ROLLED
    for (uint64_t call = first_open(last); call <= last; ++call) {
      if (ctx_.state.unpack_pending[call % kSlots] == call && !copy(call, count++)) return false;
    }
    if (count == 0) return true;
    if (!ctx_.barrier()) return false;
    if (warp_.index() == 0) announce(last);
    return ctx_.barrier();
  }

  /// For the last warp. A rank may exit after its last call, so its packets must have arrived by then.
  FERRY_WORK void complete() {
    if (ctx_.halves.sends() || ctx_.epoch == ctx_.state.epoch) {
      channels.await_delivery(channels.relays());
    }
  }

 private:
  FERRY_WORK static uint64_t first_open(uint64_t last) { return last < kSlots ? 1 : last - (kSlots - 1); }

  /// Whatever their batches, all remote sources have a message for every call.
  FERRY_WORK PeerSet remote_sources() const {
    PeerSet peer_set = channels.remote_sources();
    peer_set.batches = nullptr;
    peer_set.own_batch = kMaxTokens;
    return peer_set;
  }

  /// The first warp takes the remote sources in turn, so that it can time the wait for each.
  FERRY_WORK bool await_remote_sources(const PeerSet& peer_set, int32_t message) {
    const bool times = warp_.index() == 0;
    FERRY_ROLLED
    for (int32_t first = 0; first < peer_set.count; first += times ? 1 : peer_set.count) {
      const PeerSet awaited{peer_set.peers + first, times ? 1 : peer_set.count, nullptr, peer_set.own_batch};
      const int64_t start = times ? warp_.now_ns() : 0;
      if (!channels.await_arrivals(awaited, message)) return false;
      if (!times || warp_.lane() != 0) continue;
      warp_.add(ctx_.state.counters.wait_ns + ctx_.group_rank(peer_set.peers[first].position),
                static_cast<uint64_t>(warp_.now_ns() - start));
    }
    return true;
  }

  FERRY_WORK bool copy(uint64_t call, int32_t message) {
    const PeerSet peer_set = remote_sources();
    if (!await_remote_sources(peer_set, message)) return false;
    FERRY_ROLLED
    for (int32_t staging = 0; staging < peer_set.count; ++staging) {
      const Peer remote_source = peer_set.peers[staging];
      const MessageHeader got = channels.head_in(remote_source, message).header;
      if (got.epoch != call) return ctx_.fail_with(Failure::kMismatch, remote_source.position);
      if (got.bytes < 0 || got.bytes > ctx_.node.net.layout.message_bytes ||
          got.tokens < CallHeader::kFallBack || got.tokens > kMaxTokens) {
        return ctx_.fail_with(Failure::kCorrupt, remote_source.position);
      }
      std::byte* to = ctx_.packet_of(remote_source.position, static_cast<int32_t>(call % kSlots));
      const std::byte* from = channels.inbox(remote_source, message);
      for_share(warp_, round_up(got.bytes, 16),
                [&](int64_t offset, int64_t bytes) { warp_.copy(to + offset, from + offset, bytes); });
    }
    return true;
  }

  FERRY_WORK void announce(uint64_t last) {
    const PeerSet peer_set = remote_sources();
    const int32_t ranks = ctx_.node.ranks;
    int32_t message = 0;
    FERRY_ROLLED
    for (uint64_t call = first_open(last); call <= last; ++call) {
      const auto slot = static_cast<int32_t>(call % kSlots);
      if (ctx_.state.unpack_pending[slot] != call) continue;
      const auto write_headers = [&](auto write) {
        for_each(warp_, peer_set.count * ranks, [&](int32_t i) {
          if (ctx_.excluded(i % ranks)) return;
          const Peer remote_source = peer_set.peers[i / ranks];
          write(ctx_.slot(i % ranks, slot).head->headers[remote_source.position],
                channels.head_in(remote_source, message).header);
          ctx_.count_link(i % ranks, sizeof(uint64_t));
        });
      };
      write_headers(
          [&](CallHeader& to, const MessageHeader& got) { warp_.signal(&to.signature, got.signature); });
      warp_.release();
      write_headers([&](CallHeader& to, const MessageHeader& got) {
        warp_.signal(&to.sequence,
                     CallHeader::sequence_for(call, min(got.tokens, Chunks::kMaxChunkTokens + 1)));
      });
      channels.credit(peer_set, message++);
      if (warp_.lane() == 0) ctx_.state.unpack_pending[slot] = 0;
    }
    channels.end_step();
    warp_.wake_peers();
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
};

/// Starts a call that streams across nodes, for all warps.
template <class Warp>
FERRY_WORK bool clear_channels(WarpContext<Warp>& ctx, const RouteView& route) {
  return ctx.wait_for_headers() && PacketChannels<Warp>(ctx, route).unpack(max(ctx.epoch, ctx.state.epoch));
}

/// The same for a dispatch. If this step opens the call, the other nodes still await this rank's offer.
template <class Warp>
FERRY_WORK bool clear_channels(WarpContext<Warp>& ctx, const PlanCall& call) {
  if (call.opens) {
    if (ctx.warp.index() == 0) {
      PacketChannels<Warp> packets(ctx, call.route);
      const uint64_t signature = signature_of(ctx, call);
      ctx.send_header(signature, CallHeader::kFallBack);
      if (!packets.await_outboxes()) return false;
      packets.send_packets(signature, CallHeader::kFallBack, [](int32_t /*records*/) { return int64_t{0}; });
    }
    if (!ctx.barrier()) return false;
  }
  return clear_channels(ctx, call.route);
}

enum class Mode { kFailed, kHighThroughput, kLowLatency };

template <class Warp>
FERRY_WORK bool wait_for_remote_headers(WarpContext<Warp>& ctx) {
  Warp& warp = ctx.warp;
  const int32_t first = ctx.node.ranks;
  const int32_t remote_ranks = ctx.node.group_ranks - first;
  for (Deadline deadline;;) {
    int32_t relay = kNobody;
    for_each(warp, remote_ranks, [&](int32_t i) {
      if (!ctx.has_header_from(first + i)) relay = ctx.cluster().remote_ranks[first + i].relay;
    });
    if (warp.ballot(relay != kNobody) == 0) break;
    if (!ctx.idle_for(deadline, relay)) return false;
  }
  warp.acquire();
  int32_t other_call = kNobody;
  for_each(warp, remote_ranks, [&](int32_t i) {
    if (ctx.differs(first + i)) other_call = first + i;
  });
  return ctx.fail_if_any(other_call, Failure::kMismatch);
}

/// For one warp: awaits the node's headers, and adds to each rank's `wait_ns` how long its own took.
template <class Warp>
FERRY_WORK bool time_headers(WarpContext<Warp>& ctx, int64_t* wait_ns, int64_t start) {
  static_assert(kMaxNodeRanks <= 128);
  uint64_t low = 0;  // With `high`, the ranks that this lane has timed.
  uint64_t high = 0;
  return ctx.template await_ranks<true>(
      [&](int32_t rank) {
        const uint64_t bit = uint64_t{1} << rank % 64;
        if (((rank < 64 ? low : high) & bit) != 0) return true;
        if (!ctx.has_header_from(rank)) return false;
        rank < 64 ? low |= bit : high |= bit;
        wait_ns[ctx.group_rank(rank)] += ctx.warp.now_ns() - start;
        return true;
      },
      Wait::kForHeader);
}

/// For all warps, whether or not they are `ok` so far. In one warp of each block, `note(source,
/// ready_tokens)` hears each packet's offer, and returns whether it is in range. The block's barrier passes
/// its acquire on.
template <bool kAcross, class Warp, class Note>
FERRY_WORK Mode agree_on_mode(WarpContext<Warp>& ctx, const RouteView& route, int64_t* wait_ns, bool ok,
                              Note note) {
  Warp& warp = ctx.warp;
  const bool times = wait_ns != nullptr && warp.index() == 0;
  const int64_t start = times ? warp.now_ns() : 0;
  ok = ok && (!times || time_headers(ctx, wait_ns, start));
  bool all = true;
  int32_t suspect = kNobody;
  const auto on_header = [&](int32_t source, int32_t ready_tokens) {
    all = all && ready_tokens >= 0;
    if (ready_tokens >= 0 && !note(source, ready_tokens) && !ctx.excluded(source)) suspect = source;
  };
  if constexpr (kAcross) {
    ok = ok && ctx.wait_for_headers() && PacketChannels<Warp>(ctx, route).unpack(ctx.epoch);
    ok = ok && (warp.warp_in_block() != 0 || wait_for_remote_headers(ctx));
    if (ok && warp.warp_in_block() == 0) {
      for_each(warp, ctx.node.group_ranks, [&](int32_t source) {
        on_header(source, ctx.ready_tokens_of(source));
        if (times && source >= ctx.node.ranks) wait_ns[ctx.group_rank(source)] += warp.now_ns() - start;
      });
      ok = ctx.fail_if_any(suspect);
    }
  } else {
    ok = ok && (warp.warp_in_block() != 0 || ctx.wait_for_headers(on_header));
  }
  if (warp.sync_block(ok && all)) return Mode::kLowLatency;
  return warp.sync_block(ok) ? Mode::kHighThroughput : Mode::kFailed;
}

}  // namespace ferry
