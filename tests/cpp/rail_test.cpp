// What every rail promises, whatever its plugin. FERRY_TEST_PROVIDER replaces the usual providers:
//   FERRY_TEST_PROVIDER=verbs tests/soft_roce/run ferry_libfabric_tests
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <limits>
#include <numeric>
#include <utility>

#include "support/echo.hpp"
#include "support/providers.hpp"
#include "support/rail_endpoint.hpp"

namespace ferry::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::ThrowsMessage;
using testing::UnorderedElementsAreArray;

constexpr std::int64_t kPage = 4096;
/// How long a test watches for something that must not happen.
constexpr double kWatchSeconds = 0.3;

/// Never zero, which is what a new region holds.
std::byte pattern(std::size_t index, std::uint32_t seed) {
  return static_cast<std::byte>(1 + (index + index / 251 + seed) % 255);
}

void fill(std::span<std::byte> bytes, std::uint32_t seed) {
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = pattern(i, seed);
}

/// From the end, which a write that is still under way reaches last.
bool holds(std::span<const std::byte> bytes, std::uint32_t seed) {
  for (std::size_t i = bytes.size(); i-- > 0;) {
    if (bytes[i] != pattern(i, seed)) return false;
  }
  return true;
}

bool blank(std::span<const std::byte> bytes) {
  return std::all_of(bytes.begin(), bytes.end(), [](std::byte value) { return value == std::byte{0}; });
}

std::vector<std::uint32_t> numbers_below(std::size_t count) {
  std::vector<std::uint32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

std::vector<std::uint32_t> sorted(std::vector<std::uint32_t> numbers) {
  std::sort(numbers.begin(), numbers.end());
  return numbers;
}

class Rails : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string skip_reason = on_nixl() ? nixl_skip_reason() : ""; !skip_reason.empty()) {
      GTEST_SKIP() << skip_reason;
    }
    provider_ = provider_named(GetParam());
  }

  static bool on_nixl() { return GetParam().starts_with("nixl"); }

  RailEndpoint& open(std::int64_t bytes = kPage, int max_arrivals = 1024) {
    return *endpoints_.emplace_back(std::make_unique<RailEndpoint>(*provider_, bytes, max_arrivals));
  }

  /// Returns the peer number by which `from` knows `to`.
  static int join(RailEndpoint& from, RailEndpoint& to) {
    to.rail->connect(from.rail->address());
    return from.rail->connect(to.rail->address());
  }

  /// Polls every open rail meanwhile.
  bool until(const std::function<bool()>& done, double seconds = 30) {
    const auto step = [&] {
      for (const auto& endpoint : endpoints_) {
        if (endpoint->rail) endpoint->poll();
      }
      return done();
    };
    return eventually(step, seconds);
  }

  bool post(RailEndpoint& from, const Write& write, double seconds = 30) {
    return from.rail->write(write) || until([&] { return from.rail->write(write); }, seconds);
  }

  bool deliver(RailEndpoint& from, const Write& write) {
    const std::size_t before = from.delivered.size();
    return post(from, write) && until([&] { return from.delivered.size() > before; });
  }

  /// A write to a peer that has gone may fail, wait for ever, or never be taken. The others are still
  /// reached, except by NIXL's LIBFABRIC back end, which may never give up on the first. Its rail must only
  /// keep answering, and close.
  void expect_to_outlive(RailEndpoint& survivor, int gone, RailEndpoint& other, int other_number) {
    constexpr std::uint32_t kLost = 1000;
    for (int attempt = 0; attempt < 3; ++attempt) {
      post(survivor, {gone, 0, 0, 64, kLost, kLost}, kWatchSeconds);
    }
    ASSERT_TRUE(post(survivor, {other_number, 0, 0, 64, 7, 7}));
    if (GetParam() == "nixl:LIBFABRIC") {
      until([] { return false; }, kWatchSeconds);
    } else {
      EXPECT_TRUE(until([&] { return !other.arrived.empty(); }));
      // After a kill, the events of shm may wait behind the lost write.
      EXPECT_TRUE((killed_ && GetParam() == "shm") ||
                  until([&] { return !survivor.delivered.empty() && survivor.delivered.back() == 7; }));
    }
    EXPECT_THAT(survivor.delivered, Not(Contains(kLost)));
    EXPECT_THAT(survivor.failed, testing::Each(kLost));
  }

  bool killed_ = false;
  std::shared_ptr<Provider> provider_;
  std::vector<std::unique_ptr<RailEndpoint>> endpoints_;
};

TEST_P(Rails, AWriteIsWholeWhenItsTagArrivesAndTouchesNothingElse) {
  const std::vector<std::int64_t> sizes{4 << 20, 16, 17, 255, 4096, 4097, 1 << 20, 16385, 64, 300'001};
  constexpr std::int64_t kGap = 13;
  std::vector<std::int64_t> starts{0};
  for (const std::int64_t size : sizes) starts.push_back(starts.back() + size + kGap);
  RailEndpoint& from = open(starts.back());
  RailEndpoint& to = open(starts.back() + kPage);
  const int peer = join(from, to);
  to.on_arrival = [&](std::uint32_t tag) {
    EXPECT_TRUE(holds(to.memory(starts.at(tag) + kPage, sizes.at(tag)), tag)) << sizes[tag] << " bytes";
  };

  fill(from.memory(0, starts.back()), 77);
  for (std::uint32_t i = 0; i < sizes.size(); ++i) fill(from.memory(starts[i], sizes[i]), i);
  for (std::uint32_t i = 0; i < sizes.size(); ++i) {
    ASSERT_TRUE(post(from, {peer, starts[i], starts[i] + kPage, sizes[i], i, i}));
  }
  ASSERT_TRUE(
      until([&] { return to.arrived.size() >= sizes.size() && from.delivered.size() >= sizes.size(); }));

  EXPECT_EQ(sorted(to.arrived), numbers_below(sizes.size()));
  EXPECT_EQ(sorted(from.delivered), numbers_below(sizes.size()));
  EXPECT_THAT(from.arrived, IsEmpty());
  EXPECT_TRUE(blank(to.memory(0, kPage)));
  for (std::size_t i = 1; i < starts.size(); ++i) {
    EXPECT_TRUE(blank(to.memory(starts[i] + kPage - kGap, kGap)));
  }
}

TEST_P(Rails, TagsAndCookiesKeepAllTheirBits) {
  RailEndpoint& from = open();
  RailEndpoint& to = open();
  const int peer = join(from, to);
  const std::vector<std::uint32_t> tags{0, 1, 0x8000'0000, 0xffff'ffff, 0x0102'0304, 1};
  for (const std::uint32_t tag : tags) {
    ASSERT_TRUE(deliver(from, {peer, 0, kPage - 16, 16, tag, ~tag}));
    EXPECT_EQ(from.delivered.back(), ~tag);
  }
  ASSERT_TRUE(until([&] { return to.arrived.size() >= tags.size(); }));
  EXPECT_THAT(to.arrived, UnorderedElementsAreArray(tags));
}

TEST_P(Rails, DeliveredMeansInThePeersMemory) {
  RailEndpoint& from = open();
  RailEndpoint& to = open();
  const int peer = join(from, to);
  ASSERT_TRUE(deliver(from, {peer, 0, 0, 16, 0, 0}));
  fill(from.memory(0, 64), 1);
  ASSERT_TRUE(post(from, {peer, 0, 0, 64, 1, 1}));

  // Only a NIC can deliver it while the peer does not poll.
  const auto delivered = [&] {
    from.poll();
    return from.delivered.size() == 2;
  };
  ASSERT_TRUE(eventually(delivered, kWatchSeconds) || until(delivered));
  EXPECT_TRUE(holds(to.memory(0, 64), 1));
}

TEST_P(Rails, APeerThatStopsPollingHoldsTheWriterBackAndLosesNothing) {
  constexpr std::uint32_t kWrites = 1500;
  constexpr std::int64_t kBytes = 8192;
  RailEndpoint& from = open(kWrites * kBytes);
  RailEndpoint& to = open(kWrites * kBytes, kWrites);
  const int peer = join(from, to);
  fill(from.memory(0, kWrites * kBytes), 3);
  const auto numbered = [&](std::uint32_t i) { return Write{peer, i * kBytes, i * kBytes, kBytes, i, i}; };
  ASSERT_TRUE(deliver(from, numbered(0)));

  std::uint32_t sent = 1;
  while (sent < kWrites && from.rail->write(numbered(sent))) ++sent;
  EXPECT_GT(sent, 1);
  EXPECT_LE(sent - 1, from.rail->max_in_flight());

  const auto push = [&] {
    while (sent < kWrites && from.rail->write(numbered(sent))) ++sent;
    from.poll(1);
    return from.delivered.size() >= kWrites && to.arrived.size() >= kWrites;
  };
  eventually(push, kWatchSeconds);
  ASSERT_TRUE(until(push, 100));
  EXPECT_EQ(sorted(to.arrived), numbers_below(kWrites));
  EXPECT_EQ(sorted(from.delivered), numbers_below(kWrites));
  EXPECT_TRUE(holds(to.memory(0, kWrites * kBytes), 3));
}

TEST_P(Rails, AllWriteToAllAtOnceFromTheirOwnThreads) {
  constexpr int kRanks = 8;
  constexpr int kRounds = 20;
  constexpr int kWrites = (kRanks - 1) * kRounds;
  constexpr std::int64_t kBytes = 5000;
  std::vector<std::vector<Write>> writes(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    fill(open((kRanks * kRounds + 1) * kBytes).memory(0, kBytes), rank);
  }
  for (int rank = 0; rank < kRanks; ++rank) {
    RailEndpoint& own = *endpoints_[rank];
    own.on_arrival = [&own](std::uint32_t tag) {
      EXPECT_TRUE(holds(own.memory((tag + 1) * kBytes, kBytes), tag % kRanks));
    };
    for (std::uint32_t tag = rank; tag < kRanks * kRounds; tag += kRanks) {
      for (const auto& other : endpoints_) {
        if (other.get() != &own) {
          writes[rank].push_back({join(own, *other), 0, (tag + 1) * kBytes, kBytes, tag, 0});
        }
      }
    }
  }

  std::atomic<int> finished = 0;
  const auto work = [&](RailEndpoint& own, std::vector<Write>& left) {
    bool done = false;
    const auto step = [&] {
      std::erase_if(left, [&](const Write& write) { return own.rail->write(write); });
      own.poll();
      if (own.delivered.size() == kWrites && own.arrived.size() == kWrites && !std::exchange(done, true)) {
        ++finished;
      }
      return finished == kRanks;
    };
    EXPECT_TRUE(eventually(step, 100)) << own.rail->last_failure();
  };
  std::array<std::jthread, kRanks> threads;
  for (int rank = 0; rank < kRanks; ++rank) {
    threads[rank] = std::jthread(work, std::ref(*endpoints_[rank]), std::ref(writes[rank]));
  }
}

/// Threads would not do: a library may number its transfers with one counter a process, so that only senders
/// in different processes use the same numbers.
TEST_P(Rails, SeveralProcessesWriteToOneAndNothingIsLost) {
  constexpr std::uint32_t kSenders = 3;
  constexpr std::uint32_t kWrites = kSenders * Sender::kWrites;
  std::deque<Sender> senders;
  for (std::uint32_t i = 0; i < kSenders; ++i) senders.emplace_back(GetParam());
  RailEndpoint& to = open(kWrites * Sender::kBytes, kWrites);
  std::vector<std::uint32_t> incomplete;
  to.on_arrival = [&](std::uint32_t tag) {
    ASSERT_LT(tag, kWrites);
    const std::vector<std::byte> sent(Sender::kBytes, Sender::content(tag));
    if (std::memcmp(to.memory(tag * Sender::kBytes, Sender::kBytes).data(), sent.data(), sent.size()) != 0) {
      incomplete.push_back(tag);
    }
  };

  std::array<int, kSenders> peers{};
  for (std::uint32_t i = 0; i < kSenders; ++i) peers[i] = senders[i].connect(to);
  for (std::uint32_t i = 0; i < kSenders; ++i) {
    ASSERT_TRUE(post(to, {peers[i], 0, 0, 16, i * Sender::kWrites, i}));
  }
  const auto finished = [&] {
    return to.arrived.size() >= kWrites && std::ranges::all_of(senders, &Sender::stopped);
  };
  ASSERT_TRUE(until(finished, 60)) << to.arrived.size() << " of " << kWrites << " writes arrived";
  EXPECT_EQ(sorted(to.arrived), numbers_below(kWrites));
  EXPECT_THAT(incomplete, IsEmpty());
  to.rail.reset();  // Before the senders are killed, because closing writes to them.
}

TEST_P(Rails, TwoOnOneNicShareARegionAndNotTheirTags) {
  RailEndpoint& from = open();
  RailEndpoint& to = open();
  RailEndpoint& twin = open();
  twin.rail = provider_->open(provider_->nics().front(), {to.memory(0, kPage).data(), kPage}, 16);
  const int first = join(from, to);
  const int second = join(from, twin);
  EXPECT_EQ(from.rail->connect(to.rail->address()), first);
  fill(from.memory(0, 128), 5);
  ASSERT_TRUE(deliver(from, {first, 0, 0, 64, 1, 0}));
  ASSERT_TRUE(deliver(from, {second, 64, 64, 64, 2, 0}));
  ASSERT_TRUE(until([&] { return !to.arrived.empty() && !twin.arrived.empty(); }));
  EXPECT_THAT(to.arrived, ElementsAre(1));
  EXPECT_THAT(twin.arrived, ElementsAre(2));
  EXPECT_TRUE(holds(to.memory(0, 128), 5));
  twin.rail.reset();
}

TEST_P(Rails, ThePeerThatWasWrittenToCanWriteBack) {
  RailEndpoint& first = open();
  RailEndpoint& second = open();
  const int forth = join(first, second);
  const int back = join(second, first);
  ASSERT_TRUE(deliver(first, {forth, 0, 0, 64, 1, 0}));
  ASSERT_TRUE(deliver(second, {back, 0, 0, 64, 2, 0}));
  ASSERT_TRUE(until([&] { return !first.arrived.empty(); }));
  EXPECT_THAT(first.arrived, ElementsAre(2));
}

TEST_P(Rails, AWriteOutOfBoundsFailsAlone) {
  RailEndpoint& from = open(2 * kPage);
  RailEndpoint& to = open();
  const int peer = join(from, to);
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  const std::vector<Write> bad{{peer + 1, 0, 0, 16, 0, 0}, {-1, 0, 0, 16, 0, 1},
                               {peer, -1, 0, 16, 0, 2},    {peer, 2 * kPage - 15, 0, 16, 0, 3},
                               {peer, 0, kHuge, 16, 0, 4}, {peer, 0, kPage - 15, 16, 0, 5},
                               {peer, 0, 0, -16, 0, 6},    {peer, 0, 0, kPage + 1, 0, 7}};
  for (const Write& write : bad) EXPECT_TRUE(from.rail->write(write));
  ASSERT_TRUE(until([&] { return from.failed.size() >= bad.size(); }));
  EXPECT_THAT(from.rail->last_failure(), HasSubstr("out of bounds"));
  ASSERT_TRUE(deliver(from, {peer, kPage, 0, kPage, 9, 9}));
  ASSERT_TRUE(until([&] { return !to.arrived.empty(); }));
  EXPECT_EQ(sorted(from.failed), numbers_below(bad.size()));
  EXPECT_THAT(to.arrived, ElementsAre(9));
}

TEST_P(Rails, ABadAddressIsRefusedAndDoesNoHarm) {
  RailEndpoint& from = open();
  RailEndpoint& to = open();
  const std::string good = to.rail->address();
  for (std::size_t bytes = 0; bytes < good.size(); ++bytes) {
    EXPECT_THROW(from.rail->connect(good.substr(0, bytes)), Error) << bytes << " bytes";
  }
  EXPECT_THROW(from.rail->connect(good + '\0'), Error);
  EXPECT_THROW(from.rail->connect(std::string(good.size(), '\xff')), Error);
  if (!on_nixl()) {
    const RailEndpoint foreign(*provider_named(GetParam() == "shm" ? "tcp" : "shm"), kPage);
    EXPECT_THAT([&] { from.rail->connect(foreign.rail->address()); },
                ThrowsMessage<Error>(HasSubstr("same provider")));
  }
  EXPECT_TRUE(deliver(from, {join(from, to), 0, 0, 16, 0, 0}));
}

TEST_P(Rails, OpeningSaysWhatIsWrong) {
  std::array<std::byte, 64> memory{};
  Nic nic = provider_->nics().front();
  EXPECT_THAT([&] { provider_->open(nic, {}, 1); }, ThrowsMessage<Error>(HasSubstr("needs a region")));
  if (!nic.device_memory) {
    EXPECT_THAT(
        [&] {
          provider_->open(nic, {memory.data(), 64, 0}, 1);
        },
        ThrowsMessage<Error>(HasSubstr("stage in host memory")));
  }
  const std::string known = std::exchange(nic.name, "absent0");
  EXPECT_THAT(
      [&] {
        provider_->open(nic, {memory.data(), 64}, 1);
      },
      ThrowsMessage<Error>(HasSubstr("use one of " + known)));
}

TEST_P(Rails, OutlivesAPeerThatCloses) {
  RailEndpoint& survivor = open();
  RailEndpoint& leaver = open();
  RailEndpoint& other = open();
  const int gone = join(survivor, leaver);
  const int other_number = join(survivor, other);
  ASSERT_TRUE(deliver(survivor, {gone, 0, 0, 64, 0, 0}));
  leaver.rail.reset();
  expect_to_outlive(survivor, gone, other, other_number);
}

TEST_P(Rails, OutlivesAPeerThatClosesBeforeTheFirstWrite) {
  RailEndpoint& survivor = open();
  RailEndpoint& leaver = open();
  RailEndpoint& other = open();
  const int gone = join(survivor, leaver);
  const int other_number = join(survivor, other);
  leaver.rail.reset();
  expect_to_outlive(survivor, gone, other, other_number);
}

TEST_P(Rails, OutlivesAPeerThatIsKilled) {
  Echo echo(GetParam());
  RailEndpoint& survivor = open();
  RailEndpoint& other = open();
  const int gone = echo.connect(survivor);
  const int other_number = join(survivor, other);
  fill(survivor.memory(0, Echo::kBytes), 4);
  ASSERT_TRUE(deliver(survivor, {gone, 0, 0, Echo::kBytes, 0, 0}));
  ASSERT_TRUE(until([&] { return !survivor.arrived.empty() && echo.stopped(); }));
  EXPECT_TRUE(holds(survivor.memory(Echo::kAnswerOffset, Echo::kBytes), 4));
  echo.kill();
  killed_ = true;
  EXPECT_EQ(count_files(echo.address()), 0);
  expect_to_outlive(survivor, gone, other, other_number);
}

TEST_P(Rails, ArrivalsOutliveTheirWriter) {
  constexpr std::uint32_t kWrites = 100;
  RailEndpoint& from = open();
  RailEndpoint& to = open();
  const int peer = join(from, to);
  ASSERT_TRUE(deliver(from, {peer, 0, 0, 64, 0, 0}));
  for (std::uint32_t i = 1; i < kWrites; ++i) ASSERT_TRUE(post(from, {peer, 0, 0, 64, i, i}));

  // Where a NIC delivers them, they are all still unread when the connection closes.
  const auto delivered = [&] {
    from.poll();
    return from.delivered.size() == kWrites;
  };
  ASSERT_TRUE(eventually(delivered, kWatchSeconds) || until(delivered));
  from.rail.reset();
  std::this_thread::sleep_for(std::chrono::duration<double>(kWatchSeconds));
  ASSERT_TRUE(until([&] { return to.arrived.size() >= kWrites; }));
  EXPECT_EQ(sorted(to.arrived), numbers_below(kWrites));
}

TEST_P(Rails, ClosesWithWritesInFlightAndLeavesNoFile) {
  constexpr std::int64_t kBytes = 1 << 20;
  RailEndpoint& from = open(kBytes);
  RailEndpoint& to = open(8 * kBytes);
  const int peer = join(from, to);
  const std::array addresses{from.rail->address(), to.rail->address()};
  fill(from.memory(0, kBytes), 6);
  to.on_arrival = [&](std::uint32_t tag) { EXPECT_TRUE(holds(to.memory(tag * kBytes, kBytes), 6)); };
  ASSERT_TRUE(deliver(from, {peer, 0, 0, kBytes, 0, 0}));
  for (std::uint32_t i = 1; i < 8; ++i) from.rail->write({peer, 0, i * kBytes, kBytes, i, i});

  // The writer's memory goes with it. A write may be lost, but its tag must then be lost too.
  endpoints_.erase(endpoints_.begin());
  until([] { return false; }, kWatchSeconds);
  to.rail.reset();
  for (const std::string& address : addresses) EXPECT_EQ(count_files(address), 0);
}

std::vector<std::string> tested_providers() {
  if (!provider_asked_for().empty()) return {provider_asked_for()};
  return usual_providers();
}

INSTANTIATE_TEST_SUITE_P(, Rails, testing::ValuesIn(tested_providers()), [](const auto& info) {
  return info.param.substr(info.param.find_first_of(":-") + 1);
});

}  // namespace
}  // namespace ferry::test
