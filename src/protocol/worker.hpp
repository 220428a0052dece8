// What every step of a call shares: its epoch and slot, bounded waits, failure, and the end of a call.
//
// Whatever crosses ranks follows one pattern. The writer stores data, calls `release()` and signals a
// flag; the reader observes the flag, calls `acquire()` and loads the data. Memory is handed back in
// the same way. Each flag has one writer at a time, so no atomic operation crosses ranks.
#pragma once

#include "core/calls.hpp"
#include "protocol/lanes.hpp"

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
  int64_t since_ns = 0;
  int64_t looked_ns = 0;  ///< How far into it the board was last read.
};

/// Every method that can wait is collective, and returns false once the call has failed.
template <class Team>
class Worker {
 public:
  FERRY_WORK Worker(Team& team, const Node& node)
      : team(team), node(node), state(control(node.rank).state), epoch(state.epoch + 1) {}

  Team& team;
  const Node& node;
  State& state;
  const uint64_t epoch;
  int64_t link_bytes = 0;  ///< This lane's.

  FERRY_WORK Control& control(int32_t rank) const { return *at_offset<Control>(node.windows[rank], 0); }
  FERRY_WORK Slot slot(int32_t rank) const {
    std::byte* base = node.windows[rank] + node.layout.slot_offset(epoch % kSlots);
    return {at_offset<SlotHead>(base, 0), at_offset<uint64_t>(base, WindowLayout::kHeadBytes),
            base + node.layout.data_offset()};
  }
  FERRY_WORK SlotHead& inbox() const { return *slot(node.rank).head; }
  FERRY_WORK const Cluster& cluster() const { return node.net.harbour->cluster; }
  FERRY_WORK int32_t position_of(int32_t rank) const {
    return node.across() ? cluster().position_of[rank] : rank;
  }
  /// Of a rank of another node.
  FERRY_WORK Berth berth(int32_t position) const {
    const Stranger stranger = cluster().strangers[position];
    std::byte* base = node.windows[stranger.host] + node.layout.harbour_offset() +
                      node.net.berths.offset_of(stranger.berth);
    return {at_offset<uint64_t>(base, 0), at_offset<int64_t>(base, BerthLayout::kLandingsOffset),
            base + BerthLayout::kDataOffset};
  }
  FERRY_WORK void count_link(int32_t peer, int64_t bytes) { link_bytes += peer == node.rank ? 0 : bytes; }

  /// Must precede any use of a slot: all ranks have to be done with the call that last used it. They
  /// nearly always are, so this is no barrier.
  FERRY_WORK bool begin() {
    if (noticed()) return false;
    const uint64_t* done = control(node.rank).done;
    return await_ranks([&](int32_t rank) { return team.observe(done + rank) + kSlots >= epoch; });
  }

  /// One worker opens the call with this.
  FERRY_WORK void greet(uint64_t signature, int32_t tokens = 0) {
    for_each(team, node.ranks, [&](int32_t rank) {
      Greeting& greeting = slot(rank).head->greetings[node.rank];
      greeting.signature = signature;
      greeting.tokens = tokens;
      count_link(rank, sizeof signature + sizeof tokens);
    });
    signal_all([&](int32_t rank) { return &slot(rank).head->greetings[node.rank].stamp; }, stamp(epoch));
  }

  /// Must precede any use of what a peer sent: waits for all greetings, and checks that they agree.
  FERRY_WORK bool meet(uint64_t signature) {
    if (met_) return true;
    const Greeting* greetings = inbox().greetings;
    const auto greeted = [&](int32_t rank) { return team.observe(&greetings[rank].stamp) == stamp(epoch); };
    if (!await_ranks(greeted, Wait::kForGreeting)) return false;
    const auto differs = [&](int32_t rank) { return greetings[rank].signature != signature; };
    if (any_rank(differs)) return fail(Failure::kMismatch, differs);
    met_ = true;
    return true;
  }

  /// Releases, then signals `flag_of(rank)` for every rank.
  template <class FlagOf>
  FERRY_WORK void signal_all(FlagOf flag_of, uint64_t value) {
    team.release();
    for_each(team, node.ranks, [&](int32_t rank) {
      team.signal(flag_of(rank), value);
      count_link(rank, sizeof value);
    });
  }

  template <class Test>
  FERRY_WORK bool any_rank(Test test) {
    bool any = false;
    for_each(team, node.ranks, [&](int32_t rank) { any = any || test(rank); });
    return team.ballot(any) != 0;
  }

  template <class Arrived>
  FERRY_WORK bool await_ranks(Arrived arrived, Wait wait = Wait::kForNode) {
    const auto missing = [&](int32_t rank) { return !arrived(rank); };
    for (Patience patience; any_rank(missing);) {
      const Verdict verdict = idle(patience, wait);
      if (verdict != Verdict::kGoOn) return verdict == Verdict::kLate && fail(Failure::kSilent, missing);
    }
    team.acquire();
    return true;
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

  /// Ends the call if any lane has a `suspect`.
  FERRY_WORK bool trust(int32_t suspect, Failure failure = Failure::kCorrupt) {
    const uint32_t lanes = team.ballot(suspect != kNobody);
    return lanes == 0 || fail_with(failure, team.shuffle(suspect, lowest_bit(lanes)));
  }

  /// Waits for all of this rank's workers, and sees what they wrote.
  FERRY_WORK bool barrier() {
    arrivals_ += team.workers();
    team.sync();
    if (team.lane() == 0) team.arrive(&state.arrivals);
    for (Patience patience; team.ballot(team.observe(&state.arrivals) < arrivals_) != 0;) {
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
    for_each(team, node.ranks, [&](int32_t rank) {
      if (accused(rank)) team.signal(control(node.rank).accused + group_rank(rank), 1);
    });
    return fail_with(failure, kNobody);
  }
  FERRY_WORK bool fail_with(Failure failure, int32_t position) {
    record(make_notice(failure, node.group_rank), position == kNobody ? kNobody : group_rank(position));
    return false;
  }

  /// Ends this worker's part of a step. True for the last to leave, which sees what all others did.
  FERRY_WORK bool leave() {
    flush_link_bytes();
    team.sync();
    const uint64_t before = team.lane() == 0 ? team.arrive(&state.exits) : 0;
    team.sync();
    if (team.shuffle(before, 0) + 1 != static_cast<uint64_t>(team.workers())) return false;
    if (team.lane() == 0) state.tickets = state.arrivals = state.exits = state.bad_ids = 0;
    return true;
  }

  /// For the last worker of a call: frees the slot. `linger` also waits until all peers are done.
  FERRY_WORK bool complete(uint64_t signature, bool linger) {
    if (failed() || !meet(signature)) return false;
    signal_all([&](int32_t rank) { return control(rank).done + node.rank; }, epoch);
    flush_link_bytes();
    const uint64_t* done = control(node.rank).done;
    if (team.lane() == 0) state.epoch = epoch;
    return !(linger || node.linger) ||
           await_ranks([&](int32_t rank) { return team.observe(done + rank) >= epoch; });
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
    const int32_t peers = reporter == node.rank || reporter >= node.ranks ? node.ranks : 0;
    FERRY_ROLLED
    for (int32_t rank = 0; rank < node.group_ranks; ++rank) {
      if (team.ballot(team.observe(own.accused + rank) != 0) == 0) continue;
      if (team.lane() == 0) node.report->accused[rank] = true;
      for_each(team, peers, [&](int32_t peer) { team.signal(control(peer).accused + rank, 1); });
    }
    team.release();
    for_each(team, peers, [&](int32_t peer) { team.signal(&control(peer).notice, notice); });
    if (team.lane() == 0) team.signal(&node.report->notice, notice);
    team.wake_peers();
    return true;
  }

 private:
  enum class Verdict { kGoOn, kLate, kFailed };

  FERRY_WORK int32_t group_rank(int32_t position) const {
    return node.across() ? cluster().rank_at[position] : position;
  }

  FERRY_WORK void record(uint64_t notice, int32_t accused) {
    Control& own = control(node.rank);
    if (accused != kNobody) team.signal(own.accused + accused, 1);
    team.signal(&own.notice, notice);
    team.signal(&state.failed, 1);
  }

  FERRY_WORK bool failed() {
    team.sync();
    return team.ballot(team.observe(&state.failed) != 0) != 0;
  }

  FERRY_WORK bool noticed() {
    if (team.ballot(team.observe(&control(node.rank).notice) != 0) == 0) return false;
    team.signal(&state.failed, 1);
    return true;
  }

  FERRY_WORK bool noticed_by_proxy() {
    const uint64_t notice = node.across() ? team.shuffle(team.observe(&node.net.board->notice), 0) : 0;
    if (notice == 0) return false;
    team.acquire();
    record(notice, node.net.board->accused);
    return true;
  }

  /// The one place where time passes, so that every wait is bounded.
  FERRY_WORK Verdict idle(Patience& patience, Wait wait) {
    if (++patience.polls % Team::kPollsPerCheck == 0) {
      if (noticed()) return Verdict::kFailed;
      const int64_t now = team.shuffle(team.now_ns(), 0);
      if (patience.since_ns == 0) patience.since_ns = now;
      const int64_t waited = now - patience.since_ns;
      // Rarely, since all workers' reads of the board queue up.
      if (waited > lesser(patience.looked_ns + 10'000'000, limit_ns(wait))) {
        patience.looked_ns = waited;
        if (noticed_by_proxy()) return Verdict::kFailed;
      }
      if (waited > limit_ns(wait)) return Verdict::kLate;
    }
    team.idle(patience.polls);
    return Verdict::kGoOn;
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

  FERRY_WORK void flush_link_bytes() {
    const auto bytes = static_cast<uint64_t>(total(team, link_bytes));
    if (team.lane() == 0 && bytes != 0) team.add(&state.link_bytes, bytes);
    link_bytes = 0;
  }

  uint64_t arrivals_ = 0;
  bool met_ = false;
};

}  // namespace ferry
