// Which of the precompiled kernels runs a step.
#pragma once

#include <set>

#include "backend/cuda/balance_kernel.hpp"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/link_probe_kernel.hpp"
#include "kernels/paths.hpp"

namespace ferry {

/// The leanest kernel that both calls have, and that can run the step.
template <class Call>
Scope common_scope(const Node& node, const Call& call, bool may_be_low_latency, Halves halves) {
  if (node.across()) return Scope::kAcross;
  const bool usual = !may_be_low_latency && halves.receives() && serves<HighThroughputPath>(call);
  if (!usual) return Scope::kLowLatency;
  return call.buffer.used() ? Scope::kBuffered : Scope::kHighThroughput;
}

inline Scope scope_for(const Node& node, const DispatchCall& call) {
  return common_scope(node, call, call.has_packet, call.plan.halves);
}

/// What takes the place of a `common_scope` in a quantised combine.
inline Scope quantized_scope(Scope common, const CombineCall& call) {
  if (common == Scope::kAcross) return Scope::kQuantizedAcross;
  if (common == Scope::kLowLatency || call.type == Type::kFloat32 || !serves<PlainQuantizedPath>(call)) {
    return Scope::kQuantized;
  }
  return common == Scope::kBuffered ? Scope::kQuantizedBuffered : Scope::kQuantizedPlain;
}

inline Scope scope_for(const Node& node, const CombineCall& call) {
  const Scope scope = common_scope(node, call, call.may_be_low_latency(), call.halves);
  if (call.quantized) return quantized_scope(scope, call);
  return scope == Scope::kHighThroughput && serves<PlainCombinePath>(call) ? Scope::kPlain : scope;
}

template <Scope kScope>
const void* combine_kernel(Type type) {
  if constexpr (!is_plain_quantized(kScope)) {
    if (type == Type::kFloat32) return combine_kernel<kScope, Type::kFloat32>();
  }
  return type == Type::kFloat16 ? combine_kernel<kScope, Type::kFloat16>()
                                : combine_kernel<kScope, Type::kBFloat16>();
}

/// The kernel of a dispatch or a combine. `type` is that of the combine, or `kByte` for a dispatch.
inline const void* row_kernel(Scope scope, Type type, FastPath path) {
  if (scope == Scope::kQuantizedPlain) return combine_kernel<Scope::kQuantizedPlain>(type);
  if (scope == Scope::kQuantizedBuffered) return combine_kernel<Scope::kQuantizedBuffered>(type);
  // Each general quantising kernel serves all types.
  if (scope == Scope::kQuantized) return combine_kernel<Scope::kQuantized, Type::kBFloat16>();
  if (scope == Scope::kQuantizedAcross) return combine_kernel<Scope::kQuantizedAcross, Type::kBFloat16>();
  const bool dispatches = type == Type::kByte;
  if (scope == Scope::kLowLatency) {
    return dispatches ? low_latency_dispatch_kernel(path) : low_latency_combine_kernel(path, type);
  }
  if (scope == Scope::kAcross) {
    return dispatches ? dispatch_kernel<Scope::kAcross>() : combine_kernel<Scope::kAcross>(type);
  }
  if (scope == Scope::kBuffered) {
    return dispatches ? dispatch_kernel<Scope::kBuffered>() : combine_kernel<Scope::kBuffered>(type);
  }
  if (dispatches) return dispatch_kernel<Scope::kHighThroughput>();
  return scope == Scope::kPlain ? combine_kernel<Scope::kPlain>(type)
                                : combine_kernel<Scope::kHighThroughput>(type);
}

/// All that an exchange may launch.
inline std::set<const void*> kernels_for(bool across) {
  std::set<const void*> kernels{dispatch_layout_kernel(), copy_ids_kernel(), link_probe_kernel(),
                                plan_kernel(across)};
  using enum BalanceCall::Step;
  for (const BalanceCall::Step step : {kCount, kAssign, kRoutePieces}) kernels.insert(balance_kernel(step));
  for (const Scope scope : {Scope::kHighThroughput, Scope::kPlain, Scope::kLowLatency, Scope::kAcross,
                            Scope::kBuffered, Scope::kQuantizedPlain, Scope::kQuantizedBuffered}) {
    if ((scope == Scope::kAcross) != across) continue;
    for (const Type type : {Type::kByte, Type::kBFloat16, Type::kFloat16, Type::kFloat32}) {
      for (FastPath path; path.bits <= FastPath::kAllBits; ++path.bits) {
        kernels.insert(row_kernel(scope, type, path));
      }
    }
  }
  kernels.insert(row_kernel(across ? Scope::kQuantizedAcross : Scope::kQuantized, Type::kBFloat16, {}));
  return kernels;
}

}  // namespace ferry
