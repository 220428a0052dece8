// How the ranks agree on a quick call, without a word of it between hosts. Each offers its parcel or
// declines, every rank hears every offer, and so all draw the same conclusion.
//
// Across nodes an offer is the envelope of a parcel, which goes to the relay like any message. In its receive
// half the relay lands it: copies it to the berth, hands the inbox back, and greets its node in the guest's
// name. A channel is a queue, so landing takes the parcels of earlier calls too, and a call that streams
// lands those of all calls first.
#pragma once

#include "kernels/internode/channels.hpp"
#include "kernels/primitives/signature.hpp"

namespace ferry {

/// For all workers, but where a method says otherwise.
template <class Team>
class Post {
 public:
  FERRY_WORK Post(Worker<Team>& worker, const RouteView& route)
      : channels(worker, route, {Chunks::kMostTokens}), worker_(worker), team_(worker.team) {}

  Channels<Team> channels;

  FERRY_WORK bool await_outboxes() { return channels.await_outboxes(channels.relays(), 0); }

  /// For one worker, as `Channels::put`. An offer is also the length of the message's index.
  template <class BytesOf>
  FERRY_WORK void mail(uint64_t signature, int32_t offer, BytesOf bytes_of) {
    worker_.sign(signature);
    Side relays = channels.relays();
    relays.own_batch = offer;
    channels.put(relays, 0, offer >= 0, [&](int32_t /*index*/, int32_t records) {
      return offer >= 0 ? bytes_of(records) : int64_t{sizeof(Envelope)};
    });
    channels.end_step();
    if (team_.lane() == 0) worker_.state.unlanded[worker_.slot_index()] = worker_.epoch;
  }

  /// Lands the parcels of the calls up to `last`.
  FERRY_WORK bool land(uint64_t last) {
    int32_t count = 0;
    FERRY_ROLLED
    for (uint64_t call = first_open(last); call <= last; ++call) {
      if (worker_.state.unlanded[call % kSlots] == call && !copy(call, count++)) return false;
    }
    if (count == 0) return true;
    if (!worker_.barrier()) return false;
    if (team_.worker() == 0) announce(last);
    return worker_.barrier();
  }

  /// For the last worker. A rank may exit after its last call, so its parcels must have arrived by then.
  FERRY_WORK void complete() {
    if (worker_.turn.sends() || worker_.epoch == worker_.state.epoch) {
      channels.await_delivery(channels.relays());
    }
  }

 private:
  FERRY_WORK static uint64_t first_open(uint64_t last) { return last < kSlots ? 1 : last - (kSlots - 1); }

  /// Whatever their batches, all guests have a message for every call.
  FERRY_WORK Side guests() const {
    Side side = channels.guests();
    side.batches = nullptr;
    side.own_batch = kMaxTokens;
    return side;
  }

  /// The first worker takes the guests in turn, so that it can time the wait for each.
  FERRY_WORK bool await_guests(const Side& side, int32_t message) {
    const bool times = team_.worker() == 0;
    FERRY_ROLLED
    for (int32_t first = 0; first < side.count; first += times ? 1 : side.count) {
      const Side awaited{side.peers + first, times ? 1 : side.count, nullptr, side.own_batch};
      const int64_t start = times ? team_.now_ns() : 0;
      if (!channels.await_arrivals(awaited, message)) return false;
      if (!times || team_.lane() != 0) continue;
      team_.add(worker_.state.tallies.wait_ns + worker_.group_rank(side.peers[first].position),
                static_cast<uint64_t>(team_.now_ns() - start));
    }
    return true;
  }

  FERRY_WORK bool copy(uint64_t call, int32_t message) {
    const Side side = guests();
    if (!await_guests(side, message)) return false;
    FERRY_ROLLED
    for (int32_t berth = 0; berth < side.count; ++berth) {
      const Peer guest = side.peers[berth];
      const Envelope got = channels.head_in(guest, message).envelope;
      if (got.epoch != call) return worker_.fail_with(Failure::kMismatch, guest.position);
      if (got.bytes < 0 || got.bytes > worker_.node.net.layout.message_bytes ||
          got.tokens < Greeting::kDeclined || got.tokens > kMaxTokens) {
        return worker_.fail_with(Failure::kCorrupt, guest.position);
      }
      std::byte* to = worker_.parcel_of(guest.position, static_cast<int32_t>(call % kSlots));
      const std::byte* from = channels.inbox(guest, message);
      for_share(team_, round_up(got.bytes, 16),
                [&](int64_t offset, int64_t bytes) { team_.copy(to + offset, from + offset, bytes); });
    }
    return true;
  }

  FERRY_WORK void announce(uint64_t last) {
    const Side side = guests();
    const int32_t ranks = worker_.node.ranks;
    int32_t message = 0;
    FERRY_ROLLED
    for (uint64_t call = first_open(last); call <= last; ++call) {
      const auto slot = static_cast<int32_t>(call % kSlots);
      if (worker_.state.unlanded[slot] != call) continue;
      const auto greet = [&](auto write) {
        for_each(team_, side.count * ranks, [&](int32_t i) {
          if (worker_.absent(i % ranks)) return;
          const Peer guest = side.peers[i / ranks];
          write(worker_.slot(i % ranks, slot).head->greetings[guest.position],
                channels.head_in(guest, message).envelope);
          worker_.count_link(i % ranks, sizeof(uint64_t));
        });
      };
      greet([&](Greeting& to, const Envelope& got) { team_.signal(&to.signature, got.signature); });
      team_.release();
      greet([&](Greeting& to, const Envelope& got) {
        team_.signal(&to.stamp, Greeting::stamp_for(call, lesser(got.tokens, Chunks::kMostTokens + 1)));
      });
      channels.credit(side, message++);
      if (team_.lane() == 0) worker_.state.unlanded[slot] = 0;
    }
    channels.end_step();
    team_.wake_peers();
  }

  Worker<Team>& worker_;
  Team& team_;
};

/// Starts a call that streams across nodes, for all workers.
template <class Team>
FERRY_WORK bool clear_channels(Worker<Team>& worker, const RouteView& route) {
  return worker.meet() && Post<Team>(worker, route).land(greater(worker.epoch, worker.state.epoch));
}

/// The same for a dispatch. If this step opens the call, the other nodes still await this rank's offer.
template <class Team>
FERRY_WORK bool clear_channels(Worker<Team>& worker, const PlanCall& call) {
  if (call.opens) {
    if (worker.team.worker() == 0) {
      Post<Team> post(worker, call.route);
      const uint64_t signature = signature_of(worker, call);
      worker.greet(signature, Greeting::kDeclined);
      if (!post.await_outboxes()) return false;
      post.mail(signature, Greeting::kDeclined, [](int32_t /*records*/) { return int64_t{0}; });
    }
    if (!worker.barrier()) return false;
  }
  return clear_channels(worker, call.route);
}

enum class Outcome { kFailed, kStreams, kQuick };

template <class Team>
FERRY_WORK bool meet_strangers(Worker<Team>& worker) {
  Team& team = worker.team;
  const int32_t first = worker.node.ranks;
  const int32_t strangers = worker.node.group_ranks - first;
  for (Patience patience;;) {
    int32_t relay = kNobody;
    for_each(team, strangers, [&](int32_t i) {
      if (!worker.greeted_by(first + i)) relay = worker.cluster().strangers[first + i].host;
    });
    if (team.ballot(relay != kNobody) == 0) break;
    if (!worker.idle_for(patience, relay)) return false;
  }
  team.acquire();
  int32_t other_call = kNobody;
  for_each(team, strangers, [&](int32_t i) {
    if (worker.differs(first + i)) other_call = first + i;
  });
  return worker.trust(other_call, Failure::kMismatch);
}

/// For one worker: awaits the node's greetings, and adds to each rank's `wait_ns` how long its own took.
template <class Team>
FERRY_WORK bool time_greetings(Worker<Team>& worker, int64_t* wait_ns, int64_t start) {
  static_assert(kMaxNodeRanks <= 128);
  uint64_t low = 0;  // With `high`, the ranks that this lane has timed.
  uint64_t high = 0;
  return worker.template await_ranks<true>(
      [&](int32_t rank) {
        const uint64_t bit = uint64_t{1} << rank % 64;
        if (((rank < 64 ? low : high) & bit) != 0) return true;
        if (!worker.greeted_by(rank)) return false;
        rank < 64 ? low |= bit : high |= bit;
        wait_ns[worker.group_rank(rank)] += worker.team.now_ns() - start;
        return true;
      },
      Wait::kForGreeting);
}

/// For all workers, whether or not they are `sound` so far. In one worker of each crew, `note(source, offer)`
/// hears each parcel's offer, and returns whether it is in range. The crew's barrier passes its acquire on.
template <bool kAcross, class Team, class Note>
FERRY_WORK Outcome collect_offers(Worker<Team>& worker, const RouteView& route, int64_t* wait_ns, bool sound,
                                  Note note) {
  Team& team = worker.team;
  const bool times = wait_ns != nullptr && team.worker() == 0;
  const int64_t start = times ? team.now_ns() : 0;
  sound = sound && (!times || time_greetings(worker, wait_ns, start));
  bool all = true;
  int32_t suspect = kNobody;
  const auto hear = [&](int32_t source, int32_t offer) {
    all = all && offer >= 0;
    if (offer >= 0 && !note(source, offer) && !worker.absent(source)) suspect = source;
  };
  if constexpr (kAcross) {
    sound = sound && worker.meet() && Post<Team>(worker, route).land(worker.epoch);
    sound = sound && (team.mate() != 0 || meet_strangers(worker));
    if (sound && team.mate() == 0) {
      for_each(team, worker.node.group_ranks, [&](int32_t source) {
        hear(source, worker.offer_of(source));
        if (times && source >= worker.node.ranks) wait_ns[worker.group_rank(source)] += team.now_ns() - start;
      });
      sound = worker.trust(suspect);
    }
  } else {
    sound = sound && (team.mate() != 0 || worker.meet(hear));
  }
  if (team.rally(sound && all)) return Outcome::kQuick;
  return team.rally(sound) ? Outcome::kStreams : Outcome::kFailed;
}

}  // namespace ferry
