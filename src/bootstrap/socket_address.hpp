// The address of a listening socket: a name in one host's abstract Unix namespace, or an IP address.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace ferry {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = 0;

  /// An abstract Unix address, which leaves no file behind.
  static SocketAddress on_host(std::uint64_t name);
  /// An IP address without a port. `length` is 0 if the interface is down, or has only link-local IPv6
  /// addresses.
  static SocketAddress on_interface(const std::string& name);
  /// The IP address, without a port, from which this host would reach `peer`. `length` is 0 if it has no
  /// route there. Nothing is sent.
  static SocketAddress source_for(const SocketAddress& peer);

  std::string_view bytes() const { return {reinterpret_cast<const char*>(&storage), length}; }
  bool operator==(const SocketAddress& other) const { return bytes() == other.bytes(); }

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

/// The interface of the default route, or else the first with an address. It is never loopback, so it may be
/// empty. It keeps to `list`, in the syntax of `NicList`, if that allows any.
std::string outward_interface(const std::string& list = "");

}  // namespace ferry
