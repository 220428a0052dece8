// Numbers an exchange's calls, and keeps those that have been sent and not yet received.
#pragma once

#include "runtime/error_reporter.hpp"

namespace ferry {

class CallOrder {
 public:
  using ReceiveHalf = std::function<Dispatched(Stream)>;

  CallOrder(RankContext& context, ErrorReporter& errors) : context_(context), errors_(errors) {}

  // A call takes these three in order. Only a split call takes the last.

  /// Rejects a call that cannot start now.
  Halves next_halves(bool split, int sms, Stream stream);
  void count_call() { ++calls_; }
  /// Returns the call's number.
  uint64_t add_pending(ReceiveHalf receive);

  Dispatched receive(uint64_t exchange, uint64_t call, Moment moment, Stream stream);
  uint64_t calls() const { return calls_; }
  bool any_pending() const;
  void drop_pending() { pending_ = {}; }
  /// For new windows, which have no readers yet.
  void reset() { may_have_readers_ = false; }
  /// Whether later calls go on without a silent rank. See `Exchange::skip_silent_ranks`.
  void set_skipping(bool skips) { skips_ = skips; }

  /// Makes the stream wait until the node is done with this rank's calls so far.
  void wait_for_peers(const Node& node, Stream stream);
  /// Waits for the queued calls. If a window dies with its rank, also waits for the peers that still read it.
  void drain();

 private:
  struct PendingCall {
    uint64_t call = 0;
    uint64_t capture = 0;
    ReceiveHalf receive;
  };

  RankContext& context_;
  ErrorReporter& errors_;
  uint64_t calls_ = 0;    ///< Those that the host has started. The device counts replays too.
  uint64_t capture_ = 0;  ///< Of the latest send half.
  std::array<PendingCall, kSlots> pending_;
  bool may_have_readers_ = false;  ///< A receive half does not wait for the readers of this rank's window.
  bool skips_ = false;
};

}  // namespace ferry
