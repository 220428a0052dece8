// The address of a libfabric rail, as ranks exchange it at set-up.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ferry::libfabric {

/// The name of every shm endpoint is the scheme, the prefix, `kShmDigits` hexadecimal digits and a null byte.
inline constexpr std::string_view kShmScheme = "fi_ns://";
inline constexpr std::string_view kShmPrefix = "ferry-";
inline constexpr std::size_t kShmDigits = 16;

struct Address {
  std::string protocol;      ///< Such as "verbs;ofi_rxm 1". Rails connect only if theirs are equal.
  std::uint32_t format = 0;  ///< The format of `name`, such as `FI_SOCKADDR_IN`.
  std::string name;          ///< The result of `fi_getname`.
  std::uint64_t key = 0;
  std::uint64_t base = 0;  ///< The remote address of the region's first byte.
  std::int64_t bytes = 0;

  bool operator==(const Address&) const = default;
};

std::string encode(const Address& address);

/// Throws an `Error` unless the result is safe to hand to the provider of the rail at `own`. libfabric
/// takes a name without its length, and trusts it.
Address decode(std::string_view text, const Address& own);

}  // namespace ferry::libfabric
