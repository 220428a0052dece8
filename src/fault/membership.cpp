#include "fault/membership.hpp"

#include <algorithm>
#include <utility>

#include "common/text.hpp"
#include "runtime/call_signatures.hpp"
#include "ferry/error.hpp"

namespace ferry {

Assembly::Assembly(int rank, int ranks, Clock::duration patience, bool drops_missing, SendLetter send)
    : rank_(rank),
      everyone_(~RankSet() >> (kMaxRanks - ranks)),
      patience_(patience),
      drops_missing_(drops_missing),
      send_(std::move(send)),
      hellos_(ranks),
      spent_(ranks),
      steps_(ranks),
      last_members_(everyone_) {}

void Assembly::on_letter(int sender, const Letter& letter, const RankSet& blamed) {
  if (letter.kind == Letter::kYield) {
    if (letter.topic >= first_serial_) yielded_.set(sender);
  } else if (letter.kind == Letter::kStep) {
    Letter& kept = steps_[sender][letter.number % 2];
    if (letter.serial > kept.serial) kept = letter;
  } else if (letter.serial > hellos_[sender].head.serial) {
    hellos_[sender] = {letter, Clock::now()};
    if (letter.kind == Letter::kHello) consider_yielding(sender, letter, blamed);
  }
}

void Assembly::consider_yielding(int sender, const Letter& hello, const RankSet& blamed) {
  const bool withdrawn = hello.number == 0;
  if (withdrawn && hello.topic == generation_) yielded_to_.reset(sender);
  if (withdrawn || !hello.ranks[rank_] || (convening_ && !returning_) || !last_members_[sender]) return;
  if (yielded_to_.none() && blamed[sender]) return;
  yielded_to_.set(sender);
  send_(RankSet().set(sender), {{.kind = Letter::kYield, .topic = hello.serial}});
}

void Assembly::leave() {
  yielded_to_.set(rank_);
  send_(everyone_, {{.kind = Letter::kYield, .topic = ~uint64_t{0}}});
}

std::vector<std::pair<int, Progress>> Assembly::waiting_members() const {
  std::vector<std::pair<int, Progress>> waiting;
  for (const int rank : ranks_in(convening_ || yielded_to_.any() ? RankSet() : last_members_)) {
    const LetterHead& hello = hellos_[rank].head;
    if (rank != rank_ && live(rank) && hello.kind == Letter::kHello && hello.topic == generation_) {
      waiting.emplace_back(rank, hello.progress);
    }
  }
  return waiting;
}

bool Assembly::live(int rank) const {
  const Hello& hello = hellos_[rank];
  const auto age = static_cast<uint64_t>(std::chrono::nanoseconds(Clock::now() - hello.arrived).count());
  return hello.head.serial > spent_[rank] && (rank == rank_ || age < hello.head.number);
}

void Assembly::convene(const Request& request) {
  returning_ = !request.absent;
  if (yielded_to_.any() && !returning_) throw_excluded(ranks_in(yielded_to_).front());
  convening_ = true;
  request_ = request;
  absent_ = request.absent.value_or(RankSet());
  gone_ = came_ = yielded_ = {};
  name_ = 0;
  deadline_ = Clock::now() + (request.prompt ? patience_ / 3 : patience_);
  say_hello();
  first_serial_ = hellos_[rank_].head.serial;
}

void Assembly::say_hello() {
  majority_deadline_.reset();
  const int64_t left = std::max<int64_t>(std::chrono::nanoseconds(deadline_ - Clock::now()).count(), 0);
  Letter hello{{.kind = returning_ ? Letter::kReturn : Letter::kHello,
                .topic = generation_,
                .number = static_cast<uint64_t>(left),
                .ranks = absent_,
                .masked = request_.masked,
                .progress = request_.progress}};
  // Absent ranks hear it too, in case they are waiting for a meeting of their own.
  hello.serial = send_(everyone_, hello);
  hellos_[rank_] = {hello, Clock::now()};
}

void Assembly::withdraw() {
  convening_ = false;
  deadline_ = {};
  say_hello();
}

void Assembly::hear_wishes() {
  const RankSet before = absent_;
  Clock::time_point newest{};
  for (const int rank : ranks_in(everyone_)) {
    const Hello& hello = hellos_[rank];
    if (rank == rank_ || !live(rank) || hello.head.kind != Letter::kHello) continue;
    if (returning_) {
      if (hello.head.ranks[rank_] || hello.arrived < newest) continue;
      newest = hello.arrived;
      absent_ = hello.head.ranks;
    } else if (!absent_[rank]) {
      // What the smaller side of a cut link said arrives once the link is mended, and no longer counts.
      if (hello.head.ranks[rank_] && !last_members_[rank]) continue;
      if (hello.head.ranks[rank_]) throw_excluded(rank);
      absent_ |= hello.head.ranks;
    }
  }
  if (returning_) return;
  if (const RankSet masked = masked_by_all(); masked.any() && outnumbers(masked)) absent_ |= masked;
  if (absent_ != before) say_hello();
}

void Assembly::throw_excluded(int by) const {
  throw PeerError(concat("rank ", rank_, ": rank ", by, " has excluded this rank. To return, call include([",
                         rank_, "]) together with the ranks that remain"),
                  {rank_});
}

/// The largest set of members that all the other members mask.
RankSet Assembly::masked_by_all() const {
  RankSet masked = (request_.masked & members()).reset(rank_);
  for (RankSet before; masked != before;) {
    before = masked;
    for (const int rank : ranks_in(members() & last_members_ & ~before)) {
      masked &= live(rank) ? hellos_[rank].head.masked : RankSet();
    }
  }
  return masked;
}

bool Assembly::outnumbers(const RankSet& others) const {
  const RankSet ours = members() & last_members_ & ~others;
  const RankSet theirs = others & last_members_ & ~gone_ & ~yielded_;
  return ours.count() != theirs.count() ? ours.count() > theirs.count()
                                        : ours[ranks_in(ours | theirs).front()];
}

/// Ranks that have ended or will yield say so within moments, if they can be reached at all.
bool Assembly::has_majority() {
  using namespace std::chrono_literals;
  if (returning_ || outnumbers(absent_)) return true;
  const RankSet unreachable = absent_ & last_members_ & ~gone_ & ~yielded_;
  if (!majority_deadline_) {
    majority_deadline_ = Clock::now() + std::clamp<Clock::duration>(patience_ / 6, 2s, 10s);
  }
  probe(unreachable);
  if (Clock::now() <= *majority_deadline_) return false;
  throw MinorityError(concat("rank ", rank_, ": ", name_ranks(ranks_in(unreachable)),
                             " cannot be reached, and may be carrying on as the larger side, so ",
                             name_ranks(ranks_in(members())),
                             " must stop. To return, call include together with the ranks that remain"),
                      ranks_in(members()));
}

RankSet Assembly::missing_hellos() const {
  RankSet missing;
  for (const int rank : ranks_in(members())) {
    const LetterHead& hello = hellos_[rank].head;
    missing[rank] = !live(rank) || (hello.kind == Letter::kHello && hello.ranks != absent_);
  }
  return missing;
}

RankSet Assembly::missing_steps() const {
  RankSet missing;
  for (const int rank : ranks_in(members())) {
    const Letter& step = steps_[rank][step_ % 2];
    missing[rank] = step.topic != name_ || step.number != step_;
  }
  return missing;
}

std::optional<Assembly::Meeting> Assembly::poll_meeting() {
  hear_wishes();
  RankSet missing = missing_hellos();
  came_ |= members() & ~missing;
  if (missing.none()) {
    if (!has_majority()) return std::nullopt;
    uint64_t name = std::hash<RankSet>()(absent_);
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
    return Meeting{name_, absent_, masked};
  }

  probe(missing);
  // One that came and has just given up is not to blame while any never came.
  if ((missing & ~came_).any()) missing &= ~came_ | gone_;
  // A returning rank waits to hear whether those that are gone are meant to be absent.
  const RankSet lost = returning_ && Clock::now() <= deadline_ ? RankSet() : hopeless(missing);
  if (lost.none()) return std::nullopt;
  if (returning_ || !drops_missing_) give_up_on(lost);
  absent_ |= lost;
  deadline_ = Clock::now() + patience_;
  say_hello();
  return std::nullopt;
}

void Assembly::contribute(const std::string& bytes) {
  Letter step{{.kind = Letter::kStep, .topic = name_, .number = ++step_}, bytes};
  send_(members(), step);
  steps_[rank_][step_ % 2] = std::move(step);
  if (step_ > 0) deadline_ = Clock::now() + patience_;
}

std::optional<std::vector<std::string>> Assembly::poll_gathered() {
  if (const RankSet missing = missing_steps(); missing.any()) {
    if (hopeless(missing).any()) give_up_on(hopeless(missing));
    for (const int rank : ranks_in(missing)) {
      // It has given this meeting up, and says for whom.
      if (live(rank)) give_up_on(hellos_[rank].head.ranks & ~absent_);
    }
    probe(missing);
    return std::nullopt;
  }
  std::vector<std::string> all;
  for (const int rank : ranks_in(everyone_)) {
    all.push_back(steps_[absent_[rank] ? rank_ : rank][step_ % 2].bytes);
  }
  return all;
}

/// Only a letter finds out that a rank has died.
void Assembly::probe(const RankSet& missing) {
  if (Clock::now() < next_probe_) return;
  next_probe_ = Clock::now() + std::min<Clock::duration>(patience_ / 12, std::chrono::seconds(2));
  send_(missing, {});
}

void Assembly::give_up_on(const RankSet& ranks) const {
  throw PeerError(
      concat("rank ", rank_, ": ", name_ranks(ranks_in(ranks)),
             (ranks & ~gone_).none() ? " closed or died, and cannot join" : " did not join in time",
             ". Every rank that remains must call exclude, include or resume; exclude those that cannot"),
      ranks_in(ranks));
}

}  // namespace ferry
