// Numbers an exchange's calls, and keeps those that have been sent and not yet received.
#pragma once

#include <algorithm>

#include "common/text.hpp"
#include "runtime/block_pool.hpp"
#include "runtime/error_reporter.hpp"

namespace ferry {

class CallOrder {
 public:
  /// It should capture at most two pointers, which `std::function` holds without an allocation.
  using ReceiveHalf = std::function<Dispatched(Stream)>;

  CallOrder(RankContext& context, ErrorReporter& errors) : context_(context), errors_(errors) {}

  // A call takes these three in order. Only a split call takes the last.

  /// Rejects a call that cannot start now.
  Halves next_halves(bool split, int sms, Stream stream) {
    if (sms < 0) reject("num_sms is ", sms, "; use a positive count, or 0 for the exchange's");
    context_.device->check_sms(sms, split);
    const uint64_t slot = (calls_ + 1) % kSlots;
    require_free(slot);
    if (!split) return {.skips = skips_};
    capture_ = context_.device->capture_of(stream);
    return {Halves::kSend, static_cast<uint8_t>(slot + (capture_ != 0 ? kSlots : 0)), skips_};
  }

  /// Rejects a call whose slot is that of a pending one. Calls count from 1.
  void require_free(uint64_t call) const {
    if (!pending_[call % kSlots].receive) return;
    reject("this call needs the slot of the one ", kSlots,
           " calls back, which has been sent and not received; ", "receive that one first, since at most ",
           kSlots, " calls can be open. If it was dropped, call exclude with no ranks on all ranks");
  }

  void count_call() { ++calls_; }
  /// Keeps `work` until `receive` has run, or is dropped. Returns the call's number.
  uint64_t add_pending(BlockPool::Pointer<void> work, ReceiveHalf receive) {
    pending_[calls_ % kSlots] = {calls_, capture_, std::move(work), std::move(receive)};
    return calls_;
  }

  Dispatched receive(uint64_t exchange, uint64_t call, Moment moment, Stream stream) {
    if (exchange != context_.id) reject("pending is not from this exchange; pass what its send returned");
    PendingCall& pending = pending_[call % kSlots];
    context_.check_open();
    if (pending.call != call || !pending.receive) {
      reject("pending has been received already, or is from before an exclusion; receive each call once");
    }
    if (pending.capture != context_.device->capture_of(stream)) {
      reject("pending was sent ", pending.capture != 0 ? "in a graph capture" : "outside this graph capture",
             "; put both halves in one capture, or neither");
    }
    errors_.check_failure(moment, stream);
    Dispatched got = std::exchange(pending, {}).receive(stream);
    may_have_readers_ = true;
    errors_.end_call(moment, false);
    return got;
  }

  /// For what a receive half needs.
  BlockPool& pool() { return pool_; }

  uint64_t calls() const { return calls_; }
  bool any_pending() const {
    return std::ranges::any_of(pending_, [](const PendingCall& pending) { return bool(pending.receive); });
  }

  void drop_pending() { pending_ = {}; }
  /// For new windows, which have no readers yet.
  void reset() { may_have_readers_ = false; }
  /// Whether later calls go on without a silent rank. See `Exchange::skip_silent_ranks`.
  void set_skipping(bool skips) { skips_ = skips; }
  bool skipping() const { return skips_; }

  /// Makes the stream wait until the node is done with this rank's calls so far.
  void wait_for_peers(const Node& node, Stream stream) const {
    PlanCall call;
    call.step = PlanStep::kWaitForPeers;
    context_.device->call(stream, [&] { context_.device->plan(node, call, stream); });
  }

  /// Waits for the queued calls. If a window dies with its rank, also waits for the peers that still read it.
  void drain() {
    Device& device = *context_.device;
    device.drain(false);
    if (!std::exchange(may_have_readers_, false) || context_.lifecycle != Lifecycle::kOpen) return;
    for (const WindowManager& windows : context_.windows) {
      if (!windows.node().await_readers || errors_.failed()) continue;
      wait_for_peers(windows.node(), device.own_stream());
      device.drain(false);
    }
  }

 private:
  struct PendingCall {
    uint64_t call = 0;
    uint64_t capture = 0;
    BlockPool::Pointer<void> work;
    ReceiveHalf receive;
  };

  RankContext& context_;
  ErrorReporter& errors_;
  uint64_t calls_ = 0;    ///< Those that the host has started. The device counts replays too.
  uint64_t capture_ = 0;  ///< Of the latest send half.
  BlockPool pool_;
  std::array<PendingCall, kSlots> pending_;
  bool may_have_readers_ = false;  ///< A receive half does not wait for the readers of this rank's window.
  bool skips_ = false;
};

}  // namespace ferry
