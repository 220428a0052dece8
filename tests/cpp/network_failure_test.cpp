// Networks that lose writes or change them, and ranks that disagree about the network.
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

#include "common/packet.hpp"
#include "common/wire.hpp"
#include "net/proxy/tag.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using NetworkFailures = BackendTest;

const Config kRoomy{.window_bytes = 4 << 20, .timeout_seconds = 20};

bool is_message(const NetPacket& packet, uint32_t number) {
  const Tag tag = Tag::from(packet.tag);
  return tag.kind == Tag::kPart && tag.high == number;
}

template <class T>
T& at(NetPacket& packet, int64_t offset) {
  return *at_offset<T>(packet.bytes.data(), offset);
}

void round_trip(const SmallCall& call, Exchange& exchange, bool low_latency = false,
                Layout layout = Layout::kExpert) {
  DispatchArgs rows = call.dispatch();
  rows.layout = layout;
  if (low_latency) rows.capacity = 3 * SmallCall::kTokens;
  const Dispatched got = exchange.dispatch(rows);
  CombineArgs sums = call.combine(got);
  sums.rank_partials = low_latency;
  exchange.combine(sums);
  exchange.synchronize();
}

/// Each fault corrupts one of rank 0's messages. A high-throughput round trip sends its header, lists, rows
/// and then the combine's header and sums. A low-latency one sends two packets.
using Faults = std::vector<std::pair<uint32_t, std::function<void(NetPacket&)>>>;

void expect_caught(const Faults& faults, bool low_latency, Layout layout = Layout::kExpert) {
  for (size_t i = 0; i < faults.size(); ++i) {
    run_ranks(NetworkFailures::GetParam(), 2, [&](Rank& rank) {
      rank.tamper = [&](NetPacket& packet) {
        if (packet.sender == 0 && is_message(packet, faults[i].first)) faults[i].second(packet);
      };
      Exchange exchange = rank.connect(kRoomy);
      const SmallCall call(rank);
      // Rank 0 may finish a round trip before it learns of the failure.
      const auto calls = [&] {
        round_trip(call, exchange, low_latency, layout);
        round_trip(call, exchange, low_latency, layout);
      };
      EXPECT_THAT(calls, throws<Error>("rank 1 received a message with a length or an index out of range"))
          << "fault " << i;
      rank.barrier();
    });
  }
}

TEST_P(NetworkFailures, BrokenPathIsFoundAtSetUp) {
  run(3, [](Rank& rank) {
    rank.tamper = [](NetPacket& packet) { packet.fails = packet.sender == 0; };
    EXPECT_THAT([&] { rank.connect(SmallCall::config(1)); },
                throws<Error>("set-up failed on rank 0: it cannot reach rank", "the cable is cut", "mock0",
                              "FERRY_NICS"));
  });
}

TEST_P(NetworkFailures, FailedWriteEndsTheCallLongBeforeTheTimeout) {
  run(2, [](Rank& rank) {
    rank.tamper = [](NetPacket& packet) { packet.fails = packet.sender == 0 && is_message(packet, 1); };
    Exchange exchange = rank.connect(SmallCall::config(100));
    const SmallCall call(rank);
    EXPECT_THAT([&] { round_trip(call, exchange); },
                throws<PeerError>("the transport of rank 0 failed",
                                  rank.index() == 0 ? "to rank 1 (the cable is cut)" : ""));
    rank.barrier();
  });
}

TEST_P(NetworkFailures, EachIndexFromTheNetworkIsChecked) {
  constexpr ListMessage kLists{SmallCall::kExperts / 2 + 1, SmallCall::kTokens};
  using Entry = ListMessage::Entry;
  const auto entry = [&](NetPacket& packet) -> TopkEntry& {
    return at<Entry>(packet, kLists.bytes(0)).topk_entry;
  };
  const auto run_of = [&](NetPacket& packet) -> ListMessage::Run& {
    return *kLists.runs_in(packet.bytes.data());
  };
  const auto count = [](NetPacket& packet, int index) -> int32_t& {
    return ListMessage::counts_in(packet.bytes.data())[index];
  };
  const Faults faults{
      {0, [](NetPacket& packet) { at<MessageHeader>(packet, 0).tokens = -2; }},
      {0, [](NetPacket& packet) { at<MessageHeader>(packet, 0).bytes = 1 << 30; }},
      {1, [](NetPacket& packet) { at<MessageHeader>(packet, 0).tokens = -1; }},
      {1, [](NetPacket& packet) { at<MessageHeader>(packet, 0).records = 1 << 30; }},
      {1, [&](NetPacket& packet) { count(packet, 0) = -5; }},
      {1, [&](NetPacket& packet) { count(packet, 5) = 1 << 20; }},
      {1, [&](NetPacket& packet) { run_of(packet).first = 1 << 28; }},
      {1, [&](NetPacket& packet) { run_of(packet).count = 3; }},
      {1, [&](NetPacket& packet) { entry(packet).expert = 6; }},
      {1, [&](NetPacket& packet) { entry(packet).expert = -1; }},
      {1, [&](NetPacket& packet) { entry(packet).column = 2; }},
      {1, [&](NetPacket& packet) { entry(packet).position = -1; }},
      {1, [&](NetPacket& packet) { entry(packet).position = 1 << 29; }},
      {1, [](NetPacket& packet) { packet.tag += 5 << 20; }},
      {2, [](NetPacket& packet) { at<MessageHeader>(packet, 0).tokens += 1; }},
      {2, [](NetPacket& packet) { at<uint16_t>(packet, sizeof(MessageHeader) + 6) = SmallCall::kTokens; }},
      {4, [](NetPacket& packet) { at<uint16_t>(packet, sizeof(MessageHeader) + 6) = SmallCall::kTokens; }}};
  expect_caught(faults, false);
  // By rank, a position also decides where a row's ids and weights go.
  expect_caught({{1, [&](NetPacket& packet) { entry(packet).position = 2 * SmallCall::kTokens; }},
                 {1, [&](NetPacket& packet) { entry(packet).position = INT32_MAX; }}},
                false, Layout::kRank);
}

TEST_P(NetworkFailures, EachIndexInAPacketIsChecked) {
  const Shape shape = Shape::make(2, SmallCall::kExperts, 2, false, Layout::kExpert);
  const Summary summary = Summary::make(shape, max_packet_tokens(shape));
  const Packet layout(shape, summary, SmallCall::kTokens, true);
  const auto position = [&](NetPacket& packet) -> int16_t& {
    return at<Packet::Entry>(packet, layout.entries_at + 8).position;
  };
  const auto index = [](NetPacket& packet) -> uint16_t& {
    return at<uint16_t>(packet, sizeof(MessageHeader) + 6);
  };
  const Faults faults{
      {0, [](NetPacket& packet) { at<MessageHeader>(packet, 0).tokens = kMaxLowLatencyTokens + 1; }},
      {0, [&](NetPacket& packet) { at<int32_t>(packet, layout.summaries_at + summary.words * 4) = -1; }},
      {0, [&](NetPacket& packet) { position(packet) = -1; }},
      {0, [&](NetPacket& packet) { position(packet) = SmallCall::kTokens; }},
      {0, [&](NetPacket& packet) { index(packet) = 60000; }},
      {1, [](NetPacket& packet) { at<MessageHeader>(packet, 0).tokens += 1; }},
      {1, [&](NetPacket& packet) { index(packet) = 60000; }}};
  expect_caught(faults, true);
}

/// A changed row or weight cannot be noticed. Under a sanitizer this shows that nothing else goes unnoticed.
TEST_P(NetworkFailures, RandomDamageEndsInAResultOrAnError) {
  std::atomic<int> errors = 0;
  for (unsigned seed = 0; seed < (backend() == Backend::kCpu ? 60 : 30); ++seed) {
    run(3, [&](Rank& rank) {
      rank.tamper = [random = std::mt19937(seed), seed](NetPacket& packet) mutable {
        if (packet.sender != 0 || !is_message(packet, seed % 2 + (seed % 4 < 2 ? 0 : 1))) return;
        // Skip the message header, because a large token count is valid, and only makes the call long.
        for (int i = 0; i < 3 && packet.bytes.size() > sizeof(MessageHeader); ++i) {
          const size_t span = std::min<size_t>(packet.bytes.size() - sizeof(MessageHeader), 1500);
          packet.bytes[sizeof(MessageHeader) + random() % span] =
              static_cast<std::byte>(random() >> random() % 32);
        }
      };
      const bool low_latency = seed % 4 < 2;
      Exchange exchange = rank.connect(low_latency ? kRoomy : SmallCall::config(), seed);
      const SmallCall call(rank);
      try {
        round_trip(call, exchange, low_latency);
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
    rank.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, NetworkFailures, testing::ValuesIn(shuffled_platforms()), platform_name);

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
