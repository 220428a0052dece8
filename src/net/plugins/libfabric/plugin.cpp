// The entry point of the libfabric plugin, and its providers.
#include <algorithm>
#include <utility>

#include "net/plugins/libfabric/discovery.hpp"
#include "net/plugins/libfabric/rail.hpp"
#include "net/transport.hpp"

namespace ferry::libfabric {
namespace {

class FabricProvider final : public Provider {
 public:
  explicit FabricProvider(Discovery found) : found_(std::move(found)) {}

  std::string name() const override { return found_.provider; }

  std::vector<Nic> nics() const override {
    std::vector<Nic> nics;
    nics.reserve(found_.entries.size());
    for (const FabricNic& entry : found_.entries) nics.push_back(entry.nic);
    return nics;
  }

  std::unique_ptr<Rail> open(const Nic& nic, const Region& region, int max_arrivals) override {
    try {
      if (region.base == nullptr || region.bytes <= 0 || max_arrivals <= 0) {
        throw Error("a rail needs a region, and room for one arrival or more");
      }
      const FabricNic& entry = entry_for(nic);
      const fi_info* info = region.cuda_device < 0 ? entry.host : entry.device;
      if (info == nullptr) throw Error("it cannot register GPU memory, so stage in host memory");
      return open_rail(*info, found_.medium, region, max_arrivals);
    } catch (const Error& error) {
      throw Error(concat("libfabric's ", name(), " provider on ", nic.name, ": ", error.what()));
    }
  }

 private:
  const FabricNic& entry_for(const Nic& nic) const {
    std::string known;
    for (const FabricNic& entry : found_.entries) {
      if (entry.nic.name == nic.name) return entry;
      known += concat(known.empty() ? "" : ", ", entry.nic.name);
    }
    throw Error(concat("there is no such NIC; use one of ", known));
  }

  Discovery found_;
};

std::string what_it_needs(const ProviderQuery& query) {
  if (query.name == "efa") return "it needs an EFA device in /dev/infiniband";
  if (query.name == "verbs") {
    return "it needs an active RDMA device with an IP address, and /dev/infiniband/rdma_cm";
  }
  if (query.name == "shm") return "it needs a libfabric that was built with it";
  return query.one_host ? "tcp needs the loopback interface up"
                        : "tcp needs an interface that is up, with an address";
}

std::vector<std::shared_ptr<Provider>> providers(const ProviderQuery& query) {
  const auto names =
      query.name.empty() ? std::vector<std::string>{"efa", "verbs", "tcp"} : std::vector{query.name};
  std::vector<std::shared_ptr<Provider>> result;
  for (const std::string& name : names) {
    Discovery found = discover(name, query.one_host);
    if (!found.entries.empty()) result.push_back(std::make_shared<FabricProvider>(std::move(found)));
  }
  if (result.empty()) {
    throw Error(concat("libfabric ", FI_MAJOR(fi_version()), ".", FI_MINOR(fi_version()),
                       " finds no NIC for ", query.name.empty() ? "efa, verbs or tcp" : query.name, "; ",
                       what_it_needs(query), ", and FI_PROVIDER must not exclude it"));
  }
  // A provider that works by default comes before one whose NICs must all be named.
  std::stable_partition(result.begin(), result.end(), [](const std::shared_ptr<Provider>& provider) {
    const std::vector<Nic> nics = provider->nics();
    return std::any_of(nics.begin(), nics.end(), [](const Nic& nic) { return nic.by_default; });
  });
  return result;
}

}  // namespace
}  // namespace ferry::libfabric

extern "C" FERRY_API const ferry::Plugin* ferry_plugin() {
  static constexpr ferry::Plugin kPlugin{.providers = ferry::libfabric::providers};
  return &kPlugin;
}
