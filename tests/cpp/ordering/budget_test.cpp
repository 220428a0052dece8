// Holds each kind of call to a budget of what one GPU hides and a link within a node makes slow: dependent
// remote round trips, polls of remote memory, and system fences. `Cost` says how they are counted.
#include "common/text.hpp"
#include "ordering/checked_node.hpp"

namespace ferry::test {
namespace {

constexpr int kBudgetRanks = 3;
constexpr int kTaggedBatch = 2;
constexpr int kPlainBatch = kMaxTaggedTokens + 4;

struct Calls {
  int tokens = 0;
  bool low_latency = true;
  Layout layout = Layout::kExpert;
  bool direct = false;  ///< Whether the combine's rows lie in the window.
  bool split = false;
  bool push = false;
  bool local_pass = false;
  bool across = false;  ///< Nodes of two ranks and of one.
  Summation summation = Summation::kByRank;
};

struct Costs {
  Cost dispatch;
  Cost combine;
};

/// The most that any rank pays in the last of three round trips, by when every slot has been used before.
Costs costs_of(const Calls& calls) {
  constexpr int kHidden = 128;
  constexpr int kExperts = 6;
  // The small window takes several phases of its rings.
  Sizing sizing{kBudgetRanks, kExperts, kHidden, 2,
                calls.low_latency || calls.local_pass || calls.push ? 64 : 1};
  if (calls.across) sizing.max_tokens = calls.tokens;
  Config config{.window_bytes = window_bytes_for(sizing), .direct_bytes = 1 << 20};
  if (calls.across) config.ranks_per_node = 2;
  const Findings findings = run_checked_node(
      {.ranks = kBudgetRanks, .config = config, .push = calls.push, .local_pass = calls.local_pass},
      [&](Rank& rank, Exchange& exchange) {
        std::vector<int32_t> pairs;
        for (int token = 0; token < calls.tokens; ++token) {
          pairs.insert(pairs.end(), {token % kExperts, (token + 3) % kExperts});
        }
        const Buffer ids = rank.upload(pairs);
        const Buffer weights = rank.upload(std::vector<float>(kBudgetRanks * pairs.size(), 1));
        const Buffer x = rank.allocate(int64_t{2} * calls.tokens * kHidden);
        DispatchArgs args{.x = {x.get(), calls.tokens, kHidden, Type::kBFloat16},
                          .routing = {ids.get(), Routing::Kind::kInt32, 2, kExperts},
                          .weights = static_cast<const float*>(weights.get()),
                          .layout = calls.layout};
        if (calls.low_latency) args.capacity = kBudgetRanks * std::ssize(pairs);
        const Buffer y = exchange.allocate(config.direct_bytes);
        for (int trip = 0; trip < 3; ++trip) {
          const Dispatched got =
              calls.split ? exchange.receive(exchange.send(args)) : exchange.dispatch(args);
          CombineArgs back{.y = {calls.direct ? y.get() : got.x.get(), got.rows, kHidden, Type::kBFloat16},
                           .route = got.route,
                           .out = x.get()};
          back.summation = calls.summation;
          calls.split ? exchange.receive(exchange.send(back)) : exchange.combine(back);
        }
      });
  EXPECT_THAT(findings.races, testing::IsEmpty());
  const auto most_in = [&](uint64_t epoch) {
    Cost most;
    for (const auto& costs : findings.costs) {
      for (const auto count : {&Cost::round_trips, &Cost::remote_polls, &Cost::releases, &Cost::acquires}) {
        most.*count = max(most.*count, costs.at(epoch).*count);
      }
    }
    return most;
  };
  return {most_in(5), most_in(6)};
}

void expect_within(const Cost& cost, const Cost& budget, const char* call) {
  EXPECT_LE(cost.round_trips, budget.round_trips) << call;
  EXPECT_LE(cost.remote_polls, budget.remote_polls) << call;
  EXPECT_LE(cost.releases, budget.releases) << call;
  EXPECT_LE(cost.acquires, budget.acquires) << call;
}

/// Runs both layouts, direct and staged, and whole and in halves.
void expect_budgets(Calls calls, const std::function<Costs(const Calls&)>& budget_of) {
  for (int bits = 0; bits < 8; ++bits) {
    calls.layout = (bits & 1) != 0 ? Layout::kRank : Layout::kExpert;
    calls.direct = (bits & 2) != 0;
    calls.split = (bits & 4) != 0;
    SCOPED_TRACE(concat(calls.layout == Layout::kRank ? "by rank" : "by expert",
                        calls.direct ? ", direct" : ", staged", calls.split ? ", in halves" : ", whole",
                        calls.push ? ", pushed" : ", pulled"));
    const Costs costs = costs_of(calls);
    const Costs budget = budget_of(calls);
    expect_within(costs.dispatch, budget.dispatch, "dispatch");
    expect_within(costs.combine, budget.combine, "combine");
  }
}

/// The acquires are for the slot and the headers.
TEST(Budgets, TaggedCalls) {
  constexpr Cost kBudget{.round_trips = 0, .remote_polls = 0, .releases = 0, .acquires = 2};
  for (const bool push : {false, true}) {
    expect_budgets({.tokens = kTaggedBatch, .push = push}, [&](const Calls& /*calls*/) {
      return Costs{kBudget, kBudget};
    });
  }
}

/// One release precedes the header, unless the rows are read in place. Acquires are for the
/// slot, the headers, and the readers of rows in place. A whole dispatch also waits for its own blocks: to
/// send the header, and to copy its own tokens.
TEST(Budgets, PlainLowLatencyCalls) {
  const auto budget = [](const Calls& calls) {
    const bool in_place = calls.direct && !calls.split;
    return Costs{{calls.push ? 0 : 1, 0, 1, calls.split ? 2 : 4},
                 {in_place ? 1 : 0, 0, in_place ? 0 : 1, in_place ? 3 : 2}};
  };
  for (const bool push : {false, true}) expect_budgets({.tokens = kPlainBatch, .push = push}, budget);
}

/// The rings are for ranks that have no link between them, so these are only the present figures, for 64
/// tokens. They change with the order in which the warps run, so the fences have a tenth to spare. The polls
/// count the ring's flags, and so follow the window's size.
TEST(Budgets, HighThroughputCalls) {
  expect_budgets({.tokens = 64, .low_latency = false}, [](const Calls& calls) {
    const bool in_place = calls.direct;
    return Costs{{11, 66, 50, 54}, in_place ? Cost{1, 0, 5, 4} : Cost{2, 40, 80, 80}};
  });
}

/// No remote polls, and two releases for the one round, in which a rank sends 340 rows. A dispatch's round
/// trips and its other fences are those of planning. A combine's others are for its header and its slot.
TEST(Budgets, CallsWithALocalPass) {
  const auto budget = [](const Calls& /*calls*/) { return Costs{{26, 0, 12, 32}, {1, 0, 4, 6}}; };
  expect_budgets({.tokens = 256, .low_latency = false, .local_pass = true}, budget);
}

/// No remote polls, and two releases a round, for 340 rows in all. Only planning reads a peer's memory.
TEST(Budgets, PushedHighThroughputCalls) {
  const auto budget = [](const Calls& /*calls*/) { return Costs{{26, 0, 24, 46}, {0, 0, 10, 10}}; };
  expect_budgets({.tokens = 256, .low_latency = false, .push = true}, budget);
}

/// With a local pass, such a combine is pushed, or read in place.
TEST(Budgets, CombinesThatRoundOnce) {
  Calls calls{.tokens = 256, .low_latency = false, .local_pass = true, .summation = Summation::kOnce};
  expect_within(costs_of(calls).combine, {0, 0, 10, 10}, "staged");
  calls.direct = true;
  expect_within(costs_of(calls).combine, {1, 0, 4, 4}, "direct");
}

/// No remote polls, and at most one release for 16 rows, with those of planning and of the messages.
TEST(Budgets, HighThroughputCallsAcrossNodes) {
  constexpr int kTokens = 1024;
  constexpr int kReleases = kTokens * 2 * (kBudgetRanks - 1) / kBudgetRanks / 16;
  const Costs costs = costs_of({.tokens = kTokens, .low_latency = false, .across = true});
  expect_within(costs.dispatch, {20, 0, kReleases, 70}, "dispatch");
  expect_within(costs.combine, {0, 0, kReleases, 24}, "combine");
}

}  // namespace
}  // namespace ferry::test
