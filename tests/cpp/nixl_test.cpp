// Finding and loading NIXL, its back ends, and what its rails do beyond the promises of all rails.
#include <gmock/gmock.h>
#include <ifaddrs.h>
#include <netinet/in.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <future>
#include <set>

#include "common/text.hpp"
#include "net/plugins/nixl/address.hpp"
#include "net/plugins/nixl/library.hpp"
#include "net/plugins/nixl/providers.hpp"
#include "net/plugins/nixl/rail.hpp"
#include "support/providers.hpp"
#include "support/rail_endpoint.hpp"

namespace ferry::test {

std::vector<std::string> usual_providers() { return {"nixl:UCX"}; }

namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;

template <class... Parts>
auto refuses(const Parts&... parts) {
  return testing::ThrowsMessage<Error>(testing::AllOf(testing::_, HasSubstr(parts)...));
}

class NixlSearch : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  /// Returns the library of a wheel that holds only empty files.
  fs::path install(const std::string& packages, int cuda, const std::string& version = "1.5.2") const {
    const fs::path folder = root_ / packages / concat(".nixl_cu", cuda, ".mesonpy.libs");
    fs::create_directories(folder);
    fs::create_directories(root_ / packages / concat("nixl_cu", cuda, '-', version, ".dist-info"));
    std::ofstream(folder / nixl::kLibraryName).flush();
    return folder / nixl::kLibraryName;
  }

  const fs::path root_ = fs::temp_directory_path() / concat("ferry-nixl-", getpid());
};

TEST_F(NixlSearch, LooksBesideFerryThenBesideOtherPackagesThenInTheEnvironment) {
  const fs::path own = install("own", 12);
  const fs::path torch = install("other/dist-packages", 12);
  const fs::path active = install("venv/lib/python3.12/site-packages", 12);
  EXPECT_THAT(
      nixl::candidates(
          {root_ / "own/ferry_ep", {root_ / "other/dist-packages/torch/lib/libc10.so"}, root_ / "venv"}),
      ElementsAre(own, torch, active, nixl::kLibraryName));
}

TEST_F(NixlSearch, PrefersTheCudaThatIsLoadedAndSticksToTheNixlThatIs) {
  const fs::path twelve = install("own", 12);
  const fs::path thirteen = install("own", 13);
  const fs::path ferry = root_ / "own/ferry_ep";
  EXPECT_THAT(nixl::candidates({ferry}), ElementsAre(twelve, thirteen, nixl::kLibraryName));
  EXPECT_THAT(nixl::candidates({ferry, {"/cuda/libcudart.so.13"}}),
              ElementsAre(thirteen, twelve, nixl::kLibraryName));
  EXPECT_THAT(nixl::candidates({ferry, {"/opt/nixl/libnixl.so"}}), ElementsAre("/opt/nixl/libnixl_capi.so"));
}

TEST_F(NixlSearch, SaysWhatEachCandidateLacks) {
  const std::vector<fs::path> unfit{install("old", 12, "0.10.1"), install("new", 13, "2.0.0"),
                                    install("broken", 13), "libm.so.6"};
  EXPECT_THAT([&] { nixl::Library::load(unfit); },
              refuses("is NIXL 0.10.1, and Ferry needs 1.", "is NIXL 2.0.0", "file too short",
                      "libm.so.6 lacks nixl_capi_", "pip install 'ferry-ep[nixl]'"));
}

class NixlLibfabricVersion : public NixlSearch {
 protected:
  /// The folder of a made-up wheel's back ends.
  fs::path backends_of(const std::string& version) const {
    return install(version, 13, version).parent_path() / "plugins";
  }

  static constexpr const char* kFile = "libplugin_LIBFABRIC.so";
};

TEST_F(NixlLibfabricVersion, OfAWheelMustBeAtLeast1Point4) {
  for (const std::string old : {"1.0.1", "1.3.2"}) {
    EXPECT_THAT([&] { nixl::check_libfabric_version(backends_of(old) / kFile); },
                refuses("loses notifications", "is of NIXL " + old, "pip install 'nixl>=1.4'", "nixl:UCX"));
  }
  for (const char* fit : {"1.4.0", "1.5.2", "1.10.0"}) {
    EXPECT_NO_THROW(nixl::check_libfabric_version(backends_of(fit) / kFile)) << fit;
  }
}

TEST_F(NixlLibfabricVersion, OutsideAWheelIsRefusedWithoutTheHandshake) {
  for (const fs::path& file : {fs::path("libm.so.6"), root_ / kFile}) {
    EXPECT_THAT([&] { nixl::check_libfabric_version(file); },
                refuses(file.string() + " is from no wheel", "pip install 'nixl>=1.4'"));
  }
}

TEST_F(NixlLibfabricVersion, OutsideAWheelIsAcceptedWithTheHandshake) {
  if (provider_asked_for() != "nixl:LIBFABRIC") GTEST_SKIP() << "it runs in Rails.OnNixlWithLibfabric";
  provider_named("nixl:LIBFABRIC");
  fs::create_directories(root_);
  fs::create_symlink(nixl::backend_folder() / kFile, root_ / kFile);
  EXPECT_NO_THROW(nixl::check_libfabric_version(root_ / kFile));
}

TEST_F(NixlLibfabricVersion, ThatIsTooOldIsAnErrorIfNamedAndElseGivesWayToUcx) {
  if (const std::string skip_reason = nixl_skip_reason(); !skip_reason.empty()) GTEST_SKIP() << skip_reason;
  const Nic efa{"rdmap0", "", 100, true, true};
  const nixl::Machine cloud{{efa}, {efa}, {}};
  const auto defaults = [&](const char* version) {
    std::vector<std::string> names;
    for (const auto& provider : nixl::providers("", cloud, backends_of(version))) {
      names.push_back(provider->name());
    }
    return names;
  };
  EXPECT_THAT([&] { nixl::providers("LIBFABRIC", cloud, backends_of("1.3.2")); },
              refuses("is of NIXL 1.3.2"));
  EXPECT_THAT(defaults("1.3.2"), ElementsAre("nixl:UCX"));
  // Only then can the back end be loaded.
  if (provider_asked_for() == "nixl:LIBFABRIC") {
    EXPECT_THAT(defaults("1.4.0"), ElementsAre("nixl:LIBFABRIC", "nixl:UCX"));
  }
}

TEST(NixlAddress, IsCheckedBeforeNixlSeesIt) {
  const auto through = [](const nixl::Range& region, const char* backend) {
    return nixl::decode(nixl::encode({"UCX", region, "metadata"}), backend);
  };
  EXPECT_EQ(through({4096, 64, 3}, "UCX").region.cuda_device, 3);
  EXPECT_THAT([&] { through({4096, 64}, "LIBFABRIC"); }, refuses("same provider"));
  for (const nixl::Range& bad : {nixl::Range{4096, 0}, {~0ULL, 64}, {4096, 64, -2}}) {
    EXPECT_THAT([&] { through(bad, "UCX"); }, refuses("malformed"));
  }
}

TEST(NixlBackends, OfferTheNicsThatTheyCanKeepTo) {
  const Nic efa{"rdmap0", "", 100, true, true};
  const auto named = [](const char* name) { return Field(&Nic::name, name); };
  const nixl::Machine cloud{{efa, efa}, {efa, efa}, {{"eth0", ""}}};
  EXPECT_THAT(nixl::nics_of("UCX", cloud), ElementsAre(named("rdmap0"), named("rdmap0"), named("eth0")));
  EXPECT_THAT(nixl::nics_of("LIBFABRIC", cloud),
              ElementsAre(testing::AllOf(named("efa"), Field(&Nic::rdma, true))));
  EXPECT_THAT(nixl::nics_of("LIBFABRIC", {{efa}, {}, cloud.ip}), ElementsAre(named("eth0")));
  EXPECT_THAT(
      [] {
        nixl::nics_of("LIBFABRIC", {{}, {}, {{"lo", ""}}});
      },
      refuses("refuses loopback", "nixl:UCX"));
  EXPECT_THAT([] { nixl::nics_of("UCX", {}); }, refuses("has no NIC"));

  const nixl::BackendOptions direct = nixl::options_for("UCX", efa, true);
  EXPECT_EQ(direct.params.at("device_list"), "rdmap0");
  EXPECT_THAT(direct.params.at("engine_config"), HasSubstr("IB_GPU_DIRECT_RDMA=yes"));
  EXPECT_THAT(direct.params.at("engine_config"), testing::Not(HasSubstr("IB_SL")));
  EXPECT_THAT(nixl::options_for("UCX", efa, true, {106, 0}).params.at("engine_config"),
              HasSubstr(",IB_TRAFFIC_CLASS=106,IB_SL=0"));
}

/// Blocks in `write` until it is let go, and then receives into its region.
class StuckRail final : public Rail {
 public:
  struct Script {
    std::promise<void> stuck, let_go, closed;
  };

  StuckRail(const Region& region, nixl::OnArrival on_arrival, std::shared_ptr<Script> script)
      : region_(region), on_arrival_(std::move(on_arrival)), script_(std::move(script)) {}
  ~StuckRail() override { script_->closed.set_value(); }

  std::string address() const override { return "stuck"; }
  int connect(const std::string& /*address*/) override { return 0; }
  std::int64_t max_write_bytes() const override { return 64; }
  int max_in_flight() const override { return 2; }
  std::size_t poll(std::span<Event> /*events*/) override { return 0; }
  std::string last_failure() const override { return ""; }

  bool write(const Write& /*write*/) override {
    script_->stuck.set_value();
    script_->let_go.get_future().wait_for(std::chrono::seconds(60));
    std::memset(region_.base, 1, region_.bytes);
    on_arrival_(0, region_.bytes);
    return true;
  }

 private:
  Region region_;
  nixl::OnArrival on_arrival_;
  std::shared_ptr<Script> script_;
};

TEST(NixlThreadedRail, OutlivesAStuckBackEndAndKeepsItOutOfTheRegion) {
  std::array<std::byte, 64> memory{};
  const auto script = std::make_shared<StuckRail::Script>();
  const std::future<void> stuck = script->stuck.get_future();
  const std::future<void> closed = script->closed.get_future();
  auto rail =
      nixl::threaded_rail({memory.data(), 64}, true, [&](const Region& region, nixl::OnArrival on_arrival) {
        return std::make_unique<StuckRail>(region, std::move(on_arrival), script);
      });
  ASSERT_TRUE(rail->write({0, 0, 0, 16}));
  ASSERT_EQ(stuck.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  EXPECT_TRUE(rail->write({0, 0, 0, 16}));
  EXPECT_FALSE(rail->write({0, 0, 0, 16}));
  std::array<Event, 1> events{};
  EXPECT_EQ(rail->poll(events), 0);
  rail.reset();

  ASSERT_EQ(closed.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  script->let_go.set_value();
  ASSERT_EQ(closed.wait_for(std::chrono::seconds(60)), std::future_status::ready);
  EXPECT_THAT(memory, testing::Each(std::byte{0}));
}

class Nixl : public testing::Test {
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    if (const std::string skip_reason = nixl_skip_reason(); !skip_reason.empty()) GTEST_SKIP() << skip_reason;
  }
};

TEST_F(Nixl, SaysWhyABackEndCannotServe) {
  EXPECT_THAT([] { provider_named("nixl:UNKNOWN"); }, refuses("no back end \"UNKNOWN\"", "UCX"));
  EXPECT_THAT([] { provider_named("nixl:POSIX"); }, refuses("reaches storage"));
}

/// The interfaces of this process's listening sockets, with "other" for any address but their IPv4 ones.
std::set<std::string> listening_interfaces() {
  ifaddrs* first = nullptr;
  EXPECT_EQ(getifaddrs(&first), 0);
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    int listens = 0;
    sockaddr_in own{};
    socklen_t bytes = sizeof listens;
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &bytes) != 0 || listens == 0) continue;
    bytes = sizeof own;
    getsockname(descriptor, reinterpret_cast<sockaddr*>(&own), &bytes);
    std::string name = "other";
    for (const ifaddrs* nic = first; nic != nullptr && own.sin_family == AF_INET; nic = nic->ifa_next) {
      const auto* address = reinterpret_cast<const sockaddr_in*>(nic->ifa_addr);
      if (address != nullptr && address->sin_family == AF_INET &&
          address->sin_addr.s_addr == own.sin_addr.s_addr) {
        name = nic->ifa_name;
      }
    }
    names.insert(name);
  }
  freeifaddrs(first);
  return names;
}

TEST_F(Nixl, ListensOnlyOnTheInterfaceThatItIsGiven) {
  const auto provider =
      provider_named(provider_asked_for() == "nixl:LIBFABRIC" ? "nixl:LIBFABRIC" : "nixl:UCX");
  std::array<std::byte, 64> memory{};
  for (const Nic& nic : provider->nics()) {
    if (nic.rdma) continue;
    const auto rail = provider->open(nic, {memory.data(), 64}, 1);
    EXPECT_THAT(listening_interfaces(), ElementsAre(nic.name));
  }
}

TEST_F(Nixl, AWriteIsNotDeliveredUntilThePeerHasItsTag) {
  const auto provider = provider_named("nixl:UCX");
  RailEndpoint from(*provider, 4096);
  RailEndpoint to(*provider, 4096);
  to.rail->connect(from.rail->address());
  const int peer = from.rail->connect(to.rail->address());
  for (std::uint32_t i = 0; i < 20; ++i) {
    ASSERT_TRUE(from.rail->write({peer, 0, 0, 64, i, i}));
    ASSERT_TRUE(eventually([&] {
      to.poll();
      from.poll();
      return from.delivered.size() > i;
    }));
    ASSERT_EQ(to.arrived.size(), i + 1);
  }
}

TEST_F(Nixl, AWriteToAPeerThatHasClosedFails) {
  const auto provider = provider_named("nixl:UCX");
  RailEndpoint from(*provider, 4096);
  RailEndpoint to(*provider, 4096);
  to.rail->connect(from.rail->address());
  const int peer = from.rail->connect(to.rail->address());
  ASSERT_TRUE(from.rail->write({peer, 0, 0, 64, 0, 0}));
  ASSERT_TRUE(eventually([&] {
    to.poll();
    from.poll();
    return !from.delivered.empty();
  }));
  to.rail.reset();
  for (std::uint32_t i = 1; i < 3; ++i) ASSERT_TRUE(from.rail->write({peer, 0, 0, 64, i, i}));
  ASSERT_TRUE(eventually([&] {
    from.poll();
    return from.failed.size() == 2;
  }));
  EXPECT_THAT(from.rail->last_failure(), HasSubstr("peer 0"));
}

TEST_F(Nixl, ClosesWithWritesToAPeerThatDoesNotPoll) {
  constexpr std::int64_t kBytes = 32 << 20;
  const auto provider = provider_named("nixl:UCX");
  for (const bool connected : {false, true}) {
    RailEndpoint from(*provider, kBytes);
    RailEndpoint paused(*provider, kBytes);
    paused.rail->connect(from.rail->address());
    const int peer = from.rail->connect(paused.rail->address());
    ASSERT_TRUE(from.rail->write({peer, 0, 0, 64, 0, 0}));
    ASSERT_TRUE(!connected || eventually([&] {
      paused.poll();
      from.poll();
      return !from.delivered.empty();
    }));
    const auto start = std::chrono::steady_clock::now();
    for (std::uint32_t i = 1; i < 5; ++i) ASSERT_TRUE(from.rail->write({peer, 0, 0, kBytes, i, i}));
    for (int poll = 0; poll < 100; ++poll) from.poll();
    from.rail.reset();
    EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(5));
    EXPECT_EQ(from.delivered.size(), connected ? 1 : 0);
  }
}

void nixl_test_handler(int /*number*/) {}

TEST(NixlInAFreshProcess, KeepsItsSignalHandlers) {
  // The child runs this body again, so nothing before its check may load NIXL.
  constexpr std::array kNumbers{SIGHUP, SIGINT, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto count_changed = [&] {
    for (const int number : kNumbers) std::signal(number, nixl_test_handler);
    if (nixl_skip_reason().empty()) RailEndpoint(*provider_named("nixl:UCX"), 4096).poll();
    return static_cast<int>(std::ranges::count_if(
        kNumbers, [](int number) { return std::signal(number, SIG_DFL) != nixl_test_handler; }));
  };
  EXPECT_EXIT(std::_Exit(count_changed()), testing::ExitedWithCode(0), "");
  if (const std::string skip_reason = nixl_skip_reason(); !skip_reason.empty()) GTEST_SKIP() << skip_reason;
}

TEST_F(Nixl, RefusesAnEnvironmentThatWouldUnpinIt) {
  const auto open = [] {
    setenv("UCX_NET_DEVICES", "absent0", 1);  // NOLINT(concurrency-mt-unsafe): in a process of its own.
    const bool refused = testing::Value([] { RailEndpoint(*provider_named("nixl:UCX"), 4096).poll(); },
                                        refuses("UCX_NET_DEVICES is \"absent0\"", "FERRY_NICS"));
    std::_Exit(refused ? 0 : 1);
  };
  EXPECT_EXIT(open(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace ferry::test
