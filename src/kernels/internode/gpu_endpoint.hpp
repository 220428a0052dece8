// The `Endpoint` (see proxy_endpoint.hpp) for warps that post their own writes. It keeps the credits and the
// counts that a proxy would. The `Warp` must also have the four operations of a GPU-initiated transport, each
// of which takes the `Network::port`:
//
//   put(port, descriptor)         collective: starts the write, and a signal that must not overtake it
//   advance(port, rank, signal)   for one lane: sends a signal without data
//   has_reached(port, signal)     for one lane: whether a signal has arrived here, and with it its write
//   flush(port, backlog)          collective, with a backlog in each lane: returns how many of its messages
//                                 are delivered. It may wait for the NIC, but never for a peer's warps
#pragma once

#include "kernels/internode/proxy_endpoint.hpp"

namespace ferry {

template <class Warp>
class GpuEndpoint {
 public:
  FERRY_WORK explicit GpuEndpoint(WarpContext<Warp>& ctx) : ctx_(ctx), warp_(ctx.warp), net_(ctx.node.net) {}

  FERRY_WORK void put(Peer peer, int32_t bytes) {
    state(peer.channel).due_bytes = bytes;
    state(peer.channel).position = peer.position;
  }

  FERRY_WORK void credit(Peer peer) {
    GpuChannelState& mine = state(peer.channel);
    warp_.advance(net_.port, mine.address.rank, Signal::credit(mine.address.channel, mine.freed++));
    warp_.add(&net_.net_region->totals.bytes, uint64_t{sizeof(Signal::count)});
  }

  /// Nothing runs between kernels to post a message later, so this waits for the credits. Waiting here, and
  /// not before the packing, lets a dispatch pack its next chunk meanwhile. A send half waits for its
  /// peer's halves only behind large packets: see `PacketChannels::make_room`.
  FERRY_WORK void send() {
    warp_.sync();
    FERRY_ROLLED
    for (int32_t base = 0; base < connections().channels; base += Warp::kLanes) {
      const int32_t channel = base + warp_.lane();
      bool due = channel < connections().channels && state(channel).due_bytes > 0;
      for (Deadline deadline; warp_.ballot(due) != 0;) {
        const bool ready = due && has_credit(channel);
        const uint32_t lanes = warp_.ballot(ready);
        if (lanes != 0) {
          post(base, lanes);
        } else if (!idle_for(ctx_, deadline, due ? state(channel).position : kNobody, Wait::kForNetwork)) {
          return;
        }
        due = due && !ready;
      }
    }
  }

  template <class TargetOf>
  FERRY_WORK void fetch(ChannelEvent event, int32_t count, TargetOf target_of) {
    if (event == ChannelEvent::kArrivals) {
      count_arrivals();
    } else {
      FERRY_ROLLED
      for (int32_t base = 0; base < count; base += Warp::kLanes) {
        count_deliveries(base + warp_.lane() < count ? target_of(base + warp_.lane()) : ChannelTarget{});
      }
    }
    warp_.sync();
  }

  /// Each event has its own lock, so that a wait for the NIC holds up no arrival.
  FERRY_WORK uint64_t* lock(ChannelEvent event) const {
    return event == ChannelEvent::kArrivals ? &net_.net_region->watched : &net_.net_region->flushing;
  }

  /// The network buffer is in the device's memory, where all warps can read it.
  FERRY_WORK const MessageHead& head_in(Peer peer, uint64_t message) const {
    return *at_offset<MessageHead>(connections().net_buffer, net_.layout.inbox(peer.channel, message));
  }

 private:
  FERRY_WORK const Connections& connections() const { return net_.net_region->cluster.connections; }

  FERRY_WORK GpuChannelState& state(int32_t channel) const {
    return connections().states[channel].gpu_transport;
  }

  FERRY_WORK bool has_credit(int32_t channel) {
    const uint64_t message = state(channel).posted;
    return message < kInboxes || warp_.has_reached(net_.port, Signal::credit(channel, message - kInboxes));
  }

  /// Posts the messages of the channels `base + lane`.
  FERRY_WORK void post(int32_t base, uint32_t lanes) {
    // The peer released its reads of the inbox before the credit, and the write must not start earlier.
    warp_.acquire();
    for (uint32_t left = lanes; left != 0; left &= left - 1) {
      const int32_t channel = base + lowest_bit(left);
      const Address to = state(channel).address;
      const uint64_t message = state(channel).posted;
      warp_.put(net_.port, {to.rank, channel, connections().net_buffer + net_.layout.outbox(channel, message),
                            to.net_buffer + net_.layout.inbox(to.channel, message), state(channel).due_bytes,
                            Signal::arrival(to.channel, message)});
    }
    // A warp that sees a message counted as posted must find it in the transport's queue when it flushes.
    warp_.release();
    if ((lanes >> warp_.lane() & 1) == 0) return;
    GpuChannelState& mine = state(base + warp_.lane());
    warp_.add(&net_.net_region->totals.bytes, mine.due_bytes + uint64_t{sizeof(Signal::count)});
    // A bare message header only says that this rank falls back, so like a credit it counts as no data.
    if (mine.due_bytes != sizeof(MessageHeader)) warp_.add(&net_.net_region->totals.data_writes, uint64_t{1});
    warp_.signal(&mine.posted, mine.posted + 1);
    mine.due_bytes = 0;
  }

  /// It covers all channels, since other warps may be waiting for other peers than this one.
  FERRY_WORK void count_arrivals() {
    FERRY_ROLLED
    for (int32_t base = 0; base < connections().channels; base += Warp::kLanes) {
      const int32_t channel = min(base + warp_.lane(), connections().channels - 1);
      uint64_t* arrived = &connections().states[channel].arrived;
      const uint64_t next = warp_.load_flag(arrived);
      const bool changed =
          channel == base + warp_.lane() && warp_.has_reached(net_.port, Signal::arrival(channel, next));
      if (warp_.ballot(changed) == 0) continue;
      // Fences are cumulative, so a warp that acquires the count sees what came with the signal.
      warp_.acquire();
      warp_.release();
      if (changed) warp_.signal(arrived, next + 1);
    }
  }

  FERRY_WORK void count_deliveries(ChannelTarget target) {
    ChannelState& seen = connections().states[target.channel];
    const uint64_t before = warp_.load_flag(&seen.delivered);
    const uint64_t posted = warp_.load_flag(&seen.gpu_transport.posted);
    const uint64_t wanted = min(target.count, posted);
    if (warp_.ballot(before < wanted) == 0) return;
    // Pairs with the release in `post`.
    warp_.acquire();
    const uint64_t delivered =
        warp_.flush(net_.port, {seen.gpu_transport.address.rank, target.channel, before, wanted, posted});
    // The warps that acquire the count overwrite an outbox, which the transport has read by now.
    warp_.release();
    if (before < wanted) warp_.signal(&seen.delivered, delivered);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const Network& net_;
};

}  // namespace ferry
