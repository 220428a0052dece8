// Carries on without some ranks, lets them or new processes in, and gives the windows up for a while.
// `Exchange` documents the public methods.
#pragma once

#include "runtime/admission.hpp"
#include "runtime/call_order.hpp"

namespace ferry {

class Regrouper {
 public:
  /// The `absent` ranks start out excluded.
  Regrouper(RankContext& context, ErrorReporter& errors, CallOrder& order, const RankSet& absent);

  void exclude(const std::vector<int>& ranks);
  /// Like `exclude`, for the ranks of a `PeerError` that is about to be thrown.
  void exclude_failed(const std::vector<int>& ranks);
  void include(const std::vector<int>& ranks, bool recapture);
  std::string invite(int rank, const std::string& note);
  /// For a new process, once.
  void join(const JoinOptions& options);
  std::vector<int> excluded() const { return ranks_in(excluded_); }
  void release();
  void resume();

  void set_masked(const std::vector<int>& ranks);
  std::vector<int> masked() const { return ranks_in(masked_.value_or(excluded_)); }
  void apply_masks();
  bool in_minority() const { return in_minority_; }

 private:
  RankSet check_ranks(const std::vector<int>& ranks) const;
  void require_regrouping(const char* what) const;
  void check_not_excluded() const;
  /// This rank is among `ranks`.
  void leave(const RankSet& ranks);
  void close_windows(Lifecycle lifecycle);
  struct Options {
    bool keeps_routes = false;
    bool prompt = false;  ///< See `Membership::Request`, as for `excluded` below.
    bool recapture = false;
  };
  /// Returns the error for which ranks that had come back were excluded again, if any were.
  std::string regroup(std::optional<RankSet> excluded, Options options);
  /// Of the ranks that are excluded, those that this rank wants to stay so.
  RankSet kept_out() const { return masked_ ? excluded_ & *masked_ : excluded_; }

  RankContext& context_;
  ErrorReporter& errors_;
  CallOrder& order_;
  Admission admission_{context_};
  RankSet excluded_;
  RankSet to_exclude_;                                ///< Named in an `exclude` that has not succeeded yet.
  std::optional<RankSet> masked_;                     ///< Once `set_masked` has been called.
  std::optional<RunningClock::duration> first_wait_;  ///< See `JoinOptions::wait_seconds`.
  std::atomic<bool> in_minority_ = false;
  bool has_left_ = false;  ///< Whether this rank has named itself in `exclude` since the last regrouping.
};

}  // namespace ferry
