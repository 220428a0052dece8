// The `End` of workers that post their own writes. It keeps the credits and the counts that a proxy would,
// for a team that also has a courier's four operations, each on the `Network::port`:
//
//   put(port, shipment)           collective: starts the write, and a signal that must not overtake it
//   advance(port, rank, signal)   for one lane: starts a signal alone
//   has_reached(port, signal)     for one lane, of its rank's word; if so, the write can be read
//   settle(port, backlog)         collective, with a backlog in each lane: how many of its messages
//                                 are delivered. It may wait for the NIC, but for no peer's workers
#pragma once

#include "kernels/internode/proxy_endpoint.hpp"

namespace ferry {

template <class Team>
class CourierEnd {
 public:
  FERRY_WORK explicit CourierEnd(Worker<Team>& worker)
      : worker_(worker), team_(worker.team), net_(worker.node.net) {}

  FERRY_WORK void put(Peer peer, int32_t bytes) {
    state(peer.channel).due_bytes = bytes;
    state(peer.channel).position = peer.position;
  }

  FERRY_WORK void credit(Peer peer) {
    CourierState& mine = state(peer.channel);
    team_.advance(net_.port, mine.address.rank, Signal::credit(mine.address.channel, mine.freed++));
    team_.add(&net_.harbour->totals.bytes, uint64_t{sizeof(Signal::count)});
  }

  /// Nothing runs between kernels to post a message later, so this waits for the credits. Waiting here, and
  /// not before the packing, lets a dispatch pack its next chunk meanwhile. A send half never waits for its
  /// peer's halves: its inbox last held a message of a call that the peer has received.
  FERRY_WORK void send() {
    team_.sync();
    FERRY_ROLLED
    for (int32_t base = 0; base < net_.channels; base += Team::kLanes) {
      const int32_t channel = base + team_.lane();
      bool due = channel < net_.channels && state(channel).due_bytes > 0;
      for (Patience patience; team_.ballot(due) != 0;) {
        const bool ready = due && has_credit(channel);
        const uint32_t lanes = team_.ballot(ready);
        if (lanes != 0) {
          ship(base, lanes);
        } else if (!worker_.idle_for(patience, due ? state(channel).position : kNobody, Wait::kForNetwork)) {
          return;
        }
        due = due && !ready;
      }
    }
  }

  template <class GoalOf>
  FERRY_WORK void fetch(News news, int32_t count, GoalOf goal_of) {
    if (news == News::kArrivals) {
      count_arrivals();
    } else {
      FERRY_ROLLED
      for (int32_t base = 0; base < count; base += Team::kLanes) {
        count_deliveries(base + team_.lane() < count ? goal_of(base + team_.lane()) : Goal{});
      }
    }
    team_.sync();
  }

  /// Apart, so that a wait for the NIC holds up no arrival.
  FERRY_WORK uint64_t* lock(News news) const {
    return news == News::kArrivals ? &net_.harbour->watched : &net_.harbour->settling;
  }

  /// The wire is in the device's memory, where all workers can read it.
  FERRY_WORK const Head& head_in(Peer peer, uint64_t message) const {
    return *at_offset<Head>(net_.wire, net_.layout.inbox(peer.channel, message));
  }

 private:
  FERRY_WORK CourierState& state(int32_t channel) const { return net_.states[channel].courier; }

  FERRY_WORK bool has_credit(int32_t channel) {
    const uint64_t message = state(channel).posted;
    return message < kInboxes || team_.has_reached(net_.port, Signal::credit(channel, message - kInboxes));
  }

  /// Posts the messages of the channels `base + lane`.
  FERRY_WORK void ship(int32_t base, uint32_t lanes) {
    // The peer released its reads of the inbox before the credit, and the write must not start earlier.
    team_.acquire();
    for (uint32_t left = lanes; left != 0; left &= left - 1) {
      const int32_t channel = base + lowest_bit(left);
      const Address to = state(channel).address;
      const uint64_t message = state(channel).posted;
      team_.put(net_.port, {to.rank, channel, net_.wire + net_.layout.outbox(channel, message),
                            to.wire + net_.layout.inbox(to.channel, message), state(channel).due_bytes,
                            Signal::arrival(to.channel, message)});
    }
    // A worker that counts a message as posted must find it in the courier's queue when it settles.
    team_.release();
    if ((lanes >> team_.lane() & 1) == 0) return;
    CourierState& mine = state(base + team_.lane());
    team_.add(&net_.harbour->totals.bytes, mine.due_bytes + uint64_t{sizeof(Signal::count)});
    // A bare envelope declines a quick call, and carries no more data than a credit.
    if (mine.due_bytes != sizeof(Envelope)) team_.add(&net_.harbour->totals.data_writes, uint64_t{1});
    team_.signal(&mine.posted, mine.posted + 1);
    mine.due_bytes = 0;
  }

  /// On all channels, since other workers may wait for others.
  FERRY_WORK void count_arrivals() {
    FERRY_ROLLED
    for (int32_t base = 0; base < net_.channels; base += Team::kLanes) {
      const int32_t channel = lesser(base + team_.lane(), net_.channels - 1);
      uint64_t* arrived = &net_.states[channel].arrived;
      const uint64_t next = team_.observe(arrived);
      const bool news =
          channel == base + team_.lane() && team_.has_reached(net_.port, Signal::arrival(channel, next));
      if (team_.ballot(news) == 0) continue;
      // Fences are cumulative, so a worker that acquires the count sees what came with the signal.
      team_.acquire();
      team_.release();
      if (news) team_.signal(arrived, next + 1);
    }
  }

  FERRY_WORK void count_deliveries(Goal goal) {
    ChannelState& seen = net_.states[goal.channel];
    const uint64_t before = team_.observe(&seen.delivered);
    const uint64_t posted = team_.observe(&seen.courier.posted);
    const uint64_t wanted = lesser(goal.count, posted);
    if (team_.ballot(before < wanted) == 0) return;
    // Pairs with the release in `ship`.
    team_.acquire();
    const uint64_t delivered =
        team_.settle(net_.port, {seen.courier.address.rank, goal.channel, before, wanted, posted});
    // The workers that acquire the count overwrite an outbox, which the courier has read by now.
    team_.release();
    if (before < wanted) team_.signal(&seen.delivered, delivered);
  }

  Worker<Team>& worker_;
  Team& team_;
  const Network& net_;
};

}  // namespace ferry
