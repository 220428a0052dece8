#include "fault/failure_detector.hpp"

#include <utility>

#include "common/abort_word.hpp"
#include "backend/cpu/host_memory.hpp"
#include "runtime/call_signatures.hpp"

namespace ferry {

using namespace std::chrono_literals;

Inquest::Inquest(int rank, int ranks, Clock::duration timeout, Report& report, SendLetter send,
                 std::function<Progress()> probe, std::function<std::string(uint64_t)> describe)
    : rank_(rank),
      ranks_(ranks),
      timeout_(timeout),
      grace_(std::clamp<Clock::duration>(timeout / 4, 500ms, 5s)),
      report_(report),
      send_(std::move(send)),
      probe_(std::move(probe)),
      describe_(std::move(describe)) {
  open(0, {});
}

void Inquest::open(uint64_t generation, const RankSet& absent) {
  generation_ = generation;
  members_ = ~RankSet() >> (kMaxRanks - ranks_) & ~absent;
  last_pause_ = roll_call_ = std::nullopt;
  awaited_ = gone_ = {};
  answers_.assign(ranks_, std::nullopt);
  difference_.reset();
  verdict_.reset();
}

void Inquest::dismiss(const RankSet& ranks) { send_dismissal(ranks & members_, generation_); }

void Inquest::send_dismissal(const RankSet& ranks, uint64_t generation) {
  const uint64_t alarm = make_alarm(make_notice(Failure::kSilent, rank_), -1);
  send_(ranks, {{.kind = Letter::kVerdict, .topic = generation, .number = alarm, .ranks = ranks}});
}

void Inquest::send_verdict() {
  send_(members_,
        {{.kind = Letter::kVerdict, .topic = generation_, .number = own_alarm(), .ranks = verdict_->ranks},
         verdict_->cause});
}

RankSet Inquest::accused() const {
  RankSet ranks;
  for (int rank = 0; rank < ranks_; ++rank) ranks[rank] = report_.accused[rank];
  if (ranks.none()) ranks.set(reporter_of(report_.notice));
  return ranks;
}

uint64_t Inquest::own_alarm() const { return make_alarm(report_.notice, first_accused(report_)); }

Progress Inquest::own_progress() const {
  // In this order, so that a call which has just failed does not pass for none.
  Progress progress = HostMemory::observe(&report_.notice) == 0 ? probe_() : Progress{};
  if (HostMemory::observe(&report_.notice) != 0) progress.failed_epoch = report_.failed_epoch;
  progress.paused = last_pause_ && Clock::now() - *last_pause_ < timeout_ + grace_ ? 1 : 0;
  return progress;
}

void Inquest::on_letter(int sender, const Letter& letter) {
  if (!members_[sender] && letter.kind == Letter::kAsk) send_dismissal(RankSet().set(sender), letter.topic);
  if (!members_[sender] || letter.topic != generation_) return;
  if (letter.kind == Letter::kAnswer) {
    answers_[sender] = letter.progress;
    awaited_.reset(sender);
    if (HostMemory::observe(&report_.notice) != 0 && failure_of(report_.notice) == Failure::kMismatch) {
      difference_ = first_difference(rank_, describe_(report_.failed_epoch), sender, letter.bytes);
    }
    return;
  }
  raise_alarm(report_, letter.number);
  if (letter.kind == Letter::kAsk) {
    const bool mismatch = failure_of(letter.number) == Failure::kMismatch;
    send_(RankSet().set(sender), {{.kind = Letter::kAnswer, .topic = generation_, .progress = own_progress()},
                                  mismatch ? describe_(letter.progress.failed_epoch) : ""});
  } else if (letter.ranks.any() &&
             (!verdict_ || (letter.ranks[rank_] && failure_of(letter.number) == Failure::kSilent))) {
    verdict_ = {letter.ranks, letter.bytes};
  }
}

void Inquest::tick() {
  const Clock::time_point now = Clock::now();
  const auto real_now = std::chrono::steady_clock::now();
  if (real_now - std::exchange(last_tick_, real_now) >
      std::max<Clock::duration>(timeout_ - timeout_ / 10, 200ms)) {
    last_pause_ = now;
  }
  if (verdict_ || HostMemory::observe(&report_.notice) == 0) return;

  const bool reporter = reporter_of(report_.notice) == rank_;
  const Failure failure = failure_of(report_.notice);
  if (!timed_out() && failure != Failure::kNetwork && failure != Failure::kMismatch) {
    verdict_ = {accused()};
    if (reporter) send_verdict();
    return;
  }
  // The others step in only if the reporter's verdict does not come.
  if (!roll_call_) roll_call_ = next_ask_ = reporter ? now : now + grace_ + 250ms;
  if (now >= *roll_call_) failure == Failure::kMismatch ? compare_calls(now) : call_roll(now);
}

void Inquest::compare_calls(Clock::time_point now) {
  RankSet other = accused().reset(rank_);
  if (other.any()) other = RankSet().set(ranks_in(other).front());
  if (!difference_ && (other & ~gone_).any() && now < *roll_call_ + grace_) {
    send_(other & ~awaited_, {{.kind = Letter::kAsk,
                               .topic = generation_,
                               .number = own_alarm(),
                               .progress = {.failed_epoch = report_.failed_epoch}}});
    awaited_ |= other;
    return;
  }
  verdict_ = {other.any() ? accused().reset(rank_) : accused(), difference_.value_or("")};
  send_verdict();
}

Inquest::Standing Inquest::standing_of(int rank, uint64_t epoch) const {
  const std::optional<Progress>& answer = answers_[rank];
  // A pause explains nothing if this rank had one too, as when the whole job was stopped.
  if (!answer || (answer->paused != 0 && answers_[rank_]->paused == 0)) return Standing::kMissing;
  // A transport fails long before the timeout, when a rank may well be behind.
  if (!timed_out() || answer->failed_epoch != 0 || answer->meeting != 0 ||
      answer->done[epoch % kSlots] >= epoch) {
    return Standing::kInnocent;
  }
  return is_of(answer->greeted[epoch % kSlots], epoch) ? Standing::kUnfinished : Standing::kMissing;
}

void Inquest::call_roll(Clock::time_point now) {
  answers_[rank_] = own_progress();
  uint64_t epoch = report_.failed_epoch;
  for (const std::optional<Progress>& answer : answers_) {
    if (answer && answer->failed_epoch != 0) epoch = std::min(epoch, answer->failed_epoch);
  }
  RankSet missing;
  RankSet unfinished;
  RankSet undecided;
  for (const int rank : ranks_in(members_)) {
    const Standing standing = standing_of(rank, epoch);
    const bool settled =
        gone_[rank] ||
        (answers_[rank] && (answers_[rank]->idle != 0 || answers_[rank]->paused > answers_[rank_]->paused));
    missing[rank] = standing == Standing::kMissing;
    unfinished[rank] = standing == Standing::kUnfinished;
    undecided[rank] = standing != Standing::kInnocent && !settled;
  }

  if (undecided.any() && now < *roll_call_ + grace_) {
    if (now < next_ask_) return;
    next_ask_ = now + 20ms;
    send_(undecided & ~awaited_, {{.kind = Letter::kAsk, .topic = generation_, .number = own_alarm()}});
    awaited_ |= undecided;
    return;
  }
  // A rank between the halves of the call is to blame only if no other is. If all have come by now, the
  // workers know best who was late.
  verdict_ = {missing.any() ? missing : (unfinished.any() ? unfinished : accused())};
  send_verdict();
}

}  // namespace ferry
