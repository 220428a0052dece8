// How the scatter and the reducer divide an SM's warps and shared memory. The host picks it for each launch.
#pragma once

#include "common/calls.hpp"

namespace ferry {

inline constexpr int kRowWarps = 16;
/// With more, the planner's registers would spill, and each reload would queue behind its stores.
inline constexpr int kPlannerWarps = 24;
inline constexpr int kBarrierBytes = 8;

/// Each of a warp's first `buffers` lanes has a buffer, and moves a row through it in pieces.
struct ScatterGeometry {
  Tuning tuning;
  int32_t warps = kRowWarps;
  int32_t buffers = 0;
  int32_t piece_bytes = 0;
  /// Of each field, the bytes that the bulk copy engine moves: all, or none if they are misaligned.
  int64_t bulk_bytes[kFields] = {};

  int32_t shared_bytes() const { return warps * buffers * (piece_bytes + kBarrierBytes); }
};

/// Each warp loads pieces of its operands through a pipeline of stages in shared memory.
struct ReduceGeometry {
  /// 64 bytes a lane: two FP32 sums of that much leave room in 128 registers.
  static constexpr int32_t kPieceBytes = 2048;
  /// A wait names its depth at compile time, so there are only two. The smaller fits any GPU from Ampere on.
  static constexpr int32_t kFewStages = 3;
  static constexpr int32_t kManyStages = 7;

  Tuning tuning;
  int32_t stages = kManyStages;

  FERRY_SHARED int32_t buffer_bytes() const { return stages * kPieceBytes; }
  int32_t shared_bytes() const { return kRowWarps * (buffer_bytes() + kBarrierBytes); }
};

/// The planner's fast path needs scratch memory for each warp: see common/tile_scratch.hpp.
struct PlanGeometry {
  int32_t warps = kPlannerWarps;
  int32_t shared_bytes = 0;
};

/// What the kernels can count on.
struct Resources {
  int32_t sms = 0;           ///< Of a high-throughput call.
  int32_t shared_bytes = 0;  ///< Per block.
  bool bulk_copy = false;
  int64_t cache_bytes = 40 << 20;  ///< This rank's share of L2.
};

PlanGeometry plan_geometry(const PlanCall& call, const Resources& resources);
ScatterGeometry scatter_geometry(const DispatchCall& call, const Resources& resources);
ReduceGeometry reduce_geometry(const CombineCall& call, const Resources& resources);

}  // namespace ferry
