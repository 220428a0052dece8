// Checks a dispatch's rows, scales and quantisation, and turns them into the fields that its kernel copies.
#pragma once

#include "common/calls.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

inline constexpr const char* kQuantizeWords[] = {"none", "fp8", "fp8_pow2", "mxfp8", "nvfp4", "nvfp4_pow2"};

/// Sets the quantiser, and the fields except for their outputs and offsets.
void check_fields(const DispatchArgs& args, DispatchCall& call);

}  // namespace ferry
