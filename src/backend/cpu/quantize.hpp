// Quantises a row on a CPU, to the bits that a GPU gives.
#pragma once

#include "common/calls.hpp"
#include "common/settings.hpp"

namespace ferry {

/// Writes a stretch of `row`'s channels to a record's `data`, and their scales to its `scale_bytes` of
/// `scales`.
using QuantizeRow = void (*)(const Quantizer& quantizer, const std::byte* row, Part::Range range,
                             std::byte* data, std::byte* scales, int32_t scale_bytes);

/// The widest that this processor has, up to `widest`.
QuantizeRow choose_quantize_row(CpuIsa widest);

}  // namespace ferry
