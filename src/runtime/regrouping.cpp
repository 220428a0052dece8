// Carrying on without some ranks, letting them back in, and giving the windows up for a while.
#include <algorithm>

#include "backend/cpu/host_memory.hpp"
#include "bootstrap/agree.hpp"
#include "common/log.hpp"
#include "runtime/impl.hpp"

namespace ferry {

RankSet Exchange::Impl::check_ranks(const std::vector<int>& ranks) const {
  RankSet set;
  for (const int rank : ranks) {
    require_range("a rank in ranks", rank, 0, node_.group_ranks - 1);
    set.set(rank);
  }
  return set;
}

void Exchange::Impl::require_regrouping(const char* what) const {
  std::string unavailable_reason = fault_manager_.unavailable_reason();
  if (net_context() != nullptr && !net_context()->reopens()) {
    unavailable_reason = concat(net_context()->transport().provider->name(),
                                " needs all ranks to set its memory up; use libfabric or nixl");
  }
  if (!unavailable_reason.empty()) throw Error(concat(what, " cannot work, because ", unavailable_reason));
}

void Exchange::Impl::exclude(const std::vector<int>& ranks) {
  const Lock lock(*this);
  const RankSet set = check_ranks(ranks);
  require_regrouping("exclude");
  // Or a handler that excludes whoever an error names would catch this rank's errors without end.
  if (set[node_.group_rank] && std::exchange(has_left_, true)) check_open();
  leave_out(set);
}

void Exchange::Impl::leave(const RankSet& ranks) {
  excluded_ |= ranks;
  fault_manager_.leave();
  stop(Lifecycle::kExcluded);
}

void Exchange::Impl::leave_out(const RankSet& ranks) {
  if (ranks[node_.group_rank]) return leave(ranks);
  if (lifecycle_ == Lifecycle::kExcluded) check_open();
  regroup(kept_out() | (unwanted_ |= ranks), false);
}

void Exchange::Impl::set_masked(const std::vector<int>& ranks) {
  const Lock lock(*this);
  masked_ = check_ranks(ranks);
}

std::vector<int> Exchange::Impl::masked() {
  const Lock lock(*this);
  return ranks_in(masked_.value_or(excluded_));
}

void Exchange::Impl::skip_silent_ranks(bool* flags) {
  const Lock lock(*this);
  skips_ = flags != nullptr && !node_.across();
  if (skips_) window_manager_.report_skips_in(flags);
}

std::vector<int> Exchange::Impl::skipped() {
  const Lock lock(*this);
  return lifecycle_ == Lifecycle::kOpen ? window_manager_.skipped() : std::vector<int>{};
}

void Exchange::Impl::apply_masks() {
  const Lock lock(*this);
  if (lifecycle_ == Lifecycle::kExcluded) check_open();
  regroup(kept_out(), false, true);
}

void Exchange::Impl::include(const std::vector<int>& ranks) {
  const Lock lock(*this);
  const RankSet set = check_ranks(ranks);
  require_regrouping("include");
  if (set[node_.group_rank]) return regroup(std::nullopt, false);
  if (lifecycle_ == Lifecycle::kExcluded) check_open();
  regroup(excluded_ & ~set, false);
}

std::vector<int> Exchange::Impl::excluded() {
  const Lock lock(*this);
  return ranks_in(excluded_);
}

void Exchange::Impl::release() {
  const Lock lock(*this);
  require_regrouping("release");
  if (std::ranges::any_of(sent_, [](const Sent& sent) { return bool(sent.receive); })) {
    reject("a call has been sent and not received; receive it before release");
  }
  if (const std::string why = window_manager_.why_pinned(); !why.empty()) {
    throw Error("release cannot work, because " + why);
  }
  if (lifecycle_ == Lifecycle::kOpen) {
    outlast_readers();
    device_->drain(false);
    if (!failure_thrown_ && !mid_call_) check_earlier_calls(Moment::kSynchronize);
  }
  stop(lifecycle_ == Lifecycle::kOpen ? Lifecycle::kReleased : lifecycle_);
  window_manager_.release();
}

void Exchange::Impl::resume() {
  const Lock lock(*this);
  if (lifecycle_ != Lifecycle::kReleased) return check_open();
  device_->drain(false);
  const bool replayed = !failure_thrown_ && HostMemory::load_flag(&node_.report->error_word) != 0;
  regroup(excluded_, !failure_thrown_ && !mid_call_);
  if (!replayed) return;
  throw Error(concat("rank ", node_.group_rank,
                     ": a graph was replayed while the windows were released, and gave NaN; replay it only "
                     "after resume. The exchange has resumed"));
}

/// Leaves the windows mapped, since a peer may still be reading them.
void Exchange::Impl::stop(Lifecycle lifecycle) {
  device_->drain(false);
  rethrow_interruption();
  lifecycle_ = lifecycle;
  sent_ = {};
  fault_manager_.watch(std::nullopt);
  window_manager_.close();
}

void Exchange::Impl::regroup(std::optional<RankSet> excluded, bool keeps_routes, bool prompt) {
  const std::function<void()> on_wait = config_.on_wait ? config_.on_wait : [] {};
  // Until the ranks have met, nothing is lost if they do not.
  device_->drain(false);
  rethrow_interruption();
  const bool returning = !excluded;
  bool in_step = true;
  for (;;) {
    try {
      const Membership::Rendezvous rendezvous =
          fault_manager_.join_rendezvous({excluded, masked_.value_or(RankSet()), prompt}, on_wait);
      stop(Lifecycle::kNoWindows);
      keeps_routes = keeps_routes && rendezvous.excluded == excluded_;
      // A rank that this one has unmasked stays so while it is out only because another still masks it.
      if (masked_)
        *masked_ |=
            rendezvous.excluded & (returning ? rendezvous.excluded : ~(excluded_ & rendezvous.masked));
      excluded = excluded_ = rendezvous.excluded;
      unwanted_ = {};
      fault_manager_.open(rendezvous);
      bad_calls_seen_ = 0;
      failure_thrown_ = mid_call_ = split_call_unawaited_ = false;
      const Group group = fault_manager_.group(on_wait);
      keeps_routes = std::ranges::count(agree(group, [&] { return uint8_t{keeps_routes}; }), 0) == 0;
      in_step = step_.agree(group, returning);
      open(group);
      break;
    } catch (const PeerError& error) {
      const RankSet lost = check_ranks(error.ranks());
      in_minority_ = dynamic_cast<const MinorityError*>(&error) != nullptr;
      if (lost[node_.group_rank]) leave(lost);
      if (lost.none()) continue;  // A member has started again.
      if (!config_.auto_exclude || !excluded || lost[node_.group_rank]) throw;
      *excluded |= lost;
    }
  }
  step_.restart();
  in_minority_ = has_left_ = false;
  if (!keeps_routes) {
    routes_ = 0;
    ++route_generation_;
    log(settings_, LogLevel::kInfo, node_.group_rank, "carrying on with ",
        excluded_.any() ? "all but " + name_ranks(ranks_in(excluded_)) : "all ranks");
  }
  if (in_step) return;
  throw Error(
      concat("rank ", node_.group_rank,
             ": the ranks have regrouped, but may have heard of the failure in different calls, so starting "
             "again could mix the tokens of different steps. Set ex.step (set_step in C++) at the start "
             "of each step, and after regrouping go on from the step that it then holds"));
}

void Exchange::Impl::open(const Group& group) {
  window_manager_.open(group, excluded_);
  const auto progress = [this] {
    const bool idle = device_->synchronous() && holder_ == std::thread::id();
    try {
      Progress now = window_manager_.progress();
      now.idle = idle ? 1 : 0;
      return now;
    } catch (const Error&) {
      return Progress{.idle = 1};  // The GPU is broken.
    }
  };
  const auto describe_call = [this](uint64_t epoch) -> std::string {
    try {
      const auto [signature, scale_change] = window_manager_.signature_of(epoch);
      return signatures_.describe(signature, scale_change);
    } catch (const Error&) {
      return "";
    }
  };
  fault_manager_.watch(FaultManager::Probes{progress, describe_call});
  lifecycle_ = Lifecycle::kOpen;
}

void Exchange::Impl::check_open() const {
  if (lifecycle_ == Lifecycle::kOpen) return;
  const std::string here = concat("rank ", node_.group_rank, ": ");
  if (lifecycle_ == Lifecycle::kReleased)
    throw Error(here + "the windows are released; call resume on all ranks");
  if (lifecycle_ == Lifecycle::kNoWindows) {
    throw Error(here + "making new windows failed; call exclude again, on all ranks that remain");
  }
  throw PeerError(concat(here, "this rank is excluded. To return, call include([", node_.group_rank,
                         "]) together with the ranks that remain"),
                  {node_.group_rank});
}

void Exchange::exclude(const std::vector<int>& ranks) { impl_->exclude(ranks); }
void Exchange::include(const std::vector<int>& ranks) { impl_->include(ranks); }
std::vector<int> Exchange::excluded() const { return impl_->excluded(); }
int64_t Exchange::step() const { return impl_->step().get(); }
void Exchange::set_step(int64_t step) { impl_->step().set(step); }
void Exchange::release() { impl_->release(); }
void Exchange::resume() { impl_->resume(); }

}  // namespace ferry
