// Reads the user's NVSHMEM settings, and chooses defaults for those that are not set. Nothing here calls
// NVSHMEM.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "bootstrap/nic.hpp"
#include "common/settings.hpp"

namespace ferry {

class NvshmemPreferences {
 public:
  using Variables = std::map<std::string, std::string>;

  /// Reads the environment and NVSHMEM's configuration files. `root` holds `etc`, `sys` and `dev`.
  explicit NvshmemPreferences(std::filesystem::path root = "/");

  bool names_transport() const;
  /// The NICs that NVSHMEM's selected transport can use.
  std::vector<Nic> nics() const;
  bool allows_own_queues() const;
  /// `mellanox` says whether all ranks have such a NIC. The result holds nothing that the user has set.
  Variables defaults(bool one_host, bool mellanox, TrafficMarks marks = {}) const;

 private:
  /// Returns the value in lower case, or an empty text.
  std::string value_of(const std::string& name) const;

  std::filesystem::path root_;
  Variables given_;
};

/// Throws a `SetupError` unless all hosts have equally many ranks, which NVSHMEM would enforce by exiting.
/// `hosts` has an id for each rank.
void require_equal_hosts(const std::vector<std::uint64_t>& hosts);

/// Sets variables that were not set, for a scope. NVSHMEM takes its options in no other way.
class ScopedVariables {
 public:
  // NOLINTBEGIN(concurrency-mt-unsafe): once in a process, at the first set-up.
  explicit ScopedVariables(NvshmemPreferences::Variables variables) : variables_(std::move(variables)) {
    for (const auto& [name, value] : variables_) setenv(name.c_str(), value.c_str(), 0);
  }
  ScopedVariables(const ScopedVariables&) = delete;
  ~ScopedVariables() {
    for (const auto& variable : variables_) unsetenv(variable.first.c_str());
  }
  // NOLINTEND(concurrency-mt-unsafe)

 private:
  NvshmemPreferences::Variables variables_;
};

}  // namespace ferry
