#include "runtime/call_order.hpp"

#include <algorithm>

#include "common/text.hpp"

namespace ferry {

Halves CallOrder::next_halves(bool split, int sms, Stream stream) {
  if (sms < 0) reject("num_sms is ", sms, "; use a positive count, or 0 for the exchange's");
  context_.device->check_sms(sms, split);
  const uint64_t slot = (calls_ + 1) % kSlots;
  if (pending_[slot].receive) {
    reject("this call needs the slot of the one ", kSlots,
           " calls back, which has been sent and not received; ", "receive that one first, since at most ",
           kSlots, " calls can be open");
  }
  if (!split) return {.skips = skips_};
  capture_ = context_.device->capture_of(stream);
  return {Halves::kSend, static_cast<uint8_t>(slot + (capture_ != 0 ? kSlots : 0)), skips_};
}

uint64_t CallOrder::add_pending(ReceiveHalf receive) {
  pending_[calls_ % kSlots] = {calls_, capture_, std::move(receive)};
  return calls_;
}

Dispatched CallOrder::receive(uint64_t exchange, uint64_t call, Moment moment, Stream stream) {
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
  errors_.end_call(moment);
  return got;
}

bool CallOrder::any_pending() const {
  return std::ranges::any_of(pending_, [](const PendingCall& pending) { return bool(pending.receive); });
}

void CallOrder::wait_for_peers(const Node& node, Stream stream) {
  PlanCall call;
  call.step = PlanStep::kWaitForPeers;
  context_.device->call(stream, [&] { context_.device->plan(node, call, stream); });
}

void CallOrder::drain() {
  Device& device = *context_.device;
  device.drain(false);
  if (!std::exchange(may_have_readers_, false) || context_.lifecycle != Lifecycle::kOpen) return;
  for (const WindowManager& windows : context_.windows) {
    if (!windows.node().await_readers || errors_.failed()) continue;
    wait_for_peers(windows.node(), device.own_stream());
    device.drain(false);
  }
}

}  // namespace ferry
