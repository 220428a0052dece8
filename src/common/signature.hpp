// The signature of a call, which each rank sends in its header. Ranks compare signatures, to detect a rank
// that has made another call.
//
//   | form: 32 bits | route: 20 | flag: 1 | overflow: 11 |
//
// The form is a hash of the arguments that the ranks must agree on. The last two fields are marks: they may
// differ between ranks, and are how one rank tells all others something at no cost to the usual call.
#pragma once

#include "common/portable.hpp"

namespace ferry {

struct Signature {
  /// In a combine: 1 plus a rank whose dispatch lost rows to its capacity without `drop` set, or 0.
  static constexpr uint64_t kOverflow = 0x7ff;
  /// See `DispatchArgs::flag` and `CombineArgs::flag`.
  static constexpr uint64_t kFlag = 0x800;
  static constexpr uint64_t kMarks = kOverflow | kFlag;
  static constexpr uint64_t kRoutes = 1 << 20;

  static constexpr uint64_t make(uint32_t form) { return uint64_t{form} << 32; }
  /// The bits that the kernels add for a route, from the epoch of its dispatch. A new dispatch has none.
  FERRY_SHARED static constexpr uint32_t of_route(uint64_t epoch) {
    return static_cast<uint32_t>(epoch % kRoutes << 12);
  }
  static constexpr uint32_t form_of(uint64_t signature) { return static_cast<uint32_t>(signature >> 32); }
  static constexpr uint64_t route_of(uint64_t signature) { return (signature >> 12) % kRoutes; }
};

}  // namespace ferry
