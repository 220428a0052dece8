#include "fault/stopped_ranks.hpp"

#include "common/text.hpp"

namespace ferry {
namespace {

/// A probe reads the GPU's memory, so there is none while no rank has stopped, and few otherwise.
constexpr std::chrono::milliseconds kProbeInterval{200};
/// Slower ranks get this long to finish their earlier calls, and ranks that stop together are named together.
constexpr std::chrono::seconds kFinalStopDelay{1};
/// Ranks that replay graphs may still make the calls that a peer has queued beyond a shared error.
constexpr std::chrono::seconds kSharedErrorDelay{2};
/// The calls that were queued before an error soon end. Progress beyond that comes from replays of a graph.
constexpr int kMaxNoticeUpdates = 25;

}  // namespace

void StoppedRanks::open(uint64_t generation, const RankSet& members) {
  generation_ = generation;
  members_ = members;
  own_ = {};
  notices_.clear();
}

void StoppedRanks::announce(Stop stop) {
  own_.stop = std::move(stop);
  own_updates_ = 0;
  send_own_notice(own_.stop.reason != Stop::kNone ? probe_() : Progress{});
}

void StoppedRanks::announce_exit() {
  if (own_.stop.reason == Stop::kNone) announce({Stop::kExiting});
}

void StoppedRanks::send_own_notice(const Progress& progress) {
  own_.progress = progress;
  send_(members_, {{.kind = ControlMessage::kStopped,
                    .topic = generation_,
                    .number = own_.stop.reason,
                    .progress = progress},
                   own_.stop.error});
}

void StoppedRanks::update_own_notice(const Progress& progress) {
  if (progress.headers_sent == own_.progress.headers_sent && progress.done == own_.progress.done) return;
  if (++own_updates_ > kMaxNoticeUpdates) own_.stop = {};
  send_own_notice(progress);
}

void StoppedRanks::on_message(int sender, const ControlMessage& message) {
  Notice& notice = notices_[sender];
  if (message.serial <= notice.serial || message.number > Stop::kExited) return;
  notice = {message.serial, {static_cast<Stop::Reason>(message.number), message.bytes}, message.progress};
}

void StoppedRanks::on_refusal(int rank) {
  const auto found = notices_.find(rank);
  if (found == notices_.end()) return;
  Stop& stop = found->second.stop;
  if (stop.reason != Stop::kNone && !stop.is_final()) stop.reason = Stop::kExited;
}

RankSet StoppedRanks::tick(bool error_unraised) {
  const Clock::time_point now = Clock::now();
  const bool may_go_on = own_.stop.reason != Stop::kNone && !own_.stop.is_final();
  const auto has_stopped = [](const auto& entry) { return entry.second.stop.reason != Stop::kNone; };
  if (now < next_probe_ || (!may_go_on && std::ranges::none_of(notices_, has_stopped))) return {};
  next_probe_ = now + kProbeInterval;
  const Progress progress = probe_();
  if (may_go_on) update_own_notice(progress);

  // A call that the program has begun after it heard of the error is one that it expects its peers to make.
  const bool is_unaware = error_unraised || own_.stop.calls_precede_error;
  RankSet in_vain;
  for (auto& [rank, notice] : notices_) {
    const Stop& stop = notice.stop;
    const bool is_awaited = stop.reason != Stop::kNone && progress.has_call_unfinished_by(notice.progress);
    // The end of a process shows only when a message to it is refused.
    if (is_awaited && !stop.is_final()) send_(RankSet().set(rank), {});
    const bool is_ahead =
        stop.reason == Stop::kSharedError && is_unaware && progress.first_call_beyond(notice.progress) != 0;
    if (stop.is_final() ? !is_awaited : !is_ahead) {
      notice.awaited_since.reset();
      continue;
    }
    const Clock::time_point since = notice.awaited_since.value_or(now);
    notice.awaited_since = since;
    in_vain[rank] = now - since >= (stop.is_final() ? kFinalStopDelay : kSharedErrorDelay);
  }
  return in_vain;
}

RankSet StoppedRanks::final_stops() const {
  RankSet ranks;
  for (const auto& [rank, notice] : notices_) ranks[rank] = notice.stop.is_final();
  return ranks;
}

std::string StoppedRanks::describe(const RankSet& ranks) const {
  for (const auto& [rank, notice] : notices_) {
    const Stop& stop = notice.stop;
    if (!ranks[rank] || stop.reason == Stop::kNone) continue;
    const char* deed = "has stopped";
    if (stop.reason == Stop::kCutShort) deed = "had its call cut short by an exception";
    if (stop.reason == Stop::kLeft) deed = "has excluded itself";
    if (stop.reason == Stop::kClosed) deed = "has closed its exchange";
    if (stop.reason == Stop::kExited) deed = "has exited";
    return concat("rank ", rank, ' ', deed, stop.error.empty() ? "" : " after this error: ", stop.error);
  }
  return "";
}

}  // namespace ferry
