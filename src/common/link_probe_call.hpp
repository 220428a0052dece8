// What the kernel that times a link is given, and what it reports.
#pragma once

#include "common/tagged.hpp"

namespace ferry {

/// Each time is that of a whole pass, in nanoseconds.
struct LinkProbeResult {
  int64_t write_ns = 0;
  int64_t read_ns = 0;
  int64_t loads_ns = 0;
  int64_t idle_fences_ns = 0;
  int64_t fences_ns = 0;
  bool verified = false;  ///< Whether all that was written came back.
};

struct LinkProbeCall {
  static constexpr int kWarps = 32;
  static constexpr int32_t kVectors = 1 << 18;  ///< 4 MiB, which stays in the peer's L2, as the rings do.
  static constexpr int32_t kLoads = 512;
  static constexpr int32_t kFences = 128;
  static constexpr int32_t kVectorsPerFence = 896;  ///< A row of 7168 BF16 values.

  Vector* memory = nullptr;  ///< `kVectors` of them, which nothing else uses meanwhile.
  uint32_t serial = 0;       ///< It differs from that of any earlier call on this memory.
  LinkProbeResult* result = nullptr;
};

}  // namespace ferry
