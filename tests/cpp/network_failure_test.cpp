// Networks that lose writes or change them, and ranks that disagree about the network.
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

#include "core/wire.hpp"
#include "support/small_call.hpp"
#include "transports/tag.hpp"

namespace ferry::test {
namespace {

using NetworkFailures = BackendTest;

bool is_message(const Parcel& parcel, uint32_t number) {
  const Tag tag = Tag::from(parcel.tag);
  return tag.kind == Tag::kPart && tag.high == number;
}

template <class T>
T& at(Parcel& parcel, int64_t offset) {
  return *at_offset<T>(parcel.bytes.data(), offset);
}

void round_trip(const SmallCall& call, Exchange& exchange) {
  const Dispatched got = exchange.dispatch(call.dispatch());
  exchange.combine(call.combine(got));
  exchange.synchronize();
}

TEST_P(NetworkFailures, BrokenPathIsFoundAtSetUp) {
  run(3, [](Rank& rank) {
    rank.tamper = [](Parcel& parcel) { parcel.fails = parcel.sender == 0; };
    EXPECT_THAT([&] { rank.connect(SmallCall::config(1)); },
                throws<Error>("set-up failed on rank 0: it cannot reach rank", "the cable is cut", "mock0",
                              "FERRY_NICS"));
  });
}

TEST_P(NetworkFailures, FailedWriteEndsTheCallLongBeforeTheTimeout) {
  run(2, [](Rank& rank) {
    rank.tamper = [](Parcel& parcel) { parcel.fails = parcel.sender == 0 && is_message(parcel, 1); };
    Exchange exchange = rank.connect(SmallCall::config(100));
    const SmallCall call(rank);
    EXPECT_THAT([&] { round_trip(call, exchange); },
                throws<PeerError>("the transport of rank 0 failed",
                                  rank.index() == 0 ? "to rank 1 (the cable is cut)" : ""));
    rank.barrier();
  });
}

TEST_P(NetworkFailures, EachIndexFromTheWireIsChecked) {
  constexpr ListMessage kLists{SmallCall::kExperts / 2 + 1, SmallCall::kTokens};
  using Entry = ListMessage::Entry;
  const auto entry = [&](Parcel& parcel) -> Choice& { return at<Entry>(parcel, kLists.bytes(0)).choice; };
  const auto run_of = [&](Parcel& parcel) -> ListMessage::Run& {
    return *kLists.runs_in(parcel.bytes.data());
  };
  const auto count = [](Parcel& parcel, int index) -> int32_t& {
    return ListMessage::counts_in(parcel.bytes.data())[index];
  };
  const std::vector<std::pair<uint32_t, std::function<void(Parcel&)>>> faults{
      {0, [](Parcel& parcel) { at<Envelope>(parcel, 0).tokens = -1; }},
      {0, [](Parcel& parcel) { at<Envelope>(parcel, 0).records = 1 << 30; }},
      {0, [&](Parcel& parcel) { count(parcel, 0) = -5; }},
      {0, [&](Parcel& parcel) { count(parcel, 5) = 1 << 20; }},
      {0, [&](Parcel& parcel) { run_of(parcel).first = 1 << 28; }},
      {0, [&](Parcel& parcel) { run_of(parcel).count = 3; }},
      {0, [&](Parcel& parcel) { entry(parcel).expert = 6; }},
      {0, [&](Parcel& parcel) { entry(parcel).expert = -1; }},
      {0, [&](Parcel& parcel) { entry(parcel).column = 2; }},
      {0, [&](Parcel& parcel) { entry(parcel).position = -1; }},
      {0, [&](Parcel& parcel) { entry(parcel).position = 1 << 29; }},
      {0, [](Parcel& parcel) { parcel.tag += 5 << 20; }},
      {1, [](Parcel& parcel) { at<Envelope>(parcel, 0).tokens += 1; }},
      {1, [](Parcel& parcel) { at<uint16_t>(parcel, sizeof(Envelope) + 6) = SmallCall::kTokens; }},
      {2, [](Parcel& parcel) { at<uint16_t>(parcel, sizeof(Envelope) + 6) = SmallCall::kTokens; }}};
  for (size_t i = 0; i < faults.size(); ++i) {
    run(2, [&](Rank& rank) {
      rank.tamper = [&](Parcel& parcel) {
        if (parcel.sender == 0 && is_message(parcel, faults[i].first)) faults[i].second(parcel);
      };
      // The lists, the rows and the sums are then a message each.
      Exchange exchange = rank.connect({.window_bytes = 4 << 20, .timeout_seconds = 20});
      const SmallCall call(rank);
      // Rank 0 may be through a round trip before it hears of the failure.
      const auto calls = [&] {
        round_trip(call, exchange);
        round_trip(call, exchange);
      };
      EXPECT_THAT(calls, throws<Error>("rank 1 received a message with a length or an index out of range"))
          << "fault " << i;
      rank.barrier();
    });
  }
}

/// A changed row or weight cannot be noticed. Under a sanitizer this shows that nothing else goes unnoticed.
TEST_P(NetworkFailures, RandomDamageEndsInAResultOrAnError) {
  std::atomic<int> errors = 0;
  for (unsigned seed = 0; seed < (backend() == Backend::kCpu ? 60 : 6); ++seed) {
    run(3, [&](Rank& rank) {
      rank.tamper = [random = std::mt19937(seed), seed](Parcel& parcel) mutable {
        if (parcel.sender != 0 || !is_message(parcel, seed % 4 == 3 ? 1 : 0)) return;
        // Past the envelope: a large token count is sound, and only makes the call long.
        for (int i = 0; i < 3; ++i) {
          const size_t span = std::min<size_t>(parcel.bytes.size() - sizeof(Envelope), 1500);
          parcel.bytes[sizeof(Envelope) + random() % span] =
              static_cast<std::byte>(random() >> random() % 32);
        }
      };
      Exchange exchange = rank.connect(SmallCall::config(), seed);
      const SmallCall call(rank);
      try {
        round_trip(call, exchange);
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("out of range")) << "seed " << seed;
        ++errors;
      }
      rank.barrier();
    });
  }
  EXPECT_GT(errors, 0);
}

TEST_P(NetworkFailures, DisagreementIsTheSameErrorOnAllRanks) {
  run(3, [](Rank& rank) {
    Config config = SmallCall::config();
    if (rank.index() == 2) config.transport = "libfabric:efa";
    EXPECT_THAT([&] { rank.connect(config); },
                throws<Error>("rank 2 and rank 0 disagree on the transport (libfabric:efa and auto)"));
    config = SmallCall::config();
    config.message_bytes = 4096 << (rank.index() % 2);
    EXPECT_THAT([&] { rank.connect(config); }, throws<Error>("rank 1 and rank 0 disagree on message_bytes"));
  });
}

TEST_P(NetworkFailures, RowsTooWideForAMessageLoseNothing) {
  run(3, [](Rank& rank) {
    Config config = SmallCall::config();
    config.window_bytes *= 4;
    config.message_bytes = 4096;
    Exchange exchange = rank.connect(config);
    const SmallCall call(rank);
    DispatchArgs args = call.dispatch();
    args.x = {call.x.get(), 4, 256, Type::kFloat32};
    EXPECT_THAT([&] { exchange.dispatch(args); },
                throws<std::invalid_argument>("x has rows of 1024 bytes", "raise message_bytes to 8704"));
    call.expect_round_trip(exchange);
  });
}

INSTANTIATE_TEST_SUITE_P(, NetworkFailures, testing::ValuesIn(shuffled_rigs()), rig_name);

TEST(WireVersion, MustBeTheSameOnAllRanks) {
  std::vector<std::jthread> threads;
  for (Group group : thread_groups(2, 20)) {
    threads.emplace_back([group]() mutable {
      group.all_gather = [rank = group.rank, gather = group.all_gather](std::string mine) {
        // It is the first field of the first record, after the byte that says the step passed.
        if (rank == 1) mine[1] = 99;
        return gather(mine);
      };
      EXPECT_THAT([&] { Exchange(group, {.device = "cpu"}); },
                  throws<Error>("rank 1 and rank 0 disagree on the wire version (99 and"));
    });
  }
}

}  // namespace
}  // namespace ferry::test
