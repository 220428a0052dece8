#include "bootstrap/socket_address.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <vector>

#include "bootstrap/descriptor.hpp"
#include "bootstrap/nic_filter.hpp"
#include "common/text.hpp"

namespace ferry {
namespace {

struct InterfaceAddress {
  std::string name;
  bool loopback;
  SocketAddress address;
};

/// IPv4 addresses come first.
std::vector<InterfaceAddress> interface_addresses() {
  std::vector<InterfaceAddress> found;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      const sockaddr* address = entry->ifa_addr;
      if (address == nullptr || address->sa_family != family || (entry->ifa_flags & IFF_UP) == 0) continue;
      SocketAddress copy;
      copy.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      std::memcpy(&copy.storage, address, copy.length);
      if (family == AF_INET6 && reinterpret_cast<const sockaddr_in6*>(copy.get())->sin6_scope_id != 0) {
        continue;
      }
      found.push_back({entry->ifa_name, (entry->ifa_flags & IFF_LOOPBACK) != 0, copy});
    }
  }
  freeifaddrs(list);
  return found;
}

}  // namespace

SocketAddress SocketAddress::on_host(std::uint64_t name) {
  SocketAddress result{{}, sizeof(sockaddr_un)};
  auto* local = reinterpret_cast<sockaddr_un*>(result.get());
  local->sun_family = AF_UNIX;
  const std::string text = concat("ferry-", std::hex, name);
  std::copy(text.begin(), text.end(), local->sun_path + 1);
  return result;
}

SocketAddress SocketAddress::on_interface(const std::string& name) {
  for (const InterfaceAddress& entry : interface_addresses()) {
    if (entry.name == name) return entry.address;
  }
  return {};
}

SocketAddress SocketAddress::source_for(const SocketAddress& peer) {
  // To connect a datagram socket only looks the route up.
  const Descriptor probe(socket(peer.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  SocketAddress source{{}, sizeof(sockaddr_storage)};
  if (connect(probe.get(), peer.get(), peer.length) != 0 ||
      getsockname(probe.get(), source.get(), &source.length) != 0) {
    return {};
  }
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  reinterpret_cast<sockaddr_in*>(source.get())->sin_port = 0;
  return source;
}

std::string outward_interface(const std::string& list) {
  std::vector<std::string> names;
  std::ifstream routes("/proc/self/net/route");
  for (std::string name, destination, rest; routes >> name >> destination && std::getline(routes, rest);) {
    if (destination == "00000000") names.push_back(name);
  }
  for (const InterfaceAddress& entry : interface_addresses()) {
    if (!entry.loopback) names.push_back(entry.name);
  }
  if (names.empty()) return "";
  const NicList wanted(list);
  const auto allowed =
      std::ranges::find_if(names, [&](const std::string& name) { return wanted.allows(name); });
  return allowed != names.end() ? *allowed : names.front();
}

}  // namespace ferry
