// What a caller may change between a dispatch and a combine, and between the halves of that.
#include "support/faults.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using ChangedInputs = BackendTest;
constexpr int kInputRanks = 3;
constexpr int64_t kAllTokens = int64_t{kInputRanks} * SmallCall::kTokens;

template <class T>
Buffer for_each_token(const Rank& rank, std::vector<T> columns) {
  std::vector<T> all;
  for (int token = 0; token < SmallCall::kTokens; ++token) {
    all.insert(all.end(), columns.begin(), columns.end());
  }
  return rank.upload(all);
}

TEST_P(ChangedInputs, AreReadLateOnlyInTheSmallerWindow) {
  if (across()) GTEST_SKIP() << "the messages decide too";
  for (const bool smaller : {false, true}) {
    run(kInputRanks, [&](Rank& rank) {
      Exchange exchange = rank.connect(SmallCall::both_windows()[smaller ? 1 : 0]);
      const SmallCall call(rank);
      const CombineArgs sums = call.combine(exchange.dispatch(call.dispatch()));
      EXPECT_EQ(exchange.receive_reads_input(sums, SmallCall::kTokens), smaller);
      exchange.synchronize();
      rank.barrier();
    });
  }
}

TEST_P(ChangedInputs, ASplitCombineWithACopyReadsNothingLate) {
  for (int variant = 0; variant < 4; ++variant) {
    const Config config = SmallCall::both_windows()[variant % 2];
    run(kInputRanks, [&](Rank& rank) {
      rank.push = variant >= 2;
      Exchange exchange = rank.connect(config);
      const SmallCall call(rank);
      DispatchArgs rows = call.dispatch();
      rows.layout = Layout::kMasked;
      rows.capacity = kAllTokens;
      const Dispatched got = exchange.dispatch(rows);
      exchange.synchronize();
      const int64_t values = got.rows * SmallCall::kHidden;
      const std::vector<float> zeros(values);
      // The last expert gives 8, and the first 1.
      const std::vector<float> results(values, rank.index() == 0 ? 1 : 8);
      const Buffer copy = rank.allocate(values * 4);
      const Buffer scratch = rank.allocate(int64_t{SmallCall::kTokens} * 2 * 4);
      const int last = SmallCall::kExperts - 1;
      const std::vector<std::pair<std::vector<int32_t>, float>> cases{{{0, last}, 2 + 3 * 8},
                                                                      {{last, 0}, 2 * 8 + 3},
                                                                      {{-1, last}, 3 * 8},
                                                                      {{last}, 2 * 8},
                                                                      {{-1, -1, 0}, 5}};

      for (const auto& [columns, sum] : cases) {
        rank.write(got.x.get(), results.data(), values * 4);
        const Buffer ids = for_each_token(rank, columns);
        std::vector<float> column_weights{2, 3, 5};
        column_weights.resize(columns.size());
        const Buffer weights = for_each_token(rank, column_weights);
        CombineArgs sums = call.combine(got);
        sums.summation = Summation::kOnce;
        sums.rank_partials = true;
        sums.topk_weights = static_cast<const float*>(weights.get());
        sums.given_ids = {{ids.get(), Routing::Kind::kInt32, std::ssize(columns)},
                          static_cast<float*>(scratch.get())};
        exchange.combine(sums);
        exchange.synchronize();
        EXPECT_THAT(call.result(), testing::Each(sum));

        sums.copy = {copy.get()};
        const Pending<void> pending = exchange.send(sums);
        rank.write(got.x.get(), zeros.data(), values * 4);
        for (const Buffer& entries : {ids, weights}) {
          rank.write(entries.get(), zeros.data(), SmallCall::kTokens * std::ssize(columns) * 4);
        }
        exchange.receive(pending, rank.stream());
        exchange.synchronize();
        EXPECT_THAT(call.result(), testing::Each(sum));
      }
      rank.barrier();
    });
  }
}

TEST_P(ChangedInputs, ARepeatReturnsTheTrueCountsAndIds) {
  for (const Config& config : SmallCall::both_windows()) {
    run(kInputRanks, [&](Rank& rank) {
      Exchange exchange = rank.connect(config);
      const SmallCall call(rank);
      constexpr size_t kLocal = SmallCall::kExperts / kInputRanks;
      for (const int64_t capacity : {int64_t{-1}, kAllTokens + 5, kAllTokens - 5}) {
        DispatchArgs rows = call.dispatch();
        rows.layout = Layout::kRank;
        rows.drop = true;
        if (capacity >= 0) rows.capacity = capacity;
        const Dispatched first = exchange.dispatch(rows);
        const auto outputs = [&](const Dispatched& got) {
          return std::tuple(rank.download<int32_t>(got.counts, kLocal),
                            rank.download<int32_t>(got.overflow, 1),
                            rank.download<int64_t>(got.topk_idx, got.rows * 2));
        };
        const auto before = outputs(first);
        const std::vector<int64_t> junk(kAllTokens * 4, 77);
        rank.write(first.counts.get(), junk.data(), kLocal * 4);
        rank.write(first.overflow.get(), junk.data(), 4);
        rank.write(first.topk_idx.get(), junk.data(), first.rows * 16);

        rows.route = first.route;
        rows.counted = true;
        EXPECT_EQ(outputs(exchange.dispatch(rows)), before);
      }
      rank.barrier();
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, ChangedInputs, testing::ValuesIn(simulated_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
