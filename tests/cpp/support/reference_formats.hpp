// The low-precision formats, from their definitions. It shares no code with the library.
#pragma once

#include "support/reference.hpp"

namespace ferry::test {

struct Format {
  Quantize quantize = Quantize::kNone;
  ScaleLayout layout = ScaleLayout::kRow;
  float global_scale = 1;
};

/// Dense rows.
struct Quantized {
  std::vector<std::byte> data;
  std::vector<std::byte> scales;
  int data_bytes = 0;
  int scale_bytes = 0;
  std::vector<std::byte> padding_scales;  ///< One row.
};

Quantized expect_quantized(const std::vector<std::byte>& rows, Type type, int hidden, const Format& format);

/// The value of an E4M3 byte.
float e4m3_value(std::byte code);

/// Where a byte of a row's scales lies, in matrices of `rows` rows of `bytes`.
std::int64_t scale_offset(ScaleLayout layout, std::int64_t rows, std::int64_t bytes, std::int64_t row,
                          std::int64_t byte);

}  // namespace ferry::test
