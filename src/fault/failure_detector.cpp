#include "fault/failure_detector.hpp"

#include <utility>

#include "backend/cpu/host_memory.hpp"
#include "common/abort_word.hpp"
#include "fault/call_signatures.hpp"

namespace ferry {

using namespace std::chrono_literals;

FailureDetector::FailureDetector(int rank, int ranks, Clock::duration timeout, Report& report,
                                 SendMessage send, std::function<Progress()> probe,
                                 std::function<std::string(uint64_t)> describe)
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

void FailureDetector::open(uint64_t generation, const RankSet& excluded) {
  generation_ = generation;
  members_ = ~RankSet() >> (kMaxRanks - ranks_) & ~excluded;
  last_pause_ = roll_call_ = std::nullopt;
  awaited_ = gone_ = {};
  answers_.assign(ranks_, std::nullopt);
  difference_.reset();
  diagnosis_.reset();
}

void FailureDetector::dismiss(const RankSet& ranks) { send_dismissal(ranks & members_, generation_); }

void FailureDetector::send_dismissal(const RankSet& ranks, uint64_t generation) {
  const uint64_t abort_word = make_abort_word(make_error_word(Failure::kTimeout, rank_), -1);
  send_(ranks,
        {{.kind = ControlMessage::kDiagnosis, .topic = generation, .number = abort_word, .ranks = ranks}});
}

void FailureDetector::send_diagnosis() {
  send_(members_, {{.kind = ControlMessage::kDiagnosis,
                    .topic = generation_,
                    .number = own_abort_word(),
                    .ranks = diagnosis_->ranks},
                   diagnosis_->cause});
}

RankSet FailureDetector::suspects() const {
  RankSet ranks;
  for (int rank = 0; rank < ranks_; ++rank) ranks[rank] = report_.suspects[rank];
  if (ranks.none()) ranks.set(reporter_of(report_.error_word));
  return ranks;
}

uint64_t FailureDetector::own_abort_word() const {
  return make_abort_word(report_.error_word, first_suspect(report_));
}

Progress FailureDetector::own_progress() const {
  // In this order, so that a call which has just failed does not pass for none.
  Progress progress = HostMemory::load_flag(&report_.error_word) == 0 ? probe_() : Progress{};
  if (HostMemory::load_flag(&report_.error_word) != 0) progress.failed_epoch = report_.failed_epoch;
  progress.paused = last_pause_ && Clock::now() - *last_pause_ < timeout_ + grace_ ? 1 : 0;
  return progress;
}

void FailureDetector::on_message(int sender, const ControlMessage& control_message) {
  if (!members_[sender] && control_message.kind == ControlMessage::kAsk)
    send_dismissal(RankSet().set(sender), control_message.topic);
  if (!members_[sender] || control_message.topic != generation_) return;
  if (control_message.kind == ControlMessage::kAnswer) {
    answers_[sender] = control_message.progress;
    awaited_.reset(sender);
    if (HostMemory::load_flag(&report_.error_word) != 0 &&
        failure_of(report_.error_word) == Failure::kMismatch) {
      difference_ = first_difference(rank_, describe_(report_.failed_epoch), sender, control_message.bytes);
    }
    return;
  }
  raise_abort(report_, control_message.number);
  if (control_message.kind == ControlMessage::kAsk) {
    const bool mismatch = failure_of(control_message.number) == Failure::kMismatch;
    send_(RankSet().set(sender),
          {{.kind = ControlMessage::kAnswer, .topic = generation_, .progress = own_progress()},
           mismatch ? describe_(control_message.progress.failed_epoch) : ""});
  } else if (control_message.ranks.any() &&
             (!diagnosis_ ||
              (control_message.ranks[rank_] && failure_of(control_message.number) == Failure::kTimeout))) {
    diagnosis_ = {control_message.ranks, control_message.bytes};
  }
}

void FailureDetector::tick() {
  const Clock::time_point now = Clock::now();
  const auto real_now = std::chrono::steady_clock::now();
  if (real_now - std::exchange(last_tick_, real_now) >
      std::max<Clock::duration>(timeout_ - timeout_ / 10, 200ms)) {
    last_pause_ = now;
  }
  if (diagnosis_ || HostMemory::load_flag(&report_.error_word) == 0) return;

  const bool reporter = reporter_of(report_.error_word) == rank_;
  const Failure failure = failure_of(report_.error_word);
  if (!timed_out() && failure != Failure::kNetwork && failure != Failure::kMismatch) {
    diagnosis_ = {suspects()};
    if (reporter) send_diagnosis();
    return;
  }
  // The others step in only if the reporter's diagnosis does not come.
  if (!roll_call_) roll_call_ = next_ask_ = reporter ? now : now + grace_ + 250ms;
  if (now >= *roll_call_) failure == Failure::kMismatch ? compare_calls(now) : call_roll(now);
}

void FailureDetector::compare_calls(Clock::time_point now) {
  RankSet other = suspects().reset(rank_);
  if (other.any()) other = RankSet().set(ranks_in(other).front());
  if (!difference_ && (other & ~gone_).any() && now < *roll_call_ + grace_) {
    send_(other & ~awaited_, {{.kind = ControlMessage::kAsk,
                               .topic = generation_,
                               .number = own_abort_word(),
                               .progress = {.failed_epoch = report_.failed_epoch}}});
    awaited_ |= other;
    return;
  }
  diagnosis_ = {other.any() ? suspects().reset(rank_) : suspects(), difference_.value_or("")};
  send_diagnosis();
}

FailureDetector::Blame FailureDetector::blame_of(int rank, uint64_t epoch) const {
  const std::optional<Progress>& answer = answers_[rank];
  // A pause explains nothing if this rank had one too, as when the whole job was stopped.
  if (!answer || (answer->paused != 0 && answers_[rank_]->paused == 0)) return Blame::kMissing;
  // A transport fails long before the timeout, when a rank may well be behind.
  if (!timed_out() || answer->failed_epoch != 0 || answer->rendezvous != 0 ||
      answer->done[epoch % kSlots] >= epoch) {
    return Blame::kInnocent;
  }
  return is_of(answer->headers_sent[epoch % kSlots], epoch) ? Blame::kUnfinished : Blame::kMissing;
}

void FailureDetector::call_roll(Clock::time_point now) {
  answers_[rank_] = own_progress();
  uint64_t epoch = report_.failed_epoch;
  for (const std::optional<Progress>& answer : answers_) {
    if (answer && answer->failed_epoch != 0) epoch = std::min(epoch, answer->failed_epoch);
  }
  RankSet missing;
  RankSet unfinished;
  RankSet undecided;
  for (const int rank : ranks_in(members_)) {
    const Blame blame = blame_of(rank, epoch);
    const bool settled =
        gone_[rank] ||
        (answers_[rank] && (answers_[rank]->idle != 0 || answers_[rank]->paused > answers_[rank_]->paused));
    missing[rank] = blame == Blame::kMissing;
    unfinished[rank] = blame == Blame::kUnfinished;
    undecided[rank] = blame != Blame::kInnocent && !settled;
  }

  if (undecided.any() && now < *roll_call_ + grace_) {
    if (now < next_ask_) return;
    next_ask_ = now + 20ms;
    send_(undecided & ~awaited_,
          {{.kind = ControlMessage::kAsk, .topic = generation_, .number = own_abort_word()}});
    awaited_ |= undecided;
    return;
  }
  // A rank between the halves of the call is to blame only if no other is. If all have come by now, the
  // warps know best who was late.
  diagnosis_ = {missing.any() ? missing : (unfinished.any() ? unfinished : suspects())};
  send_diagnosis();
}

}  // namespace ferry
