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
  last_pause_ = query_start_ = std::nullopt;
  awaited_ = gone_ = {};
  replies_.assign(ranks_, std::nullopt);
  difference_.reset();
  diagnosis_.reset();
}

void FailureDetector::notify_excluded(const RankSet& ranks) { send_exclusion(ranks & members_, generation_); }

void FailureDetector::send_exclusion(const RankSet& ranks, uint64_t generation) {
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
  // Probe first and read the error word afterwards, so that a call which has just failed is not taken for an
  // idle rank.
  Progress progress = HostMemory::load_flag(&report_.error_word) == 0 ? probe_() : Progress{};
  if (HostMemory::load_flag(&report_.error_word) != 0) progress.failed_epoch = report_.failed_epoch;
  progress.paused = last_pause_ && Clock::now() - *last_pause_ < timeout_ + grace_ ? 1 : 0;
  return progress;
}

void FailureDetector::on_message(int sender, const ControlMessage& message) {
  if (!members_[sender] && message.kind == ControlMessage::kQuery) {
    send_exclusion(RankSet().set(sender), message.topic);
  }
  if (!members_[sender] || message.topic != generation_) return;
  if (message.kind == ControlMessage::kReply) {
    replies_[sender] = message.progress;
    awaited_.reset(sender);
    if (HostMemory::load_flag(&report_.error_word) != 0 &&
        failure_of(report_.error_word) == Failure::kMismatch) {
      difference_ = first_difference(rank_, describe_(report_.failed_epoch), sender, message.bytes);
    }
    return;
  }
  raise_abort(report_, message.number);
  if (message.kind == ControlMessage::kQuery) {
    const bool mismatch = failure_of(message.number) == Failure::kMismatch;
    send_(RankSet().set(sender),
          {{.kind = ControlMessage::kReply, .topic = generation_, .progress = own_progress()},
           mismatch ? describe_(message.progress.failed_epoch) : ""});
  } else if (message.ranks.any() &&
             (!diagnosis_ || (message.ranks[rank_] && failure_of(message.number) == Failure::kTimeout))) {
    diagnosis_ = {message.ranks, message.bytes};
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
  // The other ranks start a query of their own only if the reporter's diagnosis does not arrive.
  if (!query_start_) query_start_ = next_query_ = reporter ? now : now + grace_ + 250ms;
  if (now >= *query_start_) failure == Failure::kMismatch ? compare_calls(now) : query_ranks(now);
}

void FailureDetector::compare_calls(Clock::time_point now) {
  RankSet other = suspects().reset(rank_);
  if (other.any()) other = RankSet().set(ranks_in(other).front());
  if (!difference_ && (other & ~gone_).any() && now < *query_start_ + grace_) {
    send_(other & ~awaited_, {{.kind = ControlMessage::kQuery,
                               .topic = generation_,
                               .number = own_abort_word(),
                               .progress = {.failed_epoch = report_.failed_epoch}}});
    awaited_ |= other;
    return;
  }
  diagnosis_ = {other.any() ? suspects().reset(rank_) : suspects(), difference_.value_or("")};
  send_diagnosis();
}

FailureDetector::Blame FailureDetector::blame_of(int rank, const EarliestFailures& earliest) const {
  const std::optional<Progress>& reply = replies_[rank];
  // A rank's pause explains nothing if this rank paused too, as when the whole job was stopped.
  if (!reply || (reply->paused != 0 && replies_[rank_]->paused == 0)) return Blame::kMissing;
  // A transport can fail long before the timeout, and at that point a healthy rank may well be behind.
  if (!timed_out() || reply->failed_epoch != 0 || reply->regrouping != 0) return Blame::kNone;
  // Calls on different windows have no known order. But one of these is the earliest of all, and a rank has
  // come at least as far in that one as in any other.
  Blame blame = Blame::kMissing;
  for (const auto& [windows, epoch] : earliest) {
    if (reply->done[Progress::entry_of(epoch)] >= epoch) return Blame::kNone;
    if (is_of(reply->headers_sent[Progress::entry_of(epoch)], epoch)) blame = Blame::kUnfinished;
  }
  return blame;
}

void FailureDetector::query_ranks(Clock::time_point now) {
  replies_[rank_] = own_progress();
  EarliestFailures earliest;
  for (const std::optional<Progress>& reply : replies_) {
    if (!reply || reply->failed_epoch == 0) continue;
    uint64_t& epoch =
        earliest.try_emplace(reply->failed_epoch >> kWindowShift, reply->failed_epoch).first->second;
    epoch = std::min(epoch, reply->failed_epoch);
  }
  RankSet missing;
  RankSet unfinished;
  RankSet undecided;
  for (const int rank : ranks_in(members_)) {
    const Blame blame = blame_of(rank, earliest);
    const bool is_final =
        gone_[rank] ||
        (replies_[rank] && (replies_[rank]->idle != 0 || replies_[rank]->paused > replies_[rank_]->paused));
    missing[rank] = blame == Blame::kMissing;
    unfinished[rank] = blame == Blame::kUnfinished;
    undecided[rank] = blame != Blame::kNone && !is_final;
  }

  if (undecided.any() && now < *query_start_ + grace_) {
    if (now < next_query_) return;
    next_query_ = now + 20ms;
    send_(undecided & ~awaited_,
          {{.kind = ControlMessage::kQuery, .topic = generation_, .number = own_abort_word()}});
    awaited_ |= undecided;
    return;
  }
  // A rank that is between the halves of the call is blamed only if no other rank is. If all ranks have
  // caught up by now, the warps' own suspects are the best evidence of who was late.
  diagnosis_ = {missing.any() ? missing : (unfinished.any() ? unfinished : suspects())};
  send_diagnosis();
}

}  // namespace ferry
