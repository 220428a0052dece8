// The entry point of the libfabric plugin. It asks libfabric which NICs each provider can use on this host.
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "bootstrap/signal_guard.hpp"
#include "net/plugins/libfabric/handles.hpp"
#include "net/plugins/libfabric/nic_selection.hpp"
#include "net/plugins/libfabric/rail.hpp"
#include "net/transport.hpp"

namespace ferry::libfabric {
namespace {

struct Discovery {
  Medium medium = Medium::kSockets;
  std::vector<Handle<fi_info>> lists;  ///< Owns what `entries` point into.
  std::vector<FabricNic> entries;
};

/// libfabric's efa provider has two fabrics. "efa-direct" hands writes to the NIC as they are, and the plain
/// one adds a protocol that also serves older NICs. The name "efa" takes the best of both.
const char* fabric_of(const std::string& name) {
  if (name == "efa-plain") return "efa";
  return name == "efa-direct" ? "efa-direct" : nullptr;
}

Medium medium_of(const std::string& provider) {
  if (provider == "efa" || fabric_of(provider) != nullptr || provider == "verbs") return Medium::kRdma;
  if (provider == "tcp") return Medium::kSockets;
  if (provider == "shm") return Medium::kSharedMemory;
  throw Error(concat("Ferry knows no libfabric provider \"", provider,
                     "\"; use efa, verbs, tcp or shm, or efa-direct or efa-plain for one of efa's fabrics"));
}

/// A provider may claim `FI_HMEM` in a build that knows no CUDA. Only one that does has these settings.
bool knows_cuda() {
  static const bool kFound = [] {
    fi_param* settings = nullptr;
    int count = 0;
    if (fi_getparams(&settings, &count) != 0) return false;
    const bool found = std::any_of(settings, settings + count, [](const fi_param& setting) {
      return text_of(setting.name).starts_with("FI_HMEM_CUDA_");
    });
    fi_freeparams(settings);
    return found;
  }();
  return kFound;
}

Handle<fi_info> get_info(const std::string& provider, bool device_memory, bool posts_receives) {
  const Handle<fi_info> hints(fi_allocinfo());
  if (!hints) throw std::bad_alloc();
  // Neither FI_LOCAL_COMM nor FI_REMOTE_COMM is set, because the second would hide loopback. No ordering is
  // asked for.
  hints->caps = FI_RMA | FI_WRITE | FI_REMOTE_WRITE;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  const char* fabric = fabric_of(provider);
  hints->fabric_attr->prov_name = strdup(fabric != nullptr ? "efa" : provider.c_str());
  if (fabric != nullptr) hints->fabric_attr->name = strdup(fabric);

  fi_domain_attr& domain = *hints->domain_attr;
  domain.threading = FI_THREAD_DOMAIN;  // Each rail has a domain to itself.
  domain.control_progress = FI_PROGRESS_MANUAL;
  domain.data_progress = FI_PROGRESS_MANUAL;
  domain.cq_data_size = sizeof(std::uint32_t);
  domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  if (device_memory) {
    hints->caps |= FI_HMEM;
    domain.mr_mode |= FI_MR_HMEM;
  }
  if (posts_receives) {
    hints->caps |= FI_MSG | FI_RECV;
    hints->mode |= FI_RX_CQ_DATA;
  }

  fi_info* list = nullptr;
  const int result = fi_getinfo(api_version(), nullptr, nullptr, 0, hints.get(), &list);
  if (result != -FI_ENODATA) check(result, concat("fi_getinfo for ", provider));
  return Handle<fi_info>(list);
}

/// The result has no entries if the provider cannot work here.
Discovery discover(const std::string& provider, bool one_host) {
  Discovery found{medium_of(provider), {}, {}};
  const SignalGuard guard;  // The first call loads the providers and their libraries.
  const bool rdma = found.medium == Medium::kRdma;

  // FI_RX_CQ_DATA comes second, so it wins only where it brings a better entry: efa-direct needs it on
  // some NICs, and plain efa refuses it. With this variable off efa-direct needs it on all, but libfabric
  // still lists an entry without it, whose writes would wait for a receive for ever.
  const bool receives_first =
      provider.starts_with("efa") && !boolean_setting("FI_EFA_USE_UNSOLICITED_WRITE_RECV", true);
  for (const bool posts_receives : {receives_first, !receives_first}) {
    if (posts_receives && !rdma) continue;
    found.lists.push_back(get_info(provider, false, posts_receives));
    if (rdma && knows_cuda()) found.lists.push_back(get_info(provider, true, posts_receives));
  }
  // Before 1.18, tcp lies under RxM, whose buffers take 85 MiB an endpoint. The code that replaced it is
  // already there, under another name.
  if (provider == "tcp" && fi_version() < FI_VERSION(1, 18)) {
    found.lists.push_back(get_info("net", false, false));
  }

  std::vector<const fi_info*> heads(found.lists.size());
  std::ranges::transform(found.lists, heads.begin(), [](auto& list) { return list.get(); });
  const auto facts = [rdma](const std::string& nic) {
    return read_interface(concat("/sys/class/", rdma ? "infiniband/" : "net/", nic));
  };
  found.entries = select_nics(heads, {found.medium, one_host, facts});
  return found;
}

class FabricProvider final : public Provider {
 public:
  FabricProvider(std::string name, std::vector<Nic> nics, Discovery found)
      : Provider(std::move(name), std::move(nics)), found_(std::move(found)) {}

  std::unique_ptr<Rail> open(const Nic& nic, const Region& region, int max_arrivals) override {
    try {
      const FabricNic& entry = found_.entries[check_open(nic, region, max_arrivals)];
      const fi_info* info = region.cuda_device < 0 ? entry.host : entry.device;
      if (info == nullptr) throw Error("it cannot register GPU memory, so stage in host memory");
      return std::make_unique<FabricRail>(*info, found_.medium, region, max_arrivals);
    } catch (const Error& error) {
      throw Error(concat("libfabric's ", name(), " provider on ", nic.name, ": ", error.what()));
    }
  }

  std::string why_no_device_memory() const override {
    constexpr std::string_view kNixl = "install Ferry's extra [nixl], which brings UCX";
    if (!knows_cuda()) {
      return concat("this libfabric was built without CUDA; use one that has it, or ", kNixl);
    }
    // libfabric 1 and early 2 ask for the name without a version, which only a CUDA toolkit has.
    if (dlopen("libcudart.so", RTLD_LAZY | RTLD_LOCAL) == nullptr) {
      return concat("libfabric may need libcudart.so, which is not found; add the CUDA toolkit's lib64 to ",
                    "LD_LIBRARY_PATH, or ", kNixl);
    }
    return concat(name() == "verbs"
                      ? "libfabric offers it only on NICs with names such as mlx5_0, and only with"
                      : "it needs",
                  " dmabuf or nvidia-peermem; see to that, or ", kNixl);
  }

  /// The verbs provider connects through the RDMA connection manager, and passes it no type of service.
  bool ignores_traffic_marks() const override { return name() == "verbs"; }

 private:
  Discovery found_;
};

std::string what_it_needs(const ProviderQuery& query) {
  if (query.name == "efa-direct") return "it needs libfabric 2.1 or later, and an EFA device with RDMA write";
  if (query.name.starts_with("efa")) return "it needs an EFA device in /dev/infiniband";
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
    std::vector<Nic> nics(found.entries.size());
    std::ranges::transform(found.entries, nics.begin(), &FabricNic::nic);
    if (!nics.empty()) result.push_back(std::make_shared<FabricProvider>(name, nics, std::move(found)));
  }
  if (result.empty()) {
    throw Error(concat("libfabric ", FI_MAJOR(fi_version()), ".", FI_MINOR(fi_version()),
                       " finds no NIC for ", query.name.empty() ? "efa, verbs or tcp" : query.name, "; ",
                       what_it_needs(query), ", and FI_PROVIDER must not exclude it"));
  }
  // A provider that works by default comes before one whose NICs must all be named.
  std::stable_partition(result.begin(), result.end(), [](const std::shared_ptr<Provider>& provider) {
    return std::ranges::any_of(provider->nics(), &Nic::by_default);
  });
  return result;
}

}  // namespace
}  // namespace ferry::libfabric

extern "C" FERRY_API const ferry::Plugin* ferry_plugin() {
  static constexpr ferry::Plugin kPlugin{.providers = ferry::libfabric::providers};
  return &kPlugin;
}
