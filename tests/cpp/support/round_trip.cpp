// Makes a scenario's calls on one rank, and compares every output with the reference.
#include "support/round_trip.hpp"

#include <cstring>

#include "common/text.hpp"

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

}  // namespace

RoundTrip::RoundTrip(const Scenario& scenario, Rank& rank, Exchange& exchange)
    : scenario_(scenario),
      problem_(scenario.problem),
      rank_(rank),
      exchange_(exchange),
      me_(rank.index()),
      inputs_(scenario.inputs[me_]),
      expected_(scenario.expected[me_]) {
  const auto hold = [&](Buffer buffer) { return held_.emplace_back(std::move(buffer)).get(); };
  const Placed x = place(inputs_.x, scenario.x_type, inputs_.x_storage);
  hold(x.memory);
  dispatch_ = {.x = x.rows,
               .quantize = scenario.format.quantize,
               .scale_layout = scenario.format.layout,
               .routing = {hold(upload_routing()), scenario.kind, problem_.num_topk, problem_.experts},
               .layout = problem_.layout,
               .align = problem_.align,
               .capacity = problem_.capacity[me_],
               .sources = inputs_.sources,
               .stream = rank.stream(),
               .allocator = [&](Output, int64_t, int64_t bytes) { return rank.allocate(bytes); },
               .drop = expected_.overflow != 0};
  if (scenario.format.quantize == Quantize::kNone && inputs_.sent.scale_bytes > 0) {
    dispatch_.scales =
        Rows{hold(rank.upload(inputs_.sent.scales)), x.rows.count, inputs_.sent.scale_bytes, Type::kByte};
  }
  if (scenario.format.global_scale != 1) {
    dispatch_.global_scale =
        static_cast<const float*>(hold(rank.upload(std::vector{scenario.format.global_scale})));
  }
  if (scenario.weighted) dispatch_.weights = static_cast<const float*>(hold(rank.upload(inputs_.weights)));
}

void RoundTrip::run() {
  dispatch();
  if (inputs_.splits) {
    send_combine();
    receive_combine();
  } else {
    exchange_.combine(combine_args());
    check_combine();
  }
  dispatch();
  exchange_.synchronize();
}

void RoundTrip::dispatch() {
  if (!inputs_.splits) return check_dispatch(exchange_.dispatch(dispatch_));
  send_dispatch();
  receive_dispatch();
}

void RoundTrip::receive_combine() {
  exchange_.receive(combining_, rank_.stream());
  check_combine();
}

RoundTrip::Placed RoundTrip::place(const Bytes& dense, Type type, const Scenario::RowStorage& storage) {
  const int64_t bytes = scenario_.hidden * size_of(type);
  const int64_t count = std::ssize(dense) / bytes;
  const int64_t start = count > 0 ? storage.offset * size_of(type) : 0;
  const int64_t stride = bytes + storage.gap * size_of(type);
  Bytes spaced(start + count * stride);
  for (int64_t row = 0; row < count; ++row) {
    std::memcpy(&spaced[start + row * stride], &dense[row * bytes], bytes);
  }
  const int64_t size = std::ssize(spaced);
  const Buffer memory = storage.direct ? exchange_.allocate(size, rank_.stream()) : rank_.allocate(size);
  rank_.write(memory.get(), spaced.data(), size);
  return {memory, {static_cast<std::byte*>(memory.get()) + start, count, scenario_.hidden, type, stride}};
}

Buffer RoundTrip::upload_routing() const {
  const std::vector<int>& ids = scenario_.passed_ids[me_];
  if (scenario_.kind == Routing::Kind::kInt32) return rank_.upload(ids);
  if (scenario_.kind == Routing::Kind::kInt64) {
    return rank_.upload(std::vector<int64_t>(ids.begin(), ids.end()));
  }
  std::vector<std::uint8_t> map(ids.size());
  std::transform(ids.begin(), ids.end(), map.begin(), [](int id) { return id >= 0; });
  return rank_.upload(map);
}

void RoundTrip::check_dispatch(const Dispatched& got) {
  SCOPED_TRACE(concat("seed ", scenario_.seed, ", rank ", me_, dispatch_.route ? ", repeated" : ""));
  EXPECT_EQ(got.rows, std::ssize(expected_.rows));
  if (got.rows == std::ssize(expected_.rows)) {
    check_rows(got);
    check_entries(got);
    if (inputs_.sources && !dispatch_.route) check_sources(got);
  }
  dispatch_.route = got.route;
  dispatch_.zero_unused = true;
  dispatch_.allocator = nullptr;
}

void RoundTrip::check_rows(const Dispatched& got) const {
  const int64_t row_bytes = inputs_.sent.data_bytes;
  const int64_t scale_bytes = inputs_.sent.scale_bytes;
  const int64_t matrix_rows =
      problem_.layout == Layout::kMasked ? problem_.capacity[me_].value_or(0) : got.rows;
  const auto scale_at = [&](int64_t row, int64_t byte) {
    return scale_offset(scenario_.format.layout, matrix_rows, scale_bytes, row, byte);
  };
  int64_t scales_end = 0;
  for (int64_t row = 0; row < got.rows && scale_bytes > 0; ++row) {
    scales_end = std::max(scales_end, scale_at(row, scale_bytes - 1) + 1);
  }

  const Bytes data = rank_.download(got.x, got.rows * row_bytes);
  const Bytes scales = rank_.download(got.scales, scales_end);
  Bytes want_data = data;
  Bytes want_scales = scales;
  for (int64_t row = 0; row < got.rows; ++row) {
    const Origin& origin = expected_.rows[row];
    if (origin.unused && !dispatch_.zero_unused) continue;
    const Quantized* sent = origin.source >= 0 ? &scenario_.inputs[origin.source].sent : nullptr;
    for (int64_t i = 0; i < row_bytes; ++i) {
      want_data[row * row_bytes + i] =
          sent != nullptr ? sent->data[origin.token * row_bytes + i] : std::byte{};
    }
    for (int64_t i = 0; i < scale_bytes; ++i) {
      want_scales[scale_at(row, i)] =
          sent != nullptr ? sent->scales[origin.token * scale_bytes + i] : inputs_.sent.padding_scales[i];
    }
  }
  EXPECT_TRUE(same(data, want_data, row_bytes));
  EXPECT_TRUE(same(scales, want_scales, scale_bytes));
}

void RoundTrip::check_entries(const Dispatched& got) const {
  const int length = scenario_.entries_per_row(me_);
  std::vector<float> weights(got.rows * length);
  std::vector<int64_t> ids(weights.size(), -1);
  for (int64_t row = 0; row < got.rows; ++row) {
    const Origin& origin = expected_.rows[row];
    for (const int column : origin.columns) {
      const int at = origin.token * problem_.num_topk + column;
      weights[row * length + scenario_.entry_of(column)] = scenario_.inputs[origin.source].weights[at];
      ids[row * length + scenario_.entry_of(column)] = problem_.ids[origin.source][at] % problem_.per_rank();
    }
  }
  if (scenario_.weighted) {
    EXPECT_TRUE(same(rank_.download<float>(got.weights, weights.size()), weights, length));
  }
  if (dispatch_.route) return;
  EXPECT_EQ(rank_.download<std::int32_t>(got.counts, expected_.counts.size()), expected_.counts);
  EXPECT_EQ(rank_.download<std::int32_t>(got.overflow, 1)[0], expected_.overflow);
  if (problem_.layout != Layout::kRank) return;
  if (scenario_.kind == Routing::Kind::kInt64) {
    EXPECT_TRUE(same(rank_.download<int64_t>(got.topk_idx, ids.size()), ids, length));
  } else {
    EXPECT_TRUE(same(rank_.download<int>(got.topk_idx, ids.size()), {ids.begin(), ids.end()}, length));
  }
}

void RoundTrip::check_sources(const Dispatched& got) const {
  EXPECT_EQ(rank_.download<int>(got.sources.counts, problem_.ranks()), expected_.source_counts);
  EXPECT_EQ(rank_.download<int>(got.sources.ranges, expected_.source_ranges.size()), expected_.source_ranges);
  const bool by_rank = problem_.layout == Layout::kRank;
  const std::vector<int> tokens = rank_.download<int>(got.sources.tokens, got.rows);
  const std::vector<int> columns = rank_.download<int>(got.sources.columns, by_rank ? 0 : got.rows);
  std::vector<int> want_tokens = tokens;
  std::vector<int> want_columns = columns;
  const int period = scenario_.kind == Routing::Kind::kMap ? problem_.per_rank() : problem_.num_topk;
  for (int64_t row = 0; row < got.rows; ++row) {
    const Origin& origin = expected_.rows[row];
    if (origin.source < 0) continue;
    want_tokens[row] = origin.token;
    if (!by_rank) want_columns[row] = origin.columns[0] % period;
  }
  EXPECT_TRUE(same(tokens, want_tokens, 1));
  EXPECT_TRUE(same(columns, want_columns, 1));
}

CombineArgs RoundTrip::combine_args() {
  const auto hold = [&](const auto& values) {
    return static_cast<decltype(values.data())>(held_.emplace_back(rank_.upload(values)).get());
  };
  y_ = place(scenario_.outputs[me_].rows, scenario_.y_type, inputs_.y_storage);
  const ExpertOutput& output = scenario_.outputs[me_];
  const int terms = output.has_terms ? problem_.num_topk : 0;
  out_ = rank_.allocate(size_of(scenario_.y_type) * problem_.tokens(me_) * scenario_.hidden *
                        std::max(terms, 1));
  CombineArgs args{.y = y_.rows,
                   .route = dispatch_.route.value_or(Route()),
                   .out = out_.get(),
                   .weights = hold(output.weights),
                   .stream = rank_.stream(),
                   .rank_partials = scenario_.rank_partials,
                   .summation = problem_.summation,
                   .topk_weights = hold(output.topk_weights),
                   .biases = {hold(output.biases[0]), hold(output.biases[1])},
                   .quantize = problem_.quantize_sums,
                   .terms = terms};
  if (scenario_.with_scalars) {
    scalars_out_ = rank_.allocate(std::ssize(problem_.ids[me_]) * 4);
    args.scalars = {hold(inputs_.scalars), static_cast<float*>(scalars_out_.get()), scenario_.sums_scalars};
  }
  if (inputs_.signals) {
    // An expert without rows need not signal.
    std::vector<std::int32_t> signals;
    signals.reserve(expected_.counts.size());
    for (const int count : expected_.counts) signals.push_back(count > 0 ? 7 : 0);
    args.ready = {hold(signals), 7};
  }
  return args;
}

void RoundTrip::check_combine() const {
  // The call is over, so peers must be done with rows that they read in place.
  const Bytes zeros(y_.rows.count * y_.rows.stride_bytes);
  rank_.write(y_.memory.get(), zeros.data(), std::ssize(zeros));
  SCOPED_TRACE(concat("seed ", scenario_.seed, ", rank ", me_));
  const Bytes want = expect_combine(problem_, scenario_.expected, scenario_.outputs, scenario_.y_type,
                                    scenario_.hidden, exchange_.nodes(), me_);
  const int64_t row_bytes = scenario_.hidden * size_of(scenario_.y_type);
  Bytes got = rank_.download(out_, want.size());
  if (scenario_.outputs[me_].has_terms) put_zeros_last(got, problem_.num_topk, row_bytes);
  EXPECT_TRUE(same(got, want, row_bytes));

  if (!scenario_.with_scalars) return;
  std::vector<float> scalars(problem_.ids[me_].size());
  for (int holder = 0; holder < problem_.ranks(); ++holder) {
    for (size_t row = 0; row < scenario_.expected[holder].rows.size(); ++row) {
      const Origin& origin = scenario_.expected[holder].rows[row];
      if (origin.source != me_) continue;
      for (int column = 0; column < problem_.num_topk; ++column) {
        if (!scenario_.sums_scalars && std::ranges::count(origin.columns, column) == 0) continue;
        scalars[origin.token * problem_.num_topk + column] +=
            scenario_.inputs[holder]
                .scalars[row * scenario_.entries_per_row(holder) + scenario_.entry_of(column)];
      }
    }
  }
  EXPECT_TRUE(same(rank_.download<float>(scalars_out_, scalars.size()), scalars, problem_.num_topk));
}

}  // namespace ferry::test
