// Loading the libfabric plugin, and what that may do to the process.
#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>

#include "net/transport_selection.hpp"
#include "support/echo.hpp"
#include "support/providers.hpp"
#include "support/rail_endpoint.hpp"

namespace ferry::test {
namespace {

using testing::AllOf;
using testing::ExitedWithCode;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Plugin, SaysWhatToInstallWhenItIsMissing) {
  EXPECT_THAT([] { load_plugin("absent"); },
              ThrowsMessage<Error>(AllOf(HasSubstr("libferry_absent.so"), HasSubstr("install absent"))));
}

TEST(Plugin, TakesNoPathForAName) {
  EXPECT_THAT([] { load_plugin("../libfabric"); },
              ThrowsMessage<Error>(HasSubstr("not the name of a plugin")));
}

TEST(Plugin, ListsItsProvidersWhenOneIsUnknown) {
  EXPECT_THAT(
      [] {
        load_plugin("libfabric").providers({"unknown", true});
      },
      ThrowsMessage<Error>(HasSubstr("use efa, verbs, tcp or shm")));
}

TEST(Plugin, KeepsTcpOnLoopbackForOneHost) {
  const std::vector<Nic> nics = load_plugin("libfabric").providers({"tcp", true}).at(0)->nics();
  ASSERT_EQ(nics.size(), 1);
  EXPECT_EQ(nics[0].name, "lo");
  EXPECT_TRUE(nics[0].by_default);
  EXPECT_FALSE(nics[0].rdma || nics[0].device_memory);
}

/// In a new process, because libraries install their handlers only once.
class FreshProcess : public testing::Test {
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

void own_handler(int /*number*/) {}

int count_changed_handlers() {
  constexpr std::array kNumbers{SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGPIPE};
  for (const int number : kNumbers) std::signal(number, own_handler);
  for (const char* name : {"tcp", "shm"}) {
    const RailEndpoint endpoint(*load_plugin("libfabric").providers({name, true}).at(0), 4096);
  }
  int changed = 0;
  for (const int number : kNumbers) changed += std::signal(number, SIG_DFL) == own_handler ? 0 : 1;
  return changed;
}

TEST_F(FreshProcess, KeepsItsSignalHandlers) {
  EXPECT_EXIT(std::_Exit(count_changed_handlers()), ExitedWithCode(0), "");
}

void open_rails_within(rlimit limit) {
  setrlimit(RLIMIT_NOFILE, &limit);
  const auto provider = load_plugin("libfabric").providers({"tcp", true}).at(0);
  std::array<std::unique_ptr<RailEndpoint>, 40> endpoints;
  try {
    for (auto& endpoint : endpoints) endpoint = std::make_unique<RailEndpoint>(*provider, 4096);
  } catch (const Error& error) {
    std::fputs(error.what(), stderr);
    std::_Exit(1);
  }
  std::_Exit(0);
}

TEST_F(FreshProcess, RaisesItsSoftLimitOfDescriptorsAndReportsItsHardOne) {
  EXPECT_EXIT(open_rails_within({64, 1024}), ExitedWithCode(0), "");
  EXPECT_EXIT(open_rails_within({64, 128}), ExitedWithCode(1), "raise ulimit -Hn");
}

TEST(ShmRails, TheNextProcessDeletesTheFilesOfAKilledOneAndNoOthers) {
  const auto provider = load_plugin("libfabric").providers({"shm", true}).at(0);
  Echo alive("shm");
  Echo killed("shm");
  ASSERT_EQ(count_files(killed.address()), 2);
  killed.kill();
  const auto open_and_close = [&] { const RailEndpoint next(*provider, 4096); };
  open_and_close();
  EXPECT_EQ(count_files(killed.address()), 0);
  EXPECT_EQ(count_files(alive.address()), 2);
  alive.kill();
  open_and_close();
  EXPECT_EQ(count_files(alive.address()), 0);
}

/// The peer closes without having polled, so only its closing can answer the write.
TEST(ShmRails, APeerThatClosesWithAWriteUnreadHoldsUpNoOther) {
  const auto provider = load_plugin("libfabric").providers({"shm", true}).at(0);
  constexpr std::int64_t kBytes = 64 << 10;
  RailEndpoint writer(*provider, kBytes);
  std::array<RailEndpoint, 2> peers{RailEndpoint(*provider, kBytes), RailEndpoint(*provider, kBytes)};
  const auto poll_until = [&](const std::function<bool()>& done) {
    return eventually(
        [&] {
          writer.poll();
          for (RailEndpoint& peer : peers) {
            if (peer.rail) peer.poll();
          }
          return done();
        },
        10);
  };
  for (int peer = 0; peer < 2; ++peer) {
    ASSERT_EQ(writer.rail->connect(peers[peer].rail->address()), peer);
    peers[peer].rail->connect(writer.rail->address());
    ASSERT_TRUE(poll_until([&] { return writer.rail->write({peer, 0, 0, kBytes, 0, 0}); }));
  }
  ASSERT_TRUE(poll_until([&] { return writer.delivered.size() == 2; }));

  ASSERT_TRUE(writer.rail->write({0, 0, 0, kBytes, 1, 1}));
  peers[0].rail.reset();
  ASSERT_TRUE(writer.rail->write({1, 0, 0, kBytes, 2, 2}));
  EXPECT_TRUE(poll_until([&] { return writer.delivered.back() == 2; }));
  EXPECT_THAT(peers[1].arrived, testing::ElementsAre(0, 2));
}

}  // namespace

std::vector<std::string> usual_providers() { return {"tcp", "shm"}; }

}  // namespace ferry::test
