#include "net/plugins/nixl/providers.hpp"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "bootstrap/signal_guard.hpp"
#include "net/plugins/nixl/rail.hpp"

namespace ferry::nixl {
namespace {

class NixlProvider final : public Provider {
 public:
  NixlProvider(const std::string& backend, std::vector<Nic> nics, TrafficMarks marks)
      : Provider("nixl:" + backend, std::move(nics)), backend_(backend), marks_(marks) {}

  std::unique_ptr<Rail> open(const Nic& nic, const Region& region, int max_arrivals) override {
    try {
      check_open(nic, region, max_arrivals);
      const bool gpu_memory = region.cuda_device >= 0;
      if (gpu_memory && !nic.device_memory) {
        throw Error("it cannot register GPU memory, so stage in host memory");
      }
      const BackendOptions options = options_for(backend_, nic, gpu_memory, marks_);
      if (options.nonblocking) return open_rail(options, region);
      return threaded_rail(region, !nic.rdma && !gpu_memory, [&](const Region& inner, OnArrival on_arrival) {
        return open_rail(options, inner, std::move(on_arrival));
      });
    } catch (const Error& error) {
      throw Error(concat(name(), " on ", nic.name, ": ", error.what()));
    }
  }

  std::string why_no_device_memory() const override {
    return "this NIXL was built without CUDA; install Ferry's extra [nixl], which brings its wheels";
  }

 private:
  std::string backend_;
  TrafficMarks marks_;
};

/// Returns the loader's error, which NIXL would only print. It is empty if the back end loads, or is not at
/// `path`.
std::string why_unloadable(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return "";
  const SignalGuard guard;
  if (dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) != nullptr) return "";
  return dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
}

/// Since 1.4 two agents exchange a handshake, which gives each sender a number of its own at the receiver.
/// This looks for the method that takes it, `nixlLibfabricEngine::handleHandshake(const std::string&)`.
bool has_handshake(const std::filesystem::path& file) {
  constexpr const char* kSymbol =
      "_ZN19nixlLibfabricEngine15handleHandshakeERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
  const SignalGuard guard;
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  return library != nullptr && dlsym(library, kSymbol) != nullptr;
}

/// Parses a version such as "1.3.2".
std::pair<int, int> major_and_minor(const std::string& version) {
  std::pair<int, int> numbers;
  char dot = 0;
  std::istringstream(version) >> numbers.first >> dot >> numbers.second;
  return numbers;
}

std::shared_ptr<Provider> provider_for(const Agent& agent, const std::string& backend, const Machine& machine,
                                       const std::filesystem::path& folder, TrafficMarks marks) {
  const std::vector<std::string> listed = agent.backends();
  if (std::ranges::find(listed, backend) == listed.end()) {
    throw Error(concat("NIXL has no back end \"", backend, "\"; ", Library::get().path.string(), " lists ",
                       listed.empty() ? "none, so check NIXL_PLUGIN_DIR" : join(listed)));
  }
  std::vector<Nic> nics = nics_of(backend, machine);
  const std::filesystem::path file = folder / concat("libplugin_", backend, ".so");
  const std::string cause = why_unloadable(file);
  if (backend == "LIBFABRIC" && cause.empty()) check_libfabric_version(file);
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
  return std::make_shared<NixlProvider>(backend, std::move(nics), marks);
}

}  // namespace

std::filesystem::path backend_folder() {
  const std::filesystem::path usual = Library::get().path.parent_path() / "plugins";
  const char* named = std::getenv("NIXL_PLUGIN_DIR");  // NOLINT(concurrency-mt-unsafe): Ferry sets none.
  return named != nullptr ? named : usual;
}

void check_libfabric_version(const std::filesystem::path& file) {
  // NIXL has no call that gives its version, so only a wheel's is known.
  const std::string version = wheel_version(file.parent_path());
  if (version.empty() ? has_handshake(file) : major_and_minor(version) >= std::pair{1, 4}) return;
  throw Error(
      concat("NIXL's LIBFABRIC back end before 1.4 loses notifications when two ranks write to one, and ",
             file.string(),
             version.empty() ? " is from no wheel, and does not export the handshake that came with 1.4"
                             : " is of NIXL " + version,
             R"(; pip install 'nixl>=1.4', or use the transport "libfabric" or "nixl:UCX")"));
}

std::vector<std::shared_ptr<Provider>> providers(const std::string& name, const Machine& machine,
                                                 const std::filesystem::path& folder, TrafficMarks marks) {
  const Agent agent;
  if (!name.empty()) return {provider_for(agent, name, machine, folder, marks)};

  std::vector<std::shared_ptr<Provider>> result;
  std::string causes;
  for (const std::string backend : {"LIBFABRIC", "UCX"}) {
    if (backend == "LIBFABRIC" && machine.efa.empty()) continue;
    try {
      result.push_back(provider_for(agent, backend, machine, folder, marks));
    } catch (const Error& error) {
      causes += concat(causes.empty() ? "" : ". ", error.what());
    }
  }
  if (result.empty()) throw Error(causes);
  return result;
}

}  // namespace ferry::nixl
