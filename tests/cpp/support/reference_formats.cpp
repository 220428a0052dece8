// The reference quantisers, which search tables of each format's values.
#include "support/reference_formats.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace ferry::test {
namespace {

using std::int64_t;

/// The magnitudes of a small float, in the order of their codes.
std::vector<double> magnitudes(int fraction_bits, int bias, int codes) {
  const int one = 1 << fraction_bits;
  std::vector<double> values;
  values.reserve(codes);
  for (int code = 0; code < codes; ++code) {
    const int exponent = code / one;
    values.push_back(
        std::ldexp(code % one + (exponent > 0 ? one : 0), std::max(exponent, 1) - bias - fraction_bits));
  }
  return values;
}

const std::vector<double>& e4m3() {
  static const std::vector<double> kValues = magnitudes(3, 7, 127);
  return kValues;
}

const std::vector<double>& e2m1() {
  static const std::vector<double> kValues = magnitudes(1, 1, 8);
  return kValues;
}

int nearest(const std::vector<double>& values, float value) {
  const double size = std::fabs(value);
  const auto above =
      static_cast<int>(std::lower_bound(values.begin(), values.end() - 1, size) - values.begin());
  if (above == 0) return 0;
  const double middle = (values[above - 1] + values[above]) / 2;
  return size < middle || (size == middle && above % 2 == 1) ? above - 1 : above;
}

bool has_byte_scales(const Format& format) {
  return format.quantize >= Quantize::kMxFp8 || format.layout == ScaleLayout::kPacked;
}

/// Returns the multiplier.
float append_scale(const Format& format, float largest, std::vector<std::byte>& scales) {
  if (format.quantize == Quantize::kNvFp4) {
    const int code = nearest(e4m3(), format.global_scale * (largest * (1.0F / 6)));
    scales.push_back(static_cast<std::byte>(std::isnan(largest) ? 0x7f : code));
    return code == 0 ? 0 : format.global_scale / static_cast<float>(e4m3()[code]);
  }
  if (format.quantize == Quantize::kNvFp4Pow2) {
    const double wanted = std::isnan(largest) ? 0 : format.global_scale * (largest * (1.0F / 6));
    const int power =
        wanted == 0 ? -127 : static_cast<int>(std::clamp(std::ceil(std::log2(wanted)), -126.0, 126.0));
    scales.push_back(static_cast<std::byte>(std::isnan(largest) ? 255 : power + 127));
    return std::min(format.global_scale * std::ldexp(1.0F, -power), std::numeric_limits<float>::max());
  }
  if (format.quantize != Quantize::kMxFp8 && largest < 1e-4F) largest = 1e-4F;
  float scale = largest * (1.0F / 448);
  float multiplier = 448 / largest;
  int exponent = 128;
  if (format.quantize != Quantize::kFp8 && !std::isnan(largest)) {
    exponent = scale == 0 ? -127 : std::max(-126, static_cast<int>(std::ceil(std::log2(double{scale}))));
    scale = std::ldexp(1.0F, exponent);
    multiplier = std::ldexp(1.0F, -exponent);
  }
  if (has_byte_scales(format)) {
    scales.push_back(static_cast<std::byte>(exponent + 127));
  } else {
    scales.resize(scales.size() + 4);
    encode(Type::kFloat32, scale, &scales[scales.size() - 4]);
  }
  return multiplier;
}

/// Turns the values of a block into their codes, in place.
void quantize_block(const Format& format, float* begin, float* end, std::vector<std::byte>& scales) {
  const bool four_bits = format.quantize >= Quantize::kNvFp4;
  const bool finite = std::all_of(begin, end, [](float value) { return std::isfinite(value); });
  float largest = 0;
  std::for_each(begin, end, [&](float value) { largest = std::max(largest, std::fabs(value)); });
  const float multiplier = append_scale(format, finite ? largest : NAN, scales);
  std::for_each(begin, end, [&](float& value) {
    const int sign = std::signbit(value) ? (four_bits ? 8 : 128) : 0;
    const int poisoned = four_bits ? 0 : 0x7f;
    value = static_cast<float>(finite ? sign + nearest(four_bits ? e2m1() : e4m3(), value * multiplier)
                                      : poisoned);
  });
}

}  // namespace

Quantized expect_quantized(const std::vector<std::byte>& rows, Type type, int hidden, const Format& format) {
  const bool four_bits = format.quantize >= Quantize::kNvFp4;
  const int block = four_bits ? 16 : (format.quantize == Quantize::kMxFp8 ? 32 : 128);
  int blocks = (hidden + block - 1) / block;
  while (has_byte_scales(format) && format.layout != ScaleLayout::kRow && blocks % 4 != 0) ++blocks;

  Quantized result;
  result.data_bytes = four_bits ? (hidden + 1) / 2 : hidden;
  result.scale_bytes = has_byte_scales(format) ? blocks : 4 * blocks;
  for (int i = 0; i < blocks; ++i) {
    append_scale({format.quantize, format.layout}, four_bits ? 6 : 448, result.padding_scales);
  }
  for (size_t first = 0; first < rows.size(); first += hidden * size_of(type)) {
    std::vector<float> values(int64_t{blocks} * block);
    for (int i = 0; i < hidden; ++i) values[i] = decode(type, &rows[first + i * size_of(type)]);
    for (float* begin = values.data(); begin != values.data() + values.size(); begin += block) {
      quantize_block(format, begin, begin + block, result.scales);
    }
    for (int64_t i = 0; i < result.data_bytes; ++i) {
      result.data.push_back(
          static_cast<std::byte>(four_bits ? values[2 * i] + 16 * values[2 * i + 1] : values[i]));
    }
  }
  return result;
}

float e4m3_value(std::byte code) {
  const int size = static_cast<int>(code) % 128;
  return size == 127 ? NAN : static_cast<float>(static_cast<int>(code) < 128 ? e4m3()[size] : -e4m3()[size]);
}

int64_t scale_offset(ScaleLayout layout, int64_t rows, int64_t bytes, int64_t row, int64_t byte) {
  if (layout == ScaleLayout::kRow) return row * bytes + byte;
  const int64_t matrix = row / rows;
  const int64_t at = row % rows;
  const int64_t words = bytes / 4;
  if (layout != ScaleLayout::kTiled) {
    return ((matrix * words + byte / 4) * ((rows + 3) / 4 * 4) + at) * 4 + byte % 4;
  }
  const int64_t tile = (matrix * ((rows + 127) / 128) + at / 128) * words + byte / 4;
  return ((tile * 32 + at % 32) * 4 + at % 128 / 32) * 4 + byte % 4;
}

}  // namespace ferry::test
