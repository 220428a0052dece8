// Offers a `Provider` for each of NIXL's back ends that Ferry can use.
#pragma once

#include "net/plugins/nixl/backends.hpp"
#include "net/transport.hpp"

namespace ferry::nixl {

/// The folder that NIXL loads its back ends from. It loads NIXL.
std::filesystem::path backend_folder();

/// Throws an `Error` unless `file`, a build of the LIBFABRIC back end, is known to be of NIXL 1.4 or later.
/// An older one mixes up the transfers of different senders, and loses their notifications.
void check_libfabric_version(const std::filesystem::path& file);

/// Returns the provider of the back end `name`, or without a name those that may be chosen by default, the
/// best first. The result is never empty. Instead it throws an `Error` that says what is missing. `folder`
/// holds the back ends.
std::vector<std::shared_ptr<Provider>> providers(const std::string& name, const Machine& machine,
                                                 const std::filesystem::path& folder,
                                                 TrafficMarks marks = {});

}  // namespace ferry::nixl
