// The calls that a kernel's leanest code serves. `as_common(call)` is such a call, with what makes it so as
// constants: the compiler dissolves the copy, and with it the code for all other cases.
#pragma once

#include "common/calls.hpp"

namespace ferry {

FERRY_SHARED bool is_common(const DispatchCall& call, bool low_latency) {
  const Quantizer& quantizer = call.quantizer;
  const Shape& shape = call.plan.route.shape;
  if (!call.aligned || (quantizer.active() && (quantizer.type != Type::kBFloat16 || quantizer.four_bits()))) {
    return false;
  }
  return !low_latency ||
         (call.has_packet && call.wait_ns == nullptr && !call.pushes() && !call.zero_unused &&
          !call.plan.repeats() && call.plan.align == 1 && !shape.is_map && shape.num_topk <= 32);
}

FERRY_SHARED DispatchCall as_common(DispatchCall call, bool low_latency) {
  call.aligned = true;
  call.quantizer.type = Type::kBFloat16;
  if (call.quantizer.four_bits()) call.quantizer.format = Quantize::kNone;
  call.plan.global_scale = nullptr;
  if (!low_latency) return call;
  call.plan.expected_ranks = nullptr;
  call.has_packet = true;
  call.zero_unused = call.plan.route.shape.is_map = false;
  call.packet_pitch = 0;
  call.wait_ns = nullptr;
  call.plan.step = PlanStep::kAll;
  call.plan.align = 1;
  call.plan.route.shape.num_topk = min(call.plan.route.shape.num_topk, 32);
  return call;
}

FERRY_SHARED bool is_common(const CombineCall& call, bool low_latency) {
  return call.aligned && call.signals == nullptr &&
         (low_latency ? call.narrow && call.wait_ns == nullptr && !call.copies_always &&
                            (call.summation == Summation::kByRank || call.rows_apart())
                      : !call.passes_on());
}

FERRY_SHARED CombineCall as_common(CombineCall call, bool low_latency) {
  call.aligned = true;
  call.narrow = call.narrow || low_latency;
  call.signals = nullptr;
  call.copies_always = false;
  call.wait_ns = nullptr;
  const Summation other = low_latency ? Summation::kOnce : Summation::kByColumn;
  call.summation = call.summation == other ? other : Summation::kByRank;
  return call;
}

/// Of a common call that streams. Its loop is then short enough for an SM's instruction cache.
FERRY_SHARED bool is_plain(const CombineCall& call) {
  return call.narrow && call.summation == Summation::kByRank && !call.has_scalars && call.biases == 0;
}

FERRY_SHARED CombineCall as_plain(CombineCall call) {
  call.narrow = true;
  call.summation = Summation::kByRank;
  call.has_scalars = false;
  call.biases = 0;
  return call;
}

}  // namespace ferry
