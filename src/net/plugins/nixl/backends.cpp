#include "net/plugins/nixl/backends.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "common/text.hpp"
#include "ferry/error.hpp"
#include "net/plugins/sysfs/ip.hpp"
#include "net/plugins/sysfs/nics.hpp"

namespace ferry::nixl {
namespace {

std::vector<Nic> ip_interfaces(bool one_host) {
  std::vector<Nic> nics;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return nics;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    const size_t bytes = entry->ifa_addr->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
    const Reach reach = read_ip({reinterpret_cast<const char*>(entry->ifa_addr), bytes}).reach;
    if (reach != (one_host ? Reach::kLoopback : Reach::kRoutable) ||
        std::ranges::find(nics, entry->ifa_name, &Nic::name) != nics.end()) {
      continue;
    }
    const InterfaceFacts facts = read_interface(concat("/sys/class/net/", entry->ifa_name));
    nics.push_back({entry->ifa_name, facts.pci, facts.gigabits, false, false, !facts.local_bridge});
  }
  return nics;
}

/// Describes several NICs as one, for a back end that spreads its writes over NICs that it chooses itself.
Nic pooled(const std::string& name, const std::vector<Nic>& members) {
  return {name, "", 0, !members.empty(), !members.empty()};
}

BackendOptions ucx_options(const Nic& nic, bool gpu_memory, TrafficMarks marks) {
  // NIXL splits this at commas, and leaves alone what the environment sets. The one region needs no cache,
  // for which UCX would patch the process's `mmap`.
  std::string config = "RCACHE_ENABLE=n";
  config += nic.rdma || gpu_memory ? ",TLS=^sm" : ",TLS=tcp";
  BackendOptions options{.backend = "UCX", .nonblocking = true};
  if (nic.rdma) {
    options.params["device_list"] = nic.name;
    // Otherwise UCX would copy with CUDA calls, which block behind a waiting kernel.
    if (gpu_memory) config += ",IB_GPU_DIRECT_RDMA=yes";
    if (marks.traffic_class >= 0) config += concat(",IB_TRAFFIC_CLASS=", marks.traffic_class);
    if (marks.service_level >= 0) config += concat(",IB_SL=", marks.service_level);
  } else {
    const char* named = std::getenv("UCX_NET_DEVICES");  // NOLINT(concurrency-mt-unsafe): Ferry sets none.
    if (named != nullptr && named != nic.name) {
      throw Error(concat("UCX_NET_DEVICES is \"", named, "\", so UCX would not keep to ", nic.name,
                         "; unset it, and name NICs in FERRY_NICS"));
    }
    // By default UCX blocks while it connects, for minutes if the peer cannot be reached.
    config += concat(",NET_DEVICES=", nic.name, ",TCP_CONN_NB=y");
    // A notification queues behind all the writes on its socket. Two chunks keep that busy.
    options.window_bytes = 3 << 20;
  }
  options.params["engine_config"] = config;
  options.params["ucx_error_handling_mode"] = "peer";
  return options;
}

}  // namespace

Machine Machine::read(bool one_host) {
  return {verbs_nics(NicVendor::kAny), verbs_nics(NicVendor::kEfa), ip_interfaces(one_host)};
}

std::vector<Nic> nics_of(const std::string& backend, const Machine& machine) {
  std::vector<Nic> nics;
  if (backend == "UCX") {
    nics = machine.rdma;
    nics.insert(nics.end(), machine.ip.begin(), machine.ip.end());
  } else if (backend != "LIBFABRIC") {
    nics = {pooled("any", machine.rdma)};
  } else if (!machine.efa.empty()) {
    nics = {pooled("efa", machine.efa)};
  } else {
    nics = machine.ip;
    if (std::erase_if(nics, [](const Nic& nic) { return nic.name == "lo"; }) > 0 && nics.empty()) {
      throw Error(
          R"(NIXL's LIBFABRIC back end refuses loopback, and all ranks share a host without EFA; use "nixl:UCX")");
    }
  }
  if (nics.empty()) {
    throw Error(concat("NIXL's ", backend,
                       " back end has no NIC; it needs an RDMA device in /dev/infiniband, ",
                       "or an interface that is up, with an address"));
  }
  return nics;
}

BackendOptions options_for(const std::string& backend, const Nic& nic, bool gpu_memory, TrafficMarks marks) {
  if (backend == "UCX") return ucx_options(nic, gpu_memory, marks);
  BackendOptions options{.backend = backend};
  // It takes the first interface that libfabric lists, and has no parameter for another.
  if (backend == "LIBFABRIC" && !nic.rdma) {
    options.variables = {{"FI_TCP_IFACE", nic.name}, {"FI_SOCKETS_IFACE", nic.name}};
  }
  return options;
}

}  // namespace ferry::nixl
