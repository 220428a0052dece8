// Tests of what lets a low-latency call do without fences: tagged data, and handing a slot back.
#include <thread>

#include "common/window_layout.hpp"
#include "support/round_trip.hpp"

namespace ferry::test {
namespace {

/// FP32 tokens that each go to one rank, so that a combine of the dispatched rows gives their bits back.
class TokenEcho {
 public:
  static constexpr int kRanks = 3;

  static Config config(double timeout_seconds = 20) {
    return {.window_bytes = window_bytes_for({kRanks, kRanks, 1024, 1, 64}),
            .direct_bytes = 4096,
            .timeout_seconds = timeout_seconds};
  }

  /// The words of the rows count up from `first_word`, and start again after `period`.
  TokenEcho(const Rank& rank, int tokens, int hidden, uint32_t first_word, uint32_t period = 1000)
      : rank_(rank), tokens_(tokens), hidden_(hidden), words_(size_t{1} * tokens * hidden) {
    for (size_t i = 0; i < words_.size(); ++i) words_[i] = first_word + (i + rank.index()) % period;
    std::vector<int32_t> ids(tokens);
    for (int token = 0; token < tokens; ++token) ids[token] = token % kRanks;
    x_ = rank.upload(words_);
    ids_ = rank.upload(ids);
    out_ = rank.allocate(std::ssize(words_) * 4);
  }

  DispatchArgs dispatch() const {
    return {.x = {x_.get(), tokens_, hidden_, Type::kFloat32},
            .routing = {ids_.get(), Routing::Kind::kInt32, 1, kRanks},
            .capacity = kRanks * tokens_,
            .stream = rank_.stream()};
  }

  void expect_combine(Exchange& exchange, const Dispatched& got) const {
    exchange.combine({.y = {got.x.get(), got.rows, hidden_, Type::kFloat32},
                      .route = got.route,
                      .out = out_.get(),
                      .stream = rank_.stream()});
    exchange.synchronize();
    EXPECT_EQ(rank_.download<uint32_t>(out_, words_.size()), words_);
  }

  void expect_round_trip(Exchange& exchange) const {
    expect_combine(exchange, exchange.dispatch(dispatch()));
  }

 private:
  const Rank& rank_;
  int tokens_;
  int hidden_;
  std::vector<uint32_t> words_;
  Buffer x_;
  Buffer ids_;
  Buffer out_;
};

constexpr uint32_t kBitsOfOne = 0x3f800000;

/// The others then poll whatever their windows held before.
void arrive_late(const Rank& rank, int late_rank) {
  rank.barrier();
  if (rank.index() == late_rank) std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

using Tags = BackendTest;

TEST_P(Tags, AreClearedBeforeTheyRepeat) {
  constexpr uint64_t kPeriod = uint64_t{kSlots} << 31;
  static_assert(tag_of(5) == tag_of(5 + kPeriod) && tag_of(5) != tag_of(5 + kPeriod / 2));
  // Each slot is cleared by its last call before the middle of a period, and before its end.
  for (const uint64_t boundary : {kPeriod / 2, kPeriod}) {
    run(TokenEcho::kRanks, [&](Rank& rank) {
      uint64_t epoch = boundary - uint64_t{2} * kSlots - 1;
      rank.adjust = [&](Settings& settings) { settings.first_epoch = epoch; };
      const Config config = TokenEcho::config();
      Exchange exchange = rank.connect(config);
      const WindowLayout layout = WindowLayout::within(config.window_bytes, config.direct_bytes);
      const Buffer pool = exchange.allocate(16, rank.stream());
      const auto expect_area_after_call = [&] {
        exchange.synchronize();
        rank.barrier();
        const int64_t offset = layout.slot_offset(++epoch % kSlots) + WindowLayout::kHeadBytes;
        const Buffer area(pool, static_cast<std::byte*>(pool.get()) - layout.direct_offset() + offset);
        const bool is_clear = rank.download(area, kTaggedBytes) == Bytes(kTaggedBytes);
        EXPECT_EQ(is_clear, epoch < boundary && epoch + kSlots >= boundary) << epoch;
      };
      for (uint32_t trip = 0; trip < 6; ++trip) {
        const TokenEcho echo(rank, 4, 64, kBitsOfOne + trip);
        const Dispatched got = trip % 2 == 0
                                   ? exchange.dispatch(echo.dispatch())
                                   : exchange.receive(exchange.send(echo.dispatch()), rank.stream());
        expect_area_after_call();
        echo.expect_combine(exchange, got);
        expect_area_after_call();
      }
      rank.barrier();
    });
  }
}

TEST_P(Tags, RanksWithAndWithoutThemShareACall) {
  const std::vector<std::vector<int>> batches{{1, 40, 0, 3},
                                              {kMaxTaggedTokens, kMaxTaggedTokens + 1, 1, 2},
                                              {2, 1, 0, kMaxTaggedTokens},
                                              {20, 33, 1, 17}};
  Bounds bounds{.ranks = 4, .hidden = 128, .experts = 12, .topk = 3, .exact = true, .fast_path = true};
  std::vector<Scenario> scenarios;
  for (unsigned seed = 0; seed < (backend() == Backend::kWarps ? 4 : 24); ++seed) {
    bounds.batches = batches[seed % batches.size()];
    std::rotate(bounds.batches.begin(), bounds.batches.begin() + seed / 4 % 4, bounds.batches.end());
    scenarios.emplace_back(23000 + seed, bounds);
  }
  for (const bool push : {false, true}) {
    run(bounds.ranks, [&](Rank& rank) {
      rank.push = push;
      Exchange exchange = rank.connect(Scenario::config(bounds, 128), 23002);
      for (const Scenario& scenario : scenarios) scenario.run(rank, exchange);
      rank.barrier();
    });
  }
}

/// Every word is the tag of its own call or of the slot's next two. The width of the rows keeps changing, and
/// some batches are not tagged, so that one call's payload would lie where a later one looks for a tag.
TEST_P(Tags, RowsThatLookLikeThemPassUnchanged) {
  // From here on tags are normal numbers, which a sum of one row keeps.
  constexpr uint64_t kFirstEpoch = uint64_t{kBitsOfOne} * kSlots - 1;
  run(TokenEcho::kRanks, [&](Rank& rank) {
    rank.adjust = [&](Settings& settings) { settings.first_epoch = kFirstEpoch; };
    Exchange exchange = rank.connect(TokenEcho::config());
    for (int trip = 0; trip < 10; ++trip) {
      const int tokens = trip % 5 == 2 ? kMaxTaggedTokens + 1 : 3 + trip % 3;
      const TokenEcho echo(rank, tokens, 4 + trip % 3 * 68, tag_of(kFirstEpoch + uint64_t{2} * trip + 1), 3);
      arrive_late(rank, trip % TokenEcho::kRanks);
      const Dispatched got = exchange.dispatch(echo.dispatch());
      arrive_late(rank, (trip + 1) % TokenEcho::kRanks);
      echo.expect_combine(exchange, got);
    }
    rank.barrier();
  });
}

using Slots = BackendTest;

/// The fourth send half needs the slot of the whole call, while one rank is late.
TEST_P(Slots, FourHalvesOpenAfterAWholeCall) {
  run(TokenEcho::kRanks, [&](Rank& rank) {
    Exchange exchange = rank.connect(TokenEcho::config(), 1);
    for (int round = 0; round < 4; ++round) {
      TokenEcho(rank, 3, 32, kBitsOfOne).expect_round_trip(exchange);
      arrive_late(rank, round % TokenEcho::kRanks);
      std::vector<TokenEcho> echoes;
      std::vector<Pending<Dispatched>> open;
      for (int i = 0; i < kSlots; ++i) {
        echoes.emplace_back(rank, (i + round) % 2 == 0 ? 3 : kMaxTaggedTokens + 1, 32, kBitsOfOne + i + 1);
        open.push_back(exchange.send(echoes[i].dispatch()));
      }
      std::vector<Dispatched> got(kSlots);
      for (const int i : {3, 0, 2, 1}) got[i] = exchange.receive(open[i], rank.stream());
      for (int i = 0; i < kSlots; ++i) echoes[i].expect_combine(exchange, got[i]);
    }
    rank.barrier();
  });
}

/// Rank 1 stops calling. That holds up neither the end of the others' last call nor their next send halves,
/// and they name it as soon as they need it.
TEST_P(Slots, RankThatStopsCallingIsNamed) {
  for (const unsigned seed : {1, 2, 4}) {
    run(TokenEcho::kRanks, [&](Rank& rank) {
      Exchange exchange = rank.connect(TokenEcho::config(1), seed);
      const TokenEcho echo(rank, 3, 32, kBitsOfOne);
      rank.barrier();
      echo.expect_round_trip(exchange);
      rank.barrier();
      if (rank.index() != 1) {
        const Pending<Dispatched> first = exchange.send(echo.dispatch());
        for (int i = 0; i < 2; ++i) exchange.send(echo.dispatch());
        exchange.synchronize();
        try {
          exchange.send(echo.dispatch());
          exchange.receive(first, rank.stream());
          exchange.synchronize();
          ADD_FAILURE() << "no error";
        } catch (const PeerError& error) {
          EXPECT_THAT(error.ranks(), testing::ElementsAre(1));
        }
      }
      rank.barrier();
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, Tags, testing::ValuesIn(node_platforms()), platform_name);
INSTANTIATE_TEST_SUITE_P(, Slots, testing::ValuesIn(node_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
