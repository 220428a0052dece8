#include "exchange/assembly.hpp"

#include <utility>

#include "core/text.hpp"
#include "exchange/sizing.hpp"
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
      steps_(ranks) {}

void Assembly::on_letter(int sender, const Letter& letter) {
  if (letter.kind == Letter::kStep) {
    Letter& kept = steps_[sender][letter.number % 2];
    if (letter.serial > kept.serial) kept = letter;
  } else if (letter.serial > hellos_[sender].head.serial) {
    hellos_[sender] = {letter, Clock::now()};
  }
}

bool Assembly::live(int rank) const {
  const Hello& hello = hellos_[rank];
  const auto age = static_cast<uint64_t>(std::chrono::nanoseconds(Clock::now() - hello.arrived).count());
  return hello.head.serial > spent_[rank] && (rank == rank_ || age < hello.head.number);
}

void Assembly::convene(const std::optional<RankSet>& absent) {
  returning_ = !absent;
  absent_ = absent.value_or(RankSet());
  gone_ = came_ = {};
  name_ = 0;
  deadline_ = Clock::now() + patience_;
  say_hello();
}

void Assembly::say_hello() {
  const int64_t left = std::max<int64_t>(std::chrono::nanoseconds(deadline_ - Clock::now()).count(), 0);
  Letter hello{{.kind = returning_ ? Letter::kReturn : Letter::kHello,
                .number = static_cast<uint64_t>(left),
                .ranks = absent_}};
  // Absent ranks hear it too, in case they are waiting for a meeting of their own.
  hello.serial = send_(everyone_, hello);
  hellos_[rank_] = {hello, Clock::now()};
}

void Assembly::withdraw() {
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
      if (hello.head.ranks[rank_]) {
        throw PeerError(
            concat("rank ", rank_, ": rank ", rank, " has excluded this rank. To return, call include([",
                   rank_, "]) together with the ranks that remain"),
            {rank_});
      }
      absent_ |= hello.head.ranks;
    }
  }
  if (!returning_ && absent_ != before) say_hello();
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
    uint64_t name = std::hash<RankSet>()(absent_);
    for (const int rank : ranks_in(members())) {
      name = signature_of({static_cast<int64_t>(name), static_cast<int64_t>(hellos_[rank].head.serial)});
    }
    if (std::exchange(name_, name) != name) {
      step_ = ~uint64_t{0};
      contribute("");
    }
    missing = missing_steps();
  }
  if (missing.none()) {
    for (const int rank : ranks_in(members())) spent_[rank] = hellos_[rank].head.serial;
    return Meeting{name_, absent_};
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
