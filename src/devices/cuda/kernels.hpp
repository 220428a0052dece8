// The kernels, for `cudaLaunchKernel`. Each takes a `Node`, its call and, if it moves rows, a geometry.
#pragma once

#include "core/calls.hpp"

namespace ferry {

/// What a kernel that moves rows can do. Each has the registers to itself, so the leanest one that will do
/// runs.
enum class Reach {
  kStream,  ///< A call within one node that is known to stream.
  kNode,
  kAcross,
};

inline Reach reach_of(const Node& node, bool may_be_quick) {
  if (node.across()) return Reach::kAcross;
  return may_be_quick ? Reach::kNode : Reach::kStream;
}
inline Reach reach_of(const Node& node, const DispatchCall& call) { return reach_of(node, call.quick()); }
inline Reach reach_of(const Node& node, const CombineCall& call) {
  return reach_of(node, call.may_be_quick() || !call.turn.receives());
}

const void* plan_kernel(bool across);
// The build compiles these once for each reach, as FERRY_REACH, so that they compile side by side.
template <Reach kReach>
const void* dispatch_kernel();
template <Reach kReach>
const void* combine_kernel(Type type);

}  // namespace ferry
