// The differences between NIXL's back ends: which NICs each has, and how it is bound to one.
#pragma once

#include "bootstrap/nic.hpp"
#include "common/settings.hpp"
#include "net/plugins/nixl/agent.hpp"

namespace ferry::nixl {

/// The NICs that the operating system shows.
struct Machine {
  std::vector<Nic> rdma;  ///< These include those of `efa`.
  std::vector<Nic> efa;
  std::vector<Nic> ip;  ///< This is only loopback if all ranks share a host.

  static Machine read(bool one_host);
};

/// The result is never empty. Instead it throws an `Error` that says what is missing.
std::vector<Nic> nics_of(const std::string& backend, const Machine& machine);

/// How to run a back end on one NIC.
struct BackendOptions {
  std::string backend;
  Params params{};
  Params variables{};
  /// Set if none of its calls waits for a peer, and it can cancel a write. Only UCX is known to qualify.
  bool nonblocking = false;
  /// No large write is posted to a peer while this many bytes are in flight to it.
  std::int64_t window_bytes = 16 << 20;
};

BackendOptions options_for(const std::string& backend, const Nic& nic, bool gpu_memory,
                           TrafficMarks marks = {});

}  // namespace ferry::nixl
