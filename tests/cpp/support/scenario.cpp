#include "support/scenario.hpp"

#include <cstring>

#include "core/text.hpp"
#include "exchange/sizing.hpp"

namespace ferry::test {
namespace {

using std::int64_t;

/// Reports the first difference only.
template <class T>
testing::AssertionResult same(const std::vector<T>& got, const std::vector<T>& want, int64_t row_length) {
  if (got.size() != want.size()) {
    return testing::AssertionFailure() << got.size() << " elements, not " << want.size();
  }
  const int64_t at = std::mismatch(got.begin(), got.end(), want.begin()).first - got.begin();
  if (at == static_cast<int64_t>(got.size())) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "row " << at / row_length << ", element " << at % row_length << " is "
                                     << static_cast<double>(got[at]) << ", not "
                                     << static_cast<double>(want[at]);
}

struct Placed {
  Buffer memory;
  Rows rows;
};

/// `pool` is the exchange to take the memory from, if any.
Placed place(const Rank& rank, const Bytes& dense, Type type, int64_t columns, int64_t offset, int64_t gap,
             Exchange* pool) {
  const int64_t bytes = columns * size_of(type);
  const int64_t count = static_cast<int64_t>(dense.size()) / bytes;
  const int64_t start = count > 0 ? offset * size_of(type) : 0;
  const int64_t stride = bytes + gap * size_of(type);
  Bytes spaced(start + count * stride);
  for (int64_t row = 0; row < count; ++row) {
    std::memcpy(&spaced[start + row * stride], &dense[row * bytes], bytes);
  }
  const auto size = static_cast<int64_t>(spaced.size());
  const Buffer memory = pool != nullptr ? pool->allocate(size) : rank.allocate(size);
  rank.write(memory.get(), spaced.data(), size);
  return {memory, {static_cast<std::byte*>(memory.get()) + start, count, columns, type, stride}};
}

}  // namespace

Scenario::Scenario(unsigned seed, const Bounds& bounds) : seed_(seed), random_(seed) {
  x_type_ = static_cast<Type>(draw(0, 3));
  y_type_ = static_cast<Type>(draw(1, 3));
  hidden_ = bounds.exact ? bounds.hidden : draw(1, bounds.hidden);
  if (hidden_ > 16 && !bounds.exact && !one_in(4)) hidden_ -= hidden_ % 16;
  if (one_in(3)) scale_bytes_ = one_in(2) ? 16 * draw(1, 3) : draw(1, 40);
  weighted_ = !one_in(4);
  with_scalars_ = one_in(4);
  draw_routing(bounds);

  const int direct_ranks = draw(0, 2);
  const auto draw_placing = [&](bool direct) {
    const int unit = one_in(2) ? 1 : 16;
    return Placing{one_in(8) ? unit * draw(1, 3) : 0, one_in(8) ? unit * draw(1, 3) : 0, direct};
  };
  for (int rank = 0; rank < bounds.ranks; ++rank) {
    expected_.push_back(expect_dispatch(problem_, rank));
    const auto rows = static_cast<int64_t>(expected_.back().rows.size());
    const int64_t tokens = problem_.tokens(rank);
    inputs_.push_back({draw_rows(Type::kByte, tokens * hidden_ * size_of(x_type_)),
                       draw_rows(Type::kByte, tokens * scale_bytes_), draw_floats(problem_.ids[rank].size()),
                       draw_floats(rows * cells(rank)), draw_placing(false),
                       draw_placing(direct_ranks == 2 || (direct_ranks == 1 && one_in(2)))});
    outputs_.push_back({draw_rows(y_type_, rows * hidden_), draw_floats(one_in(3) ? 0 : rows)});
  }
}

void Scenario::draw_routing(const Bounds& bounds) {
  kind_ = static_cast<Routing::Kind>(draw(0, bounds.exact ? 1 : 2));
  const bool is_map = kind_ == Routing::Kind::kMap;
  problem_.experts = bounds.exact ? bounds.experts : draw(1, bounds.experts);
  const int topk = bounds.exact ? bounds.topk : draw(1, bounds.topk);
  problem_.width = is_map ? problem_.experts : topk;
  problem_.layout = one_in(2) ? Layout::kExpert : Layout::kRank;
  if (problem_.layout == Layout::kExpert && problem_.experts < 100 && one_in(2)) problem_.align = draw(2, 9);

  const int hot_experts = one_in(4) ? draw(1, problem_.experts) : problem_.experts;
  const int empty_percent = one_in(2) ? 0 : draw(0, 90);
  for (int rank = 0; rank < bounds.ranks; ++rank) {
    const int tokens = bounds.exact ? bounds.tokens : draw(0, one_in(6) ? 1 : bounds.tokens);
    std::vector<int>& ids = problem_.ids.emplace_back(int64_t{tokens} * problem_.width, -1);
    for (int token = 0; token < tokens; ++token) {
      const int choices = is_map && one_in(16) ? 2 * problem_.experts : topk;
      for (int choice = 0; choice < choices; ++choice) {
        const int expert = draw(0, hot_experts - 1);
        if (draw(1, 100) > empty_percent) ids[token * problem_.width + (is_map ? expert : choice)] = expert;
      }
    }
  }
  problem_.capacity.resize(bounds.ranks);
  const bool limited = !bounds.exact && one_in(3);
  for (int rank = 0; rank < bounds.ranks && limited; ++rank) {
    const auto needed = static_cast<int>(expect_dispatch(problem_, rank).rows.size());
    if (!one_in(4)) problem_.capacity[rank] = draw(0, needed + needed / 2 + 2);
  }
}

/// Any bits for `kByte`; else numbers of like size, so that the order of a sum shows, with a few of any bits.
Bytes Scenario::draw_rows(Type type, int64_t elements) {
  Bytes bytes(elements * size_of(type));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
  for (int64_t i = 0; i < elements && type != Type::kByte; ++i) {
    if (!one_in(64)) {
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
  const int64_t most_rows =
      int64_t{bounds.ranks} * bounds.tokens * std::max(bounds.topk, bounds.exact ? 0 : bounds.experts);
  const Sizing sizing{bounds.ranks, bounds.experts, bounds.hidden + 32, bounds.topk, tokens};
  return {.window_bytes = window_bytes_for(sizing),
          .direct_bytes = (2 * most_rows + 1000) * (bounds.hidden + 64) * 4,
          .timeout_seconds = 30,
          .message_bytes = std::max(least_message_bytes(sizing), tokens * sizing.hidden * 2)};
}

int Scenario::cells(int rank) const {
  if (problem_.layout == Layout::kExpert) return 1;
  return kind_ == Routing::Kind::kMap ? static_cast<int>(expected_[rank].counts.size()) : problem_.width;
}

int Scenario::cell_of(int column) const {
  if (problem_.layout == Layout::kExpert) return 0;
  return kind_ == Routing::Kind::kMap ? column % problem_.per_rank() : column;
}

Buffer Scenario::upload_routing(const Rank& rank) const {
  const std::vector<int>& ids = problem_.ids[rank.index()];
  if (kind_ == Routing::Kind::kInt32) return rank.upload(ids);
  if (kind_ == Routing::Kind::kInt64) return rank.upload(std::vector<int64_t>(ids.begin(), ids.end()));
  std::vector<std::uint8_t> map(ids.size());
  std::transform(ids.begin(), ids.end(), map.begin(), [](int id) { return id >= 0; });
  return rank.upload(map);
}

void Scenario::run(Rank& rank, Exchange& exchange) const {
  SCOPED_TRACE(concat("seed ", seed_, ", rank ", rank.index()));
  const Inputs& inputs = inputs_[rank.index()];
  const Placed x =
      place(rank, inputs.x, x_type_, hidden_, inputs.x_placing.offset, inputs.x_placing.gap, nullptr);
  const Buffer scales = rank.upload(inputs.scales);
  const Buffer routing = upload_routing(rank);
  const Buffer weights = rank.upload(inputs.weights);
  DispatchArgs args{.x = x.rows,
                    .routing = {routing.get(), kind_, problem_.width, problem_.experts},
                    .layout = problem_.layout,
                    .align = problem_.align,
                    .capacity = problem_.capacity[rank.index()],
                    .stream = rank.stream(),
                    .allocator = [&](Output, int64_t, int64_t bytes) { return rank.allocate(bytes); }};
  if (scale_bytes_ > 0) args.scales = Rows{scales.get(), x.rows.count, scale_bytes_, Type::kByte};
  if (weighted_) args.weights = static_cast<const float*>(weights.get());

  const Dispatched got = exchange.dispatch(args);
  check_rows(rank, got, false);
  check_cells(rank, got, false);
  combine(rank, exchange, got.route);

  args.route = got.route;
  args.zero_unused = true;
  args.allocator = nullptr;
  const Dispatched again = exchange.dispatch(args);
  check_rows(rank, again, true);
  check_cells(rank, again, true);
  exchange.synchronize();
}

void Scenario::check_rows(const Rank& rank, const Dispatched& got, bool zero_unused) const {
  const Expected& expected = expected_[rank.index()];
  ASSERT_EQ(got.rows, static_cast<int64_t>(expected.rows.size()));
  const int64_t rows = zero_unused ? got.rows : expected.used_rows;
  const auto check = [&](const Buffer& output, Bytes Inputs::*matrix, int64_t bytes) {
    Bytes want(rows * bytes);
    for (int64_t row = 0; row < rows && bytes > 0; ++row) {
      const Origin& origin = expected.rows[row];
      if (origin.source >= 0) {
        std::memcpy(&want[row * bytes], &(inputs_[origin.source].*matrix)[origin.token * bytes], bytes);
      }
    }
    return same(rank.download(output, want.size()), want, bytes);
  };
  EXPECT_TRUE(check(got.x, &Inputs::x, hidden_ * size_of(x_type_)));
  EXPECT_TRUE(check(got.scales, &Inputs::scales, scale_bytes_));
}

void Scenario::check_cells(const Rank& rank, const Dispatched& got, bool repeated) const {
  const Expected& expected = expected_[rank.index()];
  ASSERT_EQ(got.rows, static_cast<int64_t>(expected.rows.size()));
  const int length = cells(rank.index());
  std::vector<float> weights(got.rows * length);
  std::vector<int64_t> ids(weights.size(), -1);
  for (int64_t row = 0; row < got.rows; ++row) {
    const Origin& origin = expected.rows[row];
    for (const int column : origin.columns) {
      const int at = origin.token * problem_.width + column;
      weights[row * length + cell_of(column)] = inputs_[origin.source].weights[at];
      ids[row * length + cell_of(column)] = problem_.ids[origin.source][at] % problem_.per_rank();
    }
  }
  if (weighted_) {
    EXPECT_TRUE(same(rank.download<float>(got.weights, weights.size()), weights, length));
  }
  if (repeated) return;
  EXPECT_EQ(rank.download<std::int32_t>(got.counts, expected.counts.size()), expected.counts);
  EXPECT_EQ(rank.download<std::int32_t>(got.overflow, 1)[0], expected.overflow);
  if (problem_.layout == Layout::kExpert) return;
  if (kind_ == Routing::Kind::kInt64) {
    EXPECT_TRUE(same(rank.download<int64_t>(got.topk_idx, ids.size()), ids, length));
  } else {
    EXPECT_TRUE(same(rank.download<int>(got.topk_idx, ids.size()), {ids.begin(), ids.end()}, length));
  }
}

void Scenario::combine(Rank& rank, Exchange& exchange, const Route& route) const {
  const int me = rank.index();
  const Placing& placing = inputs_[me].y_placing;
  const Placed y = place(rank, outputs_[me].rows, y_type_, hidden_, placing.offset, placing.gap,
                         placing.direct ? &exchange : nullptr);
  const Buffer weights = rank.upload(outputs_[me].weights);
  const Bytes want = expect_combine(problem_, expected_, outputs_, y_type_, hidden_, exchange.nodes(), me);
  const Buffer out = rank.allocate(static_cast<int64_t>(want.size()));
  std::vector<float> want_scalars(problem_.ids[me].size());
  const Buffer scalars_in = rank.upload(inputs_[me].scalars);
  const Buffer scalars_out = rank.allocate(static_cast<int64_t>(want_scalars.size()) * 4);

  CombineArgs args{y.rows, route, out.get(), static_cast<const float*>(weights.get()), {}, rank.stream()};
  if (with_scalars_) {
    args.scalars = {static_cast<const float*>(scalars_in.get()), static_cast<float*>(scalars_out.get())};
  }
  exchange.combine(args);
  // The call is over, so peers must be done with rows that they read in place.
  const Bytes zeros(y.rows.count * y.rows.stride_bytes);
  rank.write(y.memory.get(), zeros.data(), static_cast<int64_t>(zeros.size()));
  EXPECT_TRUE(same(rank.download(out, want.size()), want, hidden_ * size_of(y_type_)));

  if (!with_scalars_) return;
  for (int holder = 0; holder < problem_.ranks(); ++holder) {
    for (size_t row = 0; row < expected_[holder].rows.size(); ++row) {
      const Origin& origin = expected_[holder].rows[row];
      if (origin.source != me) continue;
      for (const int column : origin.columns) {
        want_scalars[origin.token * problem_.width + column] =
            inputs_[holder].scalars[row * cells(holder) + cell_of(column)];
      }
    }
  }
  EXPECT_TRUE(same(rank.download<float>(scalars_out, want_scalars.size()), want_scalars, problem_.width));
}

}  // namespace ferry::test
