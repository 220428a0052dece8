// Finds a new process's NICs on the transport that its group has chosen already. The members keep theirs.
#pragma once

#include "bootstrap/group_layout.hpp"
#include "net/transport_candidates.hpp"

namespace ferry {

GroupLayout::Transport identify(const SelectedTransport& transport, bool one_host);

/// Asks `find` only once for each query. A plugin's search for NICs is slow, so a new process makes it before
/// the members wait for it.
FindProviders remembering(FindProviders find);

/// Local. Returns this rank's candidate on the `wanted` transport, or with no provider in that, its first.
/// Throws an `Error` that says what is missing.
Candidate match_transport(const GroupLayout::Transport& wanted, const TransportName& name,
                          const FindProviders& find, Capabilities here, const Settings& settings);

}  // namespace ferry
