// Which process holds each rank's place, and where its control socket listens.
#pragma once

#include <netinet/in.h>

#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "bootstrap/socket_address.hpp"

namespace ferry {

/// Every control message carries its sender's, so the directories mend themselves as ranks talk.
struct ControlEndpoint {
  /// The high half counts the processes that have held the place, and is 0 if it is empty. The low half is
  /// random, so that one wins if two members let a process in at once.
  std::uint64_t incarnation = 0;
  std::uint64_t host = 0;
  std::uint64_t local_name = 0;  ///< See `SocketAddress::on_host`.
  std::int32_t rank = 0;
  /// Its family is 0 until the process has reason to listen to other hosts. It may hold an IPv4 address.
  std::array<std::byte, sizeof(sockaddr_in6)> ip{};

  bool valid_for(int ranks) const {
    const int family = ip_family();
    return rank >= 0 && rank < ranks && (family == 0 || family == AF_INET || family == AF_INET6);
  }
  bool has_ip() const { return ip_family() != 0; }
  void set_ip(const SocketAddress& address) { std::memcpy(ip.data(), &address.storage, ip.size()); }
  SocketAddress ip_address() const {
    SocketAddress address;
    std::memcpy(&address.storage, ip.data(), ip.size());
    address.length = ip_family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    return address;
  }

  /// Where a process on `own_host` reaches it, if it can.
  std::optional<SocketAddress> address_from(std::uint64_t own_host) const {
    if (host == own_host) return SocketAddress::on_host(local_name);
    return has_ip() ? std::optional(ip_address()) : std::nullopt;
  }

  static std::uint64_t incarnation_after(std::uint64_t last, std::uint64_t random) {
    return ((last >> 32) + 1) << 32 | random >> 32;
  }

 private:
  int ip_family() const {
    sa_family_t family = 0;
    std::memcpy(&family, ip.data(), sizeof family);
    return family;
  }
};

/// An entry for each rank.
using Directory = std::vector<ControlEndpoint>;

}  // namespace ferry
