// The plugin's entry point, and a provider for each of NIXL's back ends.
#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "platform/signal_guard.hpp"
#include "transports/nixl/shelter.hpp"

namespace ferry::nixl {
namespace {

class NixlProvider final : public Provider {
 public:
  NixlProvider(std::string backend, std::vector<Nic> nics)
      : backend_(std::move(backend)), nics_(std::move(nics)) {}

  std::string name() const override { return "nixl:" + backend_; }
  std::vector<Nic> nics() const override { return nics_; }

  std::unique_ptr<Rail> open(const Nic& nic, const Region& region, int most_arrivals) override {
    try {
      if (region.base == nullptr || region.bytes <= 0 || most_arrivals <= 0) {
        throw Error("a rail needs a region, and room for one arrival or more");
      }
      if (std::ranges::find(nics_, nic.name, &Nic::name) == nics_.end()) {
        std::string known;
        for (const Nic& other : nics_) known += concat(known.empty() ? "" : ", ", other.name);
        throw Error(concat("there is no such NIC; use one of ", known));
      }
      const bool gpu_memory = region.cuda_device >= 0;
      if (gpu_memory && !nic.device_memory) {
        throw Error("it cannot register GPU memory, so stage in host memory");
      }
      const Recipe recipe = recipe_for(backend_, nic, gpu_memory);
      if (recipe.nonblocking) return open_rail(recipe, region);
      return shelter(region, !nic.rdma && !gpu_memory, [&](const Region& inner, Landing landing) {
        return open_rail(recipe, inner, std::move(landing));
      });
    } catch (const Error& error) {
      throw Error(concat(name(), " on ", nic.name, ": ", error.what()));
    }
  }

 private:
  std::string backend_;
  std::vector<Nic> nics_;
};

/// NIXL would only print the loader's message. Empty if the back end loads, or lies elsewhere.
std::string why_unloadable(const std::string& backend) {
  const auto path = Library::get().path.parent_path() / "plugins" / concat("libplugin_", backend, ".so");
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return "";
  const SignalGuard guard;
  if (dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) != nullptr) return "";
  return dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
}

std::shared_ptr<Provider> provider_for(const Agent& agent, const std::string& backend,
                                       const Machine& machine) {
  const std::vector<std::string> listed = agent.backends();
  if (std::ranges::find(listed, backend) == listed.end()) {
    std::string known;
    for (const std::string& name : listed) known += concat(known.empty() ? "" : ", ", name);
    throw Error(concat("NIXL has no back end \"", backend, "\"; ", Library::get().path.string(), " lists ",
                       known.empty() ? "none, so check NIXL_PLUGIN_DIR" : known));
  }
  std::vector<Nic> nics = nics_of(backend, machine);
  const std::string cause = why_unloadable(backend);
  const std::vector<Memory> kinds = cause.empty() ? agent.memories(backend) : std::vector<Memory>{};
  if (kinds.empty()) {
    throw Error(concat("NIXL cannot load its ", backend, " back end (",
                       cause.empty() ? "it has printed why" : cause, "); install ",
                       backend == "LIBFABRIC"
                           ? "libfabric 1.18 or later, hwloc, and CUDA's driver and runtime"
                           : "what that needs"));
  }
  if (std::ranges::max(kinds) > Memory::kGpu) {
    throw Error(
        concat("NIXL's ", backend, " back end reaches storage, and not other ranks; use \"nixl:UCX\""));
  }
  for (Nic& nic : nics) nic.device_memory = nic.device_memory && std::ranges::max(kinds) == Memory::kGpu;
  return std::make_shared<NixlProvider>(backend, std::move(nics));
}

std::vector<std::shared_ptr<Provider>> providers(const ProviderQuery& query) {
  const Agent agent;
  const Machine machine = Machine::read(query.one_host);
  if (!query.name.empty()) return {provider_for(agent, query.name, machine)};

  std::vector<std::shared_ptr<Provider>> result;
  std::string causes;
  for (const std::string backend : {"LIBFABRIC", "UCX"}) {
    if (backend == "LIBFABRIC" && machine.efa.empty()) continue;
    try {
      result.push_back(provider_for(agent, backend, machine));
    } catch (const Error& error) {
      causes += concat(causes.empty() ? "" : ". ", error.what());
    }
  }
  if (result.empty()) throw Error(causes);
  return result;
}

}  // namespace
}  // namespace ferry::nixl

extern "C" FERRY_API const ferry::Plugin* ferry_plugin() {
  static constexpr ferry::Plugin kPlugin{.providers = ferry::nixl::providers};
  return &kPlugin;
}
