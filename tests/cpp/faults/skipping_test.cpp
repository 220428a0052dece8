// Low-latency calls that go on without a silent rank, with no regrouping.
#include <thread>

#include "support/faults.hpp"

namespace ferry::test {
namespace {

using Skipping = BackendTest;
constexpr int kSkipRanks = 4;

/// Each token chooses every rank, and rank r's expert multiplies by 2^r. So a sum says who took part.
class SkippingRank {
 public:
  SkippingRank(Rank& rank, bool push, double timeout_seconds = kSanitized ? 3.0 : 1.5)
      : rank_(rank), exchange_(connect(rank, push, timeout_seconds)) {
    std::vector<int64_t> ids(kRows);
    for (int entry = 0; entry < kRows; ++entry) ids[entry] = entry % kSkipRanks;
    ids_ = rank.upload(ids);
    exchange_.skip_silent_ranks(static_cast<bool*>(flags_.get()));
    rank.barrier();
  }

  void dispatch(bool split) {
    const std::vector<float> x(size_t{kTokens} * kHidden, ++value_);
    rank_.write(x_.get(), x.data(), std::ssize(x) * 4);
    DispatchArgs args{.x = {x_.get(), kTokens, kHidden, Type::kFloat32},
                      .routing = {ids_.get(), Routing::Kind::kInt64, kSkipRanks, kSkipRanks},
                      .stream = rank_.stream()};
    args.capacity = kRows;
    got_ = split ? exchange_.receive(exchange_.send(args), args.stream) : exchange_.dispatch(args);
  }

  void expect_combine(bool split, float weight_sum) {
    const CombineArgs args{.y = {got_.x.get(), got_.rows, kHidden, Type::kFloat32},
                           .route = got_.route,
                           .out = x_.get(),
                           .weights = static_cast<const float*>(weights_.get()),
                           .stream = rank_.stream()};
    split ? exchange_.receive(exchange_.send(args), args.stream) : exchange_.combine(args);
    exchange_.synchronize();
    EXPECT_THAT(rank_.download<float>(x_, size_t{kTokens} * kHidden), testing::Each(value_ * weight_sum));
  }

  void expect_trips(float weight_sum) {
    for (int trip = 0; trip < 4; ++trip) {
      dispatch(trip % 2 == 0);
      expect_combine(trip < 2, weight_sum);
    }
  }

  std::vector<uint8_t> flags() const { return rank_.download<uint8_t>(flags_, kSkipRanks); }
  Exchange& exchange() { return exchange_; }

 private:
  static constexpr int kTokens = 5;
  static constexpr int kHidden = 64;
  static constexpr int kRows = kTokens * kSkipRanks;

  static Exchange connect(Rank& rank, bool push, double timeout_seconds) {
    rank.push = push;
    return rank.connect({.window_bytes = 4 << 20, .timeout_seconds = timeout_seconds});
  }

  Rank& rank_;
  Buffer flags_ = rank_.upload(std::vector<uint8_t>(kSkipRanks));
  Buffer weights_ = rank_.upload(std::vector<float>(kRows, static_cast<float>(1 << rank_.index())));
  Buffer x_ = rank_.allocate(int64_t{kTokens} * kHidden * 4);
  Buffer ids_;
  Exchange exchange_;
  Dispatched got_;
  float value_ = static_cast<float>(100 * rank_.index());
};

TEST_P(Skipping, ALateRankAndTheOthersGoOnApart) {
  for (const bool before_combine : {false, true}) {
    run(kSkipRanks, [&](Rank& rank) {
      SkippingRank own(rank, before_combine);
      const bool late = rank.index() == 1;
      const float weight_sum = late ? 2 : 1 + 4 + 8;
      own.expect_trips(15);
      if (before_combine) own.dispatch(false);
      if (late) rank.barrier();
      if (!before_combine) own.dispatch(false);
      own.expect_combine(false, weight_sum);
      if (!late) rank.barrier();
      // Both sides run at once, so that a stray write of the late rank would corrupt a call of the others.
      own.expect_trips(weight_sum);
      EXPECT_THAT(own.flags(), testing::ElementsAre(late, !late, late, late));
      EXPECT_EQ(own.exchange().skipped(), late ? std::vector({0, 1, 2, 3}) : std::vector({1}));

      rank.barrier();
      own.exchange().exclude({});
      own.expect_trips(15);
      rank.barrier();
    });
  }
}

TEST_P(Skipping, ACallThatCannotSkipFails) {
  run(kSkipRanks, [&](Rank& rank) {
    SkippingRank own(rank, false);
    if (rank.index() != 3) {
      own.expect_trips(1 + 2 + 4);
      own.exchange().skip_silent_ranks(nullptr);
    }
    rank.barrier();
    const auto call = [&] {
      own.dispatch(false);
      own.exchange().synchronize();
    };
    if (rank.index() != 3) {
      // A rank that arrives later is not to blame.
      if (rank.index() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      EXPECT_THAT(call, throws<PeerError>(": rank 3 did not answer an earlier call"));
    }
    rank.barrier();
  });
}

TEST(SkippingOnCpu, ARankThatHasClosedIsSkippedBeforeTheTimeout) {
  run_ranks({}, kSkipRanks, [&](Rank& rank) {
    SkippingRank own(rank, false, 3600);
    own.expect_trips(15);
    if (rank.index() == 3) return;
    own.expect_trips(1 + 2 + 4);
    EXPECT_THAT(own.flags(), testing::ElementsAre(0, 0, 0, 1));
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, Skipping, testing::ValuesIn(node_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
