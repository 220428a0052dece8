// The variables that name NICs, and the rails that a rank gets under them.
#include "bootstrap/nic_filter.hpp"

#include <gmock/gmock.h>

#include "bootstrap/nic_choice.hpp"
#include "common/text.hpp"
#include "ferry/error.hpp"
#include "support/synthetic_machine.hpp"

namespace ferry::test {
namespace {

/// Four GPUs, each under a switch with an RDMA NIC, and NICs that are near none of them.
class NicVariables : public testing::Test {
 protected:
  std::string allowed(int position = 0) const {
    return join(allowed_nics(nics, settings, position), &Nic::name);
  }

  /// The rails of a group's rank `own`, when the group's ranks on this host have the GPUs `ids`.
  std::string rails(const std::vector<int>& ids, int own) const {
    HostRanks host{{}, own};
    for (const int id : ids) host.gpus.push_back(pci(id));
    return join(choose_rails(topology, host, allowed_nics(nics, settings, host.position(topology)), settings),
                &Nic::name);
  }

  const Topology topology =
      machine({{pci_switch(devices({1, 20})), pci_switch(devices({2, 21}))},
               {pci_switch(devices({3, 22})), pci_switch(devices({4, 23})), devices({24})}});
  std::vector<Nic> nics{{"mlx5_0", pci(20), 400, true},
                        {"mlx5_1", pci(21), 400, true},
                        {"mlx5_2", pci(22), 400, true},
                        {"mlx5_3", pci(23), 400, true},
                        {"mlx5_10", pci(24), 400, true},
                        {"eth0", ""},
                        {"eth01", ""},
                        {"docker0", "", 0, false, false, false}};
  Settings settings;
};

TEST_F(NicVariables, AListLeavesEachGpuItsNearest) {
  for (std::string* variable : {&settings.rdma_list, &settings.nics}) {
    *variable = "mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1";
    for (int own = 0; own < 4; ++own) EXPECT_EQ(rails({1, 2, 3, 4}, own), concat("mlx5_", own));
    *variable = "^mlx5_3";
    EXPECT_EQ(rails({1, 2, 3, 4}, 3), "mlx5_10");
  }
}

TEST_F(NicVariables, TakeTheSyntaxOfNccl) {
  const std::vector<std::pair<std::string, std::string>> lists{
      {"mlx5_1", "mlx5_1, mlx5_10"},
      {"=mlx5_1", "mlx5_1"},
      {" =mlx5_1:1 , mlx5_2:2", "mlx5_1"},
      {"^mlx5_1,mlx5_0", "mlx5_2, mlx5_3"},
      {"^=mlx5_1,mlx5_0", "mlx5_2, mlx5_3, mlx5_10"}};
  for (const auto& [list, names] : lists) {
    settings.rdma_list = list;
    EXPECT_EQ(allowed(), names + ", eth0, eth01, docker0") << list;
  }
  settings.rdma_list = "^mlx5";
  settings.interface_list = "^docker,eth01";
  EXPECT_EQ(allowed(), "eth0");
  settings.interface_list = "=docker0";
  EXPECT_TRUE(allowed_nics(nics, settings, 0).at(0).by_default);
}

TEST_F(NicVariables, ThoseOfNcclGiveWayWhereTheyDoNotApply) {
  const std::string all = allowed();
  settings.rdma_list = "bnxt_re";
  settings.interface_list = "bond0";
  EXPECT_EQ(allowed(), all);
  settings.rdma_list = "mlx5_0";
  settings.nics = "mlx5_2";
  EXPECT_EQ(allowed(), "mlx5_2");
  settings = {};
  settings.interface_list = "^lo,docker";
  nics = {{"lo", ""}};
  EXPECT_EQ(allowed(), "lo");
  settings.interface_list = "lo";
  nics = {{"lo", ""}, {"eth0", ""}};
  EXPECT_EQ(allowed(), "lo, eth0");
}

TEST_F(NicVariables, AWholeNameInFerrysOwnIsNoPrefix) {
  settings.nics = "mlx5_1,eth";
  EXPECT_EQ(allowed(), "mlx5_1, eth0, eth01");
  settings.nics = "^mlx5,eth0,absent";
  EXPECT_EQ(allowed(), "eth01, docker0");
}

TEST_F(NicVariables, GroupsAreDealtInTurn) {
  settings.nics = "eth01,eth0;";
  EXPECT_EQ(allowed(5), "eth01, eth0");
  settings.nics = "docker0,docker0;";
  EXPECT_EQ(rails({1}, 0), "docker0, docker0");
  settings.nics = "eth0, eth01 ; docker0";
  EXPECT_EQ(allowed(2), "eth0, eth01");
  EXPECT_EQ(allowed(3), "docker0");
}

TEST_F(NicVariables, TwoGroupsOfRanksOnOneHostDoNotCollide) {
  settings.nics = "mlx5_0;mlx5_1;mlx5_2;mlx5_3";
  EXPECT_EQ(rails({1, 2}, 0), "mlx5_0");
  EXPECT_EQ(rails({4, 3}, 0), "mlx5_3");
  EXPECT_EQ(rails({4, 3}, 1), "mlx5_2");
  EXPECT_EQ((HostRanks{{"", "", ""}, 2}.position(topology)), 2);
}

TEST_F(NicVariables, AnErrorNamesTheSettingTheFaultAndTheNics) {
  nics = {{"eth0", ""}, {"a", ""}};
  const std::vector<std::pair<std::string, std::string>> faults{{"=eth", "no NIC is called \"eth\""},
                                                                {"a:2", "no NIC is called \"a:2\""},
                                                                {"a;b", "no NIC is called \"b\""},
                                                                {"^", "is empty"},
                                                                {"a,,a", "is empty"},
                                                                {"a;;a", "is empty"},
                                                                {"^a;a", "a group cannot exclude"},
                                                                {"^a,eth", "excludes every NIC"},
                                                                {"a,a,a,a,a,a,a,a,a;", "at most 8 rails"}};
  using testing::HasSubstr;
  for (const auto& [setting, fault] : faults) {
    settings.nics = setting;
    EXPECT_THAT([&] { allowed(); }, testing::ThrowsMessage<Error>(
                                        testing::AllOf(HasSubstr(concat("FERRY_NICS is \"", setting, "\"")),
                                                       HasSubstr(fault), HasSubstr("eth0, a"))));
  }
  settings.nics = "a,a,a,a,a,a,a,a;";
  EXPECT_EQ(allowed_nics(nics, settings, 0).size(), 8);
  nics.clear();
  EXPECT_THAT([&] { allowed(); }, testing::ThrowsMessage<Error>(HasSubstr("this host has no NIC")));
}

}  // namespace
}  // namespace ferry::test
