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
  static constexpr bool kAssumesNothing = true;
  static constexpr bool kHasLowLatency = true;

  template <class Call, class Assume>
  static FERRY_SHARED void assumptions(Call& /*call*/, Assume& /*assume*/) {}
};

/// The usual large batch.
struct HighThroughputPath : GeneralPath {
  using Order = Orders<SumByRank, SumByLastColumn<Summation::kByColumn>>;
  static constexpr bool kAssumesNothing = false;
  static constexpr bool kHasLowLatency = false;

  template <class Assume>
  static FERRY_SHARED void assumptions(DispatchCall& call, Assume& assume) {
    assume.equal(call.aligned, true);
    assume.equal(call.quantizer.type, Type::kBFloat16);
    // The formats of eight bits. nvcc drops the code for the others after a mask, but not after a minimum.
    static_assert(static_cast<int>(Quantize::kMxFp8) == 3);
    assume.equal(call.quantizer.format, static_cast<Quantize>(static_cast<int>(call.quantizer.format) & 3));
    assume.equal(call.plan.global_scale, nullptr);
    assume.equal(call.buffer.overlaps, false);
  }
  template <class Assume>
  static FERRY_SHARED void assumptions(CombineCall& call, Assume& assume) {
    assume.equal(call.aligned, true);
    assume.equal(call.ready.signals, nullptr);
    assume.equal(call.terms, 0);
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

/// Any quantised combine. The runtime lets no other calls be quantised.
struct QuantizedCombinePath : GeneralPath {
  using Order = Orders<SumByRank>;
  static constexpr bool kAssumesNothing = false;

  template <class Assume>
  static FERRY_SHARED void assumptions(CombineCall& call, Assume& assume) {
    assume.equal(call.quantized, true);
    assume.equal(call.terms, 0);
    assume.equal(call.direct_offset, RowOffsets::kNotDirect);
    assume.equal(call.scalars.present, false);
    assume.equal(call.biases.count, 0);
  }
};

/// The usual large quantised combine.
struct PlainQuantizedPath : PlainCombinePath {
  template <class Assume>
  static FERRY_SHARED void assumptions(CombineCall& call, Assume& assume) {
    PlainCombinePath::assumptions(call, assume);
    QuantizedCombinePath::assumptions(call, assume);
  }
};

/// The usual small batch within one node. A `FastPath` says which kind, and low_latency/fast has the code.
struct LowLatencyFastPath : GeneralPath {
  using Order = Orders<SumByRank, SumOnce>;
  static constexpr bool kAssumesNothing = false;

  template <class Assume>
  static FERRY_SHARED void assumptions(DispatchCall& call, Assume& assume) {
    HighThroughputPath::assumptions(call, assume);
    assume.equal(call.has_packet, true);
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
    assume.equal(call.quantized, false);
    assume.equal(call.copy.always, false);
    assume.equal(call.biases.count, 0);
    assume.equal(call.wait_ns, nullptr);
    assume.equal(call.halves.skips, false);
  }
};

/// The path of a kernel. A fast path may come before it.
template <Scope kScope>
using PathFor = std::conditional_t<
    is_quantized(kScope),
    std::conditional_t<is_plain_quantized(kScope), PlainQuantizedPath, QuantizedCombinePath>,
    std::conditional_t<kScope == Scope::kPlain, PlainCombinePath,
                       std::conditional_t<kScope == Scope::kHighThroughput || kScope == Scope::kBuffered,
                                          HighThroughputPath, GeneralPath>>>;

/// Whether a high-throughput call takes the send buffer, and not the rings. Only the general kernels have
/// both.
template <Scope kScope>
FERRY_SHARED bool takes_buffer(const SendBuffer& buffer) {
  return kScope == Scope::kBuffered || kScope == Scope::kQuantizedBuffered ||
         ((kScope == Scope::kLowLatency || kScope == Scope::kQuantized) && buffer.used());
}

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
FERRY_SHARED decltype(auto) specialized(const Call& given) {
  if constexpr (Path::kAssumesNothing) {
    return given;
  } else {
    Call call = given;
    ApplyAssumptions apply;
    Path::assumptions(call, apply);
    return call;
  }
}

// The host picks a call's fast path, and the kernel writes what that implies into the call as constants.

inline FastPath fast_path_for(const DispatchCall& call) {
  const bool tagged = call.plan.route.tokens <= call.tagged.tokens;
  if (!serves<LowLatencyFastPath>(call) || call.pieces.count == 0 || call.plan.capacity < 0 ||
      (call.pushes() && !tagged)) {
    return {};
  }
  return {FastPath::kExists | (tagged ? FastPath::kTagged : 0) |
          (call.plan.route.shape.by_expert ? FastPath::kByExpert : 0) |
          (call.quantizer.active() ? FastPath::kQuantizes : 0)};
}

FERRY_SHARED DispatchCall specialized(const DispatchCall& given, FastPath path) {
  DispatchCall call = specialized<LowLatencyFastPath>(given);
  call.plan.route.shape.by_expert = path.has(FastPath::kByExpert);
  if (!path.has(FastPath::kTagged)) call.packet_pitch = 0;
  // Written so that the compiler sees which formats remain.
  const Quantize format = given.quantizer.format;
  call.quantizer.format = format == Quantize::kMxFp8
                              ? Quantize::kMxFp8
                              : (format == Quantize::kFp8 ? Quantize::kFp8 : Quantize::kFp8Pow2);
  if (!path.has(FastPath::kQuantizes)) call.quantizer.format = Quantize::kNone;
  return call;
}

inline FastPath fast_path_for(const CombineCall& call) {
  constexpr int64_t kLongest = 1 << 16;
  const Shape& shape = call.route.shape;
  const bool once = call.summation == Summation::kOnce;
  const CombineCall::TokenWeights& weights = call.token_weights;
  if (!serves<LowLatencyFastPath>(call) || !call.may_be_low_latency() || call.type == Type::kFloat32 ||
      call.row_bytes == 0 || call.row_bytes > kLongest || (call.signature & Signature::kMarks) != 0 ||
      call.weights_are_unusual() || (once && !shape.by_expert) ||
      (weights.given_ids != nullptr && weights.given_columns != shape.num_topk)) {
    return {};
  }
  const bool sums_rows = !once && (shape.by_expert || call.weights != nullptr);
  const bool tagged = call.route.tokens <= call.tagged.tokens;
  return {FastPath::kExists | (tagged ? FastPath::kTagged : 0) |
          (!tagged && call.direct_offset == RowOffsets::kNotDirect ? FastPath::kPushes : 0) |
          (once ? FastPath::kRoundsOnce : 0) | (sums_rows ? FastPath::kSumsRows : 0)};
}

}  // namespace ferry
