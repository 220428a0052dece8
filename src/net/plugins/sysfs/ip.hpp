// Classifies an IP address by how far it reaches, so that plugins can prefer routable interfaces.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <cstring>
#include <string_view>

namespace ferry {

/// The values go from the least to the most useful.
enum class Reach { kInvalid, kLoopback, kLinkLocal, kNotIp, kRoutable };

struct IpAddress {
  Reach reach = Reach::kInvalid;
  int family = AF_UNSPEC;
  bool has_port = false;
};

/// Reads a `sockaddr` of any length or alignment. Wildcard and multicast addresses are invalid.
inline IpAddress read_ip(std::string_view bytes) {
  sa_family_t family = AF_UNSPEC;
  if (bytes.size() < sizeof family) return {};
  std::memcpy(&family, bytes.data(), sizeof family);

  if (family == AF_INET) {
    sockaddr_in address{};
    if (bytes.size() < sizeof address) return {};
    std::memcpy(&address, bytes.data(), sizeof address);
    const std::uint32_t number = ntohl(address.sin_addr.s_addr);
    if (number >> 24 == 0 || number >> 24 >= 224) return {};
    Reach reach = Reach::kRoutable;
    if (number >> 24 == 127) reach = Reach::kLoopback;
    if (number >> 16 == (169 << 8 | 254)) reach = Reach::kLinkLocal;
    return {reach, family, address.sin_port != 0};
  }
  if (family == AF_INET6) {
    sockaddr_in6 address{};
    if (bytes.size() < sizeof address) return {};
    std::memcpy(&address, bytes.data(), sizeof address);
    const in6_addr* number = &address.sin6_addr;
    if (IN6_IS_ADDR_UNSPECIFIED(number) || IN6_IS_ADDR_MULTICAST(number) || IN6_IS_ADDR_V4MAPPED(number)) {
      return {};
    }
    Reach reach = Reach::kRoutable;
    if (IN6_IS_ADDR_LOOPBACK(number)) reach = Reach::kLoopback;
    if (IN6_IS_ADDR_LINKLOCAL(number)) reach = Reach::kLinkLocal;
    return {reach, family, address.sin6_port != 0};
  }
  return {family == AF_IB ? Reach::kNotIp : Reach::kInvalid, family};
}

}  // namespace ferry
