// The JIT's disk cache of compiled kernels, which any number of processes and hosts may share.
//
// An entry appears whole, by a rename, and is verified whenever it is read. Locks only save work, so nothing
// goes wrong if they fail. A process that builds a kernel uses its own build, whatever becomes of the file.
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
