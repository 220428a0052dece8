// The interface between channels.hpp and whatever posts the network writes, and its implementation for a
// proxy thread. gpu_endpoint.hpp has the other. An `Endpoint` has
//
//   put(peer, bytes), credit(peer)    for one lane, after a release: the channel's next message, or credit
//   send()                            collective, after the puts
//   fetch(event, count, target_of)    collective: updates the channels' `arrived` or `delivered`
//   lock(event)                       the word that a warp must have claimed before it fetches
//   head_in(peer, message)            the header and index of a message that has arrived
#pragma once

#include "kernels/primitives/steps.hpp"

namespace ferry {

/// Only a proxy that keeps packets has releases: see `ProxyFifo`.
enum class ChannelEvent { kArrivals, kDeliveries, kReleases };

/// The count of arrivals or deliveries that a warp waits for on one channel.
struct ChannelTarget {
  int32_t channel;
  uint64_t count;
};

template <class Warp>
class ProxyEndpoint {
 public:
  FERRY_WORK explicit ProxyEndpoint(WarpContext<Warp>& ctx) : warp_(ctx.warp), net_(ctx.node.net) {}

  FERRY_WORK void put(Peer peer, int32_t bytes) { post(Command::kPut, peer.channel, bytes); }
  FERRY_WORK void credit(Peer peer) { post(Command::kCredit, peer.channel, 0); }
  FERRY_WORK void send() { warp_.wake_peers(); }

  template <class TargetOf>
  FERRY_WORK void fetch(ChannelEvent /*event*/, int32_t /*count*/, TargetOf /*target_of*/) {
    copy_fifo();
  }
  FERRY_WORK uint64_t* lock(ChannelEvent /*event*/) const { return &net_.net_region->watched; }

  FERRY_WORK const MessageHead& head_in(Peer peer, uint64_t message) const {
    return connections().states[peer.channel].incoming[message % kInboxes];
  }

  // Only a proxy has the rest, and only if it keeps packets: see fetching.hpp. They are for one lane.

  FERRY_WORK void put_kept(Peer peer, int32_t bytes, uint16_t packet) {
    post(Command::kPutKept, peer.channel, bytes, packet);
  }
  FERRY_WORK void say_unpacked(uint64_t epoch) { warp_.signal(&net_.fifo->unpacked, epoch); }
  /// After a release that follows all reads of the rank's last piece.
  FERRY_WORK void ask_for_piece(int32_t rank, uint16_t packet, int32_t piece) {
    post(Command::kFetch, rank, piece, packet);
  }
  FERRY_WORK uint64_t pieces_from(int32_t rank) const { return warp_.load_flag(net_.fifo->pieces + rank); }
  FERRY_WORK const std::byte* piece_from(int32_t rank) const {
    return connections().net_buffer + net_.layout.piece_from(rank);
  }

 private:
  FERRY_WORK const Connections& connections() const { return net_.net_region->cluster.connections; }

  /// Fences are cumulative, so a warp that acquires the copy sees what the proxy released.
  FERRY_WORK void copy_fifo() {
    for (int32_t base = 0; base < connections().channels; base += Warp::kLanes) {
      const int32_t channel = min(base + warp_.lane(), connections().channels - 1);
      ChannelState& copy = connections().states[channel];
      const uint64_t arrived = warp_.load_flag(net_.fifo->arrived + channel);
      const uint64_t delivered = warp_.load_flag(net_.fifo->delivered + channel);
      const uint64_t released =
          net_.layout.keeps_packets() ? warp_.load_flag(net_.fifo->released + channel) : 0;
      const bool changed = channel == base + warp_.lane() && (arrived != warp_.load_flag(&copy.arrived) ||
                                                              delivered != warp_.load_flag(&copy.delivered) ||
                                                              released != warp_.load_flag(&copy.released));
      if (warp_.ballot(changed) == 0) continue;
      warp_.acquire();
      for (uint32_t lanes = warp_.ballot(changed); lanes != 0; lanes &= lanes - 1) {
        fetch_heads(base + lowest_bit(lanes),
                    warp_.shuffle(arrived, lowest_bit(lanes)) & ~ProxyFifo::kClosed);
      }
      warp_.release();
      if (changed) {
        warp_.signal(&copy.arrived, arrived);
        warp_.signal(&copy.delivered, delivered);
        warp_.signal(&copy.released, released);
      }
    }
    warp_.sync();
  }

  FERRY_WORK void fetch_heads(int32_t channel, uint64_t arrived) {
    // One access fetches the whole head of a chunk of long rows, and no inbox is shorter than this.
    constexpr int32_t kFirstBytes = 512;
    ChannelState& seen = connections().states[channel];
    for (uint64_t message = warp_.load_flag(&seen.arrived); message < arrived; ++message) {
      MessageHead& head = seen.incoming[message % kInboxes];
      const std::byte* from = connections().net_buffer + net_.layout.inbox(channel, message);
      warp_.copy(&head, from, kFirstBytes);
      warp_.sync();
      const int64_t limit = min<int64_t>(sizeof(MessageHead), net_.layout.message_bytes);
      const int64_t rest = (min<int64_t>(head.header.head_bytes, limit) - kFirstBytes) & -16;
      if (rest > 0) warp_.copy(reinterpret_cast<std::byte*>(&head) + kFirstBytes, from + kFirstBytes, rest);
    }
  }

  FERRY_WORK void post(Command::Kind kind, int32_t channel, int64_t bytes, uint16_t packet = 0) {
    const uint64_t index = warp_.add(&net_.net_region->commands, uint64_t{1});
    const Command command{static_cast<uint32_t>(bytes), static_cast<uint16_t>(channel), kind,
                          ProxyFifo::phase_of(index), packet};
    warp_.signal(net_.fifo->commands + index % ProxyFifo::kCommands, command.word());
  }

  Warp& warp_;
  const Network& net_;
};

/// A warp that posts its own writes specialises this.
template <class Warp>
struct EndpointOf {
  using Type = ProxyEndpoint<Warp>;
};

}  // namespace ferry
