// Applies the variables that name NICs: FERRY_NICS, NCCL_IB_HCA, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/nic.hpp"
#include "common/settings.hpp"

namespace ferry {

/// A list in NCCL's syntax. Its entries are prefixes of names, each with an optional ":port". A leading "^"
/// excludes them, and a leading "=", after any "^", makes them whole names.
class NicList {
 public:
  explicit NicList(std::string_view text);

  bool excludes() const { return excludes_; }
  const std::vector<std::string>& entries() const { return entries_; }
  /// Ferry uses only a device's first port, so an entry for another port matches nothing.
  bool matches(std::string_view entry, std::string_view name) const;
  /// An empty list allows every name.
  bool allows(std::string_view name) const;

 private:
  bool excludes_ = false;
  bool whole_names_ = false;
  std::vector<std::string> entries_;
};

/// Whether FERRY_NICS gives each GPU its rails outright, as in "a,b;c,d".
inline bool has_nic_groups(const Settings& settings) { return settings.nics.find(';') != std::string::npos; }

/// Returns those of a provider's `nics` that the variables leave to a rank. A NIC that a list includes counts
/// as `by_default`. With groups, the result is the group `position`, counted round, and may repeat a NIC. A
/// mistake in FERRY_NICS throws an `Error`, whichever group holds it.
std::vector<Nic> allowed_nics(const std::vector<Nic>& nics, const Settings& settings, int position);

}  // namespace ferry
