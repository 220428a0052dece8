// Turns a checked call from Python into the library's arguments. The call's form is described once, and each
// call then adds only the addresses of its tensors.
#pragma once

#include <string>
#include <tuple>

#include "tensors.hpp"

namespace ferry {

/// Count, columns, type, and stride in bytes.
using RowsForm = std::tuple<std::int64_t, std::int64_t, Type, std::int64_t>;
/// Kind, top-k, and experts.
using RoutingForm = std::tuple<Routing::Kind, std::int64_t, std::int64_t>;

// The positions of the tensors in `DispatchCall` and `CombineCall` of _requests.py. Both begin with the
// route.
enum DispatchField {
  kX = 1,
  kWeights,
  kRouting,
  kScales,
  kGlobalScale,
  kOutRows,
  kOutScales,
  kExpectedRanks,
  kDispatchWaitNs,
  kDropped,
  kChecksum
};
enum CombineField { kY = 1, kTopkIdx = 3, kOut, kReady, kScalars, kBias, kSecondBias, kCombineWaitNs };

inline Rows to_rows(const RowsForm& form) {
  const auto& [count, columns, type, stride] = form;
  return {nullptr, count, columns, type, stride};
}

inline Routing to_routing(const RoutingForm& form, const void* data = nullptr) {
  const auto& [kind, topk, experts] = form;
  return {data, kind, topk, experts};
}

inline void describe_dispatch(DispatchArgs* self, const RowsForm& x, const std::optional<RowsForm>& scales,
                              const std::optional<RoutingForm>& routing, Layout layout, std::int64_t align,
                              std::optional<std::int64_t> capacity, Quantize quantize,
                              ScaleLayout scale_layout, bool zero_unused, bool sources, int num_sms,
                              bool drop, bool counted, const std::string& agreed, bool flag,
                              std::int64_t dropped_tokens, bool auxiliary) {
  new (self) DispatchArgs{.x = to_rows(x),
                          .scales = scales ? std::optional(to_rows(*scales)) : std::nullopt,
                          .quantize = quantize,
                          .scale_layout = scale_layout,
                          .routing = routing ? to_routing(*routing) : Routing{},
                          .layout = layout,
                          .align = align,
                          .capacity = capacity,
                          .zero_unused = zero_unused,
                          .sources = sources,
                          .num_sms = num_sms,
                          .drop = drop,
                          .counted = counted,
                          .agreed = agreed,
                          .flag = flag,
                          .dropped = {nullptr, dropped_tokens},
                          .auxiliary = auxiliary};
}

inline void describe_combine(CombineArgs* self, const RowsForm& y,
                             const std::optional<RoutingForm>& given_ids, std::optional<bool> sum_scalars,
                             std::optional<std::pair<std::int64_t, std::int64_t>> ready, bool rank_partials,
                             int num_sms, Summation summation, bool flag, bool always_copy, Quantize quantize,
                             int terms) {
  CombineArgs& args = *new (self) CombineArgs{.y = to_rows(y),
                                              .rank_partials = rank_partials,
                                              .num_sms = num_sms,
                                              .summation = summation,
                                              .flag = flag,
                                              .quantize = quantize,
                                              .terms = terms};
  if (given_ids) args.given_ids = {to_routing(*given_ids)};
  if (sum_scalars) args.scalars = {.summed = *sum_scalars};
  // The value of an unsigned signal wraps.
  if (ready) args.ready = {nullptr, static_cast<std::int32_t>(ready->first), ready->second};
  if (always_copy) args.copy = {nullptr, true};
}

inline void add_inputs(DispatchArgs& args, nb::handle call) {
  args.x.data = data_of(item(call, kX));
  if (const nb::handle weights = item(call, kWeights); !weights.is_none()) {
    args.weights = data_of<float>(weights);
  }
  args.routing.data = data_of(item(call, kRouting));
  if (args.scales) args.scales->data = data_of(item(call, kScales));
  args.global_scale = data_of<float>(item(call, kGlobalScale));
  args.expected_ranks = data_of(item(call, kExpectedRanks));
  args.wait_ns = data_of<std::int64_t>(item(call, kDispatchWaitNs));
  if (args.dropped.tokens > 0) args.dropped.table = data_of(item(call, kDropped));
  args.checksum = data_of<std::uint32_t>(item(call, kChecksum));
}

inline void add_inputs(CombineArgs& args, nb::handle call) {
  args.y.data = data_of(item(call, kY));
  (args.summation == Summation::kOnce ? args.topk_weights : args.weights) =
      data_of<float>(item(call, kWeights));
  if (args.given_ids) args.given_ids->ids.data = data_of(item(call, kTopkIdx));
  args.out = data_of(item(call, kOut));
  if (args.ready) args.ready->signals = data_of<std::int32_t>(item(call, kReady));
  if (args.scalars) args.scalars->in = data_of<float>(item(call, kScalars));
  args.biases = {data_of(item(call, kBias)), data_of(item(call, kSecondBias))};
  args.wait_ns = data_of<std::int64_t>(item(call, kCombineWaitNs));
}

}  // namespace ferry
