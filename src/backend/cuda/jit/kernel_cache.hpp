// The JIT's disk cache of compiled kernels, which any number of processes and hosts may share.
//
// An entry appears whole, by a rename, and is verified whenever it is read. Locks only save work, so nothing
// goes wrong if they fail. A process that builds a kernel uses its own build, whatever becomes of the file.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <string>
#include <string_view>

namespace ferry {

/// Returns the 64-bit FNV-1a hash, as 16 hexadecimal digits. It detects accidents, and not forgery.
inline std::string checksum(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  std::string digits;
  for (int shift = 60; shift >= 0; shift -= 4) digits += "0123456789abcdef"[hash >> shift & 15];
  return digits;
}

struct KernelCache {
  struct Fetched {
    std::string binary;
    std::string store_error{};  ///< Why a new build was not stored, if it was not.
  };

  /// Returns the entry for `key`, or else what `build` returns. Only `build` can throw.
  Fetched fetch(const std::string& key, const std::function<std::string()>& build) const;

  /// An empty folder name turns the cache off.
  std::string folder;
  /// The longest wait for another process's build.
  std::chrono::milliseconds wait_limit = std::chrono::minutes(1);
  /// Tests replace this to imitate file systems that misbehave.
  std::function<int(const char*, const char*)> rename = std::rename;
};

}  // namespace ferry
