#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

namespace ferry::test {
namespace {

int fraction_bits(Type type) { return type == Type::kBFloat16 ? 7 : 10; }
int bias(Type type) { return type == Type::kBFloat16 ? 127 : 15; }

/// Appends a row for each token of `source` that has any column in `[first, end)`, or one for each such
/// column.
void append_rows(const Problem& problem, int source, int first, int end, std::vector<Origin>& rows) {
  for (int token = 0; token < problem.tokens(source); ++token) {
    bool open = false;
    for (int column = 0; column < problem.width; ++column) {
      const int id = problem.ids[source][token * problem.width + column];
      if (id < first || id >= end) continue;
      if (!open) rows.push_back({source, token, {}});
      rows.back().columns.push_back(column);
      open = problem.layout == Layout::kRank;
    }
  }
}

}  // namespace

float decode(Type type, const std::byte* element) {
  if (type == Type::kFloat32) {
    float value = 0;
    std::memcpy(&value, element, sizeof value);
    return value;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, element, sizeof bits);
  const int one = 1 << fraction_bits(type);
  const int exponent = (bits & 0x7fff) / one;
  const int fraction = bits % one;
  float size = fraction == 0 ? INFINITY : NAN;
  if (exponent <= 2 * bias(type)) {
    size = std::ldexp(static_cast<float>(exponent > 0 ? one + fraction : fraction),
                      std::max(exponent, 1) - bias(type) - fraction_bits(type));
  }
  return bits >= 0x8000 ? -size : size;
}

void encode(Type type, float value, std::byte* element) {
  if (type == Type::kFloat32) {
    constexpr std::uint32_t kNan = 0x7fffffff;
    std::memcpy(element, std::isnan(value) ? static_cast<const void*>(&kNan) : &value, sizeof value);
    return;
  }
  const int infinity = (2 * bias(type) + 1) << fraction_bits(type);
  int size = value == 0 ? 0 : infinity;
  if (value != 0 && std::isfinite(value)) {
    const int exponent = std::max(std::ilogb(value), 1 - bias(type));
    const auto units = static_cast<int>(
        std::nearbyint(std::ldexp(std::fabs(double{value}), fraction_bits(type) - exponent)));
    size = std::min(infinity, ((exponent + bias(type) - 1) << fraction_bits(type)) + units);
  }
  const auto bits =
      static_cast<std::uint16_t>(std::isnan(value) ? 0x7fff : size + (std::signbit(value) ? 0x8000 : 0));
  std::memcpy(element, &bits, sizeof bits);
}

float round_to(Type type, float value) {
  std::byte element[4];
  encode(type, value, element);
  return decode(type, element);
}

Expected expect_dispatch(const Problem& problem, int rank) {
  const int first = std::min(rank * problem.per_rank(), problem.experts);
  const int end = std::min(first + problem.per_rank(), problem.experts);
  Expected expected;
  std::vector<Origin>& rows = expected.rows;
  const auto cut = [&](std::int64_t size) {
    for (std::int64_t row = size; row < std::ssize(rows); ++row)
      expected.overflow += rows[row].source >= 0 ? 1 : 0;
    rows.resize(size, {-1, 0, {}, true});
  };
  const int step = problem.layout == Layout::kRank ? problem.per_rank() : 1;
  for (int expert = first; expert < end; expert += step) {
    const std::int64_t start = std::ssize(rows);
    for (int source = 0; source < problem.ranks(); ++source) {
      append_rows(problem, source, expert, expert + step, rows);
    }
    while ((std::ssize(rows) - start) % problem.align != 0) rows.emplace_back();
    if (problem.layout == Layout::kMasked) cut(start + problem.capacity[rank].value_or(0));
  }
  if (problem.layout != Layout::kMasked) cut(problem.capacity[rank].value_or(std::ssize(rows)));

  expected.counts.resize(end - first);
  for (const Origin& row : rows) {
    for (const int column : row.columns) {
      ++expected.counts[problem.ids[row.source][row.token * problem.width + column] - first];
    }
  }
  return expected;
}

std::vector<std::byte> expect_combine(const Problem& problem, const std::vector<Expected>& dispatched,
                                      const std::vector<ExpertOutput>& outputs, Type type, int hidden,
                                      const std::vector<int>& nodes, int rank) {
  const std::int64_t size = size_of(type);
  const size_t elements = std::int64_t{problem.tokens(rank)} * hidden;
  std::map<int, std::vector<float>> sums_by_node;
  for (int holder = 0; holder < problem.ranks(); ++holder) {
    std::vector<float>& sums = sums_by_node.try_emplace(nodes[holder], elements).first->second;
    std::map<int, std::map<int, std::int64_t>> rows_by_token_and_column;
    for (size_t row = 0; row < dispatched[holder].rows.size(); ++row) {
      const Origin& origin = dispatched[holder].rows[row];
      if (origin.source == rank) {
        rows_by_token_and_column[origin.token][origin.columns[0]] = static_cast<std::int64_t>(row);
      }
    }
    const ExpertOutput& output = outputs[holder];
    for (const auto& [token, rows] : rows_by_token_and_column) {
      for (int channel = 0; channel < hidden; ++channel) {
        float partial = 0;
        for (const auto& [column, row] : rows) {
          const float weight = output.weights.empty() ? 1 : output.weights[row];
          partial = std::fma(weight, decode(type, &output.rows[(row * hidden + channel) * size]), partial);
        }
        sums[std::int64_t{token} * hidden + channel] += round_to(type, partial);
      }
    }
  }
  std::vector<std::byte> result(elements * size);
  for (size_t i = 0; i < elements; ++i) {
    float total = 0;
    for (const auto& [node, sums] : sums_by_node) total += round_to(type, sums[i]);
    encode(type, total, &result[i * size]);
  }
  return result;
}

}  // namespace ferry::test
