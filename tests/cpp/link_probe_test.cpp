// The probe behind `ferry doctor`'s figures for the link. No test judges its times.
#include "kernels/link_probe.hpp"

#include "support/simulated_warp.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using LinkMeasurement = BackendTest;

TEST_P(LinkMeasurement, CoversOwnMemoryAndTheNextRanks) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const std::vector<LinkCosts> costs = exchange.measure_link(rank.group());
    ASSERT_EQ(costs.size(), 2U);
    for (int step = 0; step < 2; ++step) {
      EXPECT_EQ(costs[step].target, (rank.index() + step) % 2);
      EXPECT_TRUE(costs[step].verified);
    }
    EXPECT_THAT(
        [&] {
          exchange.measure_link({0, 3, {}});
        },
        throws<std::invalid_argument>("group has rank 0 of 3"));
    SmallCall(rank).expect_round_trip(exchange);
    rank.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, LinkMeasurement, testing::ValuesIn(node_platforms()), platform_name);

/// Only the probe's work moves its clock: 10 ns for a dependent load, 1 for a vector read, 2 for one written,
/// and for a fence 100 and 3 for each write since the last.
struct ModelWarp : SimulatedWarp<1> {
  using SimulatedWarp::SimulatedWarp;

  int64_t now_ns() const { return time; }
  int32_t load_flag(const int32_t* flag) {
    time += 10;
    return *flag;
  }
  Vector load_once(const Vector* from) {
    time += 1;
    return *from;
  }
  void store_once(Vector* to, const Vector& vector) {
    time += 2;
    ++outstanding;
    if (to != lost) *to = vector;
  }
  void release() { time += 100 + 3 * std::exchange(outstanding, 0); }

  int64_t time = 0;
  int64_t outstanding = 0;
  const Vector* lost = nullptr;
};

TEST(LinkProbe, TimesEachCostApartAndNoticesALostWrite) {
  using Call = LinkProbeCall;
  std::vector<Vector> memory(Call::kVectors);
  SimulatedBlock block(1);
  ModelWarp warp(block, 0, 0, 1, 0);
  LinkProbeResult result;
  Call call{memory.data(), 1, &result};
  LinkProbe(warp, call).run();
  EXPECT_TRUE(result.verified);
  EXPECT_EQ(result.write_ns, 5 * Call::kVectors + 100);
  EXPECT_EQ(result.read_ns, Call::kVectors);
  EXPECT_EQ(result.loads_ns, 10 * Call::kLoads);
  EXPECT_EQ(result.idle_fences_ns, 100 * Call::kFences);
  EXPECT_EQ(result.fences_ns, (100 + 3 * Call::kVectorsPerFence) * Call::kFences);

  warp.lost = &memory.back();
  ++call.serial;
  LinkProbe(warp, call).run();
  EXPECT_FALSE(result.verified);
}

}  // namespace
}  // namespace ferry::test
