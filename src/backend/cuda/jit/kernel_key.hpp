// What the JIT compiles a kernel for. Nothing here may depend on the tokens, the capacity or the ring, or a
// server would compile for every batch size. The scope and the fast path only tell a few kinds of call apart.
#pragma once

#include <compare>

#include "backend/cuda/kernels.hpp"
#include "kernels/paths.hpp"

namespace ferry {

enum class Kernel { kDispatch, kCombine, kPlan };

struct KernelKey {
  Kernel kernel = Kernel::kDispatch;
  Scope scope = Scope::kHighThroughput;
  Type type = Type::kByte;  ///< Dispatch moves bytes.
  int32_t num_topk = 0;
  int64_t row_bytes = 0;
  int64_t scale_bytes = 0;
  int32_t fast_path = 0;  ///< The bits of a `FastPath`.
  int64_t link_delay_ns = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 trips over the comparisons with 0 that this makes.
  auto operator<=>(const KernelKey&) const = default;
};

/// The plan has no constants, so it is compiled only for a link delay.
inline KernelKey key_of_plan(const Node& node) {
  return {.kernel = Kernel::kPlan, .scope = node.across() ? Scope::kAcross : Scope::kHighThroughput};
}

inline KernelKey key_of(Scope scope, const DispatchCall& call) {
  return {.kernel = Kernel::kDispatch,
          .scope = scope,
          .num_topk = call.plan.route.shape.num_topk,
          .row_bytes = call.fields[0].bytes,
          .scale_bytes = call.fields[1].bytes,
          .fast_path = scope == Scope::kLowLatency ? fast_path_for(call).bits : 0};
}

inline KernelKey key_of(Scope scope, const CombineCall& call) {
  return {.kernel = Kernel::kCombine,
          .scope = scope,
          .type = call.type,
          .num_topk = call.route.shape.num_topk,
          .row_bytes = call.row_bytes,
          .fast_path = scope == Scope::kLowLatency ? fast_path_for(call).bits : 0};
}

}  // namespace ferry
