// Runs a step on a simulated warp as a GPU's kernel does: the call's fast path first, then the general code.
#pragma once

#include "kernels/combine.hpp"
#include "kernels/dispatch.hpp"
#include "kernels/low_latency/fast/combine.hpp"
#include "kernels/low_latency/fast/dispatch_receive.hpp"

namespace ferry::test {

template <class Warp, class Rows>
void run_simulated(Warp& warp, const Rows& rows, const Node& node, const DispatchCall& call, Tuning tuning) {
  StepProgress progress;
  if constexpr (Warp::kLanes == 32) {
    const FastPath path = node.across() ? FastPath{} : fast_path_for(call);
    if (run_fast_dispatch(warp, rows, node, call, path, progress)) return;
  }
  with_scope(node, [&](auto scope) { run_dispatch<scope>(warp, rows, node, call, tuning, progress); });
}

template <class Warp, class Rows>
void run_simulated(Warp& warp, const Rows& rows, const Node& node, const CombineCall& call, Tuning tuning) {
  StepProgress progress;
  if constexpr (Warp::kLanes == 32) {
    // See `VectorSum`.
    const FastPath path = node.across() || call.type != Type::kBFloat16 ? FastPath{} : fast_path_for(call);
    if (run_fast_combine(warp, rows, node, call, tuning, path, progress)) return;
  }
  with_scope(node, [&](auto scope) { run_combine<scope>(warp, rows, node, call, tuning, progress); });
}

}  // namespace ferry::test
