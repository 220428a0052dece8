// What the NVSHMEM and GIN plugins decide and refuse before they touch a GPU or a socket.
#include <fstream>
#include <thread>

#include "bootstrap/descriptor.hpp"
#include "common/text.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"
#include "net/plugins/nvshmem/preferences.hpp"
#include "net/plugins/sysfs/nics.hpp"
#include "net/transport_selection.hpp"
#include "support/harness.hpp"

namespace ferry::test {
namespace {

namespace fs = std::filesystem;

/// A host with two usable Mellanox NICs, two that are not, and an EFA.
class VerbsHost : public testing::Test {
 protected:
  void SetUp() override {
    add("mlx5_1", "mlx5_core", "4: ACTIVE", true);
    add("mlx5_0", "mlx5_core", "4: ACTIVE", true);
    add("mlx5_2", "mlx5_core", "1: DOWN", true);
    add("mlx5_3", "mlx5_core", "4: ACTIVE", false);
    add("rdmap79s0", "efa", "4: ACTIVE", true);
    if (NvshmemPreferences(root).names_transport()) {
      GTEST_SKIP() << "this user has chosen NVSHMEM's transport";
    }
  }
  void TearDown() override { fs::remove_all(root); }

  void put(const fs::path& path, const std::string& text) const {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << '\n';
  }

  NvshmemPreferences with(const NvshmemPreferences::Variables& variables) const {
    const ScopedVariables scope(variables);
    return NvshmemPreferences(root);
  }

  static std::string names(const std::vector<Nic>& nics) {
    std::string text;
    for (const Nic& nic : nics) text += nic.name + ' ';
    return text;
  }

  const fs::path root = fs::temp_directory_path() / concat("ferry-verbs-", random_word());

 private:
  void add(const std::string& name, const std::string& driver, const std::string& state, bool has_file) {
    const std::string verbs = concat("uverbs", count_);
    const fs::path pci = root / "sys/devices" / concat("0000:4", count_++, ":00.0");
    const fs::path device = "sys/class/infiniband/" + name;
    fs::create_directories(pci);
    put("sys/class/infiniband_verbs/" + verbs + "/ibdev", name);
    put(device / "ports/1/state", state);
    put(device / "ports/1/rate", "400 Gb/sec (4X NDR)");
    if (has_file) put("dev/infiniband/" + verbs, "");
    fs::create_symlink(pci, root / device / "device");
    fs::create_symlink("../../bus/pci/drivers/" + driver, pci / "driver");
  }

  int count_ = 0;
};

TEST_F(VerbsHost, OffersOnlyNicsThatCanBeOpened) {
  const std::vector<Nic> nics = verbs_nics(NicVendor::kMellanox, root);
  ASSERT_EQ(names(nics), "mlx5_0 mlx5_1 ");
  EXPECT_EQ(nics[0].pci, "0000:41:00.0");
  EXPECT_EQ(nics[0].gigabits, 400);
  EXPECT_EQ(names(verbs_nics(NicVendor::kEfa, root)), "rdmap79s0 ");
  EXPECT_TRUE(verbs_nics(NicVendor::kAny, root / "nowhere").empty());
}

TEST_F(VerbsHost, GivesNvshmemTheNicsOfItsTransport) {
  EXPECT_EQ(names(with({}).nics()), "mlx5_0 mlx5_1 ");
  EXPECT_EQ(names(with({{"NVSHMEM_REMOTE_TRANSPORT", "libfabric"}}).nics()), "mlx5_0 mlx5_1 rdmap79s0 ");
  EXPECT_EQ(names(with({{"NVSHMEM_REMOTE_TRANSPORT", "None"}}).nics()), "");
  EXPECT_EQ(names(with({{"NVSHMEM_REMOTE_TRANSPORT", "none"}, {"NVSHMEM_IB_ENABLE_IBGDA", "1"}}).nics()),
            "mlx5_0 mlx5_1 ");
}

TEST_F(VerbsHost, UsesARocePortByDefaultOnlyIfItHasAnAddress) {
  for (const std::string name : {"mlx5_0", "mlx5_1"}) {
    const fs::path port = "sys/class/infiniband/" + name + "/ports/1";
    put(port / "link_layer", "Ethernet");
    put(port / "gids/0", "fe80:0000:0000:0000:0202:03ff:fe04:0506");
    put(port / "gids/2", name == "mlx5_0" ? "0000:0000:0000:0000:0000:0000:0000:0000"
                                          : "0000:0000:0000:0000:0000:ffff:c000:0201");
  }
  EXPECT_FALSE(verbs_nics(NicVendor::kMellanox, root).at(0).by_default);
  EXPECT_TRUE(verbs_nics(NicVendor::kMellanox, root).at(1).by_default);
  put("sys/class/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand");
  EXPECT_TRUE(verbs_nics(NicVendor::kMellanox, root).at(0).by_default);
}

TEST_F(VerbsHost, PrefersIbgdaUnlessTheUserChose) {
  const std::string name = "NVSHMEM_IB_ENABLE_IBGDA";
  EXPECT_EQ(with({}).defaults(false, true).at(name), "1");
  EXPECT_FALSE(with({}).defaults(false, false).contains(name));
  EXPECT_FALSE(with({{"NVSHMEM_REMOTE_TRANSPORT", "ibrc"}}).defaults(false, true).contains(name));
  EXPECT_FALSE(with({{name, "0"}}).defaults(false, true).contains(name));
  put("etc/nvshmem.conf", "# NVSHMEM_REMOTE_TRANSPORT=ucx");
  EXPECT_FALSE(with({}).names_transport());
  put("etc/nvshmem.conf", "NVSHMEM_DEBUG=WARN\n NVSHMEM_REMOTE_TRANSPORT = ibdevx");
  EXPECT_FALSE(with({}).defaults(false, true).contains(name));
}

TEST_F(VerbsHost, KeepsOneHostsBootstrapOnLoopback) {
  const std::string name = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";
  EXPECT_EQ(with({}).defaults(true, false).at(name), "lo");
  EXPECT_FALSE(with({}).defaults(false, false).contains(name));
  EXPECT_FALSE(with({{name, "cable"}}).defaults(true, false).contains(name));
}

TEST_F(VerbsHost, SparesNvshmemsMemoryAndMarksItsTrafficUnlessTheUserChose) {
  using Variables = NvshmemPreferences::Variables;
  EXPECT_EQ(with({}).defaults(false, false),
            (Variables{{"NVSHMEM_CUMEM_GRANULARITY", "33554432"}, {"NVSHMEM_DISABLE_NVLS", "1"}}));
  const Variables chosen{{"NVSHMEM_CUMEM_GRANULARITY", "1G"}, {"NVSHMEM_DISABLE_NVLS", "0"}};
  EXPECT_EQ(with(chosen).defaults(false, false, {106, 0}),
            (Variables{{"NVSHMEM_IB_SL", "0"}, {"NVSHMEM_IB_TRAFFIC_CLASS", "106"}}));
}

TEST(NvshmemHosts, MustHaveEquallyManyRanks) {
  EXPECT_NO_THROW(require_equal_hosts({7, 9, 9, 7}));
  EXPECT_THAT([] { require_equal_hosts({7, 7, 9}); }, throws<Error>("rank 0 has 2 and that of rank 2 has 1"));
}

#ifdef FERRY_TESTS_NVSHMEM
TEST(NvshmemPlugin, NamesWhatIsMissing) {
  EXPECT_THAT([] { providers_in_plugin("nvshmem", {"", true, -1}); }, throws<Error>("nvshmem needs a GPU"));
  if (const NvshmemPreferences here; here.names_transport() || !here.nics().empty()) return;
  EXPECT_THAT(
      [] {
        providers_in_plugin("nvshmem", {"", false, 0});
      },
      throws<Error>("needs a Mellanox NIC", "NVSHMEM_REMOTE_TRANSPORT"));
}

TEST(NvshmemPlugin, RefusesRanksThatAreThreads) {
  std::vector<std::jthread> threads;
  for (const Group& group : thread_groups(2, 60)) {
    threads.emplace_back([group] {
      EXPECT_THAT(
          [&] {
            providers_in_plugin("nvshmem", {"", true, 0}).at(0)->open_gpu_transport(group);
          },
          throws<Error>("ranks 0 and 1 are threads of one process", "give each rank a process"));
    });
  }
}
#endif

#ifdef FERRY_TESTS_GIN
TEST(GinPlugin, NamesWhatIsMissing) {
  EXPECT_THAT([] { providers_in_plugin("gin", {"", true, -1}); }, throws<Error>("gin needs a GPU"));
  if (!verbs_nics(NicVendor::kMellanox).empty()) return;
  EXPECT_THAT([] { providers_in_plugin("gin", {"", true, 0}); }, throws<Error>("gin needs a Mellanox NIC"));
}

TEST(GinPlugin, NeedsNoNicForTheHostProxy) {
  const ScopedVariables scope(NvshmemPreferences::Variables{{"NCCL_GIN_TYPE", "2"}});
  EXPECT_FALSE(providers_in_plugin("gin", {"", true, 0}).at(0)->nics().empty());
}
#endif

}  // namespace
}  // namespace ferry::test
