// What differs between NIXL's back ends: their NICs, and how they are bound to one.
#pragma once

#include "bootstrap/nic.hpp"
#include "net/plugins/nixl/agent.hpp"

namespace ferry::nixl {

/// The NICs that the kernel shows.
struct Machine {
  std::vector<Nic> rdma;  ///< Among them those of `efa`.
  std::vector<Nic> efa;
  std::vector<Nic> ip;  ///< Loopback alone if all ranks share a host.

  static Machine read(bool one_host);
};

/// Never none: it throws an `Error` that says what is missing.
std::vector<Nic> nics_of(const std::string& backend, const Machine& machine);

/// How to run a back end on one NIC.
struct BackendOptions {
  std::string backend;
  Params params{};
  Params variables{};
  /// None of its calls waits for a peer, and it can cancel a write. Only UCX is known to be so.
  bool nonblocking = false;
  /// A peer is sent no large write while this many bytes are on their way to it.
  std::int64_t window_bytes = 16 << 20;
};

BackendOptions options_for(const std::string& backend, const Nic& nic, bool gpu_memory);

}  // namespace ferry::nixl
