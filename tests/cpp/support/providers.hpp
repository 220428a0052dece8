// Loads real providers by name, and decides whether a test may be skipped without one.
#pragma once

#include <cstdlib>

#include "net/transport_selection.hpp"

namespace ferry::test {

/// NIXL's LIBFABRIC back end refuses loopback, so its tests run in a namespace whose first interface is this.
inline constexpr const char* kCable = "cable";

/// Returns FERRY_TEST_PROVIDER, or an empty text.
inline std::string provider_asked_for() {
  const char* name = std::getenv("FERRY_TEST_PROVIDER");  // NOLINT(concurrency-mt-unsafe): no test sets it.
  return name == nullptr ? "" : name;
}

/// `name` is a transport such as "nixl:UCX", or a provider of libfabric's such as "tcp".
inline std::shared_ptr<Provider> provider_named(const std::string& name) {
  const bool bare = name.find(':') == std::string::npos;
  const TransportName transport =
      TransportName::parse(bare ? "libfabric:" + name : name, "the test's provider");
  const bool one_host = name != "nixl:LIBFABRIC";
  auto provider = providers_in_plugin(transport.plugin, {transport.provider, one_host}).at(0);
  if (!one_host && provider->nics().front().name != kCable) {
    throw Error("run this under tests/nixl_libfabric");
  }
  return provider;
}

/// Returns why a test of NIXL is skipped, or an empty text. With "nixl" in FERRY_TEST_REQUIRE, the test runs
/// and fails instead.
inline std::string nixl_skip_reason() {
  const char* required =
      std::getenv("FERRY_TEST_REQUIRE");  // NOLINT(concurrency-mt-unsafe): no rank runs yet.
  if (required != nullptr && std::string_view(required).find("nixl") != std::string_view::npos) return "";
  try {
    provider_named("nixl:UCX");
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

/// The providers that this executable's rail tests run on, unless FERRY_TEST_PROVIDER names another.
std::vector<std::string> usual_providers();

}  // namespace ferry::test
