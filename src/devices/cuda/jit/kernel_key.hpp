// What a specialised kernel is compiled for. Nothing here may follow the tokens, the capacity or the ring,
// or a server would compile for every batch size. The reach only tells small batches from large ones.
#pragma once

#include <compare>

#include "devices/cuda/kernels.hpp"

namespace ferry {

enum class Kernel { kDispatch, kCombine };

struct KernelKey {
  Kernel kernel = Kernel::kDispatch;
  Reach reach = Reach::kStream;
  Type type = Type::kByte;  ///< Dispatch moves bytes.
  int32_t width = 0;
  int64_t row_bytes = 0;
  int64_t scale_bytes = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 trips over the comparisons with 0 that this makes.
  auto operator<=>(const KernelKey&) const = default;
};

inline KernelKey key_of(const Node& node, const DispatchCall& call) {
  return {.kernel = Kernel::kDispatch,
          .reach = reach_of(node, call),
          .width = call.plan.route.shape.width,
          .row_bytes = call.fields[0].bytes,
          .scale_bytes = call.fields[1].bytes};
}

inline KernelKey key_of(const Node& node, const CombineCall& call) {
  return {.kernel = Kernel::kCombine,
          .reach = reach_of(node, call),
          .type = call.type,
          .width = call.route.shape.width,
          .row_bytes = call.row_bytes};
}

}  // namespace ferry
