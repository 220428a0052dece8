// A small dispatch and combine with valid arguments, for tests that change one of them.
#pragma once

#include "common/window_layout.hpp"
#include "support/harness.hpp"

namespace ferry::test {

/// FP32 tokens that are all ones, each for the first and the last expert.
struct SmallCall {
  static constexpr int kTokens = 42;
  static constexpr int kHidden = 32;
  static constexpr int kExperts = 12;

  static Config config(double timeout_seconds = 20) {
    return {.window_bytes = window_bytes_for({4, kExperts, kHidden, 2, 4}),
            .timeout_seconds = timeout_seconds};
  }

  /// Returns a window in which the call fits the low-latency mode, and one in which its combine does not.
  static std::vector<Config> both_windows() {
    return {{.window_bytes = 4 << 20, .timeout_seconds = 20},
            {.window_bytes = WindowLayout::window_bytes_with(1), .timeout_seconds = 20}};
  }

  explicit SmallCall(const Rank& rank)
      : rank(rank),
        x(rank.upload(std::vector<float>(size_t{kTokens} * kHidden, 1))),
        out(rank.allocate(int64_t{kTokens} * kHidden * 4)) {
    std::vector<std::int64_t> pairs;
    for (int token = 0; token < kTokens; ++token) pairs.insert(pairs.end(), {0, kExperts - 1});
    ids = rank.upload(pairs);
  }

  DispatchArgs dispatch() const {
    return {.x = {x.get(), kTokens, kHidden, Type::kFloat32},
            .routing = {ids.get(), Routing::Kind::kInt64, 2, kExperts},
            .stream = rank.stream()};
  }

  CombineArgs combine(const Dispatched& got) const {
    return {.y = {got.x.get(), got.rows, kHidden, Type::kFloat32},
            .route = got.route,
            .out = out.get(),
            .stream = rank.stream()};
  }

  std::vector<float> result() const { return rank.download<float>(out, size_t{kTokens} * kHidden); }

  void expect_round_trip(Exchange& exchange) const {
    const Dispatched got = exchange.dispatch(dispatch());
    exchange.combine(combine(got));
    exchange.synchronize();
    EXPECT_THAT(result(), testing::Each(2.0F));
  }

  const Rank& rank;
  Buffer x;
  Buffer out;
  Buffer ids;
};

}  // namespace ferry::test
