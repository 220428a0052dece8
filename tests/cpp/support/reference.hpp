// What dispatch and combine must return, straight from the rules. It shares no code with the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ferry/types.hpp"

namespace ferry::test {

float decode(Type type, const std::byte* element);
/// Rounds to nearest, ties to even. NaN becomes all ones but the sign.
void encode(Type type, float value, std::byte* element);
float round_to(Type type, float value);

/// All ranks' routing. A map is given as ids too: column e holds e or -1.
struct Problem {
  int experts = 0;
  int num_topk = 0;
  Layout layout = Layout::kExpert;
  std::int64_t align = 1;
  std::vector<std::vector<int>> ids;                  ///< [rank][token * num_topk + column]
  std::vector<std::optional<std::int64_t>> capacity;  ///< [rank]
  Summation summation = Summation::kByRank;
  Quantize quantize_sums = Quantize::kNone;

  int ranks() const { return static_cast<int>(ids.size()); }
  int tokens(int rank) const { return static_cast<int>(ids[rank].size()) / num_topk; }
  int per_rank() const { return (experts + ranks() - 1) / ranks(); }
};

/// What one output row holds.
struct Origin {
  int source = -1;  ///< -1 for padding and for unused rows.
  int token = 0;
  std::vector<int> columns;
  bool unused = false;
};

struct Expected {
  std::vector<Origin> rows;
  std::vector<std::int32_t> counts;
  std::int32_t overflow = 0;
  /// See `Dispatched::Sources`.
  std::vector<std::int32_t> source_counts;
  std::vector<std::int32_t> source_ranges;
};

Expected expect_dispatch(const Problem& problem, int rank);

/// One rank's arguments to combine.
struct ExpertOutput {
  std::vector<std::byte> rows;
  std::vector<float> weights;  ///< It is empty for a plain sum, and so is `topk_weights`.
  std::vector<float> topk_weights;
  std::vector<std::byte> biases[2];
  bool has_terms = false;  ///< Whether it asks for top-k `CombineArgs::terms`.
};

/// Moves each token's rows of zeros behind its other terms, which keep their order.
void put_zeros_last(std::vector<std::byte>& rows, int terms, std::int64_t row_bytes);

/// Terms are as `put_zeros_last` leaves them.
std::vector<std::byte> expect_combine(const Problem& problem, const std::vector<Expected>& dispatched,
                                      const std::vector<ExpertOutput>& outputs, Type type, int hidden,
                                      const std::vector<int>& nodes, int rank);

}  // namespace ferry::test
