#include "net/plugins/libfabric/address.hpp"

#include <rdma/fabric.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <limits>
#include <type_traits>

#include "common/text.hpp"
#include "ferry/error.hpp"
#include "net/plugins/sysfs/ip.hpp"

namespace ferry::libfabric {
namespace {

/// The value changes with the layout. It also exposes a peer of the other byte order.
constexpr std::uint32_t kMagic = 0x46'4c'46'01;

/// The protocol and the name follow this header.
struct Header {
  std::uint32_t magic;
  std::uint32_t format;
  std::uint32_t protocol_bytes;
  std::uint32_t name_bytes;
  std::uint64_t key;
  std::uint64_t base;
  std::int64_t bytes;
};
static_assert(std::has_unique_object_representations_v<Header>, "padding would send unset bytes");

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Error(concat("a peer's libfabric address ", parts...));
}

[[noreturn]] void refuse_malformed(std::string_view part) {
  refuse("has a malformed ", part, "; run the same build of Ferry on all ranks");
}

/// The provider opens the file of this name, so it must be one of Ferry's.
void check_shm_name(std::string_view name) {
  const std::string start = concat(kShmScheme, kShmPrefix);
  if (name.size() != start.size() + kShmDigits + 1 || !name.starts_with(start) || name.back() != '\0' ||
      name.find_first_not_of("0123456789abcdef", start.size()) != name.size() - 1) {
    refuse_malformed("shm name");
  }
}

void check_ip_name(std::string& name, const std::string& own_name) {
  const IpAddress peer = read_ip(name);
  const IpAddress own = read_ip(own_name);
  if (peer.reach == Reach::kInvalid || peer.family != own.family ||
      (peer.reach != Reach::kNotIp && !peer.has_port)) {
    refuse_malformed("IP address or port");
  }
  if ((peer.reach == Reach::kLoopback) != (own.reach == Reach::kLoopback)) {
    refuse("and this rank's are not both on loopback; set FERRY_NICS to NICs on one network");
  }
  if (peer.family == AF_INET6) {
    // The scope is the number of an interface on the peer's host, and means nothing on this one.
    constexpr std::size_t kScope = offsetof(sockaddr_in6, sin6_scope_id);
    name.replace(kScope, sizeof(std::uint32_t), own_name, kScope, sizeof(std::uint32_t));
  }
}

}  // namespace

std::string encode(const Address& address) {
  const Header header{kMagic,
                      address.format,
                      static_cast<std::uint32_t>(address.protocol.size()),
                      static_cast<std::uint32_t>(address.name.size()),
                      address.key,
                      address.base,
                      address.bytes};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + address.protocol + address.name;
}

Address decode(std::string_view text, const Address& own) {
  Header header{};
  if (text.size() < sizeof header) refuse_malformed("length");
  std::memcpy(&header, text.data(), sizeof header);
  text.remove_prefix(sizeof header);
  if (header.magic != kMagic) refuse_malformed("version");
  if (text.size() != std::uint64_t{header.protocol_bytes} + header.name_bytes) refuse_malformed("length");
  Address peer{std::string(text.substr(0, header.protocol_bytes)),
               header.format,
               std::string(text.substr(header.protocol_bytes)),
               header.key,
               header.base,
               header.bytes};

  constexpr std::size_t kMaxProtocolBytes = 64;
  if (peer.protocol.size() > kMaxProtocolBytes ||
      !std::all_of(peer.protocol.begin(), peer.protocol.end(), [](char c) { return c >= ' ' && c <= '~'; })) {
    refuse_malformed("protocol");
  }
  if (peer.protocol != own.protocol) {
    refuse("is for \"", peer.protocol, "\", and this rank's for \"", own.protocol,
           "\"; use the same provider and version of libfabric on all ranks");
  }
  if (peer.format != own.format || peer.name.size() != own.name.size()) {
    refuse("is of another kind than this rank's, as IPv6 is to IPv4; set FERRY_NICS to NICs on one network");
  }
  if (peer.bytes <= 0 || peer.base > std::numeric_limits<std::uint64_t>::max() - peer.bytes) {
    refuse_malformed("region");
  }

  switch (peer.format) {
    case FI_ADDR_STR: check_shm_name(peer.name); break;
    case FI_SOCKADDR:
    case FI_SOCKADDR_IN:
    case FI_SOCKADDR_IN6:
    case FI_SOCKADDR_IB: check_ip_name(peer.name, own.name); break;
    default:
      if (peer.name.find_first_not_of('\0') == std::string::npos) refuse_malformed("name");
  }
  return peer;
}

}  // namespace ferry::libfabric
