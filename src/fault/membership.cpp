#include "fault/membership.hpp"

#include <algorithm>
#include <utility>

#include "common/text.hpp"
#include "fault/call_signatures.hpp"
#include "fault/majority.hpp"

namespace ferry {

Membership::Membership(int rank, int ranks, Clock::duration wait_limit, bool drops_missing, SendMessage send,
                       const RankSet& absent)
    : rank_(rank),
      everyone_(first_ranks(ranks)),
      wait_limit_(wait_limit),
      drops_missing_(drops_missing),
      send_(std::move(send)),
      joins_(ranks),
      consumed_(ranks),
      contributions_(ranks),
      last_members_(everyone_ & ~absent),
      voters_(last_members_) {}

void Membership::on_refusal(int rank) {
  gone_.set(rank);
  if (joins_[rank].head.kind == ControlMessage::kRejoin) consumed_[rank] = joins_[rank].head.serial;
}

bool Membership::may_replace(int rank) const {
  // A rank that is out does not know who has been excluded since.
  if (yielded_to_.any() || (joining_ && returning_)) return true;
  return !last_members_[rank] && !(joining_ && joined_[rank] && !excluded_[rank]);
}

void Membership::on_new_process(int rank) {
  joins_[rank] = {};
  consumed_[rank] = 0;
  contributions_[rank] = {};
  gone_.reset(rank);
  ended_.reset(rank);
  joined_.reset(rank);
  // The members no longer wait for the ticket's holder, but for the process that the new message names.
  if (joining_ && request_.invited[rank]) {
    request_.invited.reset(rank);
    send_join();
  }
}

void Membership::on_contact(int rank) {
  if (!joining_) return;
  ControlMessage join = join_message();
  join.serial = joins_[rank_].head.serial;
  send_(RankSet().set(rank), join);
}

RankSet Membership::waiting_to_return() {
  RankSet waiting;
  for (const int rank : ranks_in(everyone_ & ~last_members_)) {
    waiting[rank] = rank != rank_ && live(rank) && joins_[rank].head.kind == ControlMessage::kRejoin;
  }
  if (waiting.any()) ping(waiting);
  return waiting;
}

void Membership::on_message(int sender, const ControlMessage& message, const RankSet& blamed) {
  if (message.kind == ControlMessage::kYield) {
    if (message.topic >= first_serial_) yielded_.set(sender);
  } else if (message.kind == ControlMessage::kDrop) {
    for (const int rank : ranks_in(message.ranks)) drop(rank, message.topic);
  } else if (message.kind == ControlMessage::kAllGather) {
    ControlMessage& kept = contributions_[sender][message.number % 2];
    if (message.serial > kept.serial) kept = message;
  } else if (message.serial > joins_[sender].head.serial) {
    joins_[sender] = {message, Clock::now()};
    if (message.kind == ControlMessage::kJoin) consider_yielding(sender, message, blamed);
  }
}

void Membership::consider_yielding(int sender, const ControlMessage& join, const RankSet& blamed) {
  const bool withdrawn = join.number == 0;
  if (withdrawn && join.topic == generation_) yielded_to_.reset(sender);
  if (withdrawn || !join.ranks[rank_] || (joining_ && !returning_) || !last_members_[sender]) return;
  if (yielded_to_.none() && blamed[sender]) return;
  yielded_to_.set(sender);
  send_(RankSet().set(sender), {{.kind = ControlMessage::kYield, .topic = join.serial}});
}

void Membership::leave() {
  yielded_to_.set(rank_);
  send_(everyone_, {{.kind = ControlMessage::kYield, .topic = ~uint64_t{0}}});
}

std::vector<std::pair<int, Progress>> Membership::waiting_members() const {
  std::vector<std::pair<int, Progress>> waiting;
  for (const int rank : ranks_in(joining_ || yielded_to_.any() ? RankSet() : last_members_)) {
    const ControlHeader& join = joins_[rank].head;
    if (rank != rank_ && live(rank) && join.kind == ControlMessage::kJoin && join.topic == generation_) {
      waiting.emplace_back(rank, join.progress);
    }
  }
  return waiting;
}

bool Membership::live(int rank) const {
  const Join& join = joins_[rank];
  const auto age = static_cast<uint64_t>(std::chrono::nanoseconds(Clock::now() - join.arrived).count());
  return join.head.serial > consumed_[rank] && (rank == rank_ || age < join.head.number);
}

void Membership::start_rendezvous(const Request& request) {
  returning_ = !request.excluded;
  if (yielded_to_.any() && !returning_) throw_excluded(ranks_in(yielded_to_).front());
  joining_ = true;
  dropped_ = false;
  request_ = request;
  excluded_ = request.excluded.value_or(RankSet());
  gone_ = joined_ = yielded_ = {};
  id_ = 0;
  deadline_ = Clock::now() + request.wait.value_or(request.prompt ? wait_limit_ / 3 : wait_limit_);
  send_join();
  first_serial_ = joins_[rank_].head.serial;
}

ControlMessage Membership::join_message() const {
  const int64_t left = std::max<int64_t>(std::chrono::nanoseconds(deadline_ - Clock::now()).count(), 0);
  return {{.kind = returning_ ? ControlMessage::kRejoin : ControlMessage::kJoin,
           .topic = generation_,
           .number = static_cast<uint64_t>(left),
           .ranks = excluded_,
           .masked = request_.masked,
           .invited = request_.invited,
           .progress = request_.progress}};
}

void Membership::send_join() {
  majority_deadline_.reset();
  confirmed_.clear();
  reported_ = {};
  ControlMessage join = join_message();
  // Excluded ranks get the message too, in case they are waiting for a rendezvous of their own.
  join.serial = send_(everyone_, join);
  joins_[rank_] = {join, Clock::now()};
}

void Membership::withdraw() {
  joining_ = false;
  deadline_ = {};
  send_join();
}

void Membership::merge_exclusions() {
  const RankSet before = excluded_;
  Clock::time_point newest{};
  for (const int rank : ranks_in(everyone_)) {
    const Join& join = joins_[rank];
    if (rank == rank_ || !live(rank) || join.head.kind != ControlMessage::kJoin) continue;
    if (returning_) {
      if (join.head.ranks[rank_] || join.arrived < newest) continue;
      newest = join.arrived;
      excluded_ = join.head.ranks;
    } else if (!excluded_[rank]) {
      // A message from the smaller side of a partition arrives once the link is repaired, and no longer
      // counts.
      if (join.head.ranks[rank_] && !last_members_[rank]) continue;
      if (join.head.ranks[rank_]) throw_excluded(rank);
      excluded_ |= join.head.ranks;
    }
  }
  if (returning_) return;
  if (const RankSet masked = masked_by_all(); masked.any() && outnumbers(masked)) excluded_ |= masked;
  // Another member has given up on a rank that was to come back, so this rank's time is nearly over too.
  if ((excluded_ & ~before & ~voters_).any()) deadline_ = std::max(deadline_, Clock::now() + wait_limit_ / 3);
  if (excluded_ != before) send_join();
}

/// A member may have completed a rendezvous that this rank confirmed and then gave up, for a third rank's
/// later join message. That member starts again, and no longer counts this rank's message.
bool Membership::join_was_consumed() const {
  return std::ranges::any_of(ranks_in(members()), [&](int rank) {
    return live(rank) && std::ranges::count(confirmed_, joins_[rank].head.topic) > 0;
  });
}

void Membership::throw_excluded(int by) const {
  throw PeerError(concat("rank ", rank_, ": rank ", by, " has excluded this rank. To return, call include([",
                         rank_, "]) together with the ranks that remain"),
                  {rank_});
}

/// Returns the largest set of members that all the other members mask.
RankSet Membership::masked_by_all() const {
  RankSet masked = (request_.masked & members()).reset(rank_);
  for (RankSet before; masked != before;) {
    before = masked;
    for (const int rank : ranks_in(members() & last_members_ & ~before)) {
      masked &= live(rank) ? joins_[rank].head.masked : RankSet();
    }
  }
  return masked;
}

bool Membership::outnumbers(const RankSet& others) const {
  return prevails(members() & voters_ & ~others, others & voters_ & ~ended_ & ~yielded_);
}

/// Waits a short time for a majority, because ranks that have ended or will yield show it within moments, if
/// they can be reached at all.
bool Membership::has_majority() {
  using namespace std::chrono_literals;
  if (returning_) return true;
  report_ended_ranks();
  if (outnumbers(excluded_)) return true;
  const RankSet unreachable = excluded_ & voters_ & ~ended_ & ~yielded_;
  if (!majority_deadline_) {
    majority_deadline_ = Clock::now() + std::clamp<Clock::duration>(wait_limit_ / 6, 2s, 10s);
  }
  ping(unreachable);
  if (Clock::now() <= *majority_deadline_) return false;
  throw MinorityError(concat("rank ", rank_, ": ", name_ranks(ranks_in(unreachable)),
                             " cannot be reached, and may be carrying on as the larger side, so ",
                             name_ranks(ranks_in(members())),
                             " must stop. To return, call include together with the ranks that remain"),
                      ranks_in(members()));
}

/// Members that are a majority whatever has become of the others need no such proof.
void Membership::report_ended_ranks() {
  const RankSet ended = excluded_ & voters_ & ended_;
  if (ended == reported_ || 2 * (members() & voters_).count() > voters_.count()) return;
  reported_ = ended;
  send_(members(), {{.kind = ControlMessage::kEnded, .ranks = ended}});
}

RankSet Membership::missing_joins() const {
  RankSet missing;
  for (const int rank : ranks_in(members())) {
    const ControlHeader& join = joins_[rank].head;
    missing[rank] = !live(rank) || (join.kind == ControlMessage::kJoin && join.ranks != excluded_);
  }
  return missing;
}

RankSet Membership::missing_contributions() const {
  RankSet missing;
  for (const int rank : ranks_in(members())) {
    const ControlMessage& contribution = contributions_[rank][round_ % 2];
    missing[rank] = contribution.topic != id_ || contribution.number != round_;
  }
  return missing;
}

std::optional<Membership::Rendezvous> Membership::poll_rendezvous() {
  if (replaced_) {
    throw PeerError(
        concat("rank ", rank_, ": a new process has taken the place of this one; close the exchange"),
        {rank_});
  }
  if (dropped_) {
    throw PeerError(
        concat("rank ", rank_, ": the members have given up waiting for this rank. To return, call include([",
               rank_, "]) together with them again"),
        {rank_});
  }
  merge_exclusions();
  if (join_was_consumed()) send_join();
  RankSet missing = missing_joins();
  joined_ |= members() & ~missing;
  if (missing.none()) {
    if (!has_majority()) return std::nullopt;
    uint64_t id = std::hash<RankSet>()(excluded_);
    for (const int rank : ranks_in(members())) {
      id = hash_of({static_cast<int64_t>(id), static_cast<int64_t>(joins_[rank].head.serial)});
    }
    if (std::exchange(id_, id) != id) {
      confirmed_.push_back(id);
      round_ = ~uint64_t{0};
      contribute("");
    }
    missing = missing_contributions();
  }
  if (missing.none()) {
    RankSet masked;
    RankSet arriving;
    for (const int rank : ranks_in(members())) {
      arriving[rank] = joins_[rank].head.kind == ControlMessage::kRejoin;
      consumed_[rank] = joins_[rank].head.serial;
      masked |= joins_[rank].head.masked;
    }
    joining_ = false;
    generation_ = id_;
    last_members_ = members();
    if (arriving == members()) arriving.reset();
    voters_ = members() & ~arriving;
    yielded_to_.reset();
    return Rendezvous{id_, excluded_, masked, arriving};
  }

  ping(watched_for(missing));
  missing |= watched_for(missing) & gone_;
  // A rank that joined and has just given up is not blamed while another never joined.
  if ((missing & ~joined_).any()) missing &= ~joined_ | gone_;
  if (returning_) {
    give_up_if_lost(missing);
    return std::nullopt;
  }
  // Nor is it blamed while a rank that is to come back has joined, and then stalled.
  const RankSet stalled = id_ != 0 ? missing_contributions() & ~voters_ : RankSet();
  if (stalled.any() && (missing & ~joined_).none()) missing = stalled | (missing & gone_);
  const RankSet lost = lost_among(missing & voters_) | lost_arrivals(missing & ~voters_);
  if (lost.none()) return std::nullopt;
  if (!drops_missing_ && (lost & voters_).any()) throw_missing(lost);
  for (const int rank : ranks_in(lost & ~voters_ & joined_ & ~gone_)) {
    const uint64_t serial = joins_[rank].head.serial;
    drop(rank, serial);
    send_(everyone_, {{.kind = ControlMessage::kDrop, .topic = serial, .ranks = RankSet().set(rank)}});
  }
  excluded_ |= lost;
  deadline_ = Clock::now() + wait_limit_;
  send_join();
  return std::nullopt;
}

/// A rank that is coming back blames nobody in the rendezvous. It stalls there if a member dies whose
/// messages have reached only the others, so those must notice the death.
RankSet Membership::watched_for(const RankSet& missing) const {
  return id_ != 0 && round_ <= 1 && (missing & ~voters_).any() ? members() : missing;
}

RankSet Membership::lost_arrivals(const RankSet& missing) const {
  RankSet lost = lost_among(missing);
  if (lost.none() || Clock::now() > deadline_) return lost;
  // Nothing listens yet where a new process is still starting. Only the member that invited it knows of that.
  for (const int rank : ranks_in(members() & voters_)) {
    lost &= live(rank) ? ~joins_[rank].head.invited : RankSet();
  }
  return lost;
}

void Membership::drop(int rank, uint64_t serial) {
  const ControlHeader& join = joins_[rank].head;
  if (join.kind != ControlMessage::kRejoin || join.serial != serial) return;
  consumed_[rank] = serial;
  dropped_ = dropped_ || rank == rank_;
}

/// A returning rank waits to learn whether the ranks that are gone are meant to be excluded.
void Membership::give_up_if_lost(const RankSet& missing) const {
  const bool is_new = last_members_.none();
  if (is_new && (everyone_ & ~gone_).reset(rank_).none()) {
    throw Error("all ranks of the group have closed or died");
  }
  if (Clock::now() <= deadline_) return;
  if (!is_new) throw_missing(missing);
  const std::vector<int> ranks = ranks_in(missing & ~gone_);
  throw PeerError(concat("rank ", rank_, ": ", ranks.empty() ? "the group" : name_ranks(ranks),
                         " did not include this process in time. Every member must call include([", rank_,
                         "]) while it waits, and must reach this host on its FERRY_CONTROL_INTERFACE"),
                  ranks);
}

void Membership::contribute(const std::string& bytes) {
  ControlMessage contribution{{.kind = ControlMessage::kAllGather, .topic = id_, .number = ++round_}, bytes};
  send_(members(), contribution);
  contributions_[rank_][round_ % 2] = std::move(contribution);
  if (round_ > 0) deadline_ = Clock::now() + wait_limit_;
}

std::optional<std::vector<std::string>> Membership::poll_gathered() {
  if (const RankSet missing = missing_contributions(); missing.any()) {
    // A member may only be waiting for an arriving rank in the all-gather before.
    const RankSet lost = lost_among(missing) | (watched_for(missing) & gone_);
    if (lost.any()) throw_missing((lost & ~voters_).any() ? lost & ~voters_ : lost);
    for (const int rank : ranks_in(missing)) {
      // The rank has abandoned this rendezvous, and its new join message says which ranks it excludes.
      if (live(rank)) throw_missing(joins_[rank].head.ranks & ~excluded_);
    }
    ping(watched_for(missing));
    return std::nullopt;
  }
  std::vector<std::string> all;
  for (const int rank : ranks_in(everyone_)) {
    all.push_back(contributions_[excluded_[rank] ? rank_ : rank][round_ % 2].bytes);
  }
  return all;
}

/// A rank's death shows only when a message to it is refused.
void Membership::ping(const RankSet& missing) {
  if (Clock::now() < next_ping_) return;
  next_ping_ = Clock::now() + std::min<Clock::duration>(wait_limit_ / 12, std::chrono::seconds(2));
  send_(missing, {});
}

void Membership::throw_missing(const RankSet& ranks) const {
  const char* reason = " did not join in time";
  if ((ranks & ~gone_).none()) {
    reason = (ranks & ~ended_).none() ? " closed or died, and cannot join" : " refused the connection";
  }
  throw PeerError(
      concat("rank ", rank_, ": ", name_ranks(ranks_in(ranks)), reason,
             ". Every rank that remains must call exclude, include or resume; exclude those that cannot"),
      ranks_in(ranks));
}

}  // namespace ferry
