// Balancing gives every rank the plan and the routing of a plain, serial reference.
#include <numeric>
#include <random>

#include "runtime/balancer.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

using Balance = BackendTest;
using ExpertIds = std::vector<std::int64_t>;

struct BalanceCase {
  static constexpr int kHidden = 4;

  Balancing balancing;
  int topk;
  std::vector<int> tokens;  ///< By rank.
  Routing::Kind kind = Routing::Kind::kInt64;

  int ranks() const { return static_cast<int>(tokens.size()); }
  int experts() const { return static_cast<int>(balancing.num_experts); }
  int per_rank() const { return ceil_div(experts(), ranks()); }
  int slots_per_rank() const { return per_rank() + static_cast<int>(balancing.spare_experts); }
  int slots() const { return ranks() * slots_per_rank(); }
  bool is_map() const { return kind == Routing::Kind::kMap; }
  int columns() const { return is_map() ? experts() : topk; }

  /// A few experts are hot, and some ids are -1 or repeat. A map has e or -1 in column e.
  ExpertIds ids_of(int rank, unsigned seed) const {
    std::mt19937 random(seed * 100 + rank);
    ExpertIds ids(static_cast<size_t>(tokens[rank]) * columns(), -1);
    for (int cell = 0; cell < tokens[rank] * topk; ++cell) {
      const auto popularity = random() % (1 + random() % (1 + random() % experts()));
      const auto expert = static_cast<int>((popularity + seed) % experts());
      if (random() % 8 != 0) ids[is_map() ? cell / topk * experts() + expert : cell] = expert;
    }
    return ids;
  }
};

class ReferencePlan {
 public:
  ReferencePlan(const BalanceCase& given, std::vector<int> nodes, unsigned seed)
      : rows(given.experts()), case_(given), nodes_(std::move(nodes)), seed_(seed) {
    for (int rank = 0; rank < case_.ranks(); ++rank) {
      for (const std::int64_t id : case_.ids_of(rank, seed)) {
        if (id >= 0) ++rows[id];
      }
    }
    const BalanceCall call = make_balance_call(case_.balancing, case_.ranks(), {.topk = 1, .num_experts = 1},
                                               0, BalanceCase::kHidden);
    costs_ = {call.node_cost, call.net_cost};
    plan_ = greedy(1 << 30);
    const int mean = ceil_div(std::reduce(rows.begin(), rows.end()), case_.ranks());
    if (plan_.fullest <= mean + mean / 50) return;
    int needed = plan_.fullest - costs_[0];
    for (const int parts : {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256}) {
      const Plan plan = greedy(mean + mean * parts / 128);
      if (plan.fullest <= needed) {
        plan_ = plan;
        needed = plan.fullest - 1;
      }
      if (plan.reached) break;
    }
  }

  std::vector<int> rows;  ///< By expert.

  const std::vector<std::int32_t>& slot_experts() const { return plan_.slot_experts; }

  ExpertIds slots_of(int rank) const {
    std::vector<int> position(case_.experts());
    ExpertIds ids;
    for (int source = 0; source <= rank; ++source) {
      ids = case_.ids_of(source, seed_);
      for (std::int64_t& id : ids) {
        if (id >= 0) id = plan_.slot_of_row[id][position[id]++];
      }
    }
    return ids;
  }

 private:
  struct Plan {
    std::vector<std::int32_t> slot_experts;
    std::vector<std::vector<int>> slot_of_row;  ///< By expert.
    int fullest = 0;
    bool reached = false;
  };

  Plan greedy(int level) const {
    Plan plan{std::vector<std::int32_t>(case_.slots(), -1), {}};
    std::vector<int> kept = rows;
    std::vector<int> load(case_.ranks());
    std::vector<int> used(case_.ranks());
    for (int expert = 0; expert < case_.experts(); ++expert) {
      const int rank = expert / case_.per_rank();
      const int slot = rank * case_.slots_per_rank() + used[rank]++;
      plan.slot_experts[slot] = expert;
      plan.slot_of_row.emplace_back(rows[expert], slot);
      load[rank] += rows[expert];
    }
    while (true) {
      const auto from = std::ranges::max_element(load) - load.begin();
      plan.fullest = load[from];
      plan.reached = load[from] - level < costs_[0];
      if (plan.reached) return plan;
      const auto first = kept.begin() + from * case_.per_rank();
      const auto hot =
          std::max_element(first, first + std::min<std::ptrdiff_t>(case_.per_rank(), kept.end() - first));
      std::array<int, 2> room{};  // Within the node, and outside it.
      std::array<int, 2> to{};
      for (int rank = 0; rank < case_.ranks(); ++rank) {
        const int far = nodes_[rank] != nodes_[from] ? 1 : 0;
        if (used[rank] == case_.slots_per_rank() || level - load[rank] <= room[far]) continue;
        room[far] = level - load[rank];
        to[far] = rank;
      }
      const auto gain = [&](int far) {
        const int rows_less = std::min({*hot, load[from] - level, room[far]});
        return rows_less >= costs_[far] ? rows_less : 0;
      };
      const int far = gain(1) > 4 * gain(0) ? 1 : 0;
      if (gain(far) == 0) return plan;
      const int amount = std::min(*hot, room[far]);
      const int slot = to[far] * case_.slots_per_rank() + used[to[far]]++;
      plan.slot_experts[slot] = static_cast<int>(hot - kept.begin());
      *hot -= amount;
      std::fill_n(plan.slot_of_row[hot - kept.begin()].begin() + *hot, amount, slot);
      load[from] -= amount;
      load[to[far]] += amount;
    }
  }

  const BalanceCase& case_;
  std::vector<int> nodes_;
  std::array<int, 2> costs_{};
  Plan plan_;
  unsigned seed_;
};

/// One rank's arguments and outputs. A token's row is its rank, and a weight is its cell's index.
struct BalancedCall {
  BalancedCall(Rank& rank, const BalanceCase& given, unsigned seed) : rank(rank), given(given) {
    const ExpertIds ids = given.ids_of(rank.index(), seed);
    std::vector<std::uint8_t> map(ids.size());
    std::ranges::transform(ids, map.begin(), [](std::int64_t id) { return id >= 0 ? 2 : 0; });
    std::vector<float> indices(ids.size());
    std::iota(indices.begin(), indices.end(), 0.0F);
    weights = rank.upload(indices);
    routing = given.is_map()                        ? rank.upload(map)
              : given.kind == Routing::Kind::kInt64 ? rank.upload(ids)
                                                    : rank.upload(std::vector<int>(ids.begin(), ids.end()));
  }

  DispatchArgs args() const {
    return {.x = {x.get(), tokens, BalanceCase::kHidden, Type::kFloat32},
            .routing = {routing.get(), given.kind, given.topk, given.experts()},
            .weights = static_cast<const float*>(weights.get()),
            .stream = rank.stream()};
  }

  BalanceOutputs outputs() const {
    return {out_routing.get(), given.is_map() ? static_cast<float*>(out_weights.get()) : nullptr,
            static_cast<std::int32_t*>(slot_experts.get()), static_cast<std::int32_t*>(expert_rows.get())};
  }

  void expect_routing(const ExpertIds& want) const {
    if (given.kind == Routing::Kind::kInt64) {
      EXPECT_EQ(rank.download<std::int64_t>(out_routing, cells), want);
    } else if (given.kind == Routing::Kind::kInt32) {
      EXPECT_EQ(rank.download<int>(out_routing, cells), std::vector<int>(want.begin(), want.end()));
    } else {
      const std::vector<float> placed = rank.download<float>(out_weights, cells);
      std::vector<std::uint8_t> map(cells);
      for (int cell = 0; cell < std::ssize(want); ++cell) {
        if (want[cell] < 0) continue;
        const std::int64_t at = std::int64_t{cell / given.experts()} * given.slots() + want[cell];
        map[at] = 1;
        ASSERT_EQ(placed[at], static_cast<float>(cell));
      }
      EXPECT_EQ(rank.download<std::uint8_t>(out_routing, cells), map);
    }
  }

  Rank& rank;
  const BalanceCase& given;
  std::int64_t tokens = given.tokens[rank.index()];
  std::int64_t cells = tokens * (given.is_map() ? given.slots() : given.topk);
  Buffer x = rank.upload(std::vector<float>(tokens * BalanceCase::kHidden, static_cast<float>(rank.index())));
  Buffer routing;
  Buffer weights;
  Buffer out_routing = rank.allocate(cells * 8);
  Buffer out_weights = rank.allocate(cells * 4);
  Buffer slot_experts = rank.allocate(given.slots() * std::int64_t{4});
  Buffer expert_rows = rank.allocate(given.per_rank() * std::int64_t{4});
};

Exchange balanced_exchange(Rank& rank, const BalanceCase& given) {
  const Sizing sizing{given.ranks(), given.slots(), BalanceCase::kHidden, given.topk, 64};
  Exchange exchange =
      rank.connect({.window_bytes = window_bytes_for(sizing), .message_bytes = message_bytes_for(sizing)});
  exchange.enable_balancing(given.balancing);
  return exchange;
}

TEST_P(Balance, MatchesTheReference) {
  std::vector<BalanceCase> cases{
      // Uneven experts, a rank without any, and one without tokens.
      {{5, 1}, 3, {40, 0, 7, 23}, Routing::Kind::kInt32},
      {{12, 2}, 2, {9, 370, 20}, Routing::Kind::kMap},
      // A copy costs 19 rows within a node, and 175 between nodes.
      {{40, 2, 320}, 8, {1100, 3, 60, 1}},
      // Too few slots for the lower levels.
      {{100, 1}, 2, {50, 50}},
  };
  // The scratch memory holds only one plan.
  if (!across()) cases.push_back({{8190, 1}, 4, {30, 11}});
  // So many ranks gather their counts with a map.
  if (!across() && backend() == Backend::kCpu) cases.push_back({{66, 2}, 2, std::vector<int>(33, 20)});
  for (const BalanceCase& given : cases) {
    run(given.ranks(), [&](Rank& rank) {
      Exchange exchange = balanced_exchange(rank, given);
      const int first = std::min(rank.index() * given.per_rank(), given.experts());
      std::vector<std::int64_t> totals(std::min(given.per_rank(), given.experts() - first));
      for (const unsigned seed : {0U, 3U}) {
        const ReferencePlan want(given, exchange.nodes(), seed);
        const BalancedCall call(rank, given, seed);
        DispatchArgs args = call.args();
        args.routing = exchange.balance(args, call.outputs());
        exchange.synchronize();
        EXPECT_EQ(args.routing.num_experts, given.slots());
        EXPECT_EQ(rank.download<std::int32_t>(call.slot_experts, given.slots()), want.slot_experts());
        call.expect_routing(want.slots_of(rank.index()));
        const std::vector<int> rows(want.rows.begin() + first,
                                    want.rows.begin() + first + std::ssize(totals));
        EXPECT_EQ(rank.download<int>(call.expert_rows, rows.size()), rows);
        std::ranges::transform(totals, rows, totals.begin(), std::plus());
        // Other tests check the dispatch of any routing, so this one is empty.
        args.x.count = 0;
        args.routing = {.topk = 1, .num_experts = given.ranks()};
        exchange.dispatch(args);
        exchange.synchronize();
      }
      EXPECT_EQ(exchange.stats().expert_rows, totals);
    });
  }
}

TEST_P(Balance, ARefusedDispatchKeepsItsPlan) {
  const BalanceCase given{{4, 1}, 2, {30, 20}};
  run(2, [&](Rank& rank) {
    Exchange exchange = balanced_exchange(rank, given);
    const ReferencePlan want(given, exchange.nodes(), 0);
    const BalancedCall call(rank, given, 0);
    DispatchArgs args = call.args();
    args.align = 0;
    EXPECT_THAT([&] { exchange.balance(args, call.outputs()); }, throws<std::invalid_argument>("align is 0"));
    args.align = 1;
    EXPECT_THAT([&] { exchange.balance(args, {}); },
                throws<std::invalid_argument>("outputs.routing is null"));
    EXPECT_EQ(exchange.stats().dispatches, 0);

    if (rank.index() == 0) {
      DispatchArgs refused = args;
      refused.routing = exchange.balance(args, call.outputs());
      refused.align = 0;
      EXPECT_THROW(exchange.dispatch(refused), std::invalid_argument);
    }
    args.routing = exchange.balance(args, call.outputs());
    const Dispatched got = exchange.dispatch(args);
    EXPECT_EQ(exchange.stats().dispatches, 2);
    call.expect_routing(want.slots_of(rank.index()));
    EXPECT_EQ(got.rows, (std::reduce(want.rows.begin(), want.rows.end()) + 1 - rank.index()) / 2);
  });
}

/// Expert e has the weights 1000 e, 1000 e + 1 and so on. A replica's gradient is its weights.
void check_replicas(Rank& rank, Exchange& exchange, const BalanceCase& given, const Buffer& slot_experts,
                    int columns) {
  const std::vector<int> table = rank.download<int>(slot_experts, given.slots());
  const int first = std::min(rank.index() * given.per_rank(), given.experts());
  const int local = std::min(given.per_rank(), given.experts() - first);
  std::vector<float> own;
  std::vector<float> sums;
  std::vector<float> replicas;
  for (int slot = 0; slot < given.slots_per_rank(); ++slot) {
    const int expert = table[rank.index() * given.slots_per_rank() + slot];
    for (int value = 1000 * expert; expert >= 0 && value < 1000 * expert + columns; ++value) {
      (slot < local ? own : replicas).push_back(static_cast<float>(value));
      if (slot < local) sums.push_back(static_cast<float>(value * std::ranges::count(table, expert)));
    }
  }
  const Buffer weights = rank.upload(own);
  const Replicated got = exchange.replicate({.weights = {weights.get(), local, columns, Type::kFloat32},
                                             .slot_experts = static_cast<const int*>(slot_experts.get()),
                                             .hidden = BalanceCase::kHidden,
                                             .stream = rank.stream()});
  CombineArgs back{.y = got.pieces,
                   .route = got.route,
                   .out = weights.get(),
                   .stream = rank.stream(),
                   .biases = {weights.get()}};
  Buffer totals = weights;
  if (std::ranges::max(exchange.nodes()) > 0 && local > 0) {
    EXPECT_THAT([&] { exchange.combine(back); }, throws<std::invalid_argument>("out overlaps a bias"));
    totals = rank.allocate(std::ssize(own) * 4);
    back.out = totals.get();
  }
  exchange.combine(back);
  exchange.synchronize();
  EXPECT_EQ(got.pieces.count * got.pieces.columns, (given.slots_per_rank() - local) * columns);
  EXPECT_EQ(rank.download<float>(got.weights, replicas.size()), replicas);
  EXPECT_EQ(rank.download<float>(totals, sums.size()), sums);
}

TEST_P(Balance, ReplicatesWeightsAndSumsTheirGradients) {
  // The ranks have 2, 2, 1 and no experts.
  const BalanceCase given{{5, 2}, 2, {40, 0, 7, 23}};
  run(4, [&](Rank& rank) {
    Exchange exchange = balanced_exchange(rank, given);
    const BalancedCall call(rank, given, 1);
    DispatchArgs args = call.args();
    args.routing = exchange.balance(args, call.outputs());
    EXPECT_GT(exchange.dispatch(args).rows, 0);
    exchange.synchronize();
    const ReplicateArgs too_many{.weights = {nullptr, 3, 8}};
    EXPECT_THAT([&] { exchange.replicate(too_many); }, throws<std::invalid_argument>("weights has 3 rows"));
    for (const int columns : {72, 9}) check_replicas(rank, exchange, given, call.slot_experts, columns);
  });
}

TEST_P(Balance, ComparesTheSlotsOfReplicas) {
  const BalanceCase given{{2, 1}, 2, {1, 1}};
  run(2, [&](Rank& rank) {
    Exchange exchange = balanced_exchange(rank, given);
    const Buffer table = rank.upload(std::vector<int>{0, -1, 1, rank.index() - 1});
    const Buffer weights = rank.upload(std::vector<float>(8));
    const auto replicate = [&] {
      const Replicated got = exchange.replicate({.weights = {weights.get(), 1, 8, Type::kFloat32},
                                                 .slot_experts = static_cast<const int*>(table.get()),
                                                 .hidden = BalanceCase::kHidden,
                                                 .stream = rank.stream()});
      exchange.synchronize();
    };
    EXPECT_THAT(replicate, throws<Error>("made a different call: the checksum of slot_experts is"));
    rank.barrier();
  });
}

TEST(BalanceWithANewProcess, FollowsTheNewNodes) {
  const BalanceCase given{{6, 1, 320}, 2, {90, 90, 90}};
  run_ranks({Backend::kCpu, Net::kShuffled}, 3, [&](Rank& rank) {
    rank.adjust = [](Settings& settings) { settings.control_interface = "lo"; };
    rank.cliques = {0, 0, 0};
    std::optional<Exchange> exchange = balanced_exchange(rank, given);
    const ReferencePlan before(given, exchange->nodes(), 0);
    rank.barrier();
    if (rank.index() == 2) exchange.reset();
    rank.barrier();
    if (exchange) exchange->exclude({2});
    rank.cliques = {0, 0, 1};
    const std::string ticket = rank.group().all_gather(rank.index() == 0 ? exchange->invite(2) : "")[0];
    if (exchange) {
      exchange->include({2});
    } else {
      exchange = rank.join(ticket);
      exchange->enable_balancing(given.balancing);
    }
    const ReferencePlan want(given, {0, 0, 1}, 0);
    EXPECT_NE(want.slot_experts(), before.slot_experts());
    const BalancedCall call(rank, given, 0);
    exchange->balance(call.args(), call.outputs());
    EXPECT_EQ(rank.download<std::int32_t>(call.slot_experts, given.slots()), want.slot_experts());
    rank.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(Node, Balance, testing::ValuesIn(node_platforms()), platform_name);
INSTANTIATE_TEST_SUITE_P(Shuffled, Balance, testing::ValuesIn(shuffled_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
