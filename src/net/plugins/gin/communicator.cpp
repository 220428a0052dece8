// Creates the NCCL communicator at set-up, registers the window, and opens the GIN contexts.
#include "net/plugins/gin/communicator.hpp"

#include <algorithm>

#include "backend/cuda/runtime.hpp"
#include "bootstrap/agree.hpp"
#include "net/gpu_initiated/kernels.hpp"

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

void check_properties(ncclComm_t communicator) {
  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  check_nccl(ncclCommQueryProperties(communicator, &properties), "describe its communicator");
  if (!properties.deviceApiSupport) {
    throw Error(
        "NCCL's device API is off on this GPU; it needs CUDA's virtual memory management, so leave "
        "NCCL_CUMEM_ENABLE and NCCL_WIN_ENABLE unset, or use another transport");
  }
  if (!properties.ginSupport[NCCL_GIN_TYPE_GDAKI]) {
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

}  // namespace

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

void GinCommunicator::connect(const Group& group) {
  const DeviceScope scope(device_);
  const ncclUniqueId id = agree(group, [&] {
    load_gpu_transport_kernels(device_);
    ncclUniqueId created{};
    if (group.rank == 0) check_nccl(ncclGetUniqueId(&created), "open its bootstrap socket");
    return created;
  })[0];
  agree(group, [&] {
    check_nccl(ncclCommInitRank(&communicator_, group.size, id, group.rank),
               "connect the ranks, each on its own GPU");
    check_properties(communicator_);
  });
}

bool GinCommunicator::maps(int rank) const {
  const ncclTeam_t mapped = ncclTeamLsa(communicator_);
  for (int index = 0; index < mapped.nRanks; ++index) {
    if (ncclTeamRankToWorld(communicator_, mapped, index) == rank) return true;
  }
  return false;
}

/// Each of NCCL's collectives is a set-up step of its own, so that no rank enters one that another has failed
/// to reach.
void GinCommunicator::allocate(const Group& group, int64_t bytes, int channels) {
  const DeviceScope scope(device_);
  bytes = round_up(bytes, NCCL_WIN_REQUIRED_ALIGNMENT);
  agree(group, [&] {
    if (ncclMemAlloc(&memory_, bytes) != ncclSuccess) {
      throw Error(concat("NCCL cannot allocate the largest window's ", bytes,
                         " bytes; free GPU memory, or lower max_tokens or direct_bytes"));
    }
    port_.memory = memory();
    check(cudaMalloc(&port_on_gpu_, sizeof port_), "allocating the transport's state");
    check(cudaMemsetAsync(memory_, 0, bytes, cudaStreamPerThread), "clearing the window");
    check(cudaStreamSynchronize(cudaStreamPerThread), "clearing the window");
  });
  agree(group, [&] {
    check_nccl(ncclCommWindowRegister(communicator_, memory_, bytes, &port_.window, NCCL_WIN_COLL_SYMMETRIC),
               "register the window");
    if (port_.window == nullptr) throw Error("NCCL registered no window; leave NCCL_WIN_ENABLE unset");
  });
  const std::vector<uint32_t> contexts = agree(group, [&] {
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginType = NCCL_GIN_TYPE_GDAKI;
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
}

std::byte* GinCommunicator::memory_of(int rank) const {
  void* mapped = nullptr;
  check_nccl(ncclGetPeerDevicePointer(port_.window, 0, rank, &mapped), "map a peer's window");
  if (mapped == nullptr) {
    throw Error(concat("NCCL did not map the window of rank ", rank, "; set FERRY_CUDA_WINDOW"));
  }
  return static_cast<std::byte*>(mapped);
}

GinCommunicator::~GinCommunicator() {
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

}  // namespace ferry
