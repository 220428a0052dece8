// Checks what a dispatch moves, and in which format.
#pragma once

#include "common/calls.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

inline constexpr const char* kQuantizeWords[] = {"none", "fp8", "fp8_pow2", "mxfp8", "nvfp4", "nvfp4_pow2"};

/// Sets the fields but for their outputs and offsets, and the quantiser.
void check_fields(const DispatchArgs& args, DispatchCall& call);

}  // namespace ferry
