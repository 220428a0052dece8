// Draws a scenario's routing, formats and options from its seed.
#include "support/scenario.hpp"

#include <cmath>

#include "runtime/sizing.hpp"
#include "support/round_trip.hpp"

namespace ferry::test {

using std::int64_t;

Scenario::Scenario(unsigned seed, const Bounds& bounds) : seed(seed), random_(seed) {
  x_type = static_cast<Type>(draw(0, 3));
  y_type = static_cast<Type>(draw(1, 3));
  hidden = bounds.exact ? bounds.hidden : draw(1, bounds.hidden);
  if (hidden > 16 && !bounds.exact && !one_in(4)) hidden -= hidden % 16;
  if (bounds.fast_path) {
    x_type = Type::kBFloat16;
    y_type = one_in(4) ? Type::kFloat16 : Type::kBFloat16;
  }
  int scale_bytes = draw_format();
  if (bounds.fast_path) {
    scale_bytes -= scale_bytes % 4;
    if (format.quantize > Quantize::kMxFp8) format = {Quantize::kFp8, ScaleLayout::kRow};
  }
  weighted = !one_in(4);
  with_scalars = !bounds.fast_path && one_in(4);
  rank_partials = one_in(2);
  draw_routing(bounds);
  passed_ids = problem.ids;
  for (const int excluded : bounds.excluded) {
    problem.ids[excluded].clear();
    for (std::vector<int>& ids : problem.ids) {
      std::ranges::replace_if(
          ids, [&](int id) { return id >= 0 && id / problem.per_rank() == excluded; }, -1);
    }
  }
  draw_capacities(bounds);
  draw_summation(bounds);

  const int direct_ranks = draw(0, 2);
  const auto draw_storage = [&](bool direct) {
    const int unit = !bounds.fast_path && one_in(2) ? 1 : 16;
    return RowStorage{one_in(8) ? unit * draw(1, 3) : 0, one_in(8) ? unit * draw(1, 3) : 0, direct};
  };
  for (int rank = 0; rank < bounds.ranks; ++rank) {
    expected.push_back(expect_dispatch(problem, rank));
    const int64_t rows = std::ssize(expected.back().rows);
    const int64_t tokens = problem.tokens(rank);
    const Bytes x = draw_tokens(tokens);
    const Quantized sent =
        format.quantize != Quantize::kNone
            ? expect_quantized(x, x_type, hidden, format)
            : Quantized{x, draw_rows(Type::kByte, tokens * scale_bytes),
                        hidden * static_cast<int>(size_of(x_type)), scale_bytes, Bytes(scale_bytes)};
    inputs.push_back({x, sent, draw_floats(problem.ids[rank].size()),
                      draw_floats(rows * entries_per_row(rank)), draw_storage(false),
                      draw_storage(direct_ranks == 2 || (direct_ranks == 1 && one_in(2))), one_in(3),
                      problem.layout != Layout::kRank && !bounds.fast_path && one_in(4), one_in(2)});
    // Whole numbers have the same sum in any order.
    for (float& scalar : inputs.back().scalars) scalar = sums_scalars ? std::round(scalar * 100) : scalar;
    outputs.push_back(
        draw_output(rows, tokens, !bounds.fast_path && problem.quantize_sums == Quantize::kNone));
    ExpertOutput& output = outputs.back();
    output.has_terms = problem.summation != Summation::kByRank && !bounds.fast_path &&
                       (seed + rank) % 2 == 0 && output.topk_weights.empty() && output.biases[0].empty() &&
                       output.biases[1].empty();
  }
}

void Scenario::draw_summation(const Bounds& bounds) {
  if (bounds.quantized_one_in > 0 && one_in(bounds.quantized_one_in)) {
    problem.quantize_sums = Quantize::kFp8;
    with_scalars = false;
    return;
  }
  if (kind == Routing::Kind::kMap) return;
  if (one_in(2)) {
    problem.summation = bounds.fast_path ? Summation::kOnce : static_cast<Summation>(draw(1, 3));
  }
  if (problem.summation >= Summation::kOnce) {
    with_scalars = false;
    // The window is sized for rows apart in a 2-byte type.
    if (y_type == Type::kFloat32 && 2 * hidden > bounds.hidden) y_type = Type::kBFloat16;
  }
  sums_scalars = with_scalars && problem.layout == Layout::kRank && one_in(2);
}

ExpertOutput Scenario::draw_output(int64_t rows, int64_t tokens, bool may_have_biases) {
  ExpertOutput output;
  output.rows = problem.quantize_sums != Quantize::kNone ? draw_to_quantize(y_type, rows, 2, 3000)
                                                         : draw_rows(y_type, rows * hidden);
  if (problem.summation != Summation::kOnce) {
    output.weights = draw_floats(one_in(3) ? 0 : rows);
  } else if (problem.layout != Layout::kRank) {
    output.topk_weights = draw_floats(one_in(3) ? 0 : tokens * problem.num_topk);
  }
  for (Bytes& bias : output.biases) {
    bias = draw_rows(y_type, may_have_biases && one_in(4) ? tokens * hidden : 0);
  }
  return output;
}

int Scenario::draw_format() {
  if (x_type != Type::kByte && one_in(2)) {
    format = {static_cast<Quantize>(draw(1, 5)), static_cast<ScaleLayout>(draw(0, 3))};
    const bool powers = format.quantize != Quantize::kFp8 && format.quantize != Quantize::kNvFp4;
    if (format.layout == ScaleLayout::kTiled && format.quantize < Quantize::kMxFp8) {
      format.layout = ScaleLayout::kPacked;
    }
    if (format.layout == ScaleLayout::kPacked && !powers) format.layout = ScaleLayout::kColumn;
    if (format.quantize >= Quantize::kNvFp4 && one_in(2)) {
      format.global_scale = static_cast<float>(draw(1, 999)) / 7;
    }
    return 0;
  }
  const int bytes = one_in(2) ? 16 * draw(1, 3) : draw(1, 40);
  if (!one_in(3)) return 0;
  if (bytes % 4 == 0 && one_in(2)) format.layout = one_in(2) ? ScaleLayout::kColumn : ScaleLayout::kTiled;
  return bytes;
}

void Scenario::draw_routing(const Bounds& bounds) {
  kind = static_cast<Routing::Kind>(draw(0, bounds.exact ? 1 : 2));
  const bool is_map = kind == Routing::Kind::kMap;
  problem.experts = bounds.exact ? bounds.experts : draw(1, bounds.experts);
  const int topk = bounds.exact ? bounds.topk : draw(1, bounds.topk);
  problem.num_topk = is_map ? problem.experts : topk;
  problem.layout = one_in(2) ? Layout::kExpert : Layout::kRank;
  if (problem.layout == Layout::kExpert && problem.experts < 100 && one_in(2)) problem.align = draw(2, 9);

  const int hot_experts = one_in(4) ? draw(1, problem.experts) : problem.experts;
  const int empty_percent = one_in(2) ? 0 : draw(0, 90);
  for (int rank = 0; rank < bounds.ranks; ++rank) {
    int tokens = bounds.exact ? bounds.tokens : draw(0, one_in(6) ? 1 : bounds.tokens);
    if (!bounds.batches.empty()) tokens = bounds.batches[rank];
    std::vector<int>& ids = problem.ids.emplace_back(int64_t{tokens} * problem.num_topk, -1);
    for (int token = 0; token < tokens; ++token) {
      const int entries = is_map && one_in(16) ? 2 * problem.experts : topk;
      for (int entry = 0; entry < entries; ++entry) {
        const int expert = draw(0, hot_experts - 1);
        if (draw(1, 100) > empty_percent) ids[token * problem.num_topk + (is_map ? expert : entry)] = expert;
      }
    }
  }
}

/// Most often all ranks have a capacity or none does, because a low-latency call needs one on all.
void Scenario::draw_capacities(const Bounds& bounds) {
  problem.capacity.resize(bounds.ranks);
  if (!bounds.fast_path && one_in(3)) return;
  const bool masked = problem.layout == Layout::kExpert && (!bounds.exact || bounds.fast_path) && one_in(2);
  const bool all = masked || bounds.exact || !one_in(4);
  const bool ample = bounds.exact || one_in(2);
  for (int rank = 0; rank < bounds.ranks; ++rank) {
    const Expected whole = expect_dispatch(problem, rank);
    auto needed = static_cast<int>(whole.rows.size());
    if (masked) {
      needed = whole.counts.empty() ? 0 : *std::max_element(whole.counts.begin(), whole.counts.end());
      if (!bounds.fast_path) {
        needed = std::min(needed, bounds.ranks * bounds.tokens * bounds.topk / problem.per_rank());
      }
    }
    if (all || one_in(2)) problem.capacity[rank] = draw(ample ? needed : 0, needed + needed / 2 + 1);
  }
  if (masked) problem.layout = Layout::kMasked;
}

Bytes Scenario::draw_tokens(int64_t tokens) {
  if (format.quantize == Quantize::kNone) return draw_rows(Type::kByte, tokens * hidden * size_of(x_type));
  return draw_to_quantize(x_type, tokens, 12, 300);
}

/// Each row has a magnitude of its own, and may be zero. Most lie within `usual_reach` powers of two of 1.
Bytes Scenario::draw_to_quantize(Type type, int64_t rows, int usual_reach, int odd_one_in) {
  Bytes bytes = draw_rows(type, rows * hidden, odd_one_in);
  for (int64_t row = 0; row < rows; ++row) {
    const int reach = one_in(8) ? 140 : usual_reach;
    const float factor = one_in(16) ? 0 : std::ldexp(1.0F, draw(-reach, reach));
    for (int64_t i = row * hidden; i < (row + 1) * hidden; ++i) {
      std::byte* element = &bytes[i * size_of(type)];
      encode(type, decode(type, element) * factor, element);
    }
  }
  return bytes;
}

/// Draws any bits for `kByte`. Other types get numbers of similar size, so that the order of a sum shows, and
/// a few random bit patterns.
Bytes Scenario::draw_rows(Type type, int64_t elements, int odd_one_in) {
  Bytes bytes(elements * size_of(type));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
  for (int64_t i = 0; i < elements && type != Type::kByte; ++i) {
    if (!one_in(odd_one_in)) {
      encode(type, std::uniform_real_distribution(-2.0F, 2.0F)(random_), &bytes[i * size_of(type)]);
    }
  }
  return bytes;
}

std::vector<float> Scenario::draw_floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = one_in(16) ? 1 : std::uniform_real_distribution(-2.0F, 2.0F)(random_);
  return values;
}

Config Scenario::config(const Bounds& bounds, int tokens) {
  const int64_t max_rows =
      int64_t{bounds.ranks} * bounds.tokens * std::max(bounds.topk, bounds.exact ? 0 : bounds.experts);
  const Sizing sizing{bounds.ranks, bounds.experts, bounds.hidden + 32, bounds.topk, tokens};
  return {.window_bytes = window_bytes_for(sizing),
          .direct_bytes = (2 * max_rows + 1000) * (bounds.hidden + 64) * 4,
          .timeout_seconds = 30,
          .message_bytes = std::max(min_message_bytes(sizing), tokens * sizing.hidden * 2)};
}

int Scenario::entries_per_row(int rank) const {
  if (problem.layout != Layout::kRank) return 1;
  return kind == Routing::Kind::kMap ? static_cast<int>(expected[rank].counts.size()) : problem.num_topk;
}

int Scenario::entry_of(int column) const {
  if (problem.layout != Layout::kRank) return 0;
  return kind == Routing::Kind::kMap ? column % problem.per_rank() : column;
}

void Scenario::run(Rank& rank, Exchange& exchange) const { RoundTrip(*this, rank, exchange).run(); }

}  // namespace ferry::test
