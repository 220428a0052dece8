// How a call that may skip ranks gets the packets whose relay is silent.
//
// A sender keeps each packet in its outbox until the relay's credit says that the whole node has it. If the
// relay is silent, each rank that lacks the packet's header fetches a copy for itself, straight from the
// sender's proxy (src/net/proxy/fetcher.hpp). So no rank has to take over as relay, or to know how far the
// silent one came. The price is that the packet crosses the network once for each rank, until they regroup.
//
// A rank has room for one piece from each other rank, so a sender that falls silent in turn can spoil only
// its own. In each turn the first warp asks all senders for their next pieces, and all warps copy them.
#pragma once

#include "kernels/internode/proxy_endpoint.hpp"

namespace ferry {

/// For one lane: passes on the header of a packet that came from another node.
template <class Warp>
FERRY_WORK void store_remote_header(WarpContext<Warp>& ctx, int32_t rank, int32_t source,
                                    const MessageHeader& got) {
  // Any length that is out of range stays so, without reaching the header's bits.
  constexpr int32_t kTooLong = kOutboxes * Chunks::kMaxChunkTokens + 1;
  static_assert(kTooLong < CallHeader::kTagged);
  ctx.warp.store_atomic(ctx.slot(rank, static_cast<int32_t>(got.epoch % kSlots)).head->headers + source,
                        {got.signature, CallHeader::sequence_for(got.epoch, min(got.tokens, kTooLong))});
}

/// Whether the header of a packet's message is in range. Nothing from the network is trusted.
FERRY_WORK bool is_in_range(const MessageHeader& got, const NetBufferLayout& layout) {
  return got.bytes >= int32_t{sizeof(MessageHeader)} && got.bytes <= layout.message_bytes &&
         got.tokens >= CallHeader::kFallBack && got.tokens <= kMaxTokens && got.messages >= 1 &&
         got.messages <= kOutboxes;
}

template <class Warp>
class PacketFetcher {
 public:
  /// `call` is the epoch whose packets are being unpacked.
  FERRY_WORK PacketFetcher(WarpContext<Warp>& ctx, uint64_t call)
      : ctx_(ctx), warp_(ctx.warp), endpoint_(ctx), state_(ctx.node.net.net_region->fetch), call_(call) {}

  /// For the first warp, while the others wait at a barrier. Waits for the living relays, and decides whom
  /// the call skips and which packets it fetches. This rank's own remote sources have `used` so many bytes.
  FERRY_WORK bool begin(int64_t used) {
    if (!await_relays()) return false;
    bool any = false;
    for_each_remote([&](int32_t source, PacketFetch& packet) {
      const bool skipped = decide_skip(ctx_, source);
      const bool fetches = !skipped && !has_header(source);
      any = any || skipped || fetches;
      packet.message = packet.piece = 0;
      packet.messages = fetches ? 1 : 0;
      if (fetches) state_.calls[slot()][source] = call_;
    });
    for_each(warp_, ctx_.node.ranks, [&](int32_t rank) { any = decide_skip(ctx_, rank) || any; });
    any = warp_.ballot(any) != 0;
    if (warp_.lane() == 0) {
      state_.any_skipped = any ? 1 : 0;
      state_.used = used;
    }
    warp_.sync();
    return !any || next_pieces();
  }

  /// For all warps, after that barrier.
  FERRY_WORK bool finish() {
    while (state_.busy != 0) {
      FERRY_ROLLED
      for (int32_t source = ctx_.node.ranks; source < ctx_.node.group_ranks; ++source) {
        const PacketFetch& packet = state_.packets[source];
        std::byte* to = ctx_.packets_at(ctx_.node.rank, call_) + packet.copy_to;
        const std::byte* from = endpoint_.piece_from(ctx_.group_rank(source));
        for_share(warp_, packet.copy_bytes,
                  [&](int64_t offset, int64_t bytes) { warp_.copy(to + offset, from + offset, bytes); });
      }
      if (!grid_barrier(ctx_) || (warp_.index() == 0 && !next_pieces()) || !grid_barrier(ctx_)) return false;
    }
    return true;
  }

 private:
  FERRY_WORK int32_t slot() const { return static_cast<int32_t>(call_ % kSlots); }

  template <class Visit>
  FERRY_WORK void for_each_remote(Visit visit) {
    const int32_t first = ctx_.node.ranks;
    for_each(warp_, ctx_.node.group_ranks - first,
             [&](int32_t i) { visit(first + i, state_.packets[first + i]); });
  }

  FERRY_WORK bool has_header(int32_t source) const {
    const CallHeader* headers = ctx_.slot(ctx_.node.rank, slot()).head->headers;
    return is_of(warp_.load_flag(headers + source).sequence, call_) || ctx_.excluded(source);
  }

  /// Waits until `awaited(source, packet)` is `kNobody` for all remote ranks.
  template <class Awaited>
  FERRY_WORK bool await(Wait wait, Awaited awaited) {
    for (Deadline deadline;;) {
      int32_t missing = kNobody;
      for_each_remote(
          [&](int32_t source, PacketFetch& packet) { missing = max(missing, awaited(source, packet)); });
      if (warp_.ballot(missing != kNobody) == 0) break;
      if (!idle_for(ctx_, deadline, missing, wait)) return false;
    }
    warp_.acquire();
    return true;
  }

  FERRY_WORK bool await_relays() {
    return await(Wait::kForNode, [&](int32_t source, const PacketFetch& /*packet*/) {
      if (has_header(source) || ctx_.to_skip(source)) return kNobody;
      const int32_t relay = ctx_.cluster().remote_ranks[source].relay;
      return ctx_.to_skip(relay) ? kNobody : relay;
    });
  }

  FERRY_WORK bool next_pieces() {
    warp_.release();
    bool any = false;
    for_each_remote([&](int32_t source, PacketFetch& packet) {
      packet.copy_bytes = 0;
      if (packet.message == packet.messages) return;
      endpoint_.ask_for_piece(ctx_.group_rank(source), packet_id(call_, packet.message), packet.piece);
      ++packet.pieces;
      any = true;
    });
    endpoint_.send();
    any = warp_.ballot(any) != 0;
    if (warp_.lane() == 0) state_.busy = any ? 1 : 0;
    const bool arrived = await(Wait::kForNetwork, [&](int32_t source, const PacketFetch& packet) {
      const bool due = packet.message < packet.messages && !ctx_.to_skip(source);
      return due && endpoint_.pieces_from(ctx_.group_rank(source)) < packet.pieces ? source : kNobody;
    });
    if (!arrived) return false;
    bool ok = true;
    for_each_remote([&](int32_t source, PacketFetch& packet) {
      if (packet.message == packet.messages) return;
      if (decide_skip(ctx_, source)) {
        packet.messages = packet.message;
      } else if (packet.piece > 0 || open_message(source, packet)) {
        place_piece(source, packet);
      } else {
        ok = false;
      }
    });
    return warp_.ballot(!ok) == 0;
  }

  // These two are for one lane.

  FERRY_WORK bool open_message(int32_t source, PacketFetch& packet) {
    const MessageHeader got =
        *reinterpret_cast<const MessageHeader*>(endpoint_.piece_from(ctx_.group_rank(source)));
    if (got.epoch != call_) return fail(ctx_, Failure::kMismatch, source);
    if (!is_in_range(got, ctx_.node.net.layout)) return fail(ctx_, Failure::kCorrupt, source);
    const int64_t bytes = round_up(got.bytes, kLineBytes);
    const auto at = static_cast<int64_t>(warp_.add(&state_.used, static_cast<uint64_t>(bytes)));
    // Only a batch that the exchange is not sized for can outgrow the room.
    if (at + bytes > ctx_.connections().packets_bytes) {
      return fail(ctx_, Failure::kSkipped, ctx_.cluster().remote_ranks[source].relay);
    }
    state_.lines[slot()][source][packet.message] = static_cast<int32_t>(at / kLineBytes);
    packet.message_bytes = static_cast<int32_t>(round_up(got.bytes, 16));
    if (packet.message == 0) {
      packet.messages = got.messages;
      store_remote_header(ctx_, ctx_.node.rank, source, got);
    }
    return true;
  }

  FERRY_WORK void place_piece(int32_t source, PacketFetch& packet) {
    const int64_t piece_bytes = ctx_.node.net.layout.piece_bytes;
    const int64_t offset = packet.piece * piece_bytes;
    packet.copy_to = state_.lines[slot()][source][packet.message] * kLineBytes + offset;
    packet.copy_bytes = min(piece_bytes, packet.message_bytes - offset);
    const bool last = offset + piece_bytes >= packet.message_bytes;
    packet.piece = last ? 0 : packet.piece + 1;
    packet.message += last ? 1 : 0;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  ProxyEndpoint<Warp> endpoint_;
  FetchState& state_;
  const uint64_t call_;
};

}  // namespace ferry
