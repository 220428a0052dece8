// What every step of a call shares: its epoch and slot, bounded waits, failure, and the end of a call.
//
// Whatever crosses ranks follows one pattern. The writer stores data, calls `release()` and signals a
// flag; the reader observes the flag, calls `acquire()` and loads the data. Memory is handed back in
// the same way. Each flag has one writer at a time, so no atomic operation crosses ranks.
//
// An excluded rank keeps its position, and is excluded: it has no tokens, no top-k entry goes to it, and
// nobody waits for it or touches its window. What it would have written in the others' windows stays zero.
#pragma once

#include "common/calls.hpp"
#include "kernels/primitives/skipping.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

inline constexpr int32_t kNobody = -1;

/// One rank's slot.
struct Slot {
  SlotHead* head;
  uint64_t* flags;
  std::byte* data;
};

/// Across nodes, a rank may be silent only because it is waiting itself. So a wait that can have a deeper
/// cause lasts longer, by this many quarters of the timeout, and the error word of that cause comes first.
enum class Wait { kForHeader = 0, kForNetwork = 1, kForNode = 2, kForSibling };

/// One wait so far.
struct Deadline {
  uint32_t polls = 0;
  // In the ticks of `Report`.
  uint32_t since = 0;
  uint32_t looked = 0;      ///< When the host's abort word and clock were last read.
  uint32_t host_since = 0;  ///< What that clock showed the first time.
};

/// Starts to fetch what a low-latency step reads once it knows its slot, while it finds that out.
template <class Warp>
FERRY_WORK void prefetch_flags(Warp& warp, const Node& node) {
  if (warp.index() != 0 || warp.lane() >= kSlots) return;
  std::byte* window = node.windows[node.rank];
  const Control& control = *at_offset<Control>(window, 0);
  const SlotHead& head = *at_offset<SlotHead>(window, node.layout.slot_offset(warp.lane()));
  warp.prefetch_line(control.done[warp.lane()]);
  warp.prefetch_line(head.headers);
  warp.prefetch_line(head.headers + min(node.ranks, 8) - 1);
  warp.prefetch_line(&control.error_word);
  warp.prefetch_line(&control.state.senders);
  warp.prefetch_line(&control.state.exits);
}

/// Every method that can wait is collective, and returns false once the call has failed.
template <class Warp>
class WarpContext {
 public:
  FERRY_WORK WarpContext(Warp& warp, const Node& node, Halves halves)
      : warp(warp),
        node(node),
        halves(halves),
        state(control(node.rank).state),
        epoch(halves.sends() ? state.epoch + 1 : state.sent_epochs[halves.epoch_index]) {}

  Warp& warp;
  const Node& node;
  const Halves halves;
  State& state;
  const uint64_t epoch;
  int64_t link_bytes = 0;  ///< This lane's.
  uint64_t arrivals = 0;   ///< At the barriers of this step so far.
  /// A fast-path warp gives up where another would wait long or fail, and leaves no trace of that. Set to a
  /// constant, this keeps all such code out of a step's first attempt.
  bool fast_path = false;
  bool skips = false;  ///< Whether it skips a silent rank where another would fail. Never with `fast_path`.

  FERRY_WORK Control& control(int32_t rank) const { return *at_offset<Control>(node.windows[rank], 0); }
  FERRY_WORK int32_t slot_index() const { return static_cast<int32_t>(epoch % kSlots); }
  FERRY_WORK Slot slot(int32_t rank) const { return slot(rank, slot_index()); }
  FERRY_WORK Slot slot(int32_t rank, int32_t index) const {
    std::byte* base = node.windows[rank] + node.layout.slot_offset(index);
    return {at_offset<SlotHead>(base, 0), at_offset<uint64_t>(base, WindowLayout::kHeadBytes),
            base + node.layout.data_offset()};
  }
  FERRY_WORK SlotHead& own_head() const { return *slot(node.rank).head; }
  FERRY_WORK const Cluster& cluster() const { return node.net.net_region->cluster; }
  FERRY_WORK int32_t position_of(int32_t rank) const {
    return node.across() ? cluster().position_of[rank] : rank;
  }
  FERRY_WORK int32_t group_rank(int32_t position) const {
    return node.across() ? cluster().rank_at[position] : position;
  }
  /// A fast-path warp gives up if any rank is, so its code need not ask.
  FERRY_WORK bool degraded() const { return !fast_path && state.excluded_ranks.any != 0; }
  FERRY_WORK bool excluded(int32_t position) const { return !fast_path && state.excluded_ranks.at[position]; }
  /// This can become true at any moment, so it serves only to stop waiting and writing.
  FERRY_WORK bool to_skip(int32_t rank) const {
    return skips && rank >= 0 && rank != node.rank && warp.load_flag(control(node.rank).to_skip + rank) != 0;
  }
  /// After `wait_for_headers`: whether nothing of a rank's counts in this call.
  FERRY_WORK bool skipped(int32_t rank) const { return skips && warp.load_flag(state.skipped + rank) != 0; }
  /// Whether the rank of one of the group's experts is.
  FERRY_WORK bool lost(const Shape& shape, int32_t id) const {
    return excluded(position_of(shape.rank_of(id)));
  }
  /// Calls `visit(rank)` in one lane for each rank of the node that is not excluded or to be skipped.
  template <class Visit>
  FERRY_WORK void for_each_present(Visit visit) {
    for_each(warp, node.ranks, [&](int32_t rank) {
      if (!excluded(rank) && !to_skip(rank)) visit(rank);
    });
  }
  /// Of a rank of another node.
  FERRY_WORK RecvStaging staging(int32_t position) const {
    const RemoteRank remote_rank = cluster().remote_ranks[position];
    std::byte* base = node.windows[remote_rank.relay] + node.layout.net_region_offset() +
                      node.net.staging_layout.offset_of(remote_rank.staging_index);
    return {at_offset<uint64_t>(base, 0), at_offset<int64_t>(base, StagingLayout::kRecordOffsetsOffset),
            base + StagingLayout::kDataOffset};
  }
  FERRY_WORK std::byte* packet_of(int32_t remote_rank, int32_t slot) const {
    return staging(remote_rank).data + node.net.staging_layout.packet_offset(slot);
  }
  FERRY_WORK void count_link(int32_t peer, int64_t bytes) { link_bytes += peer == node.rank ? 0 : bytes; }
  FERRY_WORK void flush_link_bytes() {
    if (link_bytes != 0) {
      warp.add(state.counters.link_bytes + warp.block_index() % Counters::kLinkWords,
               static_cast<uint64_t>(link_bytes));
    }
    link_bytes = 0;
  }

  /// Must precede any use of a slot: all ranks have to be done with the call that last used it. They
  /// nearly always are, so this is no barrier.
  FERRY_WORK bool begin() {
    if (!halves.sends()) return !has_error();
    // One after the other, these loads would be much of a low-latency call's time.
    const uint64_t news =
        warp.load_flag(&control(node.rank).error_word) | warp.load_flag(&control(node.rank).any_to_skip);
    const uint64_t* done = control(node.rank).done[slot_index()];
    const auto free = [&](int32_t rank) { return warp.load_flag(done + rank) + kSlots >= epoch; };
    const bool busy =
        any_rank([&](int32_t rank) { return !free(rank); }) || (fast_path && state.excluded_ranks.any != 0);
    if (busy || warp.ballot(news != 0) != 0) {
      return !fast_path && !has_error() && (skips || none_to_skip(*this)) && await_ranks(free);
    }
    warp.acquire();
    return true;
  }

  /// One warp opens the call with this, and may follow an offer up with `kHighThroughput`.
  FERRY_WORK void send_header(uint64_t signature, int32_t ready_tokens = CallHeader::kHighThroughput,
                              int32_t tokens = 0) {
    for_each_present([&](int32_t rank) {
      CallHeader& header = slot(rank).head->headers[node.rank];
      warp.signal(&header.signature, signature);
      if (ready_tokens == CallHeader::kHighThroughput) header.tokens = tokens;
      count_link(rank, sizeof signature + sizeof tokens);
    });
    signal_all([&](int32_t rank) { return &slot(rank).head->headers[node.rank].sequence; },
               CallHeader::sequence_for(epoch, ready_tokens));
  }

  FERRY_WORK bool has_header_from(int32_t position) const {
    return is_of(warp.load_flag(&own_head().headers[position].sequence), epoch) || excluded(position);
  }
  /// An excluded rank offers an empty packet.
  FERRY_WORK int32_t ready_tokens_of(int32_t position) const {
    const uint64_t sequence = warp.load_flag(&own_head().headers[position].sequence);
    return (!fast_path && sequence == 0) || skipped(position) ? 0 : CallHeader::ready_tokens_in(sequence);
  }

  /// For one warp that has to send this call's signature to other nodes before it greets its own.
  FERRY_WORK void sign(uint64_t signature) {
    if (warp.lane() == 0) warp.signal(&own_head().headers[node.rank].signature, signature);
    warp.sync();
  }
  /// Once that rank has opened the call, with its marks.
  FERRY_WORK uint64_t signature_from(int32_t position) const {
    return warp.load_flag(&own_head().headers[position].signature);
  }
  /// Compares a peer's signature with this rank's, and notes its marks. Those make a fast attempt give up.
  FERRY_WORK bool accepts(uint64_t theirs) {
    const uint64_t own = signature_from(node.rank) & ~Signature::kMarks;
    if (fast_path || theirs == own) return theirs == own;
    if ((theirs & Signature::kFlag) != 0) warp.signal(&state.flagged, epoch);
    if ((theirs & Signature::kOverflow) != 0) {
      warp.signal(&state.overflowed, epoch << 12 | (theirs & Signature::kOverflow));
    }
    return (theirs & ~Signature::kMarks) == own;
  }
  FERRY_WORK bool differs(int32_t position) {
    return !skipped(position) && !accepts(signature_from(position)) && !excluded(position);
  }
  /// Of the signatures that this rank's warps have accepted in this call.
  FERRY_WORK uint64_t marks_heard() const {
    const uint64_t overflow = warp.load_flag(&state.overflowed) ^ epoch << 12;
    return (overflow <= Signature::kOverflow ? overflow : 0) |
           (warp.load_flag(&state.flagged) == epoch ? Signature::kFlag : 0);
  }

  /// Must precede any use of what a peer sent: waits for all headers, and checks that they agree.
  FERRY_WORK bool wait_for_headers() {
    return has_headers_ || wait_for_headers([](int32_t /*rank*/, int32_t /*ready_tokens*/) {});
  }
  /// A lane also calls `on_header(rank, ready_tokens)` for each header.
  template <class OnHeader>
  FERRY_WORK bool wait_for_headers(OnHeader on_header) {
    if (skips && warp.index() != 0) {
      if (!await(&state.decided, epoch, node.rank)) return false;
    } else {
      if (!await_ranks<true>([&](int32_t rank) { return has_header_from(rank); }, Wait::kForHeader)) {
        return false;
      }
      if (skips) decide_skips(*this);
    }
    const auto other_call = [&](int32_t rank) { return differs(rank); };
    bool any = false;
    for_each(warp, node.ranks, [&](int32_t rank) {
      const int32_t ready_tokens = ready_tokens_of(rank);
      any = other_call(rank) || any;
      on_header(rank, ready_tokens);
    });
    if (warp.ballot(any) != 0) return fail(Failure::kMismatch, other_call);
    has_headers_ = true;
    return true;
  }

  /// Releases, then signals `flag_of(rank)` for every rank.
  template <class FlagOf>
  FERRY_WORK void signal_all(FlagOf flag_of, uint64_t value) {
    warp.release();
    for_each_present([&](int32_t rank) {
      warp.signal(flag_of(rank), value);
      count_link(rank, sizeof value);
    });
  }

  template <class Test>
  FERRY_WORK bool any_rank(Test test) {
    bool any = false;
    for_each(warp, node.ranks, [&](int32_t rank) { any = test(rank) || any; });
    return warp.ballot(any) != 0;
  }

  /// `kTimed` adds the wait for each rank to its counter, unless it is over within a few polls.
  template <bool kTimed = false, class Arrived>
  FERRY_WORK bool await_ranks(Arrived arrived, Wait wait = Wait::kForNode) {
    const auto missing = [&](int32_t rank) { return !arrived(rank) && !excluded(rank) && !to_skip(rank); };
    bool again = false;
    for (Deadline deadline;;) {
      const bool any = any_rank(missing);
      if (kTimed && !fast_path &&
          (any ? (deadline.polls + 1) % Warp::kPollsPerCheck == 0 : deadline.polls >= Warp::kPollsPerCheck)) {
        for_each(warp, node.ranks, [&](int32_t rank) { time_wait(rank, missing(rank)); });
      }
      if (!any) break;
      const WaitResult result = idle(deadline, wait);
      if (skips && result == WaitResult::kTimedOut &&
          !any_rank([&](int32_t rank) { return rank == node.rank && missing(rank); })) {
        skip_ranks(*this, [&](int32_t rank) { return missing(rank) && (again || !held_up(*this, rank)); });
        again = true;
        deadline = {};
      } else if (result != WaitResult::kContinue) {
        return result == WaitResult::kTimedOut && fail(Failure::kTimeout, missing);
      }
    }
    warp.acquire();
    return true;
  }

  /// Starts a rank's clock, or stops it. However many warps wait, each stretch of time counts once.
  FERRY_WORK void time_wait(int32_t position, bool missing) {
    uint64_t* since = state.awaited_since + position;
    if ((warp.load_flag(since) != 0) == missing) return;
    const auto now = static_cast<uint64_t>(warp.now_ns());
    const uint64_t before = warp.swap(since, missing ? now : 0);
    if (before != 0 && now > before) warp.add(state.counters.wait_ns + group_rank(position), now - before);
  }

  /// Waits until each lane's flag, where it has one, holds its value. `peer` is the flag's writer.
  FERRY_WORK bool await(const uint64_t* flag, uint64_t value, int32_t peer) {
    for (Deadline deadline;;) {
      const bool missing = flag != nullptr && warp.load_flag(flag) != value;
      if (warp.ballot(missing) == 0) break;
      if (!idle_for(deadline, missing ? peer : kNobody)) return false;
    }
    warp.acquire();
    return true;
  }

  /// Lets time pass after a poll in which some lane found its `peer` missing.
  FERRY_WORK bool idle_for(Deadline& deadline, int32_t peer, Wait wait = Wait::kForNode) {
    const uint32_t waiting = warp.ballot(peer != kNobody && peer != node.rank);
    if (waiting == 0) return idle_for_siblings(deadline);
    const WaitResult result = idle(deadline, wait);
    if (result != WaitResult::kTimedOut) return result == WaitResult::kContinue;
    return fail_with(Failure::kTimeout, warp.shuffle(peer, lowest_bit(waiting)));
  }

  /// Waits until the collective `ready()` holds, for what this rank's other kernels write.
  template <class Ready>
  FERRY_WORK bool await_experts(Ready ready) {
    for (Deadline deadline; !ready();) {
      const WaitResult result = idle(deadline, Wait::kForHeader);
      if (result != WaitResult::kContinue) {
        return result == WaitResult::kTimedOut && fail_with(Failure::kUnready, kNobody);
      }
    }
    warp.acquire();
    return true;
  }

  /// Ends the call if any lane has a `suspect`.
  FERRY_WORK bool fail_if_any(int32_t suspect, Failure failure = Failure::kCorrupt) {
    const uint32_t lanes = warp.ballot(suspect != kNobody);
    return lanes == 0 || fail_with(failure, warp.shuffle(suspect, lowest_bit(lanes)));
  }

  /// Waits for all of this rank's warps, and sees what they wrote.
  FERRY_WORK bool barrier() {
    arrivals += warp.num_warps();
    warp.sync();
    if (warp.lane() == 0) warp.arrive(&state.arrivals);
    for (Deadline deadline; warp.ballot(warp.load_flag(&state.arrivals) < arrivals) != 0;) {
      if (!idle_for_siblings(deadline)) return false;
    }
    warp.acquire();
    return true;
  }

  /// The first of the next `count` work items.
  FERRY_WORK int64_t take_tickets(int32_t count) {
    const uint64_t first = warp.lane() == 0 ? warp.add(&state.tickets, uint64_t(count)) : 0;
    return static_cast<int64_t>(warp.shuffle(first, 0));
  }

  /// Ends the call, accusing ranks of this node. Returns false, for the caller to pass on.
  template <class Suspects>
  FERRY_WORK bool fail(Failure failure, Suspects suspects) {
    if (fast_path) return false;
    for_each(warp, node.ranks, [&](int32_t rank) {
      if (suspects(rank)) warp.signal(control(node.rank).suspects + group_rank(rank), 1);
    });
    return fail_with(failure, kNobody);
  }
  FERRY_WORK bool fail_with(Failure failure, int32_t position) {
    record_error(make_error_word(failure, node.group_rank),
                 position == kNobody ? kNobody : group_rank(position));
    return false;
  }

  FERRY_WORK bool failed() {
    warp.sync();
    return warp.ballot(warp.load_flag(&state.failed) != 0) != 0;
  }

  /// Ends this warp's part of sending, like `leave`. A send half needs no `leave` after it.
  FERRY_WORK bool end_sending() {
    if (!last_through(&state.senders)) return false;
    if (!halves.receives() && warp.lane() == 0) {
      state.epoch = state.sent_epochs[halves.epoch_index] = epoch;
      state.arrivals = 0;
    }
    return true;
  }

  /// Ends this warp's part of a step. True for the last to leave, which sees what all others did.
  FERRY_WORK bool leave() {
    if (!last_through(&state.exits)) return false;
    if (warp.lane() == 0) state.tickets = state.arrivals = state.bad_ids = 0;
    return true;
  }

  /// For the last warp of a call: frees the slot. `await_readers` also waits until all peers are done.
  FERRY_WORK bool complete(bool await_readers) {
    return !failed() && wait_for_headers() && free_slot(await_readers);
  }

  /// The same, for a warp that has met its peers and knows of no failure.
  FERRY_WORK bool free_slot(bool await_readers) {
    signal_all([&](int32_t rank) { return control(rank).done[slot_index()] + node.rank; }, epoch);
    flush_link_bytes();
    if (halves.sends() && warp.lane() == 0) state.epoch = epoch;
    return !(await_readers || (node.await_readers && halves.sends())) || await_done(slot_index(), epoch);
  }

  FERRY_WORK bool await_done(int32_t slot, uint64_t call) {
    const uint64_t* done = control(node.rank).done[slot];
    return await_ranks([&](int32_t rank) { return warp.load_flag(done + rank) >= call; });
  }

  /// For the last warp of a step: returns whether the call has failed. If so it tells the host, and
  /// passes an error word that is new to this node on to the peers, which then blame the same ranks.
  FERRY_WORK bool report_failure() {
    if (!failed()) return false;
    if (warp.ballot(warp.load_flag(&node.report->error_word) != 0) != 0) return true;
    const Control& own = control(node.rank);
    const uint64_t error_word = warp.shuffle(warp.load_flag(&own.error_word), 0);
    warp.acquire();
    const int32_t reporter = position_of(reporter_of(error_word));
    // Each rank's own host ends a call for a regrouping, so that no earlier call is lost to it.
    const bool news =
        (reporter == node.rank || reporter >= node.ranks) && failure_of(error_word) != Failure::kRegrouping;
    FERRY_ROLLED
    for (int32_t rank = 0; rank < node.group_ranks; ++rank) {
      if (warp.ballot(warp.load_flag(own.suspects + rank) != 0) == 0) continue;
      if (warp.lane() == 0) node.report->suspects[rank] = true;
      if (news) for_each_present([&](int32_t peer) { warp.signal(control(peer).suspects + rank, 1); });
    }
    if (warp.lane() == 0) {
      node.report->failed_epoch = epoch;
      *node.status = 1;
    }
    warp.release();
    if (news) for_each_present([&](int32_t peer) { warp.signal(&control(peer).error_word, error_word); });
    if (warp.lane() == 0) warp.signal(&node.report->error_word, error_word);
    warp.wake_peers();
    return true;
  }

 private:
  enum class WaitResult { kContinue, kTimedOut, kFailed };
  static constexpr uint32_t kFastPathPolls = 1024;
  /// Between reads of host memory, which are rare because all warps' queue up.
  static constexpr uint32_t kTicksPerLook = 10;

  /// True in one warp of the last block to get here.
  FERRY_WORK bool last_through(uint64_t* counter) {
    flush_link_bytes();
    warp.sync_block(true);
    return warp.warp_in_block() == 0 && arrives_last(warp, counter, warp.num_blocks());
  }

  FERRY_WORK void record_error(uint64_t error_word, int32_t suspects) {
    Control& own = control(node.rank);
    if (suspects != kNobody) warp.signal(own.suspects + suspects, 1);
    warp.signal(&own.error_word, error_word);
    warp.signal(&state.failed, 1);
  }

  FERRY_WORK bool has_error() {
    if (warp.ballot(warp.load_flag(&control(node.rank).error_word) != 0) == 0) return false;
    warp.signal(&state.failed, 1);
    return true;
  }

  FERRY_WORK bool aborted() {
    const uint64_t abort_word = warp.shuffle(warp.load_flag(&node.report->abort_word), 0);
    if (abort_word != 0) record_error(error_word_in(abort_word), suspect_in(abort_word));
    return abort_word != 0;
  }

  /// The one place where time passes, so that every wait is bounded.
  FERRY_WORK WaitResult idle(Deadline& deadline, Wait wait) {
    if (fast_path) {
      warp.idle(0);
      return ++deadline.polls < kFastPathPolls && state.excluded_ranks.any == 0 ? WaitResult::kContinue
                                                                                : WaitResult::kFailed;
    }
    if (++deadline.polls % Warp::kPollsPerCheck == 0) {
      if (has_error()) return WaitResult::kFailed;
      const uint32_t now = warp.shuffle(static_cast<uint32_t>(Report::ticks_in(warp.now_ns())), 0);
      if (deadline.since == 0) deadline.since = deadline.looked = now;
      if (now - deadline.looked >= kTicksPerLook) {
        deadline.looked = now;
        if (aborted()) return WaitResult::kFailed;
        if (skips && now - deadline.since > Report::ticks_in(node.timeout_ns / 2)) say_held_up(*this);
        if (is_late(deadline, wait)) return WaitResult::kTimedOut;
      }
    }
    warp.idle(deadline.polls);
    return WaitResult::kContinue;
  }

  /// Time in which this rank's process was stopped does not count: its peers may have been stopped too.
  FERRY_WORK bool is_late(Deadline& deadline, Wait wait) {
    const auto host_now = static_cast<uint32_t>(warp.shuffle(warp.load_flag(&node.report->running_ticks), 0));
    if (deadline.host_since == 0) deadline.host_since = host_now;
    const int64_t limit = Report::ticks_in(limit_ns(wait));
    const int64_t waited = deadline.looked - deadline.since;
    return waited > limit && (host_now == 0 || host_now - deadline.host_since > limit ||
                              waited - limit > Report::ticks_in(node.longest_stop_ns));
  }

  FERRY_WORK int64_t limit_ns(Wait wait) const {
    // A sibling may itself be waiting for a peer, and gets the time to name it.
    if (wait == Wait::kForSibling) return 3 * node.timeout_ns + 1'000'000'000;
    return node.timeout_ns + (node.across() ? node.timeout_ns / 4 * static_cast<int>(wait) : 0);
  }

  FERRY_WORK bool idle_for_siblings(Deadline& deadline) {
    const WaitResult result = idle(deadline, Wait::kForSibling);
    return result == WaitResult::kContinue ||
           (result == WaitResult::kTimedOut && fail_with(Failure::kStalled, kNobody));
  }

  bool has_headers_ = false;
};

}  // namespace ferry
