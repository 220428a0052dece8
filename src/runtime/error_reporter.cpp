#include "runtime/error_reporter.hpp"

#include "backend/cpu/host_memory.hpp"
#include "common/abort_word.hpp"
#include "common/balance_call.hpp"
#include "common/text.hpp"
#include "fault/error_messages.hpp"

namespace ferry {
namespace {

uint64_t interrupted_abort_word(int rank) {
  return make_abort_word(make_error_word(Failure::kInterrupted, rank), -1);
}

}  // namespace

ErrorReporter::ErrorReporter(RankContext& context, Exclude exclude)
    : context_(context), report_(context.report()), exclude_(std::move(exclude)) {
  if (context.config.on_wait) context.device->on_wait = [this] { run_on_wait(); };
}

bool ErrorReporter::failed() const { return HostMemory::load_flag(&report_.error_word) != 0; }

bool ErrorReporter::has_mistake() const {
  return HostMemory::load_flag(&report_.lost_rows) != 0 || HostMemory::load_flag(&report_.unsent_id) != 0 ||
         HostMemory::load_flag(&report_.bad_calls) != bad_calls_seen_;
}

void ErrorReporter::announce(Stop stop) {
  stop_ = std::move(stop);
  context_.fault_manager.announce(stop_);
}

void ErrorReporter::announce_final_stop(Stop::Reason reason) { announce({reason, stop_.error}); }

void ErrorReporter::throw_mistake(const Stop& stop, const char* suffix) {
  announce(stop);
  throw Error(concat("rank ", context_.rank, ": ", stop.error, suffix));
}

void ErrorReporter::reset() {
  stop_ = {};
  bad_calls_seen_ = 0;
  follows_overflow_ = failure_thrown_ = mid_call_ = false;
}

void ErrorReporter::count_dispatch(const Route::Plan* route, bool may_overflow) {
  if (route == nullptr || !may_overflow) return;
  route->awaits_combine = true;
  ++uncombined_;
}

void ErrorReporter::count_combine(const Route::Plan& route) {
  if (std::exchange(route.awaits_combine, false)) --uncombined_;
}

std::string ErrorReporter::describe_bad_id() const {
  const BadId& bad = report_.bad_id;
  const auto [experts, slots] = balanced_;
  if (bad.experts != slots) return describe(bad);
  return describe({bad.token, bad.column, bad_id_for(bad.value, experts, slots), experts});
}

void ErrorReporter::reject_bad_id() {
  mid_call_ = false;
  // The high half tells the windows apart, since each counts for itself.
  const uint64_t bad_calls = HostMemory::load_flag(&report_.bad_calls);
  bad_calls_seen_ = bad_calls >> 32 == bad_calls_seen_ >> 32 ? bad_calls_seen_ + 1 : bad_calls;
  announce({Stop::kOwnError, describe_bad_id()});
  reject(stop_.error);
}

void ErrorReporter::reject_bad_id(const BadId& bad) {
  if (!stop_.is_final()) announce({Stop::kOwnError, describe(bad)});
  reject(describe(bad));
}

void ErrorReporter::throw_dead(const std::vector<int>& ranks, const std::string& when) {
  const bool excludes = context_.config.auto_exclude;
  if (excludes) {
    note_failure(Moment::kDispatch);
    exclude_(ranks);
  }
  const std::string named = name_ranks(ranks);
  std::string remedy = context_.remedy.empty() ? "To carry on, exclude " + named : context_.remedy;
  if (excludes) remedy = "The exchange has excluded " + named;
  throw PeerError(concat("rank ", context_.rank, ": ", named, " closed or died ", when, ". ", remedy), ranks);
}

void ErrorReporter::abandon() {
  if (!context_.lock.forked()) raise_abort(report_, interrupted_abort_word(context_.rank));
}

void ErrorReporter::run_on_wait() {
  try {
    if (!interruption_) context_.config.on_wait();
  } catch (...) {
    interruption_ = std::current_exception();
    abandon();
  }
}

void ErrorReporter::rethrow_interruption() {
  if (!interruption_) return;
  if (failed()) {
    note_failure(Moment::kDispatch);
  } else {
    // The calls ended in time, so later ones are not to fail for it.
    clear_abort(report_, interrupted_abort_word(context_.rank));
  }
  std::rethrow_exception(std::exchange(interruption_, nullptr));
}

void ErrorReporter::note_failure(Moment moment) {
  failure_thrown_ = true;
  context_.step.note_failure(moment >= Moment::kSynchronize, context_.device->captured());
}

void ErrorReporter::throw_diagnosis(Moment moment, Stream stream) {
  note_failure(moment);
  FailureDetector::Diagnosis diagnosis = context_.fault_manager.diagnosis();
  const bool excludes =
      context_.config.auto_exclude && moment != Moment::kClose && context_.device->capture_of(stream) == 0;
  const bool has_cause = !diagnosis.cause.empty();
  std::string& cause = diagnosis.cause;
  for (const WindowManager& windows : context_.windows) {
    if (cause.empty() && windows.net_context() != nullptr) cause = windows.net_context()->cause();
  }
  try {
    throw_failure(context_.windows.front().node(), diagnosis, excludes, context_.remedy);
  } catch (const PeerError& error) {
    // A host that is ahead of its GPU learns of an overflow later than a peer, which may have died of it.
    const uint64_t mark = HostMemory::load_flag(&report_.lost_rows);
    const uint64_t own = HostMemory::load_flag(&report_.overflow);
    if (excludes) exclude_(error.ranks());
    if (mark == 0 || has_cause) throw;
    throw PeerError(
        concat(error.what(), ". The cause may be this earlier error: ", describe_overflow(own, mark)),
        error.ranks());
  }
}

void ErrorReporter::check_failure(Moment moment, Stream stream) {
  rethrow_interruption();
  if (failed()) throw_diagnosis(moment, stream);
  if (mid_call_) {
    throw Error(concat("rank ", context_.rank, ": a call was cut short after it had begun to communicate. ",
                       recovery_or(context_.remedy)));
  }
}

void ErrorReporter::check_earlier_calls(Moment moment, Stream stream, bool auxiliary) {
  check_failure(moment, stream);
  if (stop_.reason != Stop::kNone && moment < Moment::kSynchronize) [[unlikely]] {
    announce({});
  }
  const char* suffix =
      moment < Moment::kSynchronize ? ". The present call did nothing, and can be made again" : "";
  const uint64_t bad_calls = HostMemory::load_flag(&report_.bad_calls);
  if (bad_calls != bad_calls_seen_) {
    bad_calls_seen_ = bad_calls;
    throw_mistake({Stop::kOwnError,
                   concat("in an earlier dispatch, ", describe_bad_id(), ". That id selected nothing")},
                  suffix);
  }
  // Only a combine tells the other ranks of an overflow. So it must go ahead, and all then raise together.
  // After this many dispatches none is expected, unless all routes have theirs and the GPU is just behind.
  constexpr int kMaxOverflowAge = 4;
  if (moment == Moment::kCombine) return;
  if (auxiliary) return check_combines(moment, suffix, false);
  overflow_age_ = HostMemory::load_flag(&report_.overflow) != 0 ? overflow_age_ + 1 : 0;
  check_combines(moment, suffix,
                 moment != Moment::kDispatch || (overflow_age_ >= kMaxOverflowAge && uncombined_ > 0));
}

void ErrorReporter::check_combines(Moment moment, const char* suffix, bool dispatches_too) {
  const auto take = [](uint64_t& word) {
    return HostMemory::load_flag(&word) != 0 ? HostMemory::swap(&word, 0) : 0;
  };
  const uint64_t mark = take(report_.lost_rows);
  const uint64_t own = mark != 0 || dispatches_too ? take(report_.overflow) : 0;
  if (mark != 0 || own != 0) {
    overflow_age_ = 0;
    follows_overflow_ = follows_overflow_ || mark != 0;
    // Once the host has waited for its calls, any that runs next in a graph was replayed after this error.
    const bool calls_precede_error =
        mark != 0 && (moment < Moment::kSynchronize || !context_.device->captured());
    throw_mistake(
        {mark != 0 ? Stop::kSharedError : Stop::kOwnError, describe_overflow(own, mark), calls_precede_error},
        suffix);
  }
  if (const uint64_t cell = take(report_.unsent_id); cell != 0) {
    throw_mistake({Stop::kOwnError, describe_unsent_id(cell)}, suffix);
  }
}

void ErrorReporter::end_call(Moment moment, bool whole) {
  const bool has_run = context_.device->synchronous();
  if (has_run) check_failure(moment);
  // The ranks compare these counts when they regroup. So a call counts alike whether this rank made it whole
  // or in halves, and also if this rank alone raises a mistake for it.
  context_.step.count_call();
  if (whole) context_.step.count_call();
  if (has_run && moment == Moment::kCombine) check_combines(moment, "", false);
}

}  // namespace ferry
