// Low-latency calls across nodes that go on without silent ranks, which are relays too.
#include <atomic>
#include <numeric>
#include <random>

#include "runtime/sizing.hpp"
#include "support/faults.hpp"

namespace ferry::test {
namespace {

constexpr int kRelayRanks = 6;

/// One rank's calls, as halves of three batches, whose open combines outgrow the inboxes. Rank r's one expert
/// multiplies by 2^r. Every row and every sum must be exactly that of the ranks that the flags show at that
/// time.
class RelayRank {
 public:
  static constexpr int kBatches = 3;
  static constexpr int kHalvesPerStep = 4 * kBatches;

  /// The rank `largest` has so many tokens that a combine's packets have more messages with it than without.
  RelayRank(Rank& rank, unsigned seed, int largest, double timeout_seconds)
      : rank_(rank), seed_(seed), largest_(largest), exchange_(connect(timeout_seconds)) {
    exchange_.set_step(0);
    exchange_.skip_silent_ranks(static_cast<bool*>(flags_.get()));
    rank.barrier();
  }

  /// Runs the halves before number `end`.
  void run_until(int end) {
    for (; half_ < end; ++half_) {
      const int step = half_ / kHalvesPerStep;
      // In every other step a call is received before the next is sent.
      const int turn = half_ % kHalvesPerStep;
      const int index = step % 2 == 0 ? turn / 4 : turn % kBatches;
      const int stage = step % 2 == 0 ? turn % 4 : turn / kBatches;
      Batch& batch = batches_.at(index);
      if (stage == 0) send_dispatch(batch, kBatches * step + index);
      if (stage == 1) receive_dispatch(batch);
      if (stage == 2) send_combine(batch);
      if (stage == 3) receive_combine(batch);
    }
    exchange_.synchronize();
  }

  std::vector<int> skipped() const {
    const std::vector<uint8_t> flags = rank_.download<uint8_t>(flags_, kRelayRanks);
    std::vector<int> ranks;
    for (int rank = 0; rank < kRelayRanks; ++rank) {
      if (flags[rank] != 0) ranks.push_back(rank);
    }
    return ranks;
  }
  Exchange& exchange() { return exchange_; }

 private:
  static constexpr int kMostTokens = 24;
  static constexpr int kHidden = 96;
  static constexpr int kTopk = 4;
  static constexpr int kRows = kMostTokens * kRelayRanks;

  struct Batch {
    int number = 0;
    Buffer x, ids, out;
    Pending<Dispatched> dispatch;
    Pending<void> combine;
    Dispatched got;
  };

  Exchange connect(double timeout_seconds) const {
    const Sizing sizing{kRelayRanks, kRelayRanks, int64_t{2} * kHidden, kTopk, kMostTokens};
    return rank_.connect({.window_bytes = window_bytes_for(sizing),
                          .timeout_seconds = timeout_seconds,
                          .message_bytes = 8192,
                          .auto_exclude = true,
                          .low_latency = sizing},
                         seed_);
  }

  int tokens_of(int rank) const {
    return rank == largest_ ? kMostTokens : static_cast<int>((rank + seed_) % 5);
  }
  static float value_of(int batch, int rank, int token, int column) {
    return static_cast<float>(1 + column % 7 +
                              7 * (token + kMostTokens * (rank + kRelayRanks * (batch % 64))));
  }
  std::vector<int64_t> ids_of(int batch, int rank, int token) const {
    std::vector<int64_t> ids(kRelayRanks);
    std::iota(ids.begin(), ids.end(), 0);
    std::shuffle(ids.begin(), ids.end(),
                 std::mt19937(seed_ + static_cast<unsigned>(value_of(batch, rank, token, 0))));
    ids.resize(kTopk);
    return ids;
  }

  void send_dispatch(Batch& batch, int number) {
    const int tokens = tokens_of(rank_.index());
    std::vector<float> x;
    std::vector<int64_t> ids;
    for (int token = 0; token < tokens; ++token) {
      for (int column = 0; column < kHidden; ++column) {
        x.push_back(value_of(number, rank_.index(), token, column));
      }
      std::ranges::copy(ids_of(number, rank_.index(), token), std::back_inserter(ids));
    }
    batch.number = number;
    batch.x = rank_.upload(x);
    batch.ids = rank_.upload(ids);
    DispatchArgs args{.x = {batch.x.get(), tokens, kHidden, Type::kFloat32},
                      .routing = {batch.ids.get(), Routing::Kind::kInt64, kTopk, kRelayRanks},
                      .stream = rank_.stream()};
    args.capacity = kRows;
    batch.dispatch = exchange_.send(args);
  }

  void receive_dispatch(Batch& batch) {
    batch.got = exchange_.receive(batch.dispatch, rank_.stream());
    exchange_.synchronize();
    const std::vector<int> absent = skipped();
    std::vector<float> rows;
    for (int source = 0; source < kRelayRanks; ++source) {
      for (int token = 0; token < tokens_of(source) && std::ranges::count(absent, source) == 0; ++token) {
        if (std::ranges::count(ids_of(batch.number, source, token), rank_.index()) == 0) continue;
        for (int column = 0; column < kHidden; ++column) {
          rows.push_back(value_of(batch.number, source, token, column));
        }
      }
    }
    EXPECT_EQ(rank_.download<int32_t>(batch.got.counts, 1)[0] * kHidden, std::ssize(rows)) << where();
    EXPECT_TRUE(rank_.download<float>(batch.got.x, rows.size()) == rows) << where();
  }

  void send_combine(Batch& batch) {
    batch.out = rank_.allocate(int64_t{tokens_of(rank_.index())} * kHidden * 4);
    batch.combine =
        exchange_.send(CombineArgs{.y = {batch.got.x.get(), batch.got.rows, kHidden, Type::kFloat32},
                                   .route = batch.got.route,
                                   .out = batch.out.get(),
                                   .weights = static_cast<const float*>(weights_.get()),
                                   .stream = rank_.stream()});
  }

  void receive_combine(Batch& batch) {
    exchange_.receive(batch.combine, rank_.stream());
    exchange_.synchronize();
    const std::vector<int> absent = skipped();
    std::vector<float> sums;
    for (int token = 0; token < tokens_of(rank_.index()); ++token) {
      int factor = 0;
      for (const int64_t id : ids_of(batch.number, rank_.index(), token)) {
        factor += std::ranges::count(absent, id) == 0 ? 1 << id : 0;
      }
      for (int column = 0; column < kHidden; ++column) {
        sums.push_back(static_cast<float>(factor) * value_of(batch.number, rank_.index(), token, column));
      }
    }
    EXPECT_TRUE(rank_.download<float>(batch.out, sums.size()) == sums) << where();
  }

  std::string where() const { return concat("rank ", rank_.index(), ", half ", half_, ", seed ", seed_); }

  Rank& rank_;
  const unsigned seed_;
  const int largest_;
  Buffer flags_ = rank_.upload(std::vector<uint8_t>(kRelayRanks));
  Buffer weights_ = rank_.upload(std::vector<float>(kRows, static_cast<float>(1 << rank_.index())));
  Exchange exchange_;
  std::array<Batch, kBatches> batches_;
  int half_ = 0;
};

constexpr int kStep = RelayRank::kHalvesPerStep;

std::vector<int> all_but(int rank) {
  std::vector<int> ranks(kRelayRanks);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase(ranks, rank);
  return ranks;
}

class SilentRelay : public BackendTest {
 protected:
  /// Longer than the test may take.
  static constexpr double kNoTimeout = 1000;

  static double short_timeout() { return kSanitized || backend() == Backend::kWarps ? 3 : 1.5; }
};

TEST_P(SilentRelay, IsNamedAfterTheTimeoutAndGoesOnAlone) {
  constexpr int kLate = 1;
  run(kRelayRanks, [&](Rank& rank) {
    RelayRank own(rank, 1, kLate, short_timeout());
    // It has sent a dispatch, which the other nodes get whole, and has passed on none of their packets.
    own.run_until(rank.index() == kLate ? 1 : 2 * kStep);
    rank.barrier();
    own.run_until(3 * kStep);
    EXPECT_EQ(own.skipped(), rank.index() == kLate ? all_but(kLate) : std::vector{kLate});
    EXPECT_THAT(own.exchange().skipped(), testing::SizeIs(rank.index() == kLate ? kRelayRanks : 1));
    rank.barrier();
  });
}

/// Two ranks stop at seeded halves, the second while the others fetch. In every other run all mask them,
/// and no timeout passes.
TEST_P(SilentRelay, LosesNoRowBetweenTheOthers) {
  const int runs =
      count_from("FERRY_TEST_FAULT_RUNS", 8) / (backend() == Backend::kCpu && !kSanitized ? 4 : 8);
  for (int number = 0; number < runs; ++number) {
    const int seed = number / 2;
    const bool masks = number % 2 == 0;
    std::mt19937 random(seed + 1000 * static_cast<int>(backend()));
    std::vector<int> victims = all_but(-1);
    std::shuffle(victims.begin(), victims.end(), random);
    const int largest = victims[(seed + static_cast<int>(backend())) % 2 == 0 ? 0 : 2];
    victims.resize(2);
    const int first = static_cast<int>(random() % (size_t{2} * kStep));
    const std::array stops{first, first + static_cast<int>(random() % kStep)};
    // Closing an exchange would wait for the kernels of all ranks that share the GPU.
    const bool closes = random() % 2 == 0 && backend() != Backend::kCuda;
    run(kRelayRanks, [&](Rank& rank) {
      std::optional<RelayRank> own(std::in_place, rank, seed, largest, masks ? kNoTimeout : short_timeout());
      const auto victim = std::ranges::find(victims, rank.index()) - victims.begin();
      for (int i = 0; i < 2; ++i) {
        if (i <= victim) own->run_until(stops.at(i));
        if (i <= victim && masks) own->exchange().set_masked({victims.begin(), victims.begin() + i + 1});
        // Until a survivor has got here and masked the rank, it may need that rank's proxy.
        if (masks) rank.barrier();
        if (i == victim && closes) own.reset();
      }
      if (victim == 2) {
        own->run_until(4 * kStep);
        EXPECT_THAT(own->skipped(), testing::UnorderedElementsAreArray(victims));
      }
      // The survivors too, while their peers may still have to fetch from them.
      if (closes) own.reset();
      rank.barrier();
    });
  }
}

TEST(SilentRelays, IncludeOneWhoseWritesAreLost) {
  constexpr int kCutOff = 2;
  std::atomic<bool> cut = false;
  run_ranks({Backend::kCpu, Net::kShuffled}, kRelayRanks, [&](Rank& rank) {
    rank.cliques = {0, 0, 1, 1, 2, 2};
    if (rank.index() == kCutOff) rank.tamper = [&](NetPacket& packet) { packet.fails = cut; };
    RelayRank own(rank, 2, 0, kSanitized ? 3 : 1.5);
    own.run_until(kStep);
    rank.barrier();
    cut = true;
    own.run_until(3 * kStep);
    EXPECT_EQ(own.skipped(), rank.index() == kCutOff ? all_but(kCutOff) : std::vector{kCutOff});
    rank.barrier();
  });
}

std::vector<Platform> relay_platforms() {
  std::vector<Platform> platforms = shuffled_platforms();
  platforms.insert(platforms.end(), {{Backend::kCpu, Net::kTcp, 3}, {Backend::kCuda, Net::kTcp, 2}});
  return platforms;
}

INSTANTIATE_TEST_SUITE_P(, SilentRelay, testing::ValuesIn(relay_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
