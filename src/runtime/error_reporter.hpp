// Turns what the warps have reported into exceptions, at the start and at the end of each call. It tells the
// peers of those after which this rank may make no further call.
#pragma once

#include <atomic>
#include <exception>

#include "runtime/rank_context.hpp"

namespace ferry {

/// What the program is doing when it hears of an error. A send half counts as a dispatch once it has run.
enum class Moment { kDispatch, kCombine, kSynchronize, kClose };

class ErrorReporter {
 public:
  using Exclude = std::function<void(const std::vector<int>&)>;

  /// With `Config::auto_exclude`, `exclude` runs on the ranks of a `PeerError` before that is thrown.
  ErrorReporter(RankContext& context, Exclude exclude);

  /// Throws if this or an earlier call has failed, as every call then does until the ranks regroup.
  /// With `auto_exclude` they do so first, unless `stream` is being captured or the exchange is closing.
  void check_failure(Moment moment, Stream stream = nullptr);
  /// Also throws, once, for a mistake that a call without a host wait met: a bad id, or too many rows.
  void check_earlier_calls(Moment moment, Stream stream = nullptr, bool auxiliary = false);
  /// For a call's signature. Ranks may hear of lost rows in different calls, and each then leaves its step.
  /// So the first call after that error must meet the first of every other rank, and not one of the step
  /// before.
  Agreed follows_overflow(Stream stream) const {
    return {"being the first call since rows beyond capacity were raised", marks(stream), kFlagWords};
  }
  /// For a signed call that has passed `check_earlier_calls`.
  void begin_call(Stream stream) { follows_overflow_ = follows_overflow_ && !marks(stream); }
  /// Ends a `whole` call or a half. On a synchronous device it throws what went wrong in it.
  void end_call(Moment moment, bool whole);

  /// Tells the peers that this rank will make no further call. Its queued calls must have run.
  void announce_final_stop(Stop::Reason reason);
  /// For the end of each public call, which an exception may have ended halfway.
  void announce_if_cut_short() {
    if (mid_call_ && !stop_.is_final() && !failed()) [[unlikely]] {
      announce_final_stop(Stop::kCutShort);
    }
  }

  /// In any thread: makes the calls that are waiting for peers fail.
  void abandon();
  /// Whether `Config::on_wait` has thrown. The next check throws that exception.
  bool interrupted() const { return bool(interruption_); }
  void rethrow_interruption();

  /// Whether the warps have reported a failure.
  bool failed() const;
  /// In any thread: whether `check_earlier_calls` has a mistake to throw.
  bool has_mistake() const;
  /// Whether the program has been told of a failure that lasts until the ranks regroup.
  bool failure_known() const { return failure_thrown_ || mid_call_; }
  bool failure_thrown() const { return failure_thrown_; }

  /// `route` is null if the dispatch repeats one. `may_overflow` is set if it has a capacity and no `drop`.
  void count_dispatch(const Route::Plan* route, bool may_overflow);
  void count_combine(const Route::Plan& route);
  /// It is true between a call's first step and its last. If an exception leaves it so, later calls fail.
  void set_mid_call(bool mid_call) { mid_call_ = mid_call; }
  /// For a dispatch with a host wait that met an id out of range.
  [[noreturn]] void reject_bad_id();
  /// For one that the host has found itself.
  [[noreturn]] void reject_bad_id(const BadId& bad);
  /// Balancing turns ids of so many experts into ids of slots. An error must name the former.
  void set_balancing(int32_t experts, int32_t slots) { balanced_ = {experts, slots}; }
  /// For ranks that were found dead outside a kernel. With `auto_exclude` it excludes them first.
  [[noreturn]] void throw_dead(const std::vector<int>& ranks, const std::string& when);
  /// For new windows.
  void reset();

 private:
  [[gnu::cold, gnu::noinline]] void throw_diagnosis(Moment moment, Stream stream);
  /// A graph would repeat the mark in every replay.
  bool marks(Stream stream) const { return follows_overflow_ && context_.device->capture_of(stream) == 0; }
  std::string describe_bad_id() const;
  void run_on_wait();
  void note_failure(Moment moment);
  void check_combines(Moment moment, const char* suffix, bool dispatches_too);
  [[gnu::cold, gnu::noinline]] void announce(Stop stop);
  /// For a mistake that leaves the exchange usable.
  [[noreturn]] void throw_mistake(const Stop& stop, const char* suffix);

  RankContext& context_;
  Report& report_;
  const Exclude exclude_;
  std::exception_ptr interruption_;
  std::pair<int32_t, int32_t> balanced_{};
  std::atomic<uint64_t> bad_calls_seen_ = 0;
  int64_t uncombined_ = 0;  ///< The routes that may have overflowed, and have had no combine.
  int64_t overflow_age_ =
      0;       ///< The dispatches that have found an overflow reported, and left it to a combine.
  Stop stop_;  ///< What the peers were told last.
  bool follows_overflow_ = false;
  bool failure_thrown_ = false;
  bool mid_call_ = false;
};

}  // namespace ferry
