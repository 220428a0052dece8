// Where a socket listens: a name in the abstract namespace of one host, or an IP address.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>

namespace ferry {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = 0;

  /// It leaves no file behind.
  static SocketAddress on_host(std::uint64_t name);
  /// With no port yet. `length` is 0 if the interface is down, or has no address that leaves its link.
  static SocketAddress on_interface(const std::string& name);

  /// Whether it is sound, and on one host if and only if `other` is.
  bool is_like(const SocketAddress& other) const;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

/// That of the default route, or else the first with an address. Never loopback, so it may be empty.
std::string outward_interface();

}  // namespace ferry
