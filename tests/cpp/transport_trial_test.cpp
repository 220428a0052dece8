// The trial of a transport at set-up, on networks that work, lose writes or change them.
#include "net/transport_trial.hpp"

#include <atomic>

#include "backend/cpu/cpu_device.hpp"
#include "bootstrap/agree.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

/// Runs a trial between three nodes of one rank, which have one to three rails. Returns the error, which must
/// be the same on all ranks.
std::string trial_error(const std::function<void(NetPacket&)>& tamper) {
  std::array<std::string, 3> errors;
  run_ranks({}, 3, [&](Rank& rank) {
    const auto copy = [](void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); };
    const auto provider = make_shuffled_provider(rank.index(), {7, 1 + rank.index(), copy, tamper});
    const SelectedTransport transport{provider, provider->nics(), rank.index() == 1 ? "a test" : ""};
    CpuDevice device{Settings{}};
    try {
      try_transport(rank.group(), Nodes({{0, 1, 2}, ""}, 1), device, transport, 60);
    } catch (const SetupError& error) {
      errors[rank.index()] = error.what();
    }
  });
  EXPECT_THAT(errors, testing::Each(errors[0]));
  return errors[0];
}

TEST(TransportTrial, WritesBothWaysOnEveryPath) {
  std::atomic<int> writes = 0;
  EXPECT_EQ(trial_error([&](NetPacket& /*packet*/) { ++writes; }), "");
  EXPECT_EQ(writes, 2 * (2 + 3 + 3));
}

TEST(TransportTrial, FindsOneWrongByteOnAnyPath) {
  for (int damaged = 0; damaged < 6; ++damaged) {
    std::atomic<int> writes = 0;
    const std::string error = trial_error([&](NetPacket& packet) {
      if (packet.sender == 2 && writes++ == damaged) packet.bytes.back() ^= std::byte{1};
    });
    EXPECT_THAT(error, testing::HasSubstr("wrong bytes arrived from rank 2 over shuffled (mock0")) << damaged;
  }
}

TEST(TransportTrial, NamesAPathThatFails) {
  EXPECT_THAT(trial_error([](NetPacket& packet) { packet.fails = true; }),
              testing::ContainsRegex("rank 0: it cannot reach rank . .the cable is cut. over shuffled"));
}

}  // namespace
}  // namespace ferry::test
