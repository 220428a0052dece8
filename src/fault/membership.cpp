#include "fault/membership.hpp"

#include <algorithm>
#include <utility>

#include "common/text.hpp"
#include "fault/call_signatures.hpp"
#include "ferry/error.hpp"

namespace ferry {

Membership::Membership(int rank, int ranks, Clock::duration wait_limit, bool drops_missing, SendMessage send)
    : rank_(rank),
      everyone_(~RankSet() >> (kMaxRanks - ranks)),
      wait_limit_(wait_limit),
      drops_missing_(drops_missing),
      send_(std::move(send)),
      hellos_(ranks),
      spent_(ranks),
      steps_(ranks),
      last_members_(everyone_) {}

void Membership::on_message(int sender, const ControlMessage& control_message, const RankSet& blamed) {
  if (control_message.kind == ControlMessage::kYield) {
    if (control_message.topic >= first_serial_) yielded_.set(sender);
  } else if (control_message.kind == ControlMessage::kStep) {
    ControlMessage& kept = steps_[sender][control_message.number % 2];
    if (control_message.serial > kept.serial) kept = control_message;
  } else if (control_message.serial > hellos_[sender].head.serial) {
    hellos_[sender] = {control_message, Clock::now()};
    if (control_message.kind == ControlMessage::kHello) consider_yielding(sender, control_message, blamed);
  }
}

void Membership::consider_yielding(int sender, const ControlMessage& hello, const RankSet& blamed) {
  const bool withdrawn = hello.number == 0;
  if (withdrawn && hello.topic == generation_) yielded_to_.reset(sender);
  if (withdrawn || !hello.ranks[rank_] || (convening_ && !returning_) || !last_members_[sender]) return;
  if (yielded_to_.none() && blamed[sender]) return;
  yielded_to_.set(sender);
  send_(RankSet().set(sender), {{.kind = ControlMessage::kYield, .topic = hello.serial}});
}

void Membership::leave() {
  yielded_to_.set(rank_);
  send_(everyone_, {{.kind = ControlMessage::kYield, .topic = ~uint64_t{0}}});
}

std::vector<std::pair<int, Progress>> Membership::waiting_members() const {
  std::vector<std::pair<int, Progress>> waiting;
  for (const int rank : ranks_in(convening_ || yielded_to_.any() ? RankSet() : last_members_)) {
    const ControlHeader& hello = hellos_[rank].head;
    if (rank != rank_ && live(rank) && hello.kind == ControlMessage::kHello && hello.topic == generation_) {
      waiting.emplace_back(rank, hello.progress);
    }
  }
  return waiting;
}

bool Membership::live(int rank) const {
  const Hello& hello = hellos_[rank];
  const auto age = static_cast<uint64_t>(std::chrono::nanoseconds(Clock::now() - hello.arrived).count());
  return hello.head.serial > spent_[rank] && (rank == rank_ || age < hello.head.number);
}

void Membership::run_rendezvous(const Request& request) {
  returning_ = !request.excluded;
  if (yielded_to_.any() && !returning_) throw_excluded(ranks_in(yielded_to_).front());
  convening_ = true;
  request_ = request;
  excluded_ = request.excluded.value_or(RankSet());
  gone_ = came_ = yielded_ = {};
  name_ = 0;
  deadline_ = Clock::now() + (request.prompt ? wait_limit_ / 3 : wait_limit_);
  say_hello();
  first_serial_ = hellos_[rank_].head.serial;
}

void Membership::say_hello() {
  majority_deadline_.reset();
  const int64_t left = std::max<int64_t>(std::chrono::nanoseconds(deadline_ - Clock::now()).count(), 0);
  ControlMessage hello{{.kind = returning_ ? ControlMessage::kReturn : ControlMessage::kHello,
                        .topic = generation_,
                        .number = static_cast<uint64_t>(left),
                        .ranks = excluded_,
                        .masked = request_.masked,
                        .progress = request_.progress}};
  // Excluded ranks hear it too, in case they are waiting for a meeting of their own.
  hello.serial = send_(everyone_, hello);
  hellos_[rank_] = {hello, Clock::now()};
}

void Membership::withdraw() {
  convening_ = false;
  deadline_ = {};
  say_hello();
}

void Membership::hear_wishes() {
  const RankSet before = excluded_;
  Clock::time_point newest{};
  for (const int rank : ranks_in(everyone_)) {
    const Hello& hello = hellos_[rank];
    if (rank == rank_ || !live(rank) || hello.head.kind != ControlMessage::kHello) continue;
    if (returning_) {
      if (hello.head.ranks[rank_] || hello.arrived < newest) continue;
      newest = hello.arrived;
      excluded_ = hello.head.ranks;
    } else if (!excluded_[rank]) {
      // What the smaller side of a cut link said arrives once the link is mended, and no longer counts.
      if (hello.head.ranks[rank_] && !last_members_[rank]) continue;
      if (hello.head.ranks[rank_]) throw_excluded(rank);
      excluded_ |= hello.head.ranks;
    }
  }
  if (returning_) return;
  if (const RankSet masked = masked_by_all(); masked.any() && outnumbers(masked)) excluded_ |= masked;
  if (excluded_ != before) say_hello();
}

void Membership::throw_excluded(int by) const {
  throw PeerError(concat("rank ", rank_, ": rank ", by, " has excluded this rank. To return, call include([",
                         rank_, "]) together with the ranks that remain"),
                  {rank_});
}

/// The largest set of members that all the other members mask.
RankSet Membership::masked_by_all() const {
  RankSet masked = (request_.masked & members()).reset(rank_);
  for (RankSet before; masked != before;) {
    before = masked;
    for (const int rank : ranks_in(members() & last_members_ & ~before)) {
      masked &= live(rank) ? hellos_[rank].head.masked : RankSet();
    }
  }
  return masked;
}

bool Membership::outnumbers(const RankSet& others) const {
  const RankSet ours = members() & last_members_ & ~others;
  const RankSet theirs = others & last_members_ & ~gone_ & ~yielded_;
  return ours.count() != theirs.count() ? ours.count() > theirs.count()
                                        : ours[ranks_in(ours | theirs).front()];
}

/// Ranks that have ended or will yield say so within moments, if they can be reached at all.
bool Membership::has_majority() {
  using namespace std::chrono_literals;
  if (returning_ || outnumbers(excluded_)) return true;
  const RankSet unreachable = excluded_ & last_members_ & ~gone_ & ~yielded_;
  if (!majority_deadline_) {
    majority_deadline_ = Clock::now() + std::clamp<Clock::duration>(wait_limit_ / 6, 2s, 10s);
  }
  probe(unreachable);
  if (Clock::now() <= *majority_deadline_) return false;
  throw MinorityError(concat("rank ", rank_, ": ", name_ranks(ranks_in(unreachable)),
                             " cannot be reached, and may be carrying on as the larger side, so ",
                             name_ranks(ranks_in(members())),
                             " must stop. To return, call include together with the ranks that remain"),
                      ranks_in(members()));
}

RankSet Membership::missing_hellos() const {
  RankSet missing;
  for (const int rank : ranks_in(members())) {
    const ControlHeader& hello = hellos_[rank].head;
    missing[rank] = !live(rank) || (hello.kind == ControlMessage::kHello && hello.ranks != excluded_);
  }
  return missing;
}

RankSet Membership::missing_steps() const {
  RankSet missing;
  for (const int rank : ranks_in(members())) {
    const ControlMessage& step = steps_[rank][step_ % 2];
    missing[rank] = step.topic != name_ || step.number != step_;
  }
  return missing;
}

std::optional<Membership::Rendezvous> Membership::poll_rendezvous() {
  hear_wishes();
  RankSet missing = missing_hellos();
  came_ |= members() & ~missing;
  if (missing.none()) {
    if (!has_majority()) return std::nullopt;
    uint64_t name = std::hash<RankSet>()(excluded_);
    for (const int rank : ranks_in(members())) {
      name = hash_of({static_cast<int64_t>(name), static_cast<int64_t>(hellos_[rank].head.serial)});
    }
    if (std::exchange(name_, name) != name) {
      step_ = ~uint64_t{0};
      contribute("");
    }
    missing = missing_steps();
  }
  if (missing.none()) {
    RankSet masked;
    for (const int rank : ranks_in(members())) {
      spent_[rank] = hellos_[rank].head.serial;
      masked |= hellos_[rank].head.masked;
    }
    convening_ = false;
    generation_ = name_;
    last_members_ = members();
    yielded_to_.reset();
    return Rendezvous{name_, excluded_, masked};
  }

  probe(missing);
  // One that came and has just given up is not to blame while any never came.
  if ((missing & ~came_).any()) missing &= ~came_ | gone_;
  // A returning rank waits to hear whether those that are gone are meant to be excluded.
  const RankSet lost = returning_ && Clock::now() <= deadline_ ? RankSet() : hopeless(missing);
  if (lost.none()) return std::nullopt;
  if (returning_ || !drops_missing_) give_up_on(lost);
  excluded_ |= lost;
  deadline_ = Clock::now() + wait_limit_;
  say_hello();
  return std::nullopt;
}

void Membership::contribute(const std::string& bytes) {
  ControlMessage step{{.kind = ControlMessage::kStep, .topic = name_, .number = ++step_}, bytes};
  send_(members(), step);
  steps_[rank_][step_ % 2] = std::move(step);
  if (step_ > 0) deadline_ = Clock::now() + wait_limit_;
}

std::optional<std::vector<std::string>> Membership::poll_gathered() {
  if (const RankSet missing = missing_steps(); missing.any()) {
    if (hopeless(missing).any()) give_up_on(hopeless(missing));
    for (const int rank : ranks_in(missing)) {
      // It has given this meeting up, and says for whom.
      if (live(rank)) give_up_on(hellos_[rank].head.ranks & ~excluded_);
    }
    probe(missing);
    return std::nullopt;
  }
  std::vector<std::string> all;
  for (const int rank : ranks_in(everyone_)) {
    all.push_back(steps_[excluded_[rank] ? rank_ : rank][step_ % 2].bytes);
  }
  return all;
}

/// Only a control message finds out that a rank has died.
void Membership::probe(const RankSet& missing) {
  if (Clock::now() < next_probe_) return;
  next_probe_ = Clock::now() + std::min<Clock::duration>(wait_limit_ / 12, std::chrono::seconds(2));
  send_(missing, {});
}

void Membership::give_up_on(const RankSet& ranks) const {
  throw PeerError(
      concat("rank ", rank_, ": ", name_ranks(ranks_in(ranks)),
             (ranks & ~gone_).none() ? " closed or died, and cannot join" : " did not join in time",
             ". Every rank that remains must call exclude, include or resume; exclude those that cannot"),
      ranks_in(ranks));
}

}  // namespace ferry
