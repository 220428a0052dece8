#include "net/plugins/libfabric/endpoint.hpp"

#include <rdma/fi_cm.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <new>

#include "bootstrap/descriptor.hpp"
#include "bootstrap/signal_guard.hpp"

namespace ferry::libfabric {
namespace {

// Options that are newer than Debian's headers. Their numbers are part of the ABI, so a plugin built there
// can still set them in the newer library that an EFA host runs.
constexpr int kCudaApiPermitted = FI_OPT_FI_HMEM_P2P + 2;
constexpr int kSharedMemoryPermitted = FI_OPT_FI_HMEM_P2P + 3;
constexpr int kMaxRmaSize = FI_OPT_FI_HMEM_P2P + 6;
#if FI_VERSION_GE(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), FI_VERSION(1, 22))
static_assert(kCudaApiPermitted == FI_OPT_CUDA_API_PERMITTED &&
              kSharedMemoryPermitted == FI_OPT_SHARED_MEMORY_PERMITTED && kMaxRmaSize == FI_OPT_MAX_RMA_SIZE);
#endif

/// The depth of one verbs connection under RxM. At 64 KiB a write, it covers 160 us at 400 Gb/s.
constexpr std::size_t kMaxInFlight = 128;
constexpr std::size_t kMaxWriteBytes = std::size_t{1} << 30;

/// RxM sizes a queue of the NIC's for 1,024 peers, and pins buffers of its own.
constexpr std::string_view kRxmRemedy =
    "raise ulimit -l, or lower FI_UNIVERSE_SIZE if the NIC's queues are small";

/// Calls a function that opens an object through its last but one parameter.
template <class Object, class Open>
void open_into(Handle<Object>& handle, std::string_view call, const Open& open) {
  Object* object = nullptr;
  check(open(&object), call);
  handle.reset(object);
}

/// A provider that does not know an option has no such behaviour to switch.
template <class Value>
int set_option(fid_ep* endpoint, int option, Value value) {
  const int result = fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, option, &value, sizeof value);
  return result == -FI_ENOPROTOOPT || result == -FI_ENOSYS ? 0 : result;
}

/// Over tcp, the key is all that keeps an outsider's write out of the region.
std::uint64_t random_key(std::size_t key_bytes) {
  // The key is one bit short, because all ones means no key.
  return random_word() >> (65 - 8 * std::clamp<std::size_t>(key_bytes, 1, sizeof(std::uint64_t)));
}

/// verbs offers GPU memory even if libfabric could not load CUDA. It then has no function to register it.
std::string_view gpu_memory_remedy(int result) {
  if (result != -FI_ENOSYS) return "it needs dmabuf or nvidia-peermem, so stage in host memory";
  return "libfabric could not start CUDA, and may need libcudart.so; add the CUDA toolkit's lib64 to "
         "LD_LIBRARY_PATH, or install Ferry's extra [nixl]";
}

bool over_verbs(const fi_info& info) { return text_of(info.fabric_attr->prov_name).starts_with("verbs;"); }

/// Discards completions until none has come for a while.
void drain(fid_cq* completions) {
  constexpr int kQuietReads = 64;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  for (int quiet = 0; quiet < kQuietReads && std::chrono::steady_clock::now() < deadline;) {
    fi_cq_data_entry entry{};
    fi_cq_err_entry error{};
    const ssize_t read = fi_cq_read(completions, &entry, 1);
    if (read == -FI_EAVAIL) fi_cq_readerr(completions, &error, 0);
    quiet = read > 0 || read == -FI_EAVAIL ? 0 : quiet + 1;
  }
}

}  // namespace

Endpoint::Endpoint(const fi_info& info, const Region& region, int max_arrivals, const std::string& name)
    : info_(fi_dupinfo(&info)) {
  if (!info_) throw std::bad_alloc();
  if (over_verbs(info) && boolean_setting("FI_OFI_RXM_USE_SRX", false)) {
    throw Error("with FI_OFI_RXM_USE_SRX, libfabric drops the tags of writes; unset it");
  }
  {
    // shm, which efa opens too, takes over SIGINT, SIGTERM, SIGSEGV and SIGBUS with its first endpoint.
    const SignalGuard guard;
    open_queues(max_arrivals);
    open_into(endpoint_, "fi_endpoint",
              [&](fid_ep** out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
    if (std::string own = name; !own.empty()) {
      check(fi_setname(&endpoint_->fid, own.data(), own.size() + 1), "fi_setname");
    }
    check(fi_ep_bind(get(), &completions_->fid, FI_TRANSMIT | FI_RECV), "binding the completion queue");
    check(fi_ep_bind(get(), &peers_->fid, 0), "binding the address vector");
    if (events_) check(fi_ep_bind(get(), &events_->fid, 0), "binding the event queue");
    set_options(region);
    check(fi_enable(get()), "fi_enable", info_->ep_attr->protocol == FI_PROTO_RXM ? kRxmRemedy : "");
  }
  register_region(region);
  read_limits();
  read_address(region);
}

Endpoint::~Endpoint() {
  // RxM answers an arrival that is unread at closing by posting a receive on the connection it has just
  // freed.
  if (over_verbs(*info_)) drain(completions());
  // A region that is bound to the endpoint must close first. Any other outlives the writes that use it.
  if ((info_->domain_attr->mr_mode & FI_MR_ENDPOINT) != 0 && fi_close(&registration_->fid) == 0) {
    static_cast<void>(registration_.release());  // NOLINT(bugprone-unused-return-value)
  }
}

void Endpoint::open_queues(int max_arrivals) {
  max_in_flight_ = static_cast<int>(std::clamp<std::size_t>(info_->tx_attr->size, 1, kMaxInFlight));
  // If more tags come than there are receives, the sender's NIC retries until one is posted again.
  if (((info_->mode | info_->rx_attr->mode) & FI_RX_CQ_DATA) != 0) {
    receives_ = static_cast<int>(std::min<std::size_t>(info_->rx_attr->size, max_arrivals));
  }

  open_into(fabric_, "fi_fabric",
            [&](fid_fabric** out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
  open_into(domain_, "fi_domain",
            [&](fid_domain** out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });

  // Neither efa nor verbs protects the queue from overrun, so it holds all that can be outstanding.
  fi_cq_attr queue{};
  queue.size = static_cast<std::size_t>(max_in_flight_) + max_arrivals;
  queue.format = FI_CQ_FORMAT_DATA;
  queue.wait_obj = FI_WAIT_NONE;
  open_into(completions_, concat("opening a completion queue of ", queue.size, " entries"),
            [&](fid_cq** out) { return fi_cq_open(domain_.get(), &queue, out, nullptr); });

  // Without an event queue, efa ends the process when a packet of its own protocol meets a peer that has
  // gone.
  if (text_of(info_->fabric_attr->prov_name) == "efa") {
    fi_eq_attr errors{};
    errors.wait_obj = FI_WAIT_NONE;
    open_into(events_, "fi_eq_open",
              [&](fid_eq** out) { return fi_eq_open(fabric_.get(), &errors, out, nullptr); });
  }

  fi_av_attr table{};
  table.type = FI_AV_TABLE;
  open_into(peers_, "fi_av_open",
            [&](fid_av** out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
}

void Endpoint::set_options(const Region& region) {
  // Ferry has its own path inside a node, and efa's would leave files behind a killed process. Turning it off
  // only saves resources, so a refusal is not an error.
  const bool efa = text_of(info_->fabric_attr->prov_name) == "efa";
  if (efa && fi_version() >= FI_VERSION(1, 19)) {
    set_option(get(), kSharedMemoryPermitted, false);
  }
  if (region.cuda_device < 0) return;

  // A copy by the CUDA API would queue behind the very kernel that waits for it.
  constexpr std::string_view kRemedy = "the NIC cannot reach the GPU directly, so stage in host memory";
  check(set_option(get(), FI_OPT_FI_HMEM_P2P, int{FI_HMEM_P2P_REQUIRED}), "requiring GPUDirect RDMA",
        kRemedy);
  // Only efa ever copies a write's bytes. RxM refuses this option, and hands writes to the NIC as they are.
  if (efa && fi_version() >= FI_VERSION(1, 18)) {
    check(set_option(get(), kCudaApiPermitted, false), "forbidding libfabric's CUDA calls", kRemedy);
  }
}

void Endpoint::register_region(const Region& region) {
  const iovec range{region.base, static_cast<std::size_t>(region.bytes)};
  fi_mr_attr attributes{};
  attributes.mr_iov = &range;
  attributes.iov_count = 1;
  attributes.access = FI_WRITE | FI_REMOTE_WRITE | (receives_ > 0 ? FI_RECV : 0);
  attributes.requested_key = random_key(info_->domain_attr->mr_key_size);
  const bool on_gpu = region.cuda_device >= 0;
  if (on_gpu) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = region.cuda_device;
  }

  fid_mr* registration = nullptr;
  int result = -FI_ENOSYS;
#ifdef FI_MR_DMABUF
  if (on_gpu && region.dmabuf >= 0 && api_version() >= FI_VERSION(1, 20)) {
    const fi_mr_dmabuf buffer{region.dmabuf, 0, range.iov_len, region.base};
    fi_mr_attr by_descriptor = attributes;
    by_descriptor.dmabuf = &buffer;
    result = fi_mr_regattr(domain_.get(), &by_descriptor, FI_MR_DMABUF, &registration);
  }
#endif
  // Where the kernel or the NIC's driver lacks dmabuf, a peer-memory module may still take the address.
  if (result != 0) result = fi_mr_regattr(domain_.get(), &attributes, 0, &registration);
  check(result, concat("registering ", region.bytes, " bytes of ", on_gpu ? "GPU" : "host", " memory"),
        on_gpu ? gpu_memory_remedy(result) : "raise ulimit -l");
  registration_.reset(registration);

  if ((info_->domain_attr->mr_mode & FI_MR_ENDPOINT) != 0) {
    check(fi_mr_bind(registration, &endpoint_->fid, 0), "fi_mr_bind");
    check(fi_mr_enable(registration), "fi_mr_enable");
  }
}

void Endpoint::read_limits() {
  // efa-direct has one limit for messages and another for writes.
  std::size_t limit = 0;
  std::size_t length = sizeof limit;
  if (fi_version() < FI_VERSION(1, 22) ||
      fi_getopt(&endpoint_->fid, FI_OPT_ENDPOINT, kMaxRmaSize, &limit, &length) != 0 || limit == 0) {
    limit = info_->ep_attr->max_msg_size;
  }
  max_write_bytes_ = static_cast<std::int64_t>(std::min(limit, kMaxWriteBytes));
}

void Endpoint::read_address(const Region& region) {
  std::array<char, 256> name{};
  std::size_t length = name.size();
  check(fi_getname(&endpoint_->fid, name.data(), &length), "fi_getname");
  address_.name.assign(name.data(), length);
  address_.format = info_->addr_format;

  // The fabric's name tells efa from efa-direct. Elsewhere it names a subnet, which peers need not share.
  const std::string provider = text_of(info_->fabric_attr->prov_name);
  address_.protocol = concat(provider == "efa" ? text_of(info_->fabric_attr->name) : provider, " ",
                             info_->ep_attr->protocol_version);

  address_.key = fi_mr_key(registration_.get());
  if (address_.key == FI_KEY_NOTAVAIL) check(-FI_ENOKEY, "fi_mr_key");
  if ((info_->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0) {
    address_.base = reinterpret_cast<std::uintptr_t>(region.base);
  }
  address_.bytes = region.bytes;
}

std::optional<std::string> Endpoint::take_provider_error() {
  fi_eq_err_entry error{};
  if (!events_ || fi_eq_readerr(events_.get(), &error, 0) <= 0) return std::nullopt;
  return error_text(error.err);
}

fi_addr_t Endpoint::insert(const Address& peer) {
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  const int inserted = fi_av_insert(peers_.get(), peer.name.data(), 1, &index, 0, nullptr);
  check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted, "adding a peer's address");
  return index;
}

}  // namespace ferry::libfabric
