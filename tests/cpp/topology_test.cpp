// The machine's topology, and the NICs and CPUs chosen from it.
#include "bootstrap/topology.hpp"

#include <gmock/gmock.h>
#include <link.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "bootstrap/affinity.hpp"
#include "bootstrap/nic_choice.hpp"
#include "common/text.hpp"
#include "ferry/error.hpp"
#include "support/synthetic_machine.hpp"

namespace ferry::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;
using Rails = std::vector<std::vector<int>>;

std::vector<std::string> gpus(const std::vector<int>& ids) {
  std::vector<std::string> addresses;
  addresses.reserve(ids.size());
  for (const int id : ids) addresses.push_back(pci(id));
  return addresses;
}

Nic rdma_nic(int id, double gigabits = 100) {
  return {.name = concat("roce_rail", id), .pci = pci(id), .gigabits = gigabits, .rdma = true};
}

Nic ip_nic(int id, double gigabits = 100) {
  return {.name = concat("eth", id), .pci = pci(id), .gigabits = gigabits};
}

std::vector<Nic> rdma_nics(int first_id, int count) {
  std::vector<Nic> nics;
  nics.reserve(count);
  for (int i = 0; i < count; ++i) nics.push_back(rdma_nic(first_id + i));
  return nics;
}

Topology machine(const std::vector<std::vector<std::string>>& packages) {
  return Topology::from_xml(machine_xml(packages));
}

Rails assign_without_topology(const std::vector<std::string>& ranks, const std::vector<Nic>& nics) {
  return assign_nics(Topology::unknown("a test"), ranks, nics);
}

TEST(PciAddress, ReadsEverySpellingAndNothingElse) {
  for (const char* text : {"000a:4f:1b.2", "000A:4F:1B.2", "0000000A:4F:1b.2"}) {
    EXPECT_EQ(parse_pci_address(text), (PciAddress{0xa, 0x4f, 0x1b, 2})) << text;
  }
  for (const char* text : {"", "eth0", "4f:00.0", "0000:4f:00", "0000:4f:00.", "0000:4f:00.0x", "-1:4f:00.0",
                           "100000000:4f:00.0"}) {
    EXPECT_FALSE(parse_pci_address(text)) << text;
  }
}

TEST(UnknownTopology, SaysWhyAndKnowsNoDevice) {
  const Topology topology = Topology::unknown("no hwloc");
  EXPECT_FALSE(topology.known());
  EXPECT_EQ(topology.why_unknown(), "no hwloc");
  EXPECT_EQ(topology.nearness(pci(1), pci(2)), 0);
  EXPECT_THAT(proxy_cpus(topology, {pci(1)}, {3, 5}), ElementsAre(3, 5));
}

TEST(ThisMachine, IsReadOnceAndLeavesBindingAndEnvironmentAlone) {
  char** const environment = environ;
  std::vector<const Topology*> seen(8);
  std::vector<std::thread> threads;
  threads.reserve(seen.size());
  for (const Topology*& topology : seen) {
    threads.emplace_back([&topology] {
      const std::vector<int> before = allowed_cpus();
      topology = &Topology::of_this_machine();
      EXPECT_EQ(allowed_cpus(), before);
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_THAT(seen, testing::Each(&Topology::of_this_machine()));
  EXPECT_EQ(environ, environment);
#ifdef FERRY_WITH_HWLOC
  EXPECT_EQ(seen[0]->why_unknown(), "");
#else
  EXPECT_THAT(seen[0]->why_unknown(), HasSubstr("FERRY_HWLOC"));
#endif
}

class WithHwloc : public testing::Test {
 protected:
  void SetUp() override {
    const Topology& topology = Topology::of_this_machine();
    if (!topology.known()) GTEST_SKIP() << topology.why_unknown();
  }
};

TEST_F(WithHwloc, FindsThisMachinesNetworkDevices) {
  int num_found = 0;
  std::error_code no_sysfs;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/bus/pci/devices", no_sysfs)) {
    const std::string address = entry.path().filename();
    std::string device_class;
    std::ifstream(entry.path() / "class") >> device_class;
    if (!device_class.starts_with("0x02")) continue;
    EXPECT_FALSE(Topology::of_this_machine().cpus_near(address).empty()) << address;
    ++num_found;
  }
  if (num_found == 0) GTEST_SKIP() << "this machine has no network device on PCI";
}

TEST_F(WithHwloc, OpensNoPlugin) {
  // hwloc closes its plugins with the tree, so only the count of all loads shows them.
  const auto count_loads = [] {
    return dl_iterate_phdr(
        [](dl_phdr_info* info, size_t, void*) { return static_cast<int>(info->dlpi_adds); }, nullptr);
  };
  const int before = count_loads();
  EXPECT_TRUE(machine({{devices({1})}}).known());
  EXPECT_EQ(count_loads(), before);
}

TEST_F(WithHwloc, NearnessFallsWithEachLevel) {
  const Topology topology =
      machine({{pci_switch(pci_switch(devices({0xa, 2})) + devices({3})) + devices({4}), devices({5})},
               {devices({6})}});
  for (int id = 2; id <= 6; ++id) {
    EXPECT_EQ(topology.nearness(pci(0xa), pci(id)), 6 - id);
    EXPECT_EQ(topology.nearness(pci(id), "00000000:0A:00.0"), 6 - id);
  }
  for (const char* unknown : {"", "eth0", "0001:02:00.0"}) {
    EXPECT_EQ(topology.nearness(pci(2), unknown), 0);
    EXPECT_THAT(topology.cpus_near(unknown), IsEmpty());
  }
}

TEST_F(WithHwloc, ReadsXmlWithCommentsFromManyThreads) {
  std::string xml = machine_xml({{"<!-- a -->" + devices({1})}, {devices({2})}});
  xml.insert(xml.find("<topology"), "<!-- b -->\n<!--\n c\n-->\n");
  std::vector<std::thread> threads(8);
  for (std::thread& thread : threads) {
    thread = std::thread([&] { EXPECT_THAT(Topology::from_xml(xml).cpus_near(pci(2)), ElementsAre(2, 3)); });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST_F(WithHwloc, RefusesBadXml) {
  const std::string good = machine_xml({{devices({1})}});
  for (const std::string& xml :
       std::vector<std::string>{"", "text", "<!--", good.substr(0, good.size() / 2)}) {
    EXPECT_THAT([&] { Topology::from_xml(xml); }, ThrowsMessage<Error>(HasSubstr("cannot read this XML")));
  }
}

TEST_F(WithHwloc, TwoGpusUnderOneSwitchGetANicEach) {
  const Topology topology = machine({{pci_switch(devices({1, 2, 20, 21})), devices({22})}});
  EXPECT_EQ(assign_nics(topology, gpus({1, 2}), rdma_nics(20, 3)), (Rails{{0}, {1}}));
  EXPECT_EQ(assign_nics(topology, gpus({2}), rdma_nics(20, 3)), (Rails{{0, 1}}));
}

TEST_F(WithHwloc, EightGpusShareFourNicsInPairs) {
  const std::vector<std::string> ranks = gpus({1, 2, 3, 4, 5, 6, 7, 8});
  const Topology by_switch = machine({{pci_switch(devices({1, 2, 23})), pci_switch(devices({3, 4, 22}))},
                                      {pci_switch(devices({5, 6, 21})), pci_switch(devices({7, 8, 20}))}});
  EXPECT_EQ(assign_nics(by_switch, ranks, rdma_nics(20, 4)), (Rails{{3}, {3}, {2}, {2}, {1}, {1}, {0}, {0}}));
  const Topology by_package =
      machine({{devices({1, 2, 3, 4}), devices({22, 23})}, {devices({5, 6, 7, 8}), devices({20, 21})}});
  EXPECT_EQ(assign_nics(by_package, ranks, rdma_nics(20, 4)),
            (Rails{{2}, {3}, {2}, {3}, {0}, {1}, {0}, {1}}));
}

TEST_F(WithHwloc, GpuWithNoCloseNicKeepsOffAnothersOwn) {
  const Topology topology = machine({{devices({1}), pci_switch(devices({2, 20})), devices({21})}});
  EXPECT_EQ(assign_nics(topology, gpus({1, 2}), rdma_nics(20, 2)), (Rails{{1}, {0}}));
  EXPECT_EQ(assign_nics(topology, gpus({1, 2}), rdma_nics(20, 1)), (Rails{{0}, {0}}));
}

TEST_F(WithHwloc, CapabilityComesBeforeNearness) {
  const Topology topology = machine({{pci_switch(devices({1, 20}))}, {devices({21})}});
  Nic named_only = rdma_nic(20, 400);
  named_only.by_default = false;
  for (const Nic& near : {ip_nic(20, 400), rdma_nic(20, 25), rdma_nic(20, 0), named_only}) {
    EXPECT_EQ(assign_nics(topology, gpus({1}), {near, rdma_nic(21)}), (Rails{{1}}));
  }
}

TEST_F(WithHwloc, RankGetsOneOfItsNearestIpNics) {
  const Topology topology = machine({{devices({1, 21, 22})}, {devices({2, 20})}});
  EXPECT_EQ(assign_nics(topology, gpus({1, 2}), {ip_nic(20), ip_nic(21), ip_nic(22)}), (Rails{{1}, {0}}));
}

TEST_F(WithHwloc, ProxyStaysNearItsRailsAndInsideTheAllowedCpus) {
  const Topology topology = machine({{devices({20})}, {devices({21})}, {devices({22})}});
  EXPECT_THAT(proxy_cpus(topology, {pci(21)}, {0, 1, 2, 3, 4}), ElementsAre(2, 3));
  EXPECT_THAT(proxy_cpus(topology, {pci(20), "", pci(22)}, {1, 2, 3, 4}), ElementsAre(1, 4));
  EXPECT_THAT(proxy_cpus(topology, {pci(21)}, {0, 5}), ElementsAre(0, 5));
  EXPECT_THAT(proxy_cpus(topology, {""}, {0, 5}), ElementsAre(0, 5));
}

TEST(AssignNics, BalancesAnyNumberOfEquals) {
  for (int num_ranks = 1; num_ranks <= 9; ++num_ranks) {
    for (int num_nics = 1; num_nics <= 20; ++num_nics) {
      SCOPED_TRACE(concat(num_ranks, " ranks, ", num_nics, " NICs"));
      std::vector<int> num_users(num_nics);
      const std::vector<std::string> cpu_ranks(num_ranks);
      for (const std::vector<int>& rails : assign_without_topology(cpu_ranks, rdma_nics(20, num_nics))) {
        EXPECT_EQ(rails.size(), std::clamp(num_nics / num_ranks, 1, 8));
        for (const int nic : rails) ++num_users.at(nic);
      }
      EXPECT_LE(std::ranges::max(num_users) - std::ranges::min(num_users), 1);
    }
  }
}

TEST(AssignNics, RanksOnOneGpuHaveTheSameRails) {
  EXPECT_EQ(assign_without_topology({pci(0xa), pci(2), "00000000:0A:00.0"}, rdma_nics(20, 4)),
            (Rails{{0, 1}, {2, 3}, {0, 1}}));
}

TEST(AssignNics, KeepsTheSpeedWithTheMostBandwidth) {
  EXPECT_EQ(assign_without_topology({""}, {rdma_nic(1, 200), rdma_nic(2), rdma_nic(3), rdma_nic(4)}),
            (Rails{{1, 2, 3}}));
  EXPECT_EQ(assign_without_topology({""}, {rdma_nic(1), rdma_nic(2), rdma_nic(3, 200)}), (Rails{{2}}));
  EXPECT_EQ(assign_without_topology({""}, {rdma_nic(1, 0), rdma_nic(2, 0)}), (Rails{{0, 1}}));
  EXPECT_EQ(assign_without_topology({""}, {ip_nic(1), ip_nic(2), ip_nic(3), ip_nic(4, 200)}), (Rails{{3}}));
}

TEST(AssignNics, GivesARailWheneverANicExists) {
  EXPECT_EQ(assign_without_topology({"", pci(1)}, {{.name = "lo", .pci = "", .by_default = false}}),
            (Rails{{0}, {0}}));
  EXPECT_EQ(assign_without_topology({"", pci(1)}, {}), Rails(2));
}

TEST(NamedNics, DealsGroupsToRanksInTurn) {
  const std::vector<Nic> nics{ip_nic(0), ip_nic(1), {.name = "lo", .pci = "", .by_default = false}};
  EXPECT_THAT(named_nics("eth1,eth0", 5, nics), ElementsAre(1, 0));
  EXPECT_THAT(named_nics("lo,lo", 0, nics), ElementsAre(2, 2));
  EXPECT_THAT(named_nics("eth0, eth1 ; lo", 2, nics), ElementsAre(0, 1));
  EXPECT_THAT(named_nics("eth0, eth1 ; lo", 3, nics), ElementsAre(2));
}

TEST(NamedNics, ErrorNamesTheSettingTheFaultAndTheNics) {
  const std::vector<Nic> nics{ip_nic(0), {.name = "a", .pci = ""}};
  const std::vector<std::pair<std::string, std::string>> faults{{"eth", "no NIC is called \"eth\""},
                                                                {"a;b", "no NIC is called \"b\""},
                                                                {"", "is empty"},
                                                                {"a,,a", "is empty"},
                                                                {"a;", "is empty"},
                                                                {"a,a,a,a,a,a,a,a,a", "at most 8 rails"}};
  for (const auto& fault : faults) {
    EXPECT_THAT([&] { named_nics(fault.first, 0, nics); },
                ThrowsMessage<Error>(AllOf(HasSubstr(concat("FERRY_NICS is \"", fault.first, "\"")),
                                           HasSubstr(fault.second), HasSubstr("eth0, a"))));
  }
  EXPECT_EQ(named_nics("a,a,a,a,a,a,a,a", 0, nics).size(), 8);
  EXPECT_THAT([] { named_nics("a", 0, {}); }, ThrowsMessage<Error>(HasSubstr("this host has no NIC")));
}

TEST(Affinity, PinsOnlyTheCallingThread) {
  const std::vector<int> allowed = allowed_cpus();
  ASSERT_FALSE(allowed.empty());
  std::thread([&] {
    EXPECT_FALSE(pin_this_thread({}));
    EXPECT_FALSE(pin_this_thread({-1, 1 << 20}));
    EXPECT_EQ(allowed_cpus(), allowed);
    EXPECT_TRUE(pin_this_thread({allowed.back()}));
    EXPECT_THAT(allowed_cpus(), ElementsAre(allowed.back()));
  }).join();
  EXPECT_EQ(allowed_cpus(), allowed);
}

/// AWS machines, from the hwloc files in NIXL's test/unit/utils/libfabric/topo.
class RealMachine : public WithHwloc {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("FERRY_TEST_TOPOLOGIES");  // NOLINT(concurrency-mt-unsafe)
    if (folder == nullptr || *folder == '\0') GTEST_SKIP() << "FERRY_TEST_TOPOLOGIES is not set";
    folder_ = folder;
    WithHwloc::SetUp();
  }

  /// Lists the NICs as a transport would: EFA with RDMA, and ENA without.
  void load(const std::string& name) {
    std::ifstream file(folder_ / name);
    ASSERT_TRUE(file) << "cannot open " << folder_ / name;
    std::string xml;
    for (std::string line; std::getline(file, line); xml += line + "\n") {
      const auto has = [&](std::string_view text) { return line.find(text) != std::string::npos; };
      if (!has("\"PCIDev\"")) continue;
      constexpr std::string_view kKey = "pci_busid=\"";
      const std::string address = line.substr(line.find(kKey) + kKey.size(), pci(0).size());
      if (has("\"0302 [10de:")) gpus_.push_back(address);
      if (has("\"0200 ")) nics_.push_back({.name = address, .pci = address, .rdma = has("[1d0f:efa")});
    }
    ASSERT_EQ(gpus_.size(), 8);
    topology_ = Topology::from_xml(xml);
    rails_ = assign_nics(topology_, gpus_, nics_);
  }

  void expect_shares(int rails_per_gpu, int gpus_per_nic) const {
    std::vector<int> num_users(nics_.size());
    for (const std::vector<int>& rails : rails_) {
      EXPECT_EQ(rails.size(), rails_per_gpu);
      for (const int nic : rails) ++num_users.at(nic);
    }
    for (size_t nic = 0; nic < nics_.size(); ++nic) {
      EXPECT_EQ(num_users[nic], nics_[nic].rdma ? gpus_per_nic : 0) << nics_[nic].name;
    }
  }

  void expect_rails_under_the_gpus_host_bridge(int num_cpus_near) const {
    constexpr int kPackageOnly = 1;
    for (size_t rank = 0; rank < gpus_.size(); ++rank) {
      for (const int nic : rails_[rank]) {
        EXPECT_GT(topology_.nearness(gpus_[rank], nics_[nic].pci), kPackageOnly);
        EXPECT_EQ(topology_.cpus_near(nics_[nic].pci).size(), num_cpus_near);
      }
    }
  }

 private:
  std::filesystem::path folder_;
  Topology topology_ = Topology::unknown("not loaded");
  std::vector<std::string> gpus_;
  std::vector<Nic> nics_;
  Rails rails_;
};

TEST_F(RealMachine, P5GivesEachGpuFourNicsOfItsOwn) {
  ASSERT_NO_FATAL_FAILURE(load("p5.48xl-topo.xml"));
  expect_shares(4, 1);
  expect_rails_under_the_gpus_host_bridge(48);
}

TEST_F(RealMachine, P4dPutsTwoGpusOnEachNic) {
  ASSERT_NO_FATAL_FAILURE(load("p4d.24xl-topo.xml"));
  expect_shares(1, 2);
  expect_rails_under_the_gpus_host_bridge(24);
}

TEST_F(RealMachine, G6HasOneNicForAll) {
  ASSERT_NO_FATAL_FAILURE(load("g6.48xl-topo.xml"));
  expect_shares(1, 8);
}

}  // namespace
}  // namespace ferry::test
