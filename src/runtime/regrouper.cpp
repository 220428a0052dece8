#include "runtime/regrouper.hpp"

#include <algorithm>

#include "bootstrap/agree.hpp"
#include "common/log.hpp"

namespace ferry {

Regrouper::Regrouper(RankContext& context, ErrorReporter& errors, CallOrder& order, const RankSet& absent)
    : context_(context), errors_(errors), order_(order), excluded_(absent) {
  if (context.config.auto_exclude) require_regrouping("auto_exclude");
  if (excluded_.any()) require_regrouping("max_ranks");
}

void Regrouper::check_not_excluded() const {
  if (context_.lifecycle == Lifecycle::kExcluded) context_.check_open();
}

RankSet Regrouper::check_ranks(const std::vector<int>& ranks) const {
  RankSet set;
  for (const int rank : ranks) {
    require_range("a rank in ranks", rank, 0, context_.ranks - 1);
    set.set(rank);
  }
  return set;
}

void Regrouper::require_regrouping(const char* what) const {
  const std::string refusal = concat(what, " cannot work");
  if (const NetworkContext* net_context = context_.windows.front().net_context()) {
    require_reopening(net_context->transport(), refusal);
  }
  const std::string& unavailable_reason = context_.fault_manager.unavailable_reason();
  if (!unavailable_reason.empty()) throw Error(concat(refusal, ", because ", unavailable_reason));
}

void Regrouper::exclude(const std::vector<int>& ranks) {
  const RankSet set = check_ranks(ranks);
  require_regrouping("exclude");
  // Otherwise a handler that excludes whoever an error names would catch this rank's errors without end.
  if (set[context_.rank] && std::exchange(has_left_, true)) context_.check_open();
  exclude_failed(ranks);
}

void Regrouper::leave(const RankSet& ranks) {
  excluded_ |= ranks;
  context_.fault_manager.leave();
  context_.device->drain(false);
  errors_.announce_final_stop(Stop::kLeft);
  close_windows(Lifecycle::kExcluded);
}

void Regrouper::exclude_failed(const std::vector<int>& ranks) {
  const RankSet set = check_ranks(ranks);
  if (set[context_.rank]) return leave(set);
  check_not_excluded();
  regroup(kept_out() | (to_exclude_ |= set), {});
}

void Regrouper::set_masked(const std::vector<int>& ranks) {
  context_.fault_manager.set_masked(masked_.emplace(check_ranks(ranks)));
}

void Regrouper::apply_masks() {
  check_not_excluded();
  regroup(kept_out(), {.prompt = true});
}

void Regrouper::include(const std::vector<int>& ranks, bool recapture) {
  const RankSet set = check_ranks(ranks);
  require_regrouping("include");
  if (set[context_.rank]) {
    regroup(std::nullopt, {});
    return;
  }
  check_not_excluded();
  const RankSet expected = excluded_ & set;
  const std::string refusal = regroup(excluded_ & ~set, {.recapture = recapture});
  const std::vector<int> missing = ranks_in(expected & excluded_);
  if (missing.empty()) return;
  const std::string text = concat(
      "the group carries on without ", name_ranks(missing),
      refusal.empty() ? ", which closed, died, did not come in time, or was not included by every member"
                      : ": " + refusal);
  if (!context_.config.auto_exclude) throw PeerError(concat("rank ", context_.rank, ": ", text), missing);
  log(context_.settings, LogLevel::kWarn, context_.rank, text);
}

std::string Regrouper::invite(int rank, const std::string& note) {
  require_range("rank", rank, 0, context_.ranks - 1);
  require_range("the note's length", std::ssize(note), 0, Ticket::kMaxNoteBytes);
  require_regrouping("invite");
  if (context_.config.grow) throw Error(concat("invite cannot work, because ", kWhyGrowthRefusesJoins));
  check_not_excluded();
  if (!excluded_[rank]) {
    reject("rank is ", rank, ", which is a member; exclude it first, or invite an excluded rank");
  }
  Ticket ticket{.invitation = {rank, context_.config, note},
                .inviter = {},
                .layout = context_.windows.front().layout()};
  ticket.invitation.config.device = context_.device->synchronous() ? "cpu" : "cuda";
  context_.fault_manager.sign(ticket);
  return ticket.encode();
}

void Regrouper::join(const JoinOptions& options) {
  if (options.wait_seconds) {
    first_wait_ = std::chrono::nanoseconds(static_cast<int64_t>(*options.wait_seconds * 1e9));
  }
  try {
    if (options.wait) regroup(std::nullopt, {});
  } catch (const PeerError& error) {
    if (std::ranges::count(error.ranks(), context_.rank) == 0) throw;
    // The usual remedy needs an exchange, and the caller gets none.
    throw PeerError(concat("rank ", context_.rank,
                           ": the group has given up waiting for this process, or has let another take its "
                           "place; ask a member for a new ticket"),
                    error.ranks());
  }
}

void Regrouper::release() {
  require_regrouping("release");
  if (order_.any_pending()) reject("a call has been sent and not received; receive it before release");
  if (const std::string why = context_.windows.front().why_pinned(); !why.empty()) {
    throw Error("release cannot work, because " + why);
  }
  if (context_.lifecycle == Lifecycle::kOpen) {
    order_.drain();
    if (!errors_.failure_known()) errors_.check_earlier_calls(Moment::kSynchronize);
  }
  close_windows(context_.lifecycle == Lifecycle::kOpen ? Lifecycle::kReleased : context_.lifecycle);
  for (WindowManager& windows : context_.windows) windows.release();
}

void Regrouper::resume() {
  if (context_.lifecycle != Lifecycle::kReleased) return context_.check_open();
  context_.device->drain(false);
  const bool replayed = !errors_.failure_thrown() && errors_.failed();
  regroup(excluded_, {.keeps_routes = !errors_.failure_known()});
  if (!replayed) return;
  throw Error(concat("rank ", context_.rank,
                     ": a graph was replayed while the windows were released, and gave NaN; replay it only "
                     "after resume. The exchange has resumed"));
}

/// Leaves the windows mapped, since a peer may still be reading them.
void Regrouper::close_windows(Lifecycle lifecycle) {
  context_.device->drain(false);
  errors_.rethrow_interruption();
  context_.lifecycle = lifecycle;
  order_.drop_pending();
  context_.fault_manager.watch(std::nullopt);
  for (WindowManager& windows : context_.windows) windows.close(context_.stats);
}

std::string Regrouper::regroup(std::optional<RankSet> excluded, Options options) {
  const std::function<void()> on_wait = context_.config.on_wait ? context_.config.on_wait : [] {};
  // Until the ranks have met, nothing is lost if they do not.
  context_.device->drain(false);
  errors_.rethrow_interruption();
  const bool returning = !excluded;
  bool keeps_routes = options.keeps_routes;
  bool in_step = true;
  RankSet arriving;
  std::string refusal;
  for (;;) {
    try {
      const Membership::Rendezvous rendezvous = context_.fault_manager.join_rendezvous(
          {.excluded = excluded,
           .masked = masked_.value_or(RankSet()),
           .prompt = options.prompt,
           .wait = context_.is_new && !excluded ? first_wait_ : std::nullopt},
          on_wait);
      arriving = (arriving | rendezvous.arriving) & ~rendezvous.excluded;
      close_windows(Lifecycle::kNoWindows);
      keeps_routes = keeps_routes && rendezvous.excluded == excluded_;
      // A rank that this one has unmasked stays so while it is out only because another still masks it.
      if (masked_) {
        *masked_ |=
            rendezvous.excluded & (returning ? rendezvous.excluded : ~(excluded_ & rendezvous.masked));
      }
      excluded = excluded_ = rendezvous.excluded;
      to_exclude_ = {};
      context_.fault_manager.open(rendezvous);
      errors_.reset();
      order_.reset();
      const Group group = context_.fault_manager.group(on_wait);
      keeps_routes = std::ranges::count(agree(group, [&] { return uint8_t{keeps_routes}; }), 0) == 0;
      in_step = context_.step.agree(group, returning);
      admission_.run(group, excluded_, returning, context_.device->captured() && !options.recapture);
      context_.open_windows(group, excluded_);
      admission_.commit();
      if (arriving.any()) {
        // No rank goes on with the new ones until all count them, or two sides could each find a majority.
        context_.fault_manager.settle();
        agree(group, [] {});
      }
      const int32_t ok = 0;
      context_.device->write(context_.windows.front().status().get(), &ok, sizeof ok);
      break;
    } catch (const PeerError& error) {
      const RankSet lost = check_ranks(error.ranks());
      in_minority_ = dynamic_cast<const MinorityError*>(&error) != nullptr;
      if (lost[context_.rank]) leave(lost);
      if (lost.none()) continue;  // A member has started again.
      const bool carries_on = context_.config.auto_exclude || (lost & ~arriving).none();
      if (!carries_on || !excluded || lost[context_.rank]) throw;
      *excluded |= lost;
    } catch (const SetupError& error) {
      // All ranks get this at the same step. The members ran without the arriving ranks, and can again.
      if (arriving.none() || !excluded) throw;
      if (arriving[context_.rank]) {
        leave(arriving);
        throw Error(
            concat("rank ", context_.rank, ": the group carries on without this rank: ", error.what()));
      }
      *excluded |= arriving;
      refusal = error.what();
    }
  }
  context_.step.restart();
  in_minority_ = has_left_ = false;
  if (!keeps_routes) {
    context_.routes.invalidate_all();
    log(context_.settings, LogLevel::kInfo, context_.rank, "carrying on with ",
        excluded_.any() ? "all but " + name_ranks(ranks_in(excluded_)) : "all ranks");
  }
  if (in_step) return refusal;
  throw Error(
      concat("rank ", context_.rank,
             ": the ranks have regrouped, but may have heard of the failure in different calls, so starting "
             "again could mix the tokens of different steps. Set ex.step (set_step in C++) at the start "
             "of each step, and after regrouping go on from the step that it then holds"));
}

}  // namespace ferry
