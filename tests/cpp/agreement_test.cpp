// Conditions that every rank must learn of: rows lost to a capacity, a flag, and an argument that differs.
#include "support/faults.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using Agreement = BackendTest;
constexpr int kAgreeingRanks = 4;

TEST_P(Agreement, RowsBeyondACapacityAreAnErrorOnAllRanks) {
  for (const Config& config : SmallCall::both_windows()) {
    run(kAgreeingRanks, [&](Rank& rank) {
      Exchange exchange = rank.connect(config);
      const SmallCall call(rank);
      for (const Layout layout : {Layout::kMasked, Layout::kExpert, Layout::kRank}) {
        DispatchArgs rows = call.dispatch();
        rows.layout = layout;
        rows.capacity = kAgreeingRanks * SmallCall::kTokens - (rank.index() == 3 ? 2 : 0);
        const auto round_trip = [&] {
          const Dispatched got = exchange.dispatch(rows);
          CombineArgs sums = call.combine(got);
          sums.rank_partials = layout == Layout::kMasked;
          layout == Layout::kRank ? exchange.combine(sums)
                                  : exchange.receive(exchange.send(sums), rank.stream());
          exchange.synchronize();
        };
        EXPECT_THAT(round_trip, throws<Error>(rank.index() == 3
                                                  ? "capacity is 166, and a dispatch brought this rank 2 rows"
                                                  : "brought rank 3 more rows",
                                              "drop=True"));
        EXPECT_THAT(call.result(), testing::Each(testing::IsNan()));

        rows.drop = true;
        round_trip();
        EXPECT_EQ(call.result().front(), 2);
        EXPECT_EQ(call.result().back(), rank.index() == 3 ? 1 : 2);
      }
      call.expect_round_trip(exchange);
      rank.barrier();
    });
  }
}

TEST_P(Agreement, RowsBeyondACapacityAreAnErrorWithoutACombine) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    DispatchArgs rows = call.dispatch();
    rows.capacity = 83;
    const Dispatched got = exchange.dispatch(rows);
    EXPECT_THAT([&] { exchange.synchronize(); }, throws<Error>("capacity is 83"));
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

TEST_P(Agreement, AllRanksSeeAFlag) {
  for (const Config& config : SmallCall::both_windows()) {
    run(kAgreeingRanks, [&](Rank& rank) {
      Exchange exchange = rank.connect(config);
      const SmallCall call(rank);
      const Dispatched got = exchange.dispatch(call.dispatch());
      for (const int raiser : {-1, 0, 3, -1, 2}) {
        CombineArgs sums = call.combine(got);
        sums.flag = rank.index() == raiser;
        sums.rank_partials = raiser == 2;
        exchange.combine(sums);
        EXPECT_EQ(exchange.flag_heard(), raiser >= 0);
        EXPECT_THAT(call.result(), testing::Each(2.0F));
      }
      rank.barrier();
    });
  }
}

TEST_P(Agreement, AllRanksLearnOfUnexpectedRanks) {
  run(kAgreeingRanks, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    // Each pair is the rank whose map is wrong, and the wrong entry of its last token.
    for (const auto& [wrong, entry] : {std::pair{-1, 0}, {1, 0}, {-1, 0}, {3, 2}}) {
      std::vector<uint8_t> map;
      for (int token = 0; token < SmallCall::kTokens; ++token) map.insert(map.end(), {1, 0, 0, 1});
      if (rank.index() == wrong) map[map.size() - kAgreeingRanks + entry] ^= 1;
      const Buffer expected = rank.upload(map);
      DispatchArgs rows = call.dispatch();
      rows.expected_ranks = expected.get();
      const Dispatched got = exchange.dispatch(rows);
      exchange.synchronize();
      EXPECT_EQ(got.flagged, wrong >= 0);
    }
    rank.barrier();
  });
}

TEST_P(Agreement, AMismatchNamesTheArgumentAndBothValues) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::both_windows()[0]);
    exchange.set_step(0);
    const SmallCall call(rank);
    const Buffer scale = rank.upload(std::vector{rank.index() == 0 ? 2688.0F : 336.0F});
    const bool second = rank.index() == 1;
    const auto nvfp4 = [&](DispatchArgs& rows) {
      rows.quantize = Quantize::kNvFp4;
      rows.global_scale = static_cast<const float*>(scale.get());
    };
    const std::vector<std::pair<std::function<void(DispatchArgs&)>, std::string>> cases{
        {[&](DispatchArgs& rows) { rows.routing.num_experts += second ? 2 : 0; },
         "num_experts is 12 on rank 0 and 14 on rank 1."},
        {[&](DispatchArgs& rows) { rows.quantize = second ? Quantize::kFp8 : Quantize::kFp8Pow2; },
         "quantize is fp8_pow2 on rank 0 and fp8 on rank 1."},
        {[&](DispatchArgs& rows) { rows.agreed = second ? "a=1;b=2" : "a=1"; },
         "b is not given on rank 0 and 2 on rank 1."},
        {nvfp4, "global_scale is 2688 on rank 0 and 336 on rank 1."},
        {[&](DispatchArgs& rows) { nvfp4(rows), rows.capacity = 84; },
         "global_scale is 2688 on rank 0 and 336"}};
    for (const auto& [change, message] : cases) {
      DispatchArgs rows = call.dispatch();
      change(rows);
      const auto dispatch = [&] {
        const Dispatched got = exchange.dispatch(rows);
        exchange.synchronize();
      };
      EXPECT_THAT(dispatch, throws<Error>("made a different call: " + message));
      exchange.exclude({});
    }
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

TEST_P(Agreement, AllRanksQuantizeACombineOrNone) {
  for (const Config& config : SmallCall::both_windows()) {
    run(2, [&](Rank& rank) {
      Exchange exchange = rank.connect(config);
      const SmallCall call(rank);
      const Dispatched got = exchange.dispatch(call.dispatch());
      CombineArgs sums = call.combine(got);
      if (rank.index() == 1) sums.quantize = Quantize::kFp8;
      const auto combine = [&] {
        exchange.combine(sums);
        exchange.synchronize();
      };
      EXPECT_THAT(combine, throws<Error>("quantize is none on rank 0 and fp8 on rank 1."));
      rank.barrier();
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, Agreement, testing::ValuesIn(simulated_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
