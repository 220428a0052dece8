// Builds IP addresses as libfabric passes them. Tests only compare them, and never connect to them.
#pragma once

#include <arpa/inet.h>

#include <cstdint>
#include <string>

namespace ferry::test {

/// The bytes of a `sockaddr_in`, or of a `sockaddr_in6` if the text has a colon.
inline std::string socket_address(const std::string& text, std::uint16_t port = 0, std::uint32_t scope = 0) {
  if (text.find(':') == std::string::npos) {
    sockaddr_in address{AF_INET, htons(port), {}, {}};
    inet_pton(AF_INET, text.c_str(), &address.sin_addr);
    return {reinterpret_cast<const char*>(&address), sizeof address};
  }
  sockaddr_in6 address{AF_INET6, htons(port), 0, {}, scope};
  inet_pton(AF_INET6, text.c_str(), &address.sin6_addr);
  return {reinterpret_cast<const char*>(&address), sizeof address};
}

}  // namespace ferry::test
