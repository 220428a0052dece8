// Quantises a row on a CPU, to the bits that a GPU gives.
#pragma once

#include "common/calls.hpp"
#include "common/settings.hpp"

namespace ferry {

/// Quantises a range of `row`'s channels into a record's `data`, and writes their `scales`, of which a row
/// has `scale_bytes`.
using QuantizeRow = void (*)(const Quantizer& quantizer, const std::byte* row, Part::Range range,
                             std::byte* data, std::byte* scales, int32_t scale_bytes);

/// The version for the widest instruction set that this processor has, up to `widest`.
QuantizeRow choose_quantize_row(CpuIsa widest);

}  // namespace ferry
