// The hints that Ferry passes to `fi_getinfo`.
#include "net/plugins/libfabric/discovery.hpp"

#include <algorithm>
#include <cstring>
#include <new>

#include "bootstrap/signal_guard.hpp"

namespace ferry::libfabric {
namespace {

Medium medium_of(const std::string& provider) {
  if (provider == "efa" || provider == "verbs") return Medium::kRdma;
  if (provider == "tcp") return Medium::kSockets;
  if (provider == "shm") return Medium::kSharedMemory;
  throw Error(concat("Ferry knows no libfabric provider \"", provider, "\"; use efa, verbs, tcp or shm"));
}

/// A provider may claim `FI_HMEM` in a build that knows no CUDA. Only one that does has these settings.
bool knows_cuda() {
  fi_param* settings = nullptr;
  int count = 0;
  if (fi_getparams(&settings, &count) != 0) return false;
  const bool found = std::any_of(settings, settings + count, [](const fi_param& setting) {
    return text_of(setting.name).starts_with("FI_HMEM_CUDA_");
  });
  fi_freeparams(settings);
  return found;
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
  hints->fabric_attr->prov_name = strdup(provider.c_str());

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

}  // namespace

std::uint32_t api_version() {
  // Below 1.18, efa emulates writes that the NIC could do. That version added no field to a struct that
  // Ferry fills, so older headers may ask for it too.
  const std::uint32_t wanted = std::max(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), FI_VERSION(1, 18));
  return std::min(wanted, fi_version());
}

Discovery discover(const std::string& provider, bool one_host) {
  Discovery found{provider, medium_of(provider), {}, {}};
  const SignalGuard guard;  // The first call loads the providers and their libraries.
  const bool rdma = found.medium == Medium::kRdma;
  static const bool kKnowsCuda = knows_cuda();

  // FI_RX_CQ_DATA comes second, so it wins only where it brings a better entry: efa-direct needs it on
  // some NICs, and plain efa refuses it.
  for (const bool posts_receives : {false, true}) {
    if (posts_receives && !rdma) continue;
    found.lists.push_back(get_info(provider, false, posts_receives));
    if (rdma && kKnowsCuda) found.lists.push_back(get_info(provider, true, posts_receives));
  }
  // Before 1.18, tcp lies under RxM, whose buffers take 85 MiB an endpoint. The code that replaced it is
  // already there, under another name.
  if (provider == "tcp" && fi_version() < FI_VERSION(1, 18)) {
    found.lists.push_back(get_info("net", false, false));
  }

  std::vector<const fi_info*> heads(found.lists.size());
  std::transform(found.lists.begin(), found.lists.end(), heads.begin(),
                 [](auto& list) { return list.get(); });
  const auto facts = [rdma](const std::string& nic) {
    return read_interface(concat("/sys/class/", rdma ? "infiniband/" : "net/", nic));
  };
  found.entries = select_nics(heads, {found.medium, one_host, facts});
  return found;
}

}  // namespace ferry::libfabric
