#include "net/plugins/libfabric/nic_selection.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <tuple>

#include "net/plugins/libfabric/handles.hpp"
#include "net/plugins/sysfs/ip.hpp"

namespace ferry::libfabric {
namespace {

IpAddress source_of(const fi_info& info) {
  const bool ip = info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
                  info.addr_format == FI_SOCKADDR_IN6;
  if (!ip) return {Reach::kNotIp};
  if (info.src_addr == nullptr) return {};  // Without a source address it would listen on every interface.
  return read_ip({static_cast<const char*>(info.src_addr), info.src_addrlen});
}

const fi_link_attr* link_of(const fi_info& info) {
  return info.nic == nullptr ? nullptr : info.nic->link_attr;
}

/// An RDMA device has several domains, such as "mlx5_0" and "mlx5_0-xrc".
std::string name_of(const fi_info& info, Medium medium) {
  if (medium == Medium::kRdma && info.nic != nullptr && info.nic->device_attr != nullptr) {
    if (std::string name = text_of(info.nic->device_attr->name); !name.empty()) return name;
  }
  return text_of(info.domain_attr->name);
}

std::string pci_of(const fi_info& info) {
  if (info.nic == nullptr || info.nic->bus_attr == nullptr || info.nic->bus_attr->bus_type != FI_BUS_PCI) {
    return "";
  }
  const fi_pci_attr& pci = info.nic->bus_attr->attr.pci;
  std::array<char, 16> text{};
  std::snprintf(text.data(), text.size(), "%04x:%02x:%02x.%x", pci.domain_id, pci.bus_id, pci.device_id,
                pci.function_id);
  return text.data();
}

bool usable(const fi_info& info, const HostInfo& host_info) {
  // RxD emulates writes over datagrams, at a tenth of the speed.
  if (info.ep_attr->protocol == FI_PROTO_RXD) return false;
  if (info.domain_attr->cq_data_size < sizeof(std::uint32_t)) return false;
  if (link_of(info) != nullptr && link_of(info)->state == FI_LINK_DOWN) return false;
  const Reach reach = source_of(info).reach;
  if (host_info.medium == Medium::kSockets && host_info.one_host) return reach == Reach::kLoopback;
  return reach != Reach::kInvalid;
}

/// A greater value is better. Every host ranks in the same way, so that peers end up with the same protocol
/// and IP version.
auto preference(const fi_info& info) {
  const IpAddress source = source_of(info);
  const bool direct = text_of(info.fabric_attr->name) == "efa-direct";
  const bool layered = text_of(info.fabric_attr->prov_name).find(';') != std::string::npos;
  return std::tuple(source.reach, source.family == AF_INET, direct, !layered);
}

Nic describe(const fi_info& info, const HostInfo& host_info) {
  Nic nic;
  nic.name = name_of(info, host_info.medium);
  const InterfaceFacts facts = host_info.facts(nic.name);
  nic.pci = pci_of(info).empty() ? facts.pci : pci_of(info);
  const double bits = link_of(info) == nullptr ? 0 : static_cast<double>(link_of(info)->speed);
  nic.gigabits = bits > 0 ? bits / 1e9 : facts.gigabits;
  nic.rdma = host_info.medium == Medium::kRdma;
  const bool leaves_host = host_info.medium != Medium::kSharedMemory && !facts.local_bridge &&
                           source_of(info).reach > Reach::kLinkLocal;
  nic.by_default = (host_info.one_host || leaves_host) && !facts.unaddressed;
  return nic;
}

}  // namespace

std::vector<FabricNic> select_nics(std::span<const fi_info* const> lists, const HostInfo& host_info) {
  std::vector<FabricNic> entries;
  for (const fi_info* list : lists) {
    for (const fi_info* info = list; info != nullptr; info = info->next) {
      if (!usable(*info, host_info)) continue;
      const std::string name = name_of(*info, host_info.medium);
      auto entry = std::ranges::find(entries, name, [](const FabricNic& other) { return other.nic.name; });
      if (entry == entries.end()) {
        entry = entries.emplace(entry);
        entry->nic.name = name;
      }
      const fi_info*& best = (info->caps & FI_HMEM) != 0 ? entry->device : entry->host;
      if (best == nullptr || preference(*info) > preference(*best)) best = info;
    }
  }
  std::erase_if(entries, [](const FabricNic& entry) { return entry.host == nullptr; });
  for (FabricNic& entry : entries) {
    entry.nic = describe(*entry.host, host_info);
    // A peer's region may be in the other kind of memory, so both entries must speak one protocol.
    // Without RDMA, libfabric would copy with CUDA calls, which block behind a waiting kernel.
    entry.nic.device_memory =
        entry.nic.rdma && entry.device != nullptr && preference(*entry.device) == preference(*entry.host);
    if (!entry.nic.device_memory) entry.device = nullptr;
  }
  return entries;
}

}  // namespace ferry::libfabric
