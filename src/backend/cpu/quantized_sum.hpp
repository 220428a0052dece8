// The sums of a quantised combine on a CPU, to the bits that a GPU gives. See `Sum` for what is quantised.
#pragma once

#include <span>
#include <vector>

#include "backend/cpu/quantize.hpp"
#include "backend/cpu/sum.hpp"

namespace ferry {

class QuantizedSum {
 public:
  QuantizedSum(QuantizedRecord record, SumRows sum_rows, QuantizeRow quantize_row)
      : record_(record), sum_rows_(sum_rows), quantize_row_(quantize_row) {}

  /// Every operand has a row.
  void reduce(Sum kind, std::span<const Operand> operands, std::byte* output, Part part);

 private:
  /// Writes the channels in `range` of the operands' sum to `row`. Their groups make no difference.
  void sum_into_row(std::span<const Operand> operands, Part::Range range, std::byte* row);
  void sum_into_record(std::span<const Operand> operands, Part::Range range, std::byte* record);

  QuantizedRecord record_;
  SumRows sum_rows_;
  QuantizeRow quantize_row_;

  // These keep their memory from one sum to the next.
  std::vector<Operand> records_;   ///< One for each group of a final sum.
  std::vector<std::byte> groups_;  ///< Those of the records that it makes itself.
  std::vector<std::byte> row_;     ///< A sum that is about to be quantised.
  std::vector<Operand> pieces_;    ///< Some channels of each operand.
  std::vector<std::byte> values_;  ///< A block of each quantised operand, in the row type.
};

}  // namespace ferry
