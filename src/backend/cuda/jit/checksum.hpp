// The checksum that names and verifies entries of the kernel cache. It detects accidents, and not forgery.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ferry {

/// Returns the 64-bit FNV-1a hash, as 16 hexadecimal digits.
inline std::string checksum(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  std::string digits;
  for (int shift = 60; shift >= 0; shift -= 4) digits += "0123456789abcdef"[hash >> shift & 15];
  return digits;
}

}  // namespace ferry
