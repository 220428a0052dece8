// The machine's topology, and the NICs and CPUs chosen from it.
#include "bootstrap/topology.hpp"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "bootstrap/affinity.hpp"
#include "bootstrap/nic_choice.hpp"
#include "common/text.hpp"
#include "support/synthetic_machine.hpp"

namespace ferry::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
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

Rails assign_without_topology(const std::vector<std::string>& ranks, const std::vector<Nic>& nics) {
  return assign_nics(machine({}), ranks, nics);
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
  const Topology topology = machine({});
  EXPECT_FALSE(topology.known());
  EXPECT_THAT(topology.why_unknown(), HasSubstr("lists no device"));
  EXPECT_EQ(topology.nearness(pci(1), pci(2)), 0);
  EXPECT_THAT(proxy_cpus(topology, {pci(1)}, {3, 5}), ElementsAre(3, 5));
}

TEST(ThisMachine, IsReadOnceAndLeavesBindingAlone) {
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
}

TEST(ThisMachine, HasCpusNearItsNetworkDevices) {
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

TEST(Topologies, NearnessFallsWithEachLevel) {
  const Topology topology =
      machine({{pci_switch(pci_switch(devices({0xa, 2})) + devices({3})) + devices({4}), devices({5})},
               {devices({6})}});
  for (const auto& [id, levels] : {std::pair{2, 5}, {3, 4}, {4, 3}, {5, 2}, {6, 0}}) {
    EXPECT_EQ(topology.nearness(pci(0xa), pci(id)), levels);
    EXPECT_EQ(topology.nearness(pci(id), "00000000:0A:00.0"), levels);
  }
  for (const char* unknown : {"", "eth0", "0001:02:00.0"}) {
    EXPECT_EQ(topology.nearness(pci(2), unknown), 0);
    EXPECT_THAT(topology.cpus_near(unknown), IsEmpty());
  }
}

TEST(Topologies, CountGpusByAddress) {
  const Topology topology = machine({{devices({7, 20})}, {pci_switch(devices({3, 9}))}});
  EXPECT_EQ(topology.gpu_index(pci(3)), 0);
  EXPECT_EQ(topology.gpu_index("00000000:09:00.0"), 2);
  for (const std::string& other : {pci(20), pci(4), std::string()}) EXPECT_FALSE(topology.gpu_index(other));
}

TEST(Topologies, TwoGpusUnderOneSwitchGetANicEach) {
  const Topology topology = machine({{pci_switch(devices({1, 2, 20, 21})), devices({22})}});
  EXPECT_EQ(assign_nics(topology, gpus({1, 2}), rdma_nics(20, 3)), (Rails{{0}, {1}}));
  EXPECT_EQ(assign_nics(topology, gpus({2}), rdma_nics(20, 3)), (Rails{{0, 1}}));
}

TEST(Topologies, EightGpusShareFourNicsInPairs) {
  const std::vector<std::string> ranks = gpus({1, 2, 3, 4, 5, 6, 7, 8});
  const Topology by_switch = machine({{pci_switch(devices({1, 2, 23})), pci_switch(devices({3, 4, 22}))},
                                      {pci_switch(devices({5, 6, 21})), pci_switch(devices({7, 8, 20}))}});
  EXPECT_EQ(assign_nics(by_switch, ranks, rdma_nics(20, 4)), (Rails{{3}, {3}, {2}, {2}, {1}, {1}, {0}, {0}}));
  const Topology by_package =
      machine({{devices({1, 2, 3, 4}), devices({22, 23})}, {devices({5, 6, 7, 8}), devices({20, 21})}});
  EXPECT_EQ(assign_nics(by_package, ranks, rdma_nics(20, 4)),
            (Rails{{2}, {3}, {2}, {3}, {0}, {1}, {0}, {1}}));
}

TEST(Topologies, GpuWithNoCloseNicKeepsOffAnothersOwn) {
  const Topology topology = machine({{devices({1}), pci_switch(devices({2, 20})), devices({21})}});
  EXPECT_EQ(assign_nics(topology, gpus({1, 2}), rdma_nics(20, 2)), (Rails{{1}, {0}}));
  EXPECT_EQ(assign_nics(topology, gpus({1, 2}), rdma_nics(20, 1)), (Rails{{0}, {0}}));
}

TEST(Topologies, CapabilityComesBeforeNearness) {
  const Topology topology = machine({{pci_switch(devices({1, 20}))}, {devices({21})}});
  Nic named_only = rdma_nic(20, 400);
  named_only.by_default = false;
  for (const Nic& near : {ip_nic(20, 400), rdma_nic(20, 25), rdma_nic(20, 0), named_only}) {
    EXPECT_EQ(assign_nics(topology, gpus({1}), {near, rdma_nic(21)}), (Rails{{1}}));
  }
}

TEST(Topologies, RankGetsOneOfItsNearestIpNics) {
  const Topology topology = machine({{devices({1, 21, 22})}, {devices({2, 20})}});
  EXPECT_EQ(assign_nics(topology, gpus({1, 2}), {ip_nic(20), ip_nic(21), ip_nic(22)}), (Rails{{1}, {0}}));
}

TEST(Topologies, ProxyStaysNearItsRailsAndInsideTheAllowedCpus) {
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

/// The PCI trees of AWS's machines. Their NICs are as a transport lists them: EFA with RDMA, and ENA without.
class AwsMachine : public testing::Test {
 protected:
  /// Adds devices below one host bridge. Behind a switch, each has a port of its own.
  void add_bridge(int package, bool has_switch, int num_gpus, int num_efas, int num_enas) {
    const int bridge = num_bridges_++;
    std::string below;
    for (int i = 0; i < num_gpus + num_efas + num_enas; ++i) {
      const bool gpu = i < num_gpus;
      const int id = static_cast<int>(gpu ? gpus_.size() : kFirstNicId + nics_.size());
      bridge_of_[pci(id)] = bridge;
      below += has_switch ? pci_switch(devices({id})) : devices({id});
      if (gpu) {
        gpus_.push_back(pci(id));
      } else {
        nics_.push_back(i < num_gpus + num_efas ? rdma_nic(id) : ip_nic(id));
      }
    }
    packages_[package].push_back(has_switch ? pci_switch(pci_switch(below)) : below);
  }

  void expect_shares(int rails_per_gpu, int gpus_per_nic, bool under_the_gpus_bridge) const {
    ASSERT_EQ(gpus_.size(), 8);
    const Rails rails = assign_nics(machine(packages_), gpus_, nics_);
    std::vector<int> num_users(nics_.size());
    for (size_t rank = 0; rank < gpus_.size(); ++rank) {
      EXPECT_EQ(rails[rank].size(), rails_per_gpu);
      for (const int nic : rails[rank]) {
        ++num_users.at(nic);
        EXPECT_EQ(bridge_of_.at(nics_[nic].pci) == bridge_of_.at(gpus_[rank]), under_the_gpus_bridge);
      }
    }
    for (size_t nic = 0; nic < nics_.size(); ++nic) {
      EXPECT_EQ(num_users[nic], nics_[nic].rdma ? gpus_per_nic : 0) << nics_[nic].name;
    }
    // In the order above, dealing the NICs out blindly would give the same result.
    const std::vector<Nic> reversed(nics_.rbegin(), nics_.rend());
    const int last = assign_nics(machine(packages_), gpus_, reversed)[0][0];
    EXPECT_EQ(bridge_of_.at(reversed[last].pci) == bridge_of_.at(gpus_[0]), under_the_gpus_bridge);
  }

 private:
  std::vector<std::vector<std::string>> packages_{{}, {}};
  int num_bridges_ = 0;
  std::map<std::string, int> bridge_of_;
  std::vector<std::string> gpus_;
  std::vector<Nic> nics_;
};

TEST_F(AwsMachine, P5GivesEachGpuFourNicsOfItsOwn) {
  for (int bridge = 0; bridge < 8; ++bridge) add_bridge(bridge / 4, true, 1, 4, 4);
  expect_shares(4, 1, true);
}

TEST_F(AwsMachine, P5enDividesFourNicsBetweenTwoGpus) {
  for (int bridge = 0; bridge < 4; ++bridge) add_bridge(bridge / 2, true, 2, 4, 4);
  expect_shares(2, 1, true);
}

TEST_F(AwsMachine, P4dPutsTwoGpusOnEachNic) {
  for (int bridge = 0; bridge < 4; ++bridge) add_bridge(bridge / 2, false, 2, 1, 1);
  expect_shares(1, 2, true);
}

TEST_F(AwsMachine, G6HasOneNicForAll) {
  add_bridge(0, true, 0, 1, 1);
  for (int bridge = 0; bridge < 8; ++bridge) add_bridge(bridge / 4, true, 1, 0, 0);
  expect_shares(1, 8, false);
}

}  // namespace
}  // namespace ferry::test
