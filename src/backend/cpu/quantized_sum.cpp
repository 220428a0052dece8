// Every E4M3 value is exact in each row type. So a block of a record becomes an ordinary operand, with its
// scale as the weight, and `SumRows` does the arithmetic.
#include "backend/cpu/quantized_sum.hpp"

#include <algorithm>
#include <array>

namespace ferry {
namespace {

/// A code's value as the bits of a row type. NaN needs none, since its block's scale is NaN too.
uint32_t bits_of_code(Type type, uint32_t code) {
  const uint32_t bits = bits_of(E4M3::decode_signed(code));
  if (type != Type::kFloat16) return type == Type::kBFloat16 ? bits >> 16 : bits;
  const uint32_t size = bits & kMagnitudeBits;
  return bits >> 31 << 15 | (size == 0 ? 0 : (size >> 13) - ((127 - 15) << 10));
}

template <Type kType, class Element>
void decode_as(const std::byte* codes, int32_t count, std::byte* values) {
  static const auto kTable = [] {
    std::array<Element, 256> table{};
    for (uint32_t code = 0; code < table.size(); ++code) {
      table[code] = static_cast<Element>(bits_of_code(kType, code));
    }
    return table;
  }();
  for (int32_t i = 0; i < count; ++i) {
    std::memcpy(values + i * sizeof(Element), &kTable[static_cast<uint8_t>(codes[i])], sizeof(Element));
  }
}

void decode_codes(Type type, const std::byte* codes, int32_t count, std::byte* values) {
  if (type == Type::kBFloat16) return decode_as<Type::kBFloat16, uint16_t>(codes, count, values);
  if (type == Type::kFloat16) return decode_as<Type::kFloat16, uint16_t>(codes, count, values);
  decode_as<Type::kFloat32, uint32_t>(codes, count, values);
}

}  // namespace

void QuantizedSum::reduce(Sum kind, std::span<const Operand> operands, std::byte* output, Part part) {
  const Part::Range range = part.of(record_.columns, Quantizer::kUnit);
  if (kind == Sum::kPartial || kind == Sum::kNode) return sum_into_record(operands, range, output);
  records_.clear();
  groups_.resize(std::max(groups_.size(), operands.size() * record_.bytes()));
  std::byte* next = groups_.data();
  for (size_t first = 0, end = 0; first < operands.size(); first = end) {
    while (end < operands.size() && operands[end].group == operands[first].group) ++end;
    if (kind == Sum::kFinal && operands[first].is_record) {
      records_.push_back(operands[first]);
      continue;
    }
    sum_into_record(operands.subspan(first, end - first), range, next);
    records_.push_back({.row = next, .is_record = true});
    next += record_.bytes();
  }
  sum_into_row(records_, range, output);
}

void QuantizedSum::sum_into_row(std::span<const Operand> operands, Part::Range range, std::byte* row) {
  const int64_t element = size_of(record_.type);
  const bool has_scales = std::ranges::any_of(operands, &Operand::is_record);
  const int32_t step = has_scales ? QuantizedRecord::kBlock : record_.columns;
  pieces_.resize(operands.size());
  values_.resize(std::max<size_t>(values_.size(), operands.size() * QuantizedRecord::kBlock * element));
  for (int32_t channel = range.begin; channel < range.end; channel += step) {
    const int32_t count = min(step, range.end - channel);
    for (size_t i = 0; i < operands.size(); ++i) {
      const Operand& operand = operands[i];
      if (!operand.is_record) {
        pieces_[i] = {operand.row + channel * element, operand.weight};
        continue;
      }
      std::byte* values = values_.data() + i * QuantizedRecord::kBlock * element;
      decode_codes(record_.type, operand.row + channel, count, values);
      pieces_[i] = {values};
      std::memcpy(&pieces_[i].weight, operand.row + record_.scale_offset(channel), sizeof(float));
    }
    sum_rows_(record_.type, pieces_.data(), pieces_.data() + pieces_.size(), row + channel * element,
              count * element);
  }
}

void QuantizedSum::sum_into_record(std::span<const Operand> operands, Part::Range range, std::byte* record) {
  const bool as_it_is = operands.size() == 1 && !operands[0].is_record && operands[0].weight == 1;
  if (!as_it_is) {
    row_.resize(record_.columns * size_of(record_.type));
    sum_into_row(operands, range, row_.data());
  }
  const int32_t scales_at = record_.scale_offset(0);
  quantize_row_(record_.quantizer(), as_it_is ? operands[0].row : row_.data(), range, record,
                record + scales_at, record_.bytes() - scales_at);
  if (range.begin < range.end && range.end == record_.columns) {
    std::fill(record + record_.columns, record + scales_at, std::byte{});
  }
}

}  // namespace ferry
