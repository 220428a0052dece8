// Which transport a group takes, among made-up plugins.
#include "net/transport_selection.hpp"

#include <fstream>
#include <map>
#include <set>

#include "bootstrap/agree.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

/// Without NICs, it posts from kernels.
class FakeProvider final : public Provider {
 public:
  using Provider::Provider;
  bool posts_from_kernels() const override { return nics().empty(); }
  std::string why_no_device_memory() const override { return "install a better one"; }
  bool ignores_traffic_marks() const override { return name() == "verbs"; }
  std::unique_ptr<Rail> open(const Nic& /*nic*/, const Region& /*region*/, int /*max_arrivals*/) override {
    throw Error("a fake provider has no rails");
  }
};

/// A rank's host. At first it has a GPU, an RDMA NIC, and every plugin at its best.
struct FakeHost {
  inline static const Nic kDirect{"mlx5_0", "", 400, true, true};
  inline static const Nic kNotDirect{"mlx5_0", "", 400, true, false};
  inline static const Nic kEthernet{"eth0", ""};

  std::map<std::string, std::vector<FakeProvider>> plugins{
      {"libfabric", {{"verbs", {kDirect}}, {"tcp", {kEthernet}}}},
      {"nixl", {{"nixl:UCX", {kDirect, kEthernet}}}},
      {"nvshmem", {{"nvshmem", {}}}},
      {"gin", {{"gin", {}}}}};
  Capabilities here{false, 0, {"mlx5_0"}};
  Settings settings{};
  std::string loaded{};
  std::set<std::string> broken{};  ///< The trials that fail on this rank, as `tried` names them.
  std::vector<std::string> tried{};

  void put_to_trial(const Group& group, const SelectedTransport& transport) {
    const bool in_gpu_memory = here.cuda_device >= 0 && transport.why_staged.empty();
    tried.push_back(transport.describe() + (in_gpu_memory ? " in GPU memory" : ""));
    agree(group, [&] {
      if (broken.contains(tried.back())) throw Error("no answer");
    });
  }

  void lose_verbs() { plugins["libfabric"] = {{"tcp", {kEthernet}}}; }

  std::vector<std::shared_ptr<Provider>> find(const std::string& plugin, const ProviderQuery& query) {
    loaded += plugin + ' ';
    std::vector<std::shared_ptr<Provider>> found;
    for (const FakeProvider& provider : plugins[plugin]) {
      if (provider.name().ends_with(query.name)) found.push_back(std::make_shared<FakeProvider>(provider));
    }
    if (found.empty()) throw Error("install " + plugin);
    return found;
  }
};

class ProviderRanking : public testing::Test {
 protected:
  /// Returns the provider's name, or the error, after checking that all ranks have the same.
  std::string choose(const std::string& transport = "auto") {
    std::array<std::string, 2> outcomes;
    run_ranks({}, 2, [&](Rank& rank) {
      FakeHost& host = hosts_[rank.index()];
      Selection& selection = selections_[rank.index()];
      host.loaded.clear();
      host.tried.clear();
      try {
        selection = select_provider(rank.group(), TransportName::parse(transport, "transport"),
                                    std::bind_front(&FakeHost::find, &host),
                                    std::bind_front(&FakeHost::put_to_trial, &host, rank.group()), host.here,
                                    host.settings);
        outcomes[rank.index()] = selection.transport.provider->name();
      } catch (const SetupError& error) {
        outcomes[rank.index()] = error.what();
      }
    });
    EXPECT_EQ(outcomes[0], outcomes[1]);
    return outcomes[0];
  }

  std::string warnings() const { return selections_[0].warning + '|' + selections_[1].warning; }

  std::array<FakeHost, 2> hosts_;
  std::array<Selection, 2> selections_;
};

TEST(TransportNames, AreThoseOfThePlugins) {
  EXPECT_EQ(TransportName::parse("auto", "").plugin, "");
  for (const char* name : {"libfabric", "nixl", "nvshmem", "gin"}) {
    EXPECT_EQ(TransportName::parse(name, "").plugin, name);
  }
  EXPECT_EQ(TransportName::parse("nixl:UCX", "").provider, "UCX");
  for (const char* bad :
       {"", "nixl:", "nixlUCX", "nvshmem:ibgda", "auto:tcp", "nixl:UCX:tcp", "pigeon", ":tcp"}) {
    EXPECT_THAT([&] { TransportName::parse(bad, "transport"); },
                throws<std::invalid_argument>("transport is", "nixl:UCX"));
  }
}

TEST(TransportNames, IgnoreCaseAndSpacesAndNeedNoPlugin) {
  const std::map<std::string, std::string> names{{" Auto ", "auto"},
                                                 {"NIXL", "nixl"},
                                                 {"tcp", "libfabric:tcp"},
                                                 {"EFA", "libfabric:efa"},
                                                 {"efa-plain", "libfabric:efa-plain"},
                                                 {"LibFabric : Verbs", "libfabric:verbs"},
                                                 {"ucx", "nixl:UCX"},
                                                 {"nixl:libfabric", "nixl:LIBFABRIC"},
                                                 {"nixl:Mooncake", "nixl:Mooncake"}};
  for (const auto& [typed, full] : names) EXPECT_EQ(TransportName::parse(typed, "").text(), full);
}

TEST_F(ProviderRanking, LoadsNothingAfterAPluginThatCannotBeBeaten) {
  EXPECT_EQ(choose(), "verbs");
  EXPECT_EQ(hosts_[0].loaded, "libfabric ");
  EXPECT_THAT(selections_[0].reason, testing::HasSubstr("libfabric:verbs has RDMA. nixl was not tried"));
  EXPECT_EQ(warnings(), "|");

  for (FakeHost& host : hosts_) {
    host.lose_verbs();
    host.here.rdma_devices.clear();
  }
  EXPECT_EQ(choose(), "tcp");
  EXPECT_EQ(hosts_[0].loaded, "libfabric ");
  EXPECT_EQ(warnings(), "|");
}

TEST_F(ProviderRanking, GoesDownTheListAsOneRankLosesEach) {
  hosts_[1].plugins["libfabric"][0] = {"verbs", {FakeHost::kNotDirect}};
  EXPECT_EQ(choose(), "nixl:UCX");
  hosts_[0].plugins.erase("nixl");
  EXPECT_EQ(choose(), "verbs");
  EXPECT_EQ(hosts_[0].loaded, "libfabric nixl ");
  hosts_[1].lose_verbs();
  EXPECT_EQ(choose(), "tcp");
  EXPECT_THAT(warnings(),
              testing::AllOf(testing::HasSubstr("falls back to TCP"), testing::HasSubstr("mlx5_0"),
                             testing::HasSubstr("rank 0: install nixl"), testing::EndsWith("|")));
  hosts_[1].plugins.erase("libfabric");
  EXPECT_THAT(choose(), testing::AllOf(testing::HasSubstr("no transport works on every rank"),
                                       testing::HasSubstr("rank 1: install libfabric"),
                                       testing::HasSubstr("rank 0: install nixl")));
  EXPECT_EQ(hosts_[0].loaded, "libfabric nixl ");
}

TEST_F(ProviderRanking, BelievesOnlyWhatPassesItsTrial) {
  using testing::ElementsAre;
  using testing::HasSubstr;
  const std::array<std::string, 5> order{"verbs (mlx5_0) in GPU memory", "nixl:UCX (mlx5_0) in GPU memory",
                                         "verbs (mlx5_0)", "nixl:UCX (mlx5_0)", "tcp (eth0)"};
  const std::array<std::string, 5> losses{"", "", "through host memory", "through host memory",
                                          "back to TCP"};
  for (size_t step = 0; step < order.size(); ++step) {
    EXPECT_THAT(order[step], testing::StartsWith(choose() + ' '));
    EXPECT_THAT(hosts_[0].tried, testing::ElementsAreArray(order.begin(), order.begin() + step + 1));
    EXPECT_EQ(selections_[0].warning.empty(), losses[step].empty());
    EXPECT_THAT(selections_[0].warning, HasSubstr(losses[step]));
    hosts_[1].broken.insert(order[step]);
  }
  EXPECT_EQ(choose(), "nixl:UCX");
  EXPECT_EQ(selections_[0].transport.describe(), "nixl:UCX (eth0)");
  hosts_[0].broken.insert("nixl:UCX (eth0)");
  EXPECT_THAT(choose(), testing::AllOf(HasSubstr("no transport works"), HasSubstr("rank 1: no answer")));
  EXPECT_THAT(choose("verbs"), HasSubstr("libfabric:verbs does not work"));
  EXPECT_THAT(hosts_[0].tried, ElementsAre(order[0], order[2]));
}

TEST_F(ProviderRanking, WarnsOfHostMemoryWithTheRemedyUnlessItWasChosen) {
  using testing::HasSubstr;
  hosts_[1].plugins["libfabric"][0] = {"verbs", {FakeHost::kNotDirect}};
  hosts_[1].plugins.erase("nixl");
  EXPECT_EQ(choose(), "verbs");
  EXPECT_THAT(warnings(), testing::AllOf(testing::StartsWith("|rows between nodes pass through host memory"),
                                         HasSubstr("on mlx5_0: install a better one"), HasSubstr("nvshmem")));
  EXPECT_EQ(selections_[0].transport.why_staged, "");
  hosts_[1].settings.gpu_direct = Toggle::kOff;
  EXPECT_EQ(choose(), "verbs");
  EXPECT_EQ(warnings(), "|");
}

TEST_F(ProviderRanking, TriesOtherInterfacesUntilOneConnects) {
  hosts_[0].plugins = {{"libfabric", {{"tcp", {{"fast", "", 100}, {"a", ""}, {"cable", ""}}}}}};
  hosts_[1].plugins = {{"libfabric", {{"tcp", {{"cable", ""}, {"a", ""}, {"fast", "", 100}}}}}};
  hosts_[1].broken = {"tcp (fast)", "tcp (a)"};
  hosts_[0].broken = hosts_[1].broken;
  EXPECT_EQ(choose("tcp"), "tcp");
  for (int rank = 0; rank < 2; ++rank) {
    EXPECT_EQ(selections_[rank].transport.describe(), "tcp (cable)");
    EXPECT_EQ(hosts_[rank].tried.front(), "tcp (fast)");
    hosts_[rank].settings.interface_list = "cab";
  }
  EXPECT_EQ(choose("tcp"), "tcp");
  EXPECT_THAT(hosts_[0].tried, testing::ElementsAre("tcp (cable)"));
}

TEST_F(ProviderRanking, PrefersAProviderThatCanMarkItsTraffic) {
  for (FakeHost& host : hosts_) host.settings.traffic_marks.traffic_class = 106;
  EXPECT_EQ(choose(), "nixl:UCX");
  EXPECT_EQ(warnings(), "|");
  EXPECT_EQ(choose("libfabric"), "verbs");
  EXPECT_THAT(warnings(), testing::StartsWith("verbs cannot set a traffic class"));
}

TEST_F(ProviderRanking, SuggestsNvshmemButTakesItOnlyByName) {
  const auto suggestion = testing::HasSubstr("name the transport \"nvshmem\"");
  EXPECT_EQ(choose(), "verbs");
  EXPECT_THAT(selections_[0].reason, testing::Not(suggestion));
  hosts_[1].lose_verbs();
  hosts_[1].plugins.erase("nixl");
  EXPECT_EQ(choose(), "tcp");
  EXPECT_THAT(warnings(), suggestion);
  hosts_[1].plugins.erase("libfabric");
  EXPECT_THAT(choose(), testing::AllOf(testing::HasSubstr("no transport works"), suggestion));
  EXPECT_EQ(choose("nvshmem"), "nvshmem");
  EXPECT_EQ(warnings(), "|");
  hosts_[1].here.cuda_device = -1;
  EXPECT_THAT(choose(), testing::Not(suggestion));
}

TEST_F(ProviderRanking, OnCpusAsksNeitherForGpuMemoryNorForNvshmem) {
  for (FakeHost& host : hosts_) {
    host.here.cuda_device = -1;
    host.plugins["libfabric"][0] = {"verbs", {FakeHost::kNotDirect}};
  }
  EXPECT_EQ(choose(), "verbs");
  hosts_[0].lose_verbs();
  hosts_[0].plugins.erase("nixl");
  EXPECT_EQ(choose(), "tcp");
}

TEST_F(ProviderRanking, WarnsOnTheHostThatHasTheNicUnlessTcpWasChosen) {
  hosts_[0].lose_verbs();
  hosts_[0].here.rdma_devices.clear();
  for (const char* transport : {"auto", "libfabric"}) {
    EXPECT_EQ(choose(transport), "tcp");
    EXPECT_THAT(warnings(), testing::StartsWith("|traffic"));
  }
  EXPECT_EQ(choose("libfabric:tcp"), "tcp");
  EXPECT_EQ(warnings(), "|");
}

TEST_F(ProviderRanking, FollowsTheNicsThatAreNamed) {
  for (FakeHost& host : hosts_) host.settings.nics = "eth0";
  EXPECT_EQ(choose(), "tcp");
  EXPECT_EQ(warnings(), "|");
}

TEST_F(ProviderRanking, NeverSwitchesFromAnExplicitChoice) {
  EXPECT_EQ(choose("gin"), "gin");
  hosts_[1].plugins.erase("nixl");
  EXPECT_EQ(choose("nixl"), "set-up failed on rank 1: install nixl");
  EXPECT_EQ(hosts_[0].loaded, "nixl ");
  hosts_[0].plugins["libfabric"].pop_back();
  hosts_[1].lose_verbs();
  EXPECT_THAT(choose("libfabric"), testing::HasSubstr("rank 0 has [ verbs ] and rank 1 has [ tcp ]"));
}

TEST_F(ProviderRanking, LeavesItsNicsToAProviderThatPostsFromKernels) {
  hosts_[0].settings.nics = "absent0";
  EXPECT_EQ(choose("nvshmem"), "nvshmem");
  EXPECT_EQ(selections_[0].transport.describe(), "nvshmem");
}

TEST(RdmaDevices, AreThoseWithAnActivePort) {
  const auto root = std::filesystem::temp_directory_path() / concat("ferry-rdma-", getpid());
  for (const auto& [name, state] : {std::pair{"b", "4: ACTIVE"}, {"down", "1: DOWN"}, {"a", "4: ACTIVE"}}) {
    std::filesystem::create_directories(root / name / "ports/1");
    std::ofstream(root / name / "ports/1/state") << state;
  }
  EXPECT_THAT(rdma_devices(root), testing::ElementsAre("a", "b"));
  std::filesystem::remove_all(root);
  EXPECT_THAT(rdma_devices(root), testing::IsEmpty());
}

TEST(TransportStates, GivesEachPluginNicsOrAReason) {
  if (kSanitized) GTEST_SKIP() << "sanitizers cannot see into network libraries";
  std::vector<std::string> plugins;
  for (const TransportState& state : transport_states({"", true})) {
    EXPECT_EQ(state.usable, state.reason.empty()) << state.name;
    EXPECT_EQ(state.usable, !state.nics.empty()) << state.name;
    plugins.push_back(TransportName::parse(state.name, "the name").plugin);
  }
  plugins.erase(std::unique(plugins.begin(), plugins.end()), plugins.end());
  EXPECT_THAT(plugins, testing::ElementsAre("libfabric", "nixl", "nvshmem", "gin"));
}

}  // namespace
}  // namespace ferry::test
