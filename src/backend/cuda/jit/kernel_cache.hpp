// Compiled kernels on disk, shared by any number of processes and hosts.
//
// An entry appears whole, by a rename, and is checked whenever it is read. Locks only save work: nothing is
// wrong if they fail, and whoever builds uses its own build, whatever becomes of the file.
#pragma once

#include <chrono>
#include <cstdio>
#include <functional>
#include <string>

namespace ferry {

struct KernelCache {
  struct Fetched {
    std::string binary;
    std::string store_error{};  ///< Why a new build was not stored, if it was not.
  };

  /// The entry for `key`, or else what `build` returns. Only `build` throws.
  Fetched fetch(const std::string& key, const std::function<std::string()>& build) const;

  /// Empty for no cache.
  std::string folder;
  /// The longest wait for another process's build.
  std::chrono::milliseconds wait_limit = std::chrono::minutes(1);
  /// For tests of file systems that misbehave.
  std::function<int(const char*, const char*)> rename = std::rename;
};

}  // namespace ferry
