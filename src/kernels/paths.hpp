// The paths through a kernel, as traits types. A path serves only the calls that meet its assumptions, and in
// return the compiler drops the code for all other calls.
//
// Each path states its assumptions once. `serves` checks them, and `specialized` writes them into a copy of
// the call as constants. The compiler dissolves that copy.
#pragma once

#include <type_traits>

#include "kernels/reduce/deep_ep_orders.hpp"

namespace ferry {

/// Any call.
struct GeneralPath {
  using Order =
      Orders<SumByRank, SumOnce, SumByLastColumn<Summation::kByColumn>, SumByLastColumn<Summation::kFlat>>;
  static constexpr bool kHasLowLatency = true;
  /// Whether it gives up, for the general path to start again, where it would wait long or fail.
  static constexpr bool kGivesUp = false;
  /// On a path that gives up: whether it is for calls whose rows are all tagged, or for the others.
  static constexpr bool kTagged = false;

  template <class Call, class Assume>
  static FERRY_SHARED void assumptions(Call& /*call*/, Assume& /*assume*/) {}
};

/// The usual large batch.
struct HighThroughputPath : GeneralPath {
  using Order = Orders<SumByRank, SumByLastColumn<Summation::kByColumn>>;
  static constexpr bool kHasLowLatency = false;

  template <class Assume>
  static FERRY_SHARED void assumptions(DispatchCall& call, Assume& assume) {
    assume.equal(call.aligned, true);
    assume.equal(call.quantizer.type, Type::kBFloat16);
    assume.at_most(call.quantizer.format, Quantize::kMxFp8);
    assume.equal(call.plan.global_scale, nullptr);
  }
  template <class Assume>
  static FERRY_SHARED void assumptions(CombineCall& call, Assume& assume) {
    assume.equal(call.aligned, true);
    assume.equal(call.ready.signals, nullptr);
  }
};

/// The plainest large combine, whose loop is then short enough for an SM's instruction cache.
struct PlainCombinePath : HighThroughputPath {
  using Order = Orders<SumByRank>;

  template <class Assume>
  static FERRY_SHARED void assumptions(CombineCall& call, Assume& assume) {
    HighThroughputPath::assumptions(call, assume);
    assume.equal(call.narrow, true);
    assume.equal(call.scalars.present, false);
    assume.equal(call.biases.count, 0);
  }
};

/// The usual small batch within one node. A launch fetches only the first 32 KB of a kernel ahead of time,
/// and each jump beyond that costs 0.4 us, so the path for the fewest tokens has code of its own and comes
/// first.
template <bool kOnlyTagged>
struct LowLatencyFastPath : GeneralPath {
  static constexpr bool kTagged = kOnlyTagged;
  using Order = Orders<SumByRank, SumOnce>;
  static constexpr bool kGivesUp = true;

  template <class Assume>
  static FERRY_SHARED void assumptions(DispatchCall& call, Assume& assume) {
    HighThroughputPath::assumptions(call, assume);
    assume.equal(call.has_packet, true);
    if (!kTagged) assume.equal(call.packet_pitch, 0);
    assume.equal(call.wait_ns, nullptr);
    assume.equal(call.plan.halves.skips, false);
    assume.equal(call.plan.step, PlanStep::kAll);
    assume.equal(call.plan.expected_ranks, nullptr);
    assume.equal(call.plan.route.shape.is_map, false);
    assume.at_most(call.plan.route.shape.num_topk, 32);
  }
  template <class Assume>
  static FERRY_SHARED void assumptions(CombineCall& call, Assume& assume) {
    HighThroughputPath::assumptions(call, assume);
    assume.equal(call.narrow, true);
    assume.equal(call.copy.always, false);
    assume.equal(call.wait_ns, nullptr);
    assume.equal(call.halves.skips, false);
  }
};

/// The path of a kernel. That for low-latency mode tries `LowLatencyFastPath` before it.
template <Scope kScope>
using PathFor =
    std::conditional_t<kScope == Scope::kPlain, PlainCombinePath,
                       std::conditional_t<kScope == Scope::kHighThroughput, HighThroughputPath, GeneralPath>>;

struct CheckAssumptions {
  bool hold = true;

  template <class T, class Value>
  FERRY_SHARED void equal(const T& field, Value value) {
    hold = hold && field == value;
  }
  template <class T>
  FERRY_SHARED void at_most(const T& field, T limit) {
    hold = hold && field <= limit;
  }
};

struct ApplyAssumptions {
  template <class T, class Value>
  static FERRY_SHARED void equal(T& field, Value value) {
    field = value;
  }
  template <class T>
  static FERRY_SHARED void at_most(T& field, T limit) {
    field = min(field, limit);
  }
};

template <class Path, class Call>
FERRY_SHARED bool serves(Call call) {
  CheckAssumptions check;
  Path::assumptions(call, check);
  if constexpr (requires { call.summation; }) check.equal(Path::Order::has(call.summation), true);
  return check.hold;
}

template <class Path, class Call>
FERRY_SHARED Call specialized(Call call) {
  ApplyAssumptions apply;
  Path::assumptions(call, apply);
  return call;
}

}  // namespace ferry
