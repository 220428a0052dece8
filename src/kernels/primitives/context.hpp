// What every step of a call shares: its epoch and slot, bounded waits, failure, and the end of a call.
//
// Whatever crosses ranks follows one pattern. The writer stores data, calls `release()` and signals a
// flag; the reader observes the flag, calls `acquire()` and loads the data. Memory is handed back in
// the same way. Each flag has one writer at a time, so no atomic operation crosses ranks.
//
// An excluded rank keeps its position, and is absent: it has no tokens, no choice goes to it, and nobody
// waits for it or touches its window. What it would have written in the others' windows stays zero.
#pragma once

#include "common/calls.hpp"
#include "kernels/primitives/warp.hpp"
#include "kernels/primitives/skipping.hpp"

namespace ferry {

inline constexpr int32_t kNobody = -1;

/// One rank's slot.
struct Slot {
  SlotHead* head;
  uint64_t* flags;
  std::byte* data;
};

/// Across nodes, a rank may be silent only because it is waiting itself. So a wait that can have a deeper
/// cause lasts longer, by this many quarters of the timeout, and the notice of that cause comes first.
enum class Wait { kForGreeting = 0, kForNetwork = 1, kForNode = 2, kForSibling };

/// One wait so far.
struct Patience {
  uint32_t polls = 0;
  // In the ticks of `Report`.
  uint32_t since = 0;
  uint32_t looked = 0;      ///< When the host's alarm and clock were last read.
  uint32_t host_since = 0;  ///< What that clock showed the first time.
};

/// Starts to fetch what a quick step reads once it knows its slot, while it finds that out.
template <class Team>
FERRY_WORK void prefetch_flags(Team& team, const Node& node) {
  if (team.worker() != 0 || team.lane() >= kSlots) return;
  std::byte* window = node.windows[node.rank];
  const Control& control = *at_offset<Control>(window, 0);
  const SlotHead& head = *at_offset<SlotHead>(window, node.layout.slot_offset(team.lane()));
  team.prefetch_line(control.done[team.lane()]);
  team.prefetch_line(head.greetings);
  team.prefetch_line(head.greetings + lesser(node.ranks, 8) - 1);
  team.prefetch_line(&control.notice);
  team.prefetch_line(&control.state.senders);
  team.prefetch_line(&control.state.exits);
}

/// Every method that can wait is collective, and returns false once the call has failed.
template <class Team>
class Worker {
 public:
  FERRY_WORK Worker(Team& team, const Node& node, Turn turn)
      : team(team),
        node(node),
        turn(turn),
        state(control(node.rank).state),
        epoch(turn.sends() ? state.epoch + 1 : state.receipts[turn.receipt]) {}

  Team& team;
  const Node& node;
  const Turn turn;
  State& state;
  const uint64_t epoch;
  int64_t link_bytes = 0;  ///< This lane's.
  uint64_t arrivals = 0;   ///< At the barriers of this step so far.
  /// A hasty worker gives up where another would wait long or fail, and leaves no trace of that. Set to a
  /// constant, this keeps all such code out of a step's first attempt.
  bool hasty = false;
  bool skips = false;  ///< Whether it skips a silent rank where another would fail. Never with `hasty`.

  FERRY_WORK Control& control(int32_t rank) const { return *at_offset<Control>(node.windows[rank], 0); }
  FERRY_WORK int32_t slot_index() const { return static_cast<int32_t>(epoch % kSlots); }
  FERRY_WORK Slot slot(int32_t rank) const { return slot(rank, slot_index()); }
  FERRY_WORK Slot slot(int32_t rank, int32_t index) const {
    std::byte* base = node.windows[rank] + node.layout.slot_offset(index);
    return {at_offset<SlotHead>(base, 0), at_offset<uint64_t>(base, WindowLayout::kHeadBytes),
            base + node.layout.data_offset()};
  }
  FERRY_WORK SlotHead& inbox() const { return *slot(node.rank).head; }
  FERRY_WORK const Cluster& cluster() const { return node.net.harbour->cluster; }
  FERRY_WORK int32_t position_of(int32_t rank) const {
    return node.across() ? cluster().position_of[rank] : rank;
  }
  FERRY_WORK int32_t group_rank(int32_t position) const {
    return node.across() ? cluster().rank_at[position] : position;
  }
  /// A hasty worker gives up if any rank is, so its code need not ask.
  FERRY_WORK bool degraded() const { return !hasty && state.absences.any != 0; }
  FERRY_WORK bool absent(int32_t position) const { return !hasty && state.absences.at[position]; }
  /// This can become true at any moment, so it serves only to stop waiting and writing.
  FERRY_WORK bool to_skip(int32_t rank) const {
    return skips && rank >= 0 && rank != node.rank && team.observe(control(node.rank).to_skip + rank) != 0;
  }
  /// After `meet`: whether nothing of a rank's counts in this call.
  FERRY_WORK bool skipped(int32_t rank) const { return skips && team.observe(state.skipped + rank) != 0; }
  /// Whether the rank of one of the group's experts is.
  FERRY_WORK bool lost(const Shape& shape, int32_t id) const {
    return absent(position_of(shape.rank_of(id)));
  }
  /// Calls `visit(rank)` in one lane for each rank of the node that is not absent or to be skipped.
  template <class Visit>
  FERRY_WORK void for_each_present(Visit visit) {
    for_each(team, node.ranks, [&](int32_t rank) {
      if (!absent(rank) && !to_skip(rank)) visit(rank);
    });
  }
  /// Of a rank of another node.
  FERRY_WORK Berth berth(int32_t position) const {
    const Stranger stranger = cluster().strangers[position];
    std::byte* base = node.windows[stranger.host] + node.layout.harbour_offset() +
                      node.net.berths.offset_of(stranger.berth);
    return {at_offset<uint64_t>(base, 0), at_offset<int64_t>(base, BerthLayout::kLandingsOffset),
            base + BerthLayout::kDataOffset};
  }
  FERRY_WORK std::byte* parcel_of(int32_t stranger, int32_t slot) const {
    return berth(stranger).data + node.net.berths.parcel_offset(slot);
  }
  FERRY_WORK void count_link(int32_t peer, int64_t bytes) { link_bytes += peer == node.rank ? 0 : bytes; }
  FERRY_WORK void flush_link_bytes() {
    if (link_bytes != 0) {
      team.add(state.tallies.link_bytes + team.crew() % Tallies::kLinkWords,
               static_cast<uint64_t>(link_bytes));
    }
    link_bytes = 0;
  }

  /// Must precede any use of a slot: all ranks have to be done with the call that last used it. They
  /// nearly always are, so this is no barrier.
  FERRY_WORK bool begin() {
    if (!turn.sends()) return !noticed();
    // One after the other, these loads would be much of a quick call's time.
    const uint64_t news =
        team.observe(&control(node.rank).notice) | team.observe(&control(node.rank).any_to_skip);
    const uint64_t* done = control(node.rank).done[slot_index()];
    const auto free = [&](int32_t rank) { return team.observe(done + rank) + kSlots >= epoch; };
    const bool busy =
        any_rank([&](int32_t rank) { return !free(rank); }) || (hasty && state.absences.any != 0);
    if (busy || team.ballot(news != 0) != 0) {
      return !hasty && !noticed() && (skips || none_to_skip(*this)) && await_ranks(free);
    }
    team.acquire();
    return true;
  }

  /// One worker opens the call with this, and may follow an offer up with `kStreaming`.
  FERRY_WORK void greet(uint64_t signature, int32_t offer = Greeting::kStreaming, int32_t tokens = 0) {
    for_each_present([&](int32_t rank) {
      Greeting& greeting = slot(rank).head->greetings[node.rank];
      team.signal(&greeting.signature, signature);
      if (offer == Greeting::kStreaming) greeting.tokens = tokens;
      count_link(rank, sizeof signature + sizeof tokens);
    });
    signal_all([&](int32_t rank) { return &slot(rank).head->greetings[node.rank].stamp; },
               Greeting::stamp_for(epoch, offer));
  }

  FERRY_WORK bool greeted_by(int32_t position) const {
    return is_of(team.observe(&inbox().greetings[position].stamp), epoch) || absent(position);
  }
  /// An absent rank offers an empty parcel.
  FERRY_WORK int32_t offer_of(int32_t position) const {
    const uint64_t stamp = team.observe(&inbox().greetings[position].stamp);
    return (!hasty && stamp == 0) || skipped(position) ? 0 : Greeting::offer_in(stamp);
  }

  /// For one worker that has to send this call's signature to other nodes before it greets its own.
  FERRY_WORK void sign(uint64_t signature) {
    if (team.lane() == 0) team.signal(&inbox().greetings[node.rank].signature, signature);
    team.sync();
  }
  /// Once that rank has opened the call, with its marks.
  FERRY_WORK uint64_t signature_from(int32_t position) const {
    return team.observe(&inbox().greetings[position].signature);
  }
  /// Compares a peer's signature with this rank's, and notes its marks. Those make a fast attempt give up.
  FERRY_WORK bool accepts(uint64_t theirs) {
    const uint64_t own = signature_from(node.rank) & ~Signature::kMarks;
    if (hasty || theirs == own) return theirs == own;
    if ((theirs & Signature::kFlag) != 0) team.signal(&state.flagged, epoch);
    if ((theirs & Signature::kOverflow) != 0) {
      team.signal(&state.overflowed, epoch << 12 | (theirs & Signature::kOverflow));
    }
    return (theirs & ~Signature::kMarks) == own;
  }
  FERRY_WORK bool differs(int32_t position) {
    return !skipped(position) && !accepts(signature_from(position)) && !absent(position);
  }
  /// Of the signatures that this rank's workers have accepted in this call.
  FERRY_WORK uint64_t marks_heard() const {
    const uint64_t overflow = team.observe(&state.overflowed) ^ epoch << 12;
    return (overflow <= Signature::kOverflow ? overflow : 0) |
           (team.observe(&state.flagged) == epoch ? Signature::kFlag : 0);
  }

  /// Must precede any use of what a peer sent: waits for all greetings, and checks that they agree.
  FERRY_WORK bool meet() {
    return met_ || meet([](int32_t /*rank*/, int32_t /*offer*/) {});
  }
  /// A lane also calls `hear(rank, offer)` for each greeting.
  template <class Hear>
  FERRY_WORK bool meet(Hear hear) {
    if (skips && team.worker() != 0) {
      if (!await(&state.decided, epoch, node.rank)) return false;
    } else {
      if (!await_ranks<true>([&](int32_t rank) { return greeted_by(rank); }, Wait::kForGreeting)) {
        return false;
      }
      if (skips) decide_skips(*this);
    }
    const auto other_call = [&](int32_t rank) { return differs(rank); };
    bool any = false;
    for_each(team, node.ranks, [&](int32_t rank) {
      const int32_t offer = offer_of(rank);
      any = other_call(rank) || any;
      hear(rank, offer);
    });
    if (team.ballot(any) != 0) return fail(Failure::kMismatch, other_call);
    met_ = true;
    return true;
  }

  /// Releases, then signals `flag_of(rank)` for every rank.
  template <class FlagOf>
  FERRY_WORK void signal_all(FlagOf flag_of, uint64_t value) {
    team.release();
    for_each_present([&](int32_t rank) {
      team.signal(flag_of(rank), value);
      count_link(rank, sizeof value);
    });
  }

  template <class Test>
  FERRY_WORK bool any_rank(Test test) {
    bool any = false;
    for_each(team, node.ranks, [&](int32_t rank) { any = test(rank) || any; });
    return team.ballot(any) != 0;
  }

  /// `kTimed` adds the wait for each rank to its tally, unless it is over within a few polls.
  template <bool kTimed = false, class Arrived>
  FERRY_WORK bool await_ranks(Arrived arrived, Wait wait = Wait::kForNode) {
    const auto missing = [&](int32_t rank) { return !arrived(rank) && !absent(rank) && !to_skip(rank); };
    bool again = false;
    for (Patience patience;;) {
      const bool any = any_rank(missing);
      if (kTimed && !hasty &&
          (any ? (patience.polls + 1) % Team::kPollsPerCheck == 0 : patience.polls >= Team::kPollsPerCheck)) {
        for_each(team, node.ranks, [&](int32_t rank) { time_wait(rank, missing(rank)); });
      }
      if (!any) break;
      const Verdict verdict = idle(patience, wait);
      if (skips && verdict == Verdict::kLate &&
          !any_rank([&](int32_t rank) { return rank == node.rank && missing(rank); })) {
        skip_ranks(*this, [&](int32_t rank) { return missing(rank) && (again || !held_up(*this, rank)); });
        again = true;
        patience = {};
      } else if (verdict != Verdict::kGoOn) {
        return verdict == Verdict::kLate && fail(Failure::kSilent, missing);
      }
    }
    team.acquire();
    return true;
  }

  /// Starts a rank's clock, or stops it. However many workers wait, each stretch of time counts once.
  FERRY_WORK void time_wait(int32_t position, bool missing) {
    uint64_t* since = state.awaited_since + position;
    if ((team.observe(since) != 0) == missing) return;
    const auto now = static_cast<uint64_t>(team.now_ns());
    const uint64_t before = team.swap(since, missing ? now : 0);
    if (before != 0 && now > before) team.add(state.tallies.wait_ns + group_rank(position), now - before);
  }

  /// Waits until each lane's flag, where it has one, holds its value. `peer` is the flag's writer.
  FERRY_WORK bool await(const uint64_t* flag, uint64_t value, int32_t peer) {
    for (Patience patience;;) {
      const bool missing = flag != nullptr && team.observe(flag) != value;
      if (team.ballot(missing) == 0) break;
      if (!idle_for(patience, missing ? peer : kNobody)) return false;
    }
    team.acquire();
    return true;
  }

  /// Lets time pass after a poll in which some lane found its `peer` missing.
  FERRY_WORK bool idle_for(Patience& patience, int32_t peer, Wait wait = Wait::kForNode) {
    const uint32_t waiting = team.ballot(peer != kNobody && peer != node.rank);
    if (waiting == 0) return idle_for_siblings(patience);
    const Verdict verdict = idle(patience, wait);
    if (verdict != Verdict::kLate) return verdict == Verdict::kGoOn;
    return fail_with(Failure::kSilent, team.shuffle(peer, lowest_bit(waiting)));
  }

  /// Waits until the collective `ready()` holds, for what this rank's other kernels write.
  template <class Ready>
  FERRY_WORK bool await_experts(Ready ready) {
    for (Patience patience; !ready();) {
      const Verdict verdict = idle(patience, Wait::kForGreeting);
      if (verdict != Verdict::kGoOn) {
        return verdict == Verdict::kLate && fail_with(Failure::kUnready, kNobody);
      }
    }
    team.acquire();
    return true;
  }

  /// Ends the call if any lane has a `suspect`.
  FERRY_WORK bool trust(int32_t suspect, Failure failure = Failure::kCorrupt) {
    const uint32_t lanes = team.ballot(suspect != kNobody);
    return lanes == 0 || fail_with(failure, team.shuffle(suspect, lowest_bit(lanes)));
  }

  /// Waits for all of this rank's workers, and sees what they wrote.
  FERRY_WORK bool barrier() {
    arrivals += team.workers();
    team.sync();
    if (team.lane() == 0) team.arrive(&state.arrivals);
    for (Patience patience; team.ballot(team.observe(&state.arrivals) < arrivals) != 0;) {
      if (!idle_for_siblings(patience)) return false;
    }
    team.acquire();
    return true;
  }

  /// The first of the next `count` work items.
  FERRY_WORK int64_t take_tickets(int32_t count) {
    const uint64_t first = team.lane() == 0 ? team.add(&state.tickets, uint64_t(count)) : 0;
    return static_cast<int64_t>(team.shuffle(first, 0));
  }

  /// Ends the call, accusing ranks of this node. Returns false, for the caller to pass on.
  template <class Accused>
  FERRY_WORK bool fail(Failure failure, Accused accused) {
    if (hasty) return false;
    for_each(team, node.ranks, [&](int32_t rank) {
      if (accused(rank)) team.signal(control(node.rank).accused + group_rank(rank), 1);
    });
    return fail_with(failure, kNobody);
  }
  FERRY_WORK bool fail_with(Failure failure, int32_t position) {
    record(make_notice(failure, node.group_rank), position == kNobody ? kNobody : group_rank(position));
    return false;
  }

  FERRY_WORK bool failed() {
    team.sync();
    return team.ballot(team.observe(&state.failed) != 0) != 0;
  }

  /// Ends this worker's part of sending, like `leave`. A send half needs no `leave` after it.
  FERRY_WORK bool end_sending() {
    if (!last_through(&state.senders)) return false;
    if (!turn.receives() && team.lane() == 0) {
      state.epoch = state.receipts[turn.receipt] = epoch;
      state.arrivals = 0;
    }
    return true;
  }

  /// Ends this worker's part of a step. True for the last to leave, which sees what all others did.
  FERRY_WORK bool leave() {
    if (!last_through(&state.exits)) return false;
    if (team.lane() == 0) state.tickets = state.arrivals = state.bad_ids = 0;
    return true;
  }

  /// For the last worker of a call: frees the slot. `linger` also waits until all peers are done.
  FERRY_WORK bool complete(bool linger) { return !failed() && meet() && free_slot(linger); }

  /// The same, for a worker that has met its peers and knows of no failure.
  FERRY_WORK bool free_slot(bool linger) {
    signal_all([&](int32_t rank) { return control(rank).done[slot_index()] + node.rank; }, epoch);
    flush_link_bytes();
    if (turn.sends() && team.lane() == 0) state.epoch = epoch;
    return !(linger || (node.linger && turn.sends())) || await_done(slot_index(), epoch);
  }

  FERRY_WORK bool await_done(int32_t slot, uint64_t call) {
    const uint64_t* done = control(node.rank).done[slot];
    return await_ranks([&](int32_t rank) { return team.observe(done + rank) >= call; });
  }

  /// For the last worker of a step: returns whether the call has failed. If so it tells the host, and
  /// passes a notice that is new to this node on to the peers, which then blame the same ranks.
  FERRY_WORK bool report_failure() {
    if (!failed()) return false;
    if (team.ballot(team.observe(&node.report->notice) != 0) != 0) return true;
    const Control& own = control(node.rank);
    const uint64_t notice = team.shuffle(team.observe(&own.notice), 0);
    team.acquire();
    const int32_t reporter = position_of(reporter_of(notice));
    // Each rank's own host ends a call for a regrouping, so that no earlier call is lost to it.
    const bool news =
        (reporter == node.rank || reporter >= node.ranks) && failure_of(notice) != Failure::kRegrouping;
    FERRY_ROLLED
    for (int32_t rank = 0; rank < node.group_ranks; ++rank) {
      if (team.ballot(team.observe(own.accused + rank) != 0) == 0) continue;
      if (team.lane() == 0) node.report->accused[rank] = true;
      if (news) for_each_present([&](int32_t peer) { team.signal(control(peer).accused + rank, 1); });
    }
    if (team.lane() == 0) {
      node.report->failed_epoch = epoch;
      *node.status = 1;
    }
    team.release();
    if (news) for_each_present([&](int32_t peer) { team.signal(&control(peer).notice, notice); });
    if (team.lane() == 0) team.signal(&node.report->notice, notice);
    team.wake_peers();
    return true;
  }

 private:
  enum class Verdict { kGoOn, kLate, kFailed };
  static constexpr uint32_t kHastyPolls = 1024;
  /// Between reads of host memory, which are rare because all workers' queue up.
  static constexpr uint32_t kTicksPerLook = 10;

  /// True in one worker of the last crew to get here.
  FERRY_WORK bool last_through(uint64_t* counter) {
    flush_link_bytes();
    team.rally(true);
    return team.mate() == 0 && arrives_last(team, counter, team.crews());
  }

  FERRY_WORK void record(uint64_t notice, int32_t accused) {
    Control& own = control(node.rank);
    if (accused != kNobody) team.signal(own.accused + accused, 1);
    team.signal(&own.notice, notice);
    team.signal(&state.failed, 1);
  }

  FERRY_WORK bool noticed() {
    if (team.ballot(team.observe(&control(node.rank).notice) != 0) == 0) return false;
    team.signal(&state.failed, 1);
    return true;
  }

  FERRY_WORK bool alarmed() {
    const uint64_t alarm = team.shuffle(team.observe(&node.report->alarm), 0);
    if (alarm != 0) record(notice_in(alarm), accused_in(alarm));
    return alarm != 0;
  }

  /// The one place where time passes, so that every wait is bounded.
  FERRY_WORK Verdict idle(Patience& patience, Wait wait) {
    if (hasty) {
      team.idle(0);
      return ++patience.polls < kHastyPolls && state.absences.any == 0 ? Verdict::kGoOn : Verdict::kFailed;
    }
    if (++patience.polls % Team::kPollsPerCheck == 0) {
      if (noticed()) return Verdict::kFailed;
      const uint32_t now = team.shuffle(static_cast<uint32_t>(Report::ticks_in(team.now_ns())), 0);
      if (patience.since == 0) patience.since = patience.looked = now;
      if (now - patience.looked >= kTicksPerLook) {
        patience.looked = now;
        if (alarmed()) return Verdict::kFailed;
        if (skips && now - patience.since > Report::ticks_in(node.timeout_ns / 2)) say_held_up(*this);
        if (is_late(patience, wait)) return Verdict::kLate;
      }
    }
    team.idle(patience.polls);
    return Verdict::kGoOn;
  }

  /// Time in which this rank's process was stopped does not count: its peers may have been stopped too.
  FERRY_WORK bool is_late(Patience& patience, Wait wait) {
    const auto host_now = static_cast<uint32_t>(team.shuffle(team.observe(&node.report->running_ticks), 0));
    if (patience.host_since == 0) patience.host_since = host_now;
    const int64_t limit = Report::ticks_in(limit_ns(wait));
    const int64_t waited = patience.looked - patience.since;
    return waited > limit && (host_now == 0 || host_now - patience.host_since > limit ||
                              waited - limit > Report::ticks_in(node.longest_stop_ns));
  }

  FERRY_WORK int64_t limit_ns(Wait wait) const {
    // A sibling may itself be waiting for a peer, and gets the time to name it.
    if (wait == Wait::kForSibling) return 3 * node.timeout_ns + 1'000'000'000;
    return node.timeout_ns + (node.across() ? node.timeout_ns / 4 * static_cast<int>(wait) : 0);
  }

  FERRY_WORK bool idle_for_siblings(Patience& patience) {
    const Verdict verdict = idle(patience, Wait::kForSibling);
    return verdict == Verdict::kGoOn || (verdict == Verdict::kLate && fail_with(Failure::kStalled, kNobody));
  }

  bool met_ = false;
};

}  // namespace ferry
