// The entry point of the NIXL plugin.
#include "net/plugins/nixl/providers.hpp"

extern "C" FERRY_API const ferry::Plugin* ferry_plugin() {
  static constexpr ferry::Plugin kPlugin{.providers = [](const ferry::ProviderQuery& query) {
    const std::filesystem::path folder = ferry::nixl::backend_folder();
    return ferry::nixl::providers(query.name, ferry::nixl::Machine::read(query.one_host), folder,
                                  query.traffic_marks);
  }};
  return &kPlugin;
}
