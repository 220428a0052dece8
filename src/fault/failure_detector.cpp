#include "fault/failure_detector.hpp"

#include <algorithm>
#include <utility>

#include "backend/cpu/host_memory.hpp"
#include "common/abort_word.hpp"
#include "fault/call_signatures.hpp"
#include "fault/majority.hpp"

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
  members_ = first_ranks(ranks_) & ~excluded;
  stopped_.open(generation, members_);
  last_pause_.reset();
  gone_ = ended_ = silent_ = {};
  waiting_epoch_ = 0;
  forget_query();
  difference_.reset();
  diagnosis_.reset();
}

void FailureDetector::forget_query() {
  query_start_.reset();
  awaited_ = {};
  replies_.assign(ranks_, std::nullopt);
  masks_.assign(ranks_, {});
  found_none_ = false;
}

void FailureDetector::notify_excluded(const RankSet& ranks) { send_exclusion(ranks & members_, generation_); }

void FailureDetector::send_exclusion(const RankSet& ranks, uint64_t generation) {
  const uint64_t abort_word = make_abort_word(make_error_word(Failure::kTimeout, rank_), -1);
  send_(ranks,
        {{.kind = ControlMessage::kDiagnosis, .topic = generation, .number = abort_word, .ranks = ranks}});
}

void FailureDetector::send_diagnosis(uint64_t abort_word) {
  send_(members_, {{.kind = ControlMessage::kDiagnosis,
                    .is_for_stop = diagnosis_->is_for_stop ? 1U : 0U,
                    .topic = generation_,
                    .number = abort_word,
                    .ranks = diagnosis_->ranks},
                   diagnosis_->cause});
}

void FailureDetector::fail_as_mismatch(const Diagnosis& diagnosis) {
  const uint64_t abort_word = make_abort_word(make_error_word(Failure::kMismatch, rank_), -1);
  if (!raise_abort(report_, abort_word)) return;
  diagnosis_ = diagnosis;
  send_diagnosis(abort_word);
}

void FailureDetector::on_refusal(int rank) {
  gone_.set(rank);
  stopped_.on_refusal(rank);
}

void FailureDetector::end_waits_for(const RankSet& stopped) {
  // The others have gone on without a silent rank, and it without them.
  const RankSet awaited = silent_[rank_] ? RankSet() : stopped & ~silent_;
  if (awaited.none()) return;
  const RankSet lost = awaited & stopped_.final_stops();
  if (lost.none()) {
    // These ranks are healthy, so the error is not one that has them excluded.
    fail_as_mismatch({awaited, stopped_.describe(awaited), true});
  } else if (!expects_skips_) {
    raise_abort(report_, make_abort_word(make_error_word(Failure::kTimeout, rank_), ranks_in(lost).front()));
  } else if (recent(report_.waiting)) {
    add_silent(lost);
  }
}

bool FailureDetector::awaited_stopped_rank() const {
  return waiting_epoch_ == 0 && timed_out() && (suspects() & stopped_.final_stops()).any();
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
  if (HostMemory::load_flag(&report_.error_word) != 0) {
    progress.failed_epoch = report_.failed_epoch;
  } else if (recent(report_.waiting)) {
    progress.failed_epoch = HostMemory::load_flag(&report_.waiting_epoch);
    if (const std::optional<uint32_t> awaited = recent(report_.awaited)) progress.awaited = *awaited + 1;
  }
  progress.paused = last_pause_ && Clock::now() - *last_pause_ < timeout_ + grace_ ? 1 : 0;
  return progress;
}

void FailureDetector::on_message(int sender, const ControlMessage& message) {
  const bool asks = message.kind == ControlMessage::kQuery || message.kind == ControlMessage::kWaitQuery;
  if ((!members_[sender] && asks) || (silent_[sender] && message.kind == ControlMessage::kQuery)) {
    send_exclusion(RankSet().set(sender), message.topic);
  }
  if (!members_[sender] || message.topic != generation_) return;
  if (message.kind >= ControlMessage::kWaitQuery && message.kind <= ControlMessage::kSilent) {
    return on_wait_message(sender, message);
  }
  // The others have gone on without a silent rank, so its failure is its own.
  if (silent_[sender]) return;
  if (message.kind == ControlMessage::kStopped) return stopped_.on_message(sender, message);
  if (message.kind == ControlMessage::kReply) {
    replies_[sender] = message.progress;
    awaited_.reset(sender);
    // A rank sends its header to other nodes before it stores its own, so it may have to be asked again.
    if (!message.bytes.empty() && HostMemory::load_flag(&report_.error_word) != 0 &&
        failure_of(report_.error_word) == Failure::kMismatch) {
      difference_ = first_difference(rank_, describe_(report_.failed_epoch), sender, message.bytes);
    }
    return;
  }
  // A silent rank goes on alone, whatever becomes of the others.
  if (!silent_[rank_]) raise_abort(report_, message.number);
  if (message.kind == ControlMessage::kQuery) {
    const bool mismatch = failure_of(message.number) == Failure::kMismatch;
    send_(RankSet().set(sender),
          {{.kind = ControlMessage::kReply, .topic = generation_, .progress = own_progress()},
           mismatch ? describe_(message.progress.failed_epoch) : ""});
  } else if (message.ranks.any() &&
             (!diagnosis_ || (message.ranks[rank_] && failure_of(message.number) == Failure::kTimeout))) {
    diagnosis_ = {message.ranks, message.bytes, message.is_for_stop != 0};
  }
}

void FailureDetector::tick() {
  const Clock::time_point now = Clock::now();
  const auto real_now = std::chrono::steady_clock::now();
  if (real_now - std::exchange(last_tick_, real_now) >
      std::max<Clock::duration>(timeout_ - timeout_ / 10, 200ms)) {
    last_pause_ = now;
  }
  if (diagnosis_) return;
  if (HostMemory::load_flag(&report_.error_word) == 0) {
    end_waits_for(stopped_.tick(HostMemory::load_flag(&report_.lost_rows) != 0));
    return find_silent_ranks(now);
  }
  if (std::exchange(waiting_epoch_, 0) != 0) forget_query();

  const bool reporter = reporter_of(report_.error_word) == rank_;
  const Failure failure = failure_of(report_.error_word);
  if (!timed_out() && failure != Failure::kNetwork && failure != Failure::kMismatch) {
    diagnosis_ = {suspects()};
    if (reporter) send_diagnosis(own_abort_word());
    return;
  }
  // The other ranks start a query of their own only if the reporter's diagnosis does not arrive.
  if (!query_start_) query_start_ = next_query_ = reporter ? now : now + grace_ + 250ms;
  if (now < *query_start_) return;
  if (failure == Failure::kMismatch) return compare_calls(now);
  const std::optional<RankSet> blamed = query_ranks(now);
  if (!blamed) return;
  // If all ranks have caught up by now, the warps' own suspects are the best evidence of who was late.
  const RankSet ranks = blamed->any() ? *blamed : suspects();
  diagnosis_ = {ranks, stopped_.describe(ranks), awaited_stopped_rank()};
  send_diagnosis(own_abort_word());
}

void FailureDetector::compare_calls(Clock::time_point now) {
  RankSet other = suspects().reset(rank_);
  if (other.any()) other = RankSet().set(ranks_in(other).front());
  if (!difference_ && (other & ~gone_).any() && now < *query_start_ + grace_) {
    if (now < next_query_) return;
    next_query_ = now + 20ms;
    send_(other & ~awaited_, {{.kind = ControlMessage::kQuery,
                               .topic = generation_,
                               .number = own_abort_word(),
                               .progress = {.failed_epoch = report_.failed_epoch}}});
    awaited_ |= other;
    return;
  }
  diagnosis_ = {other.any() ? suspects().reset(rank_) : suspects(), difference_.value_or("")};
  send_diagnosis(own_abort_word());
}

FailureDetector::Blame FailureDetector::blame_of(int rank, const EarliestFailures& earliest,
                                                 bool waited) const {
  const std::optional<Progress>& reply = replies_[rank];
  // A rank's pause explains nothing if this rank paused too, as when the whole job was stopped.
  if (!reply || (reply->paused != 0 && replies_[rank_]->paused == 0)) return Blame::kMissing;
  // A transport can fail, or a rank stop, long before the timeout. A healthy rank may then well be behind.
  if (!waited || reply->failed_epoch != 0 || reply->regrouping != 0) return Blame::kNone;
  // Calls on different windows have no known order. But one of these is the earliest of all, and a rank has
  // come at least as far in that one as in any other.
  Blame blame = Blame::kMissing;
  for (const auto& [windows, epoch] : earliest) {
    if (reply->done[Progress::entry_of(epoch)] >= epoch) return Blame::kNone;
    if (is_of(reply->headers_sent[Progress::entry_of(epoch)], epoch)) blame = Blame::kUnfinished;
  }
  return blame;
}

std::optional<RankSet> FailureDetector::query_ranks(Clock::time_point now) {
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
  const RankSet stopped = awaited_stopped_rank() ? stopped_.final_stops() : RankSet();
  const bool waited = waiting_epoch_ != 0 || (timed_out() && stopped.none());
  for (const int rank : ranks_in(members_ & ~silent_)) {
    const Blame blame = stopped[rank] ? Blame::kMissing : blame_of(rank, earliest, waited);
    const bool is_final =
        gone_[rank] || stopped[rank] ||
        (replies_[rank] && (replies_[rank]->idle != 0 || replies_[rank]->paused > replies_[rank_]->paused));
    missing[rank] = blame == Blame::kMissing;
    unfinished[rank] = blame == Blame::kUnfinished;
    undecided[rank] = blame != Blame::kNone && !is_final;
  }

  if (undecided.any() && now < *query_start_ + grace_) {
    if (now < next_query_) return std::nullopt;
    next_query_ = now + 20ms;
    send_(undecided & ~awaited_,
          {waiting_epoch_ != 0
               ? ControlHeader{.kind = ControlMessage::kWaitQuery, .topic = generation_, .ranks = silent_}
               : ControlHeader{
                     .kind = ControlMessage::kQuery, .topic = generation_, .number = own_abort_word()}});
    awaited_ |= undecided;
    return std::nullopt;
  }
  // A rank that is between the halves of the call is blamed only if no other rank is.
  return missing.any() ? missing : unfinished;
}

std::optional<uint32_t> FailureDetector::recent(const uint64_t& stamp) const {
  // A CPU rank repeats it every 50 ms, by a clock that is set as often.
  constexpr uint32_t kRecentTicks = 300;
  const uint64_t word = HostMemory::load_flag(&stamp);
  const auto age = static_cast<uint32_t>(HostMemory::load_flag(&report_.running_ticks) - (word >> 32));
  if (word == 0 || age > kRecentTicks) return std::nullopt;
  return static_cast<uint32_t>(word);
}

void FailureDetector::find_silent_ranks(Clock::time_point now) {
  const bool overdue = recent(report_.overdue) == silent_.count();
  const bool masks_any = (masked_ & members_ & ~silent_).any();
  const bool asks = !silent_[rank_] && recent(report_.waiting) && (overdue || masks_any);
  const uint64_t epoch = asks ? HostMemory::load_flag(&report_.waiting_epoch) : 0;
  if (std::exchange(waiting_epoch_, epoch) != epoch) {
    forget_query();
    // Before the timeout, it first lets the other ranks come to wait too, and the stamp of a short wait age.
    if (epoch != 0) query_start_ = next_query_ = overdue ? now : now + 400ms;
  }
  if (epoch == 0 || now < query_start_.value_or(now)) return;
  std::optional<RankSet> blamed = query_ranks(now);
  if (!blamed) return;
  const bool found_none = overdue && blamed->none();
  if (!overdue) blamed = masked_by_all(*blamed);
  if (overdue && fail_if_outnumbered(*blamed)) return;
  // If all ranks are still waiting after a second query, one of them has lost its network.
  if (found_none && found_none_) blamed = most_awaited();
  add_silent(*blamed);
  if (blamed->any()) return;
  forget_query();
  found_none_ = found_none;
  query_start_ = next_query_ = now + (overdue ? grace_ : Clock::duration(400ms));
}

/// Ranks that do not answer may be skipping these in turn, beyond a cut link. So the smaller side fails, and
/// finds that it must stop when it tries to regroup.
bool FailureDetector::fail_if_outnumbered(const RankSet& blamed) {
  RankSet unreachable;
  for (const int rank : ranks_in(blamed & ~ended_)) unreachable[rank] = !replies_[rank];
  if (prevails(members_ & ~silent_ & ~blamed, unreachable)) return false;
  raise_abort(report_,
              make_abort_word(make_error_word(Failure::kTimeout, rank_), ranks_in(unreachable).front()));
  return true;
}

/// Returns the largest set among `ranks` that all the other members mask.
RankSet FailureDetector::masked_by_all(RankSet ranks) const {
  for (RankSet before; ranks != before;) {
    before = ranks;
    for (const int rank : ranks_in(members_ & ~silent_ & ~before)) {
      ranks &= rank == rank_ ? masked_ : masks_[rank];
    }
  }
  return ranks;
}

/// Those that wait in later calls may only be held up. In a tie it is the highest rank.
RankSet FailureDetector::most_awaited() const {
  std::map<uint64_t, std::vector<int>> votes;  // By epoch, and then by rank.
  for (const std::optional<Progress>& reply : replies_) {
    if (!reply || reply->awaited == 0 || std::cmp_greater(reply->awaited, ranks_)) continue;
    if (!silent_[reply->awaited - 1]) {
      ++votes.try_emplace(reply->failed_epoch, ranks_).first->second[reply->awaited - 1];
    }
  }
  if (votes.empty()) return {};
  const std::vector<int>& earliest = votes.begin()->second;
  return RankSet().set(earliest.rend() - std::max_element(earliest.rbegin(), earliest.rend()) - 1);
}

void FailureDetector::add_silent(const RankSet& ranks) {
  const RankSet added = ranks & members_ & ~silent_;
  if (added.none()) return;
  silent_ |= added;
  for (const int rank : ranks_in(added)) mark_silent(report_, rank);
  send_(members_, {{.kind = ControlMessage::kSilent, .topic = generation_, .ranks = silent_}});
  // The ranks now go on, so their replies say nothing of any further wait.
  if (std::exchange(waiting_epoch_, 0) != 0) forget_query();
}

void FailureDetector::on_wait_message(int sender, const ControlMessage& message) {
  if (!silent_[sender]) add_silent(message.ranks);
  if (message.kind == ControlMessage::kWaitQuery) {
    send_(RankSet().set(sender), {{.kind = ControlMessage::kWaitReply,
                                   .topic = generation_,
                                   .ranks = silent_,
                                   .masked = masked_,
                                   .progress = own_progress()}});
  } else if (message.kind == ControlMessage::kWaitReply && waiting_epoch_ != 0 && awaited_[sender]) {
    replies_[sender] = message.progress;
    masks_[sender] = message.masked;
    awaited_.reset(sender);
  }
}

}  // namespace ferry
