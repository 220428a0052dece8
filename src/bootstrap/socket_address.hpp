// The address of a listening socket: a name in one host's abstract Unix namespace, or an IP address.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>

namespace ferry {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = 0;

  /// An abstract Unix address, which leaves no file behind.
  static SocketAddress on_host(std::uint64_t name);
  /// An IP address without a port. `length` is 0 if the interface is down, or has only link-local IPv6
  /// addresses.
  static SocketAddress on_interface(const std::string& name);

  /// Whether this address is valid, and is local to one host exactly when `other` is.
  bool is_like(const SocketAddress& other) const;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

/// The interface of the default route, or else the first with an address. It is never loopback, so it may be
/// empty. It keeps to `list`, in the syntax of `NicList`, if that allows any.
std::string outward_interface(const std::string& list = "");

}  // namespace ferry
