// Rows travel between the halves of a call, for every batch that an exchange is sized for.
#include <bit>
#include <set>
#include <thread>

#include "common/text.hpp"
#include "net/network_region.hpp"
#include "runtime/sizing.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

enum class Skew { kEven, kToOneRank, kToOneNode };

Config sized_for(const Sizing& sizing, bool round_once = false) {
  return {.window_bytes = window_bytes_for(sizing),
          .timeout_seconds = 200,
          .message_bytes = message_bytes_for(sizing),
          .low_latency = sizing,
          .low_latency_round_once = round_once};
}

/// One rank's batch. Each row holds one small integer, so that all sums of rows are exact.
class Batch {
 public:
  Batch(const Rank& rank, const Sizing& sizing, Skew skew, bool round_once = false)
      : rank_(rank), sizing_(sizing), round_once_(round_once), partials_(sizing.max_tokens) {
    const int64_t per_rank = sizing.num_experts / sizing.ranks;
    std::vector<int64_t> ids;
    std::vector<uint16_t> x;
    for (int64_t token = 0; token < sizing.max_tokens; ++token) {
      std::vector<int64_t>& ranks = partials_[token];
      for (int64_t column = 0; column < sizing.topk; ++column) {
        int64_t id =
            (rank.index() * 5 + token * 3 + column * (sizing.num_experts / sizing.topk)) % sizing.num_experts;
        if (skew == Skew::kToOneRank) id = column < per_rank ? column : -1;
        if (skew == Skew::kToOneNode) id = column % sizing.ranks * per_rank + column / sizing.ranks;
        ids.push_back(id);
        if (id >= 0 && (round_once || std::ranges::count(ranks, id / per_rank) == 0)) {
          ranks.push_back(id / per_rank);
        }
      }
      x.insert(x.end(), sizing.hidden, row_value(token, 1));
    }
    ids_ = rank.upload(ids);
    x_ = rank.upload(x);
    out_ = rank.allocate(std::ssize(x) * 2);
  }

  DispatchArgs dispatch() const {
    return {.x = {x_.get(), sizing_.max_tokens, sizing_.hidden},
            .routing = {ids_.get(), Routing::Kind::kInt64, sizing_.topk, sizing_.num_experts},
            .layout = round_once_ ? Layout::kExpert : Layout::kRank,
            .capacity = sizing_.ranks * sizing_.max_tokens * (round_once_ ? sizing_.topk : 1),
            .stream = rank_.stream()};
  }

  CombineArgs combine(const Dispatched& got) const {
    return {.y = {got.x.get(), got.rows, sizing_.hidden},
            .route = got.route,
            .out = out_.get(),
            .stream = rank_.stream(),
            .summation = round_once_ ? Summation::kOnce : Summation::kByRank};
  }

  /// The rank that each partial of each token comes from.
  const std::vector<std::vector<int64_t>>& partials() const { return partials_; }

  void check_sums() const {
    std::vector<uint16_t> want;
    for (int64_t token = 0; token < sizing_.max_tokens; ++token) {
      want.insert(want.end(), sizing_.hidden, row_value(token, std::ssize(partials_[token])));
    }
    EXPECT_TRUE(rank_.download<uint16_t>(out_, want.size()) == want) << "rank " << rank_.index();
    const std::vector<uint16_t> zeros(want.size());
    rank_.write(out_.get(), zeros.data(), std::ssize(zeros) * 2);
  }

 private:
  /// In BF16.
  uint16_t row_value(int64_t token, int64_t times) const {
    const auto value = static_cast<float>((1 + (rank_.index() * 7 + token) % 31) * times);
    return static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16);
  }

  const Rank& rank_;
  const Sizing sizing_;
  const bool round_once_;
  std::vector<std::vector<int64_t>> partials_;
  Buffer ids_;
  Buffer x_;
  Buffer out_;
};

int64_t sum_over_ranks(const Rank& rank, int64_t value) {
  int64_t sum = 0;
  for (const std::string& each : rank.group().all_gather(std::to_string(value))) sum += std::stoll(each);
  return sum;
}

/// Waits until the group has moved so many more `rows` than `before`, with no receive half to help it.
void expect_moved(const Rank& rank, Exchange& exchange, int64_t Stats::*bytes, const Stats& before,
                  int64_t rows, int64_t row_bytes) {
  const int64_t wanted = sum_over_ranks(rank, rows) * row_bytes;
  int64_t moved = 0;
  for (int attempt = 0; attempt < 500 && moved < wanted; ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    moved = sum_over_ranks(rank, exchange.stats().*bytes - before.*bytes);
  }
  EXPECT_GT(wanted, 0);
  EXPECT_GE(moved, wanted);
}

void expect_overlap(Platform platform, const Sizing& sizing, std::vector<Skew> skews,
                    bool round_once = false) {
  run_ranks(platform, static_cast<int>(sizing.ranks), [&](Rank& rank) {
    const bool across = platform.net != Net::kNone;
    rank.push = !across || sizing.topk == 2;
    Exchange exchange = rank.connect(sized_for(sizing, round_once));
    const std::vector<int> nodes = exchange.nodes();
    const auto place_of = [&](int64_t other) { return across ? nodes[other] : other; };
    const auto bytes = across ? &Stats::net_bytes_sent : &Stats::link_bytes;
    for (const Skew skew : skews) {
      const Batch batch(rank, sizing, skew, round_once);
      int64_t rows = 0;
      int64_t partials = 0;
      for (const std::vector<int64_t>& ranks : batch.partials()) {
        std::set<int64_t> places;
        for (const int64_t other : ranks) {
          if (place_of(other) == place_of(rank.index())) continue;
          places.insert(place_of(other));
          ++partials;
        }
        rows += std::ssize(places);
      }

      Stats before = exchange.stats();
      const Pending<Dispatched> dispatching = exchange.send(batch.dispatch());
      expect_moved(rank, exchange, bytes, before, rows, sizing.hidden * 2);
      const Dispatched got = exchange.receive(dispatching, rank.stream());
      before = exchange.stats();
      const Pending<void> combining = exchange.send(batch.combine(got));
      expect_moved(rank, exchange, bytes, before, partials, sizing.hidden * 2);
      exchange.receive(combining, rank.stream());
      batch.check_sums();
      EXPECT_EQ(exchange.stats().fallbacks, 0);
    }
    rank.barrier();
  });
}

const std::vector kAllSkews{Skew::kEven, Skew::kToOneRank, Skew::kToOneNode};

using Overlap = BackendTest;

TEST_P(Overlap, HoldsFor1024Tokens) {
  const bool slow = backend() == Backend::kWarps;
  expect_overlap(GetParam(), {4, 32, slow ? 16 : 1024, 8, 1024},
                 slow ? std::vector{Skew::kToOneRank} : kAllSkews);
}

TEST_P(Overlap, HoldsIfPacketsArePushedAndTokensHaveTwoExperts) {
  expect_overlap(GetParam(), {6, 12, 1024, 2, backend() == Backend::kWarps ? 20 : 300}, kAllSkews);
}

TEST_P(Overlap, HoldsForACombineThatRoundsOnce) {
  expect_overlap(GetParam(), {4, 16, 2048, 4, backend() == Backend::kWarps ? 20 : 128}, kAllSkews, true);
}

/// Each combine fills all outboxes, so that the inboxes hold only two of them.
TEST_P(Overlap, FourOfTheLargestCallsCanBeOpen) {
  const Sizing sizing{4, 8, 256, 2, 12};
  run(4, [&](Rank& rank) {
    Config config = sized_for(sizing);
    config.message_bytes = min_message_bytes(sizing);
    config.timeout_seconds = 20;
    Exchange exchange = rank.connect(config);
    const std::vector<Batch> batches{
        {rank, sizing, Skew::kToOneRank}, {rank, sizing, Skew::kEven}, {rank, sizing, Skew::kToOneRank}};
    std::vector<Dispatched> got;
    got.reserve(batches.size());
    for (const Batch& batch : batches) got.push_back(exchange.dispatch(batch.dispatch()));
    for (const int last : {0, 1, 2}) {
      std::vector<Pending<void>> open;
      open.reserve(got.size());
      for (size_t i = 0; i < got.size(); ++i) open.push_back(exchange.send(batches[i].combine(got[i])));
      const Batch batch(rank, sizing, Skew::kEven);
      DispatchArgs args = batch.dispatch();
      if (last == 1) args.capacity.reset();
      if (last == 2) {
        exchange.receive(exchange.send(batches[0].combine(got[0])), rank.stream());
        batches[0].check_sums();
      } else {
        const Dispatched fourth = exchange.dispatch(args);
        exchange.receive(open[0], rank.stream());
        open[0] = exchange.send(batch.combine(fourth));
      }
      for (const int i : {2, 0, 1}) exchange.receive(open[i], rank.stream());
      for (const Batch& each : batches) each.check_sums();
      if (last != 2) batch.check_sums();
    }
    EXPECT_EQ(exchange.stats().fallbacks, 0);
    rank.barrier();
  });
}

TEST_P(Overlap, CallsThatFallBackAreCounted) {
  run(3, [](Rank& rank) {
    Exchange exchange = rank.connect(sized_for({3, 6, 16, 2, 16}));
    const auto fallbacks_after = [&](int64_t tokens, bool splits) {
      const Batch batch(rank, {3, 6, 16, 2, tokens}, Skew::kEven);
      const Dispatched got = exchange.receive(exchange.send(batch.dispatch()), rank.stream());
      splits ? exchange.receive(exchange.send(batch.combine(got)), rank.stream())
             : exchange.combine(batch.combine(got));
      batch.check_sums();
      return exchange.stats().fallbacks;
    };
    EXPECT_EQ(fallbacks_after(16, true), 0);
    EXPECT_EQ(fallbacks_after(600, true), 2);
    EXPECT_EQ(fallbacks_after(8, rank.index() != 0), 2);
    // Across nodes, a whole call of this size has each node sum its partials.
    EXPECT_EQ(fallbacks_after(16, rank.index() != 0), across() && rank.index() != 0 ? 3 : 2);
    rank.barrier();
  });
}

TEST_P(Overlap, AnotherCallIsNamedAmongPacketsOfSeveralMessages) {
  const Sizing sizing{4, 8, 256, 2, 12};
  run(4, [&](Rank& rank) {
    Config config = sized_for(sizing);
    config.message_bytes = min_message_bytes(sizing);
    Exchange exchange = rank.connect(config);
    const Batch batch(rank, sizing, Skew::kEven);
    const Dispatched got = exchange.dispatch(batch.dispatch());
    exchange.synchronize();
    rank.barrier();
    const auto call = [&] {
      if (rank.index() < 2) {
        exchange.receive(exchange.send(batch.combine(got)), rank.stream());
      } else {
        exchange.dispatch(batch.dispatch());
      }
      exchange.synchronize();
    };
    EXPECT_THAT(call, throws<Error>("made a different call"));
    rank.barrier();
  });
}

std::vector<Platform> overlap_platforms() {
  std::vector<Platform> platforms;
  for (const Backend backend : {Backend::kCpu, Backend::kWarps, Backend::kCuda}) {
    platforms.push_back({backend});
    platforms.push_back({backend, Net::kShuffled, 2});
  }
  platforms.push_back({Backend::kOneLane, Net::kShuffled});
  platforms.push_back({Backend::kCpu, Net::kTcp, 2});
  return platforms;
}

INSTANTIATE_TEST_SUITE_P(, Overlap, testing::ValuesIn(overlap_platforms()), platform_name);

TEST(OverlapAtScale, DeepSeekOnFourNodes) {
  if (kSanitized) GTEST_SKIP() << "too large for a sanitizer's shadow";
  expect_overlap({Backend::kCpu, Net::kShuffled, 8}, {32, 256, 7168, 8, 128}, {Skew::kToOneRank});
}

TEST(OverlapAtScale, ThirtyTwoNodesWith1024Tokens) {
  if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer";
  expect_overlap({Backend::kCpu, Net::kShuffled, 2}, {64, 256, 16, 8, 1024}, {Skew::kEven, Skew::kToOneRank});
}

/// Sizes both calls as rank 0 would, and returns the bytes of its window and its message memory.
int64_t expect_room(const Sizing& sizing, bool round_once, bool push) {
  SCOPED_TRACE(concat(sizing.ranks, " ranks, ", sizing.max_tokens, " tokens, top-", sizing.topk));
  const Nodes nodes({std::vector<int>(sizing.ranks), ""}, 8);
  const Config config = sized_for(sizing, round_once);
  const LowLatencySizes sizes = low_latency_sizes(config, nodes, push);
  Node node;
  node.ranks = 8;
  node.group_ranks = nodes.ranks();
  node.push = push;
  node.sized_tokens = sizes.tokens;
  node.layout = layout_for(config, sizes);
  NetworkRegionPlan plan;
  if (node.across()) {
    plan = plan_net_region(nodes, 0, node.layout, config.message_bytes, sizes);
    node.net = plan.net;
    node.layout.net_region_bytes = NetworkRegionPlan::kRegionBytes;
  }

  DispatchCall dispatch;
  RouteView& route = dispatch.plan.route;
  route.shape = check_shape({nullptr, Routing::Kind::kInt64, sizing.topk, sizing.num_experts}, nodes.ranks(),
                            Layout::kExpert);
  route.shape.node_ranks = 8;
  route.tokens = static_cast<int32_t>(sizing.max_tokens);
  dispatch.fields[0].bytes = sizing.hidden * 2;
  fit_dispatch(node, dispatch);
  EXPECT_TRUE(makes_packet(node, dispatch));
  EXPECT_LE(dispatch.summary.words * sizing.ranks, Summary::kMaxWords);

  CombineCall combine;
  combine.route = route;
  combine.row_bytes = sizing.hidden * 2;
  combine.summation = round_once ? Summation::kOnce : Summation::kByRank;
  fit_combine(node, false, true, combine);
  EXPECT_TRUE(combine.may_be_low_latency());
  if (node.across()) {
    const int32_t length = 8 * route.tokens;
    const Chunks chunks = combine.packets.chunks(route.tokens, length);
    const int32_t entries = chunks.length(length, 0);
    const int32_t each = round_once ? std::min(route.shape.num_topk, route.shape.experts_per_rank) : 1;
    EXPECT_LE(chunks.count(length), kOutboxes);
    EXPECT_LE(combine.message.offset_of(entries, entries * each), node.net.layout.message_bytes);
    // A relay's remote sources may each hold experts of every token of the node.
    const int64_t partials = length * std::min<int64_t>(sizing.topk, plan.connections.remote_sources * each);
    EXPECT_LE(partials * combine.message.record_bytes + plan.connections.remote_sources *
                                                            chunks.count(length) *
                                                            (RowMessage::head_bytes(entries) + kLineBytes),
              plan.connections.packets_bytes);
  }
  return node.layout.total_bytes() + plan.message_memory_bytes();
}

TEST(OverlapSizes, HoldTo32NodesAnd1024Tokens) {
  for (int64_t nodes = 1; nodes <= 32; ++nodes) {
    for (const int64_t tokens : {1, 100, 128, 512, 1000, 1024}) {
      for (const bool option : {false, true}) {
        expect_room({8 * nodes, 256, 7168, 8, tokens}, option, false);
        expect_room({8 * nodes, 512, 2048, 2, tokens}, false, option);
        expect_room({8 * nodes, 384, 16, 8, tokens}, option, true);
      }
    }
  }
}

/// A rank may have to send back a row for every token of the other nodes, and its network buffer is three
/// times that. Each slot holds the partials that it relays, and those of its own tokens.
TEST(OverlapSizes, FollowTheWorstRouting) {
  EXPECT_LE(expect_room({8, 256, 7168, 8, 128}, false, true), 64'000'000);
  EXPECT_LE(expect_room({8, 256, 7168, 2, 128}, false, true), 64'000'000);
  for (const int64_t others : {1, 7, 31}) {
    for (const int64_t tokens : {128, 1024}) {
      const int64_t rows = 8 * tokens * (3 * others + kSlots * (std::min<int64_t>(others, 8) + 1));
      EXPECT_LE(expect_room({8 * (others + 1), 256, 7168, 8, tokens}, false, false),
                rows * 7168 * 2 + 200'000'000);
    }
  }
}

}  // namespace
}  // namespace ferry::test
