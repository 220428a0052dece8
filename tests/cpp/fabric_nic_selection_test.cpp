// The choice among libfabric's entries, on made-up machines.
#include <gmock/gmock.h>
#include <unistd.h>

#include <deque>
#include <filesystem>
#include <fstream>

#include "common/text.hpp"
#include "net/plugins/libfabric/nic_selection.hpp"
#include "support/socket_address.hpp"

namespace ferry::test {
namespace {

using libfabric::FabricNic;
using libfabric::Medium;
using testing::ElementsAre;

/// An `fi_info`, and all that it points to.
struct Entry {
  std::string provider, fabric_name, device_name, domain_name, source;
  fi_info info{};
  fi_ep_attr endpoint{};
  fi_domain_attr domain{};
  fi_fabric_attr fabric{};
  fid_nic nic{};
  fi_device_attr device{};
  fi_bus_attr bus{};
  fi_link_attr link{};
};

class FabricNics : public testing::Test {
 protected:
  Entry& add(const std::string& provider, const std::string& device, const std::string& ip) {
    Entry* previous = entries_.empty() ? nullptr : &entries_.back();
    Entry& entry = entries_.emplace_back();
    if (previous != nullptr) previous->info.next = &entry.info;
    entry.fabric.prov_name = (entry.provider = provider).data();
    entry.device.name = (entry.device_name = device).data();
    entry.domain.name = (entry.domain_name = device).data();
    entry.domain.cq_data_size = 4;
    entry.link.state = FI_LINK_UP;
    entry.nic.device_attr = &entry.device;
    entry.nic.bus_attr = &entry.bus;
    entry.nic.link_attr = &entry.link;
    entry.info.ep_attr = &entry.endpoint;
    entry.info.domain_attr = &entry.domain;
    entry.info.fabric_attr = &entry.fabric;
    entry.info.nic = &entry.nic;
    entry.info.addr_format = ip.find(':') == std::string::npos ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
    if (!ip.empty()) {
      entry.info.src_addr = (entry.source = socket_address(ip)).data();
      entry.info.src_addrlen = entry.source.size();
    }
    return entry;
  }

  Entry& add_efa(const std::string& fabric, const std::string& device, std::uint64_t caps = 0) {
    Entry& entry = add("efa", device, "");
    entry.fabric.name = (entry.fabric_name = fabric).data();
    entry.domain.name = (entry.domain_name = device + "-rdm").data();
    entry.info.addr_format = FI_ADDR_EFA;
    entry.info.caps = caps;
    return entry;
  }

  std::vector<FabricNic> choose(Medium medium, bool one_host = false) const {
    const std::vector<const fi_info*> lists{nullptr, &entries_.front().info};
    const auto facts = [](const std::string& nic) {
      return InterfaceFacts{"", 0, nic == "containers", nic == "no_address"};
    };
    return libfabric::select_nics(lists, {medium, one_host, facts});
  }

  /// Returns the NICs' names. Those that are not used by default are in brackets.
  std::vector<std::string> names(Medium medium, bool one_host = false) const {
    std::vector<std::string> result;
    for (const FabricNic& entry : choose(medium, one_host)) {
      result.push_back(entry.nic.by_default ? entry.nic.name : concat("(", entry.nic.name, ")"));
    }
    return result;
  }

 private:
  std::deque<Entry> entries_;
};

constexpr const char* kVerbs = "verbs;ofi_rxm";

// libfabric lists one entry for each address, and the kernel takes the GID from the address.
TEST_F(FabricNics, RenamedRoceDevicesGetTheirRoutableAddress) {
  std::vector<const fi_info*> routable;
  for (const std::string rail : {"0", "1"}) {
    for (const char* link_local : {"fe80::1", "fe80::1", "169.254.7.1"}) {
      add(kVerbs, "roce_rail" + rail, link_local);
    }
    routable.push_back(&add(kVerbs, "roce_rail" + rail, "2001:db8::1" + rail).info);
    add(kVerbs, "roce_rail" + rail, "fe80::2");
  }
  ASSERT_THAT(names(Medium::kRdma), ElementsAre("roce_rail0", "roce_rail1"));
  const std::vector<FabricNic> entries = choose(Medium::kRdma);
  EXPECT_THAT(routable, ElementsAre(entries[0].host, entries[1].host));
  EXPECT_TRUE(entries[0].nic.rdma);
}

// Without an IP address libfabric still lists the port, by its link-local GID.
TEST_F(FabricNics, ARocePortWithoutAnAddressMustBeNamed) {
  add(kVerbs, "no_address", "").info.addr_format = FI_SOCKADDR_IB;
  add(kVerbs, "infiniband", "").info.addr_format = FI_SOCKADDR_IB;
  EXPECT_THAT(names(Medium::kRdma), ElementsAre("(no_address)", "infiniband"));
}

TEST_F(FabricNics, AFamiliarNameDoesNotSaveAnUnfitDevice) {
  add(kVerbs, "mlx5_0", "192.0.2.1").link.state = FI_LINK_DOWN;
  add(kVerbs, "mlx5_1", "192.0.2.2").domain.cq_data_size = 0;
  add("verbs;ofi_rxd", "mlx5_2", "192.0.2.3").endpoint.protocol = FI_PROTO_RXD;
  add(kVerbs, "mlx5_3", "fe80::1");
  add(kVerbs, "odd", "192.0.2.4");
  EXPECT_THAT(names(Medium::kRdma), ElementsAre("(mlx5_3)", "odd"));
}

TEST_F(FabricNics, EfaNeedsNoMlx5AndPrefersTheDirectFabric) {
  add_efa("efa", "rdmap79s0");
  add_efa("efa", "rdmap79s0", FI_HMEM);
  Entry& host = add_efa("efa-direct", "rdmap79s0");
  host.bus.bus_type = FI_BUS_PCI;
  host.bus.attr.pci = {0, 0x4f, 0, 0};
  host.link.speed = 100'000'000'000;
  const Entry& device = add_efa("efa-direct", "rdmap79s0", FI_HMEM);
  add_efa("efa", "rdmap80s0");

  ASSERT_THAT(names(Medium::kRdma), ElementsAre("rdmap79s0", "rdmap80s0"));
  const std::vector<FabricNic> entries = choose(Medium::kRdma);
  EXPECT_EQ(entries[0].host, &host.info);
  EXPECT_EQ(entries[0].device, &device.info);
  EXPECT_EQ(entries[0].nic.pci, "0000:4f:00.0");
  EXPECT_EQ(entries[0].nic.gigabits, 100);
  EXPECT_TRUE(entries[0].nic.device_memory);
  EXPECT_FALSE(entries[1].nic.device_memory);
}

TEST_F(FabricNics, GpuMemoryNeedsTheProtocolOfHostMemory) {
  add_efa("efa-direct", "rdmap79s0");
  add_efa("efa", "rdmap79s0", FI_HMEM);
  const FabricNic entry = choose(Medium::kRdma).at(0);
  EXPECT_FALSE(entry.nic.device_memory);
  EXPECT_EQ(entry.device, nullptr);
}

TEST_F(FabricNics, TcpLeavesTheHostOnlyWhenItMust) {
  add("tcp", "eth0", "192.0.2.1");
  add("tcp", "eth0", "192.0.2.1").info.caps = FI_HMEM;
  add("tcp", "containers", "198.51.100.1");
  add("tcp", "wildcard", "0.0.0.0");
  add("tcp", "unbound", "");
  add("tcp", "lo", "127.0.0.1");
  EXPECT_THAT(names(Medium::kSockets), ElementsAre("eth0", "(containers)", "(lo)"));
  EXPECT_THAT(names(Medium::kSockets, true), ElementsAre("lo"));
  EXPECT_FALSE(choose(Medium::kSockets).at(0).nic.device_memory);
}

TEST_F(FabricNics, TcpPrefersIpv4AndNoLayer) {
  add("tcp", "eth0", "2001:db8::1");
  add("tcp;ofi_rxm", "eth0", "192.0.2.1");
  const Entry& best = add("tcp", "eth0", "192.0.2.1");
  add("tcp", "eth0", "192.0.2.2");
  EXPECT_EQ(choose(Medium::kSockets).at(0).host, &best.info);
}

TEST(Interfaces, ABridgeIsLocalUnlessHardwareLiesUnderIt) {
  namespace fs = std::filesystem;
  const fs::path top = fs::path(testing::TempDir()) / concat("ferry-interfaces-", getpid());
  for (const char* folder :
       {"0000:00:01.0/0000:3b:00.1/virtio0", "eth0", "veth", "br0/bridge", "br1/bridge"}) {
    fs::create_directories(top / folder);
  }
  fs::create_symlink(top / "0000:00:01.0/0000:3b:00.1/virtio0", top / "eth0/device");
  fs::create_symlink(top / "eth0", top / "br0/lower_eth0");
  fs::create_symlink(top / "veth", top / "br1/lower_veth");
  std::ofstream(top / "eth0/speed") << 25000;

  EXPECT_EQ(read_interface(top / "eth0").pci, "0000:3b:00.1");
  EXPECT_EQ(read_interface(top / "eth0").gigabits, 25);
  EXPECT_FALSE(read_interface(top / "br0").local_bridge);
  EXPECT_TRUE(read_interface(top / "br1").local_bridge);
  fs::remove_all(top);
}

}  // namespace
}  // namespace ferry::test
