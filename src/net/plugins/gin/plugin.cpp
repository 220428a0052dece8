// The entry point of the GIN plugin. It reaches DOCA GPUNetIO through NCCL's GPU-initiated networking (GIN).

#include <algorithm>
#include <cstdlib>

#include "backend/cuda/runtime.hpp"
#include "bootstrap/agree.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"
#include "net/gpu_initiated/kernels.hpp"
#include "net/plugins/gin/port.hpp"
#include "net/plugins/sysfs/nics.hpp"

// PyTorch may have loaded an older NCCL. The plugin must then still load, so that it can report that.
#pragma weak ncclCommQueryProperties
#pragma weak ncclCommWindowDeregister
#pragma weak ncclCommWindowRegister
#pragma weak ncclDevCommCreate
#pragma weak ncclDevCommDestroy
#pragma weak ncclGetPeerDevicePointer
#pragma weak ncclTeamLsa
#pragma weak ncclTeamRankToWorld

namespace ferry {
namespace {

void check_nccl(ncclResult_t result, const char* action) {
  if (result == ncclSuccess) return;
  throw Error(concat("NCCL failed to ", action, ": ", ncclGetErrorString(result), " (",
                     ncclGetLastError(nullptr), "); NCCL_DEBUG=INFO shows why"));
}

std::string nccl_version_text(int code) {
  return concat(code / 10000, '.', code / 100 % 100, '.', code % 100);
}

/// The host proxy costs a spinning thread, as Ferry's own does, so it is used only on request.
ncclGinType_t chosen_back_end() {
  const char* named = std::getenv("NCCL_GIN_TYPE");  // NOLINT(concurrency-mt-unsafe): Ferry sets none.
  const bool proxy = named != nullptr && parse_integer(trim(named)) == int{NCCL_GIN_TYPE_PROXY};
  return proxy ? NCCL_GIN_TYPE_PROXY : NCCL_GIN_TYPE_GDAKI;
}

void check_properties(ncclComm_t communicator, ncclGinType_t back_end) {
  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  check_nccl(ncclCommQueryProperties(communicator, &properties), "describe its communicator");
  if (!properties.deviceApiSupport) {
    throw Error(
        "NCCL's device API is off; it needs GIN on every host, peer access between a host's GPUs, and "
        "NCCL_CUMEM_ENABLE and NCCL_WIN_ENABLE unset. NCCL_DEBUG=INFO shows more. Else use another "
        "transport");
  }
  if (back_end == NCCL_GIN_TYPE_PROXY && !properties.ginSupport[back_end]) {
    throw Error(
        "NCCL_GIN_TYPE asks for GIN's host proxy, and NCCL has none on some rank; it needs GPUDirect RDMA, "
        "and a NIC or an NCCL_RMA_PLUGIN. Else use another transport");
  }
  if (!properties.ginSupport[back_end]) {
    throw Error(
        "NCCL has no DOCA GPUNetIO (GDAKI) on this host's NICs; it needs a ConnectX NIC with GPUDirect "
        "RDMA, and NCCL_GIN_TYPE unset or 3. Else use another transport");
  }
  // Nodes of different sizes pair ranks of different rails.
  if (properties.ginType == NCCL_GIN_TYPE_NONE) {
    throw Error(
        "NCCL cannot connect every rank to every other through GIN; unset NCCL_CROSS_NIC, or use another "
        "transport");
  }
}

/// Throws unless the NCCL that this process has loaded can serve the plugin's kernels. Returns its version.
std::string check_nccl_version() {
  int loaded = 0;
  check_nccl(ncclGetVersion(&loaded), "give its version");
  if (loaded < NCCL_VERSION_CODE) {
    throw Error(concat("this process has loaded NCCL ", nccl_version_text(loaded),
                       ", and the gin plugin was built with ", nccl_version_text(NCCL_VERSION_CODE),
                       "; install that version"));
  }
  return nccl_version_text(loaded);
}

/// One exchange's NCCL communicator, with the memory that is registered with it. Destroying it waits for no
/// peer.
class GinTransport final : public GpuTransport, public std::enable_shared_from_this<GinTransport> {
 public:
  explicit GinTransport(int device) : device_(device) {}
  GinTransport(const GinTransport&) = delete;
  ~GinTransport() override;

  /// Collective. It is not in the constructor, so that the destructor cleans up after a failure.
  void connect(const Group& group);
  bool maps(int rank) const override;
  SymmetricHeap allocate(const Group& group, int64_t bytes, int channels) override;
  void launch(const Device::Launch& launch) override { launch_gpu_transport_kernel(launch); }
  std::string describe() const override {
    return concat("gin (", back_end_ == NCCL_GIN_TYPE_PROXY ? "the host proxy" : "DOCA GPUNetIO", " in NCCL ",
                  check_nccl_version(), ")");
  }

 private:
  std::byte* memory_of(int rank) const;

  int device_;
  ncclGinType_t back_end_ = chosen_back_end();
  ncclComm_t communicator_ = nullptr;
  void* memory_ = nullptr;
  GinPort port_{};
  bool has_device_side_ = false;
  void* port_on_gpu_ = nullptr;
};

void GinTransport::connect(const Group& group) {
  const DeviceScope scope(device_);
  const ncclUniqueId id = agree(group, [&] {
    load_gpu_transport_kernels(device_);
    ncclUniqueId created{};
    if (group.rank == 0) check_nccl(ncclGetUniqueId(&created), "open its bootstrap socket");
    return created;
  })[0];
  agree(group, [&] {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    // Or the window would start NCCL's one-sided host API, with a thread and connections to every rank.
    config.numRmaCtx = 0;
    // It runs no collective, and each of up to 64 channels for them would take GPU memory.
    config.minCTAs = config.maxCTAs = 1;
    check_nccl(ncclCommInitRankConfig(&communicator_, group.size, id, group.rank, &config),
               "connect the ranks, each on its own GPU");
    check_properties(communicator_, back_end_);
  });
}

bool GinTransport::maps(int rank) const {
  const ncclTeam_t mapped = ncclTeamLsa(communicator_);
  for (int index = 0; index < mapped.nRanks; ++index) {
    if (ncclTeamRankToWorld(communicator_, mapped, index) == rank) return true;
  }
  return false;
}

/// Each of NCCL's collectives is a set-up step of its own, so that no rank enters one that another has failed
/// to reach.
GpuTransport::SymmetricHeap GinTransport::allocate(const Group& group, int64_t bytes, int channels) {
  const DeviceScope scope(device_);
  bytes = round_up(bytes, NCCL_WIN_REQUIRED_ALIGNMENT);
  agree(group, [&] {
    if (ncclMemAlloc(&memory_, bytes) != ncclSuccess) {
      throw Error(concat("NCCL cannot allocate the largest window's ", bytes,
                         " bytes; free GPU memory, or lower max_tokens or direct_bytes"));
    }
    port_.memory = static_cast<std::byte*>(memory_);
    check(cudaMalloc(&port_on_gpu_, sizeof port_), "allocating the transport's state");
    check(cudaMemsetAsync(memory_, 0, bytes, cudaStreamPerThread), "clearing the window");
    check(cudaStreamSynchronize(cudaStreamPerThread), "clearing the window");
  });
  agree(group, [&] {
    // NCCL_WIN_COLL_SYMMETRIC would also set up NCCL's own kernels, with buffers and GIN contexts for them.
    check_nccl(ncclCommWindowRegister(communicator_, memory_, bytes, &port_.window, NCCL_WIN_DEFAULT),
               "register the window");
    if (port_.window == nullptr) throw Error("NCCL registered no window; leave NCCL_WIN_ENABLE unset");
  });
  const std::vector<uint32_t> contexts = agree(group, [&] {
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginType = back_end_;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.ginContextCount = Signal::kQueues;
    needs.ginSignalCount = channels * Signal::kWordsPerChannel;
    needs.ginCounterCount = channels * kOutboxes;
    needs.ginStrongSignalsRequired = needs.ginVaSignalsRequired = false;
    check_nccl(ncclDevCommCreate(communicator_, &needs, &port_.communicator), "open GIN");
    has_device_side_ = true;
    check(cudaMemcpyAsync(port_on_gpu_, &port_, sizeof port_, cudaMemcpyDefault, cudaStreamPerThread),
          "copying the transport's state");
    check(cudaStreamSynchronize(cudaStreamPerThread), "copying the transport's state");
    return std::min<uint32_t>(port_.communicator.ginContextCount, Signal::kQueues);
  });
  if (const auto [fewest, most] = std::ranges::minmax(contexts); fewest == 0 || fewest != most) {
    throw SetupError(concat("NCCL gave the ranks from ", fewest, " to ", most,
                            " GIN contexts; give all the same number of NICs, or use another transport"));
  }

  SymmetricHeap heap{std::vector<Mapping>(group.size), port_on_gpu_};
  agree(group, [&] {
    for (int rank = 0; rank < group.size; ++rank) {
      if (rank != group.rank && maps(rank)) heap.mappings[rank] = {shared_from_this(), memory_of(rank)};
    }
  });
  heap.mappings[group.rank] = {shared_from_this(), static_cast<std::byte*>(memory_)};
  return heap;
}

std::byte* GinTransport::memory_of(int rank) const {
  void* mapped = nullptr;
  check_nccl(ncclGetPeerDevicePointer(port_.window, 0, rank, &mapped), "map a peer's window");
  if (mapped == nullptr) {
    throw Error(concat("NCCL did not map the window of rank ", rank, "; set FERRY_CUDA_WINDOW"));
  }
  return static_cast<std::byte*>(mapped);
}

GinTransport::~GinTransport() {
  if (communicator_ == nullptr) return;
  const DeviceScope scope(device_);
  // This comes first, because it waits for work that is still queued on a tensor in the window.
  cudaFree(port_on_gpu_);
  if (has_device_side_) ncclDevCommDestroy(communicator_, &port_.communicator);
  if (port_.window != nullptr) ncclCommWindowDeregister(communicator_, port_.window);
  // `ncclCommDestroy` would wait for the other ranks of the host.
  ncclCommAbort(communicator_);
  if (memory_ != nullptr) ncclMemFree(memory_);
}

std::vector<std::shared_ptr<Provider>> gin_providers(const ProviderQuery& query) {
  if (query.cuda_device < 0) throw Error(R"(gin needs a GPU; use device "cuda", or another transport)");
  check_nccl_version();
  const bool proxy = chosen_back_end() == NCCL_GIN_TYPE_PROXY;
  std::vector<Nic> nics = verbs_nics(proxy ? NicVendor::kAny : NicVendor::kMellanox);
  if (nics.empty() && proxy) nics.push_back({"host-proxy", ""});
  if (nics.empty()) {
    throw Error(
        "gin needs a Mellanox NIC, with an active port and a file in /dev/infiniband, and this host has "
        "none; use another transport");
  }
  const auto open = [device = query.cuda_device](const Group& group) {
    auto transport = std::make_shared<GinTransport>(device);
    transport->connect(group);
    return transport;
  };
  return {std::make_shared<GpuTransportProvider>("gin", std::move(nics), open)};
}

}  // namespace
}  // namespace ferry

extern "C" FERRY_API const ferry::Plugin* ferry_plugin() {
  static constexpr ferry::Plugin kPlugin{.providers = ferry::gin_providers};
  return &kPlugin;
}
