// Checks a call's sizes, and fits its lists and ring into a slot.
#pragma once

#include <initializer_list>
#include <optional>

#include "core/calls.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

/// Offsets within a row are 32-bit in the kernels.
inline constexpr int64_t kMaxRowBytes = int64_t{1} << 30;

/// The matrix as a field without an output. `name` is the argument's, for errors.
Field check_rows(const char* name, const Rows& rows);
Shape check_routing(const DispatchArgs& args, int ranks);
void check_pointer(const char* name, const void* pointer, int64_t elements, int64_t alignment);

/// Sets the fields' offsets as well.
Ring dispatch_ring(const WindowLayout& layout, const Shape& shape, Field (&fields)[kFields]);
/// Sets the scalars' offset as well.
Ring combine_ring(const WindowLayout& layout, CombineCall& call);

uint64_t signature_of(std::initializer_list<int64_t> values);

}  // namespace ferry
