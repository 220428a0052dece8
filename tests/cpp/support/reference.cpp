// The reference dispatch and combine, as plain loops.
#include "support/reference.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <set>
#include <span>

#include "support/reference_formats.hpp"

namespace ferry::test {
namespace {

int fraction_bits(Type type) { return type == Type::kBFloat16 ? 7 : 10; }
int bias(Type type) { return type == Type::kBFloat16 ? 127 : 15; }

/// Appends a row for each token of `source` that has any column in `[first, end)`, or one for each such
/// column.
void append_rows(const Problem& problem, int source, int first, int end, std::vector<Origin>& rows) {
  for (int token = 0; token < problem.tokens(source); ++token) {
    bool open = false;
    for (int column = 0; column < problem.num_topk; ++column) {
      const int id = problem.ids[source][token * problem.num_topk + column];
      if (id < first || id >= end) continue;
      if (!open) rows.push_back({source, token, {}});
      rows.back().columns.push_back(column);
      open = problem.layout == Layout::kRank;
    }
  }
}

/// One row of a token's sum.
struct Summand {
  /// The position of its node, of its rank in that node, and of the row in that rank.
  std::array<int, 3> order;
  int holder;
  float weight;
  const std::byte* row;
};

void put_in_order(const Problem& problem, const std::vector<int>& nodes, const int* ids,
                  std::vector<Summand>& summands) {
  for (Summand& summand : summands) {
    auto& [node, rank, column] = summand.order;
    if (problem.summation == Summation::kByRank) {
      node = nodes[summand.holder];
      rank = summand.holder;
    } else if (problem.summation == Summation::kByColumn) {
      for (int i = 0; i < problem.num_topk; ++i) {
        if (ids[i] >= 0 && nodes[ids[i] / problem.per_rank()] == nodes[summand.holder]) node = i;
      }
      for (const Summand& other : summands) {
        if (other.holder == summand.holder) rank = std::max(rank, other.order[2]);
      }
    } else if (problem.summation == Summation::kFlat) {
      for (int i = 0; i < problem.num_topk; ++i) {
        if (ids[i] >= 0 && ids[i] / problem.per_rank() == summand.holder) rank = i;
      }
    }
  }
  std::sort(summands.begin(), summands.end(),
            [](const Summand& a, const Summand& b) { return a.order < b.order; });
}

/// Adds the elements `at` to `sum`. Those that agree at this level of their order are summed and rounded
/// first.
// NOLINTNEXTLINE(misc-no-recursion)
float add_up(Type type, std::span<const Summand> summands, std::int64_t at, size_t level, float sum) {
  for (size_t first = 0, end = 0; first < summands.size(); first = end) {
    while (end < summands.size() && summands[end].order[level] == summands[first].order[level]) ++end;
    sum = level == 2
              ? std::fma(summands[first].weight, decode(type, summands[first].row + at), sum)
              : sum + round_to(type, add_up(type, summands.subspan(first, end - first), at, level + 1, 0));
  }
  return sum;
}

/// Writes a row for each run of summands that agree at this level of their order.
void write_terms(Type type, std::int64_t row_bytes, std::span<const Summand> summands, size_t level,
                 std::byte* row) {
  for (size_t first = 0, end = 0; first < summands.size(); first = end, row += row_bytes) {
    while (end < summands.size() && summands[end].order[level] == summands[first].order[level]) ++end;
    for (std::int64_t at = 0; at < row_bytes; at += size_of(type)) {
      encode(type, 0 + round_to(type, add_up(type, summands.subspan(first, end - first), at, level, 0)),
             row + at);
    }
  }
}

/// The same for a whole row of a quantised combine, where each rounded sum is also quantised.
// NOLINTNEXTLINE(misc-no-recursion)
std::vector<std::byte> add_up_quantized(Type type, int hidden, std::span<const Summand> summands,
                                        size_t level) {
  std::vector<float> sums(hidden);
  for (size_t first = 0, end = 0; first < summands.size(); first = end) {
    while (end < summands.size() && summands[end].order[level] == summands[first].order[level]) ++end;
    if (level == 2) {
      for (int i = 0; i < hidden; ++i) {
        sums[i] =
            std::fma(summands[first].weight, decode(type, summands[first].row + i * size_of(type)), sums[i]);
      }
      continue;
    }
    const Quantized sent =
        expect_quantized(add_up_quantized(type, hidden, summands.subspan(first, end - first), level + 1),
                         type, hidden, {Quantize::kFp8});
    for (int i = 0; i < hidden; ++i) {
      sums[i] = std::fma(decode(Type::kFloat32, &sent.scales[i / 128 * sizeof(float)]),
                         e4m3_value(sent.data[i]), sums[i]);
    }
  }
  std::vector<std::byte> row(hidden * size_of(type));
  for (int i = 0; i < hidden; ++i) encode(type, 0 + round_to(type, sums[i]), &row[i * size_of(type)]);
  return row;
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
    for (std::int64_t row = size; row < std::ssize(rows); ++row) {
      expected.overflow += rows[row].source >= 0 ? 1 : 0;
    }
    rows.resize(size, {-1, 0, {}, true});
  };
  const int step = problem.layout == Layout::kRank ? problem.per_rank() : 1;
  for (int expert = first; expert < end; expert += step) {
    const std::int64_t start = std::ssize(rows);
    for (int source = 0; source < problem.ranks(); ++source) {
      const bool masked = problem.layout == Layout::kMasked;
      const std::int64_t limit = problem.capacity[rank].value_or(kMaxRows);
      const auto place = [&] {
        return static_cast<int>(std::min(std::ssize(rows) - (masked ? start : 0), limit));
      };
      const int before = place();
      append_rows(problem, source, expert, expert + step, rows);
      if (problem.layout != Layout::kRank) {
        expected.source_ranges.insert(expected.source_ranges.end(), {place() - before, before});
      }
    }
    while ((std::ssize(rows) - start) % problem.align != 0) rows.emplace_back();
    if (problem.layout == Layout::kMasked) cut(start + problem.capacity[rank].value_or(0));
  }
  if (problem.layout != Layout::kMasked) cut(problem.capacity[rank].value_or(std::ssize(rows)));

  for (int source = 0; source < problem.ranks(); ++source) {
    std::vector<Origin> sent;
    append_rows(problem, source, first, end, sent);
    std::set<int> tokens;
    for (const Origin& row : sent) tokens.insert(row.token);
    expected.source_counts.push_back(static_cast<int>(tokens.size()));
  }
  expected.counts.resize(end - first);
  for (const Origin& row : rows) {
    for (const int column : row.columns) {
      ++expected.counts[problem.ids[row.source][row.token * problem.num_topk + column] - first];
    }
  }
  return expected;
}

void put_zeros_last(std::vector<std::byte>& rows, int terms, std::int64_t row_bytes) {
  for (auto token = rows.begin(); token != rows.end(); token += terms * row_bytes) {
    auto next = token;
    for (auto row = token; row != token + terms * row_bytes; row += row_bytes) {
      if (std::count(row, row + row_bytes, std::byte{0}) == row_bytes) continue;
      if (next != row) std::swap_ranges(row, row + row_bytes, next);
      next += row_bytes;
    }
  }
}

std::vector<std::byte> expect_combine(const Problem& problem, const std::vector<Expected>& dispatched,
                                      const std::vector<ExpertOutput>& outputs, Type type, int hidden,
                                      const std::vector<int>& nodes, int rank) {
  const std::int64_t row_bytes = hidden * size_of(type);
  const ExpertOutput& own = outputs[rank];
  std::vector<std::vector<Summand>> summands(problem.tokens(rank));
  for (int holder = 0; holder < problem.ranks(); ++holder) {
    for (size_t row = 0; row < dispatched[holder].rows.size(); ++row) {
      const Origin& origin = dispatched[holder].rows[row];
      if (origin.source != rank) continue;
      const int column = origin.columns.back();
      float weight = outputs[holder].weights.empty() ? 1 : outputs[holder].weights[row];
      if (!own.topk_weights.empty()) weight = own.topk_weights[origin.token * problem.num_topk + column];
      summands[origin.token].push_back(
          {{0, 0, column}, holder, weight, &outputs[holder].rows[row * row_bytes]});
    }
  }

  const int terms = own.has_terms ? problem.num_topk : 1;
  std::vector<std::byte> result(problem.tokens(rank) * row_bytes * terms);
  for (int token = 0; token < problem.tokens(rank); ++token) {
    put_in_order(problem, nodes, &problem.ids[rank][std::int64_t{token} * problem.num_topk], summands[token]);
    const bool flat =
        problem.summation == Summation::kFlat || *std::max_element(nodes.begin(), nodes.end()) == 0;
    if (problem.quantize_sums != Quantize::kNone) {
      std::ranges::copy(add_up_quantized(type, hidden, summands[token], flat ? 1 : 0),
                        &result[token * row_bytes]);
      continue;
    }
    const size_t level = problem.summation == Summation::kOnce ? 2 : (flat ? 1 : 0);
    if (own.has_terms) {
      write_terms(type, row_bytes, summands[token], level, &result[token * row_bytes * terms]);
      continue;
    }
    for (std::int64_t at = 0; at < row_bytes; at += size_of(type)) {
      float total = 0;
      for (const std::vector<std::byte>& bias : own.biases) {
        if (!bias.empty()) total += decode(type, &bias[token * row_bytes + at]);
      }
      // A sum that underflows to -0 is +0 once it joins the zero that every total starts from.
      total = 0 + round_to(type, add_up(type, summands[token], at, level, total));
      encode(type, total, &result[token * row_bytes + at]);
    }
  }
  if (own.has_terms) put_zeros_last(result, terms, row_bytes);
  return result;
}

}  // namespace ferry::test
