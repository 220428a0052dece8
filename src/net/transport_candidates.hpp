// Lists the ways in which one plugin could join the nodes, graded by what the plugin claims on every rank.
#pragma once

#include "net/transport_selection.hpp"

namespace ferry {

/// The values go from the worst to the best.
enum class Grade : char { kLastResort = '0', kSockets, kFromKernels, kStagedRdma, kUnmarkedRdma, kRdma };

/// A provider that every rank has, on either its RDMA NICs or its IP interfaces.
struct Candidate {
  std::string name;  ///< Such as "libfabric:efa".
  Grade grade;       ///< That of the worst rank.
  SelectedTransport transport;
  std::vector<Nic> allowed;  ///< All that this rank could use in place of `transport.nics`.

  std::string describe() const;
};

/// Collective. The result has the same order and grades on all ranks. It is never empty: a `SetupError` then
/// says what is missing.
std::vector<Candidate> find_candidates(const Group& group, const TransportName& name,
                                       const FindProviders& find, const Capabilities& here,
                                       const Settings& settings);

/// Collective, for a candidate on IP interfaces. Lists the others that are worth trying, as many on every
/// rank. All hosts first take that of their default route, and then each name that any of them has.
std::vector<Nic> other_interfaces(const Group& group, const Candidate& candidate);

}  // namespace ferry
