// A GPU-initiated transport's operations, in NVSHMEM's public device API.
//
// Signals are set and never added to, which needs no atomics of a NIC or a PCIe peer. There is no
// `nvshmem_fence`: the only order that matters is that of a put and its own signal, and for that NVSHMEM
// fences by itself, on just the transports that do not keep it.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "backend/cuda/runtime.hpp"
#include "net/gpu_initiated/gpu_transport_warp.cuh"
#include "net/plugins/nvshmem/port.hpp"
#if FERRY_NVSHMEM_HAS_QUEUES
#include "net/plugins/nvshmem/quiet.hpp"
#endif

namespace ferry {
namespace {

__device__ const NvshmemPort& port_at(const void* port) { return *static_cast<const NvshmemPort*>(port); }

__global__ void quiet_kernel() { nvshmem_quiet(); }

}  // namespace

/// The whole warp posts, because NVSHMEM copies to a mapped peer with the threads that call it. Also, up to
/// 3.8 the form for one thread moves a put that spans two memory registrations to the default queue pair,
/// where neither its signal nor `quiet_outboxes` would wait for it.
__device__ void GpuTransportWarp::put(const void* port, PutDescriptor request) {
  const NvshmemPort& own = port_at(port);
  char* to = at_offset<char>(own.memory, request.to);
  const char* from = reinterpret_cast<const char*>(request.from);
  const Signal signal = request.signal;
#if FERRY_NVSHMEM_HAS_QUEUES
  nvshmemx_qp_char_put_signal_nbi_warp(to, from, request.bytes, own.words + signal.word, signal.count,
                                       NVSHMEM_SIGNAL_SET, own.pes[request.rank],
                                       own.queues.handles[signal.queue()]);
#else
  nvshmemx_putmem_signal_nbi_warp(to, from, request.bytes, own.words + signal.word, signal.count,
                                  NVSHMEM_SIGNAL_SET, own.pes[request.rank]);
#endif
}

__device__ void GpuTransportWarp::advance(const void* port, int32_t rank, Signal signal) {
  const NvshmemPort& own = port_at(port);
#if FERRY_NVSHMEM_HAS_QUEUES
  nvshmemx_qp_signal_op(own.words + signal.word, signal.count, NVSHMEM_SIGNAL_SET, own.pes[rank],
                        own.queues.handles[signal.queue()]);
#else
  nvshmemx_signal_op(own.words + signal.word, signal.count, NVSHMEM_SIGNAL_SET, own.pes[rank]);
#endif
}

/// A running kernel may see a NIC's writes out of order. Where that is so, a successful test makes NVSHMEM
/// flush them, at the price of a round trip to the NIC. A credit has no data, so it skips that.
__device__ bool GpuTransportWarp::has_reached(const void* port, Signal signal) {
  uint64_t* word = port_at(port).words + signal.word;
  if (load_flag(word) < signal.count) return false;
  return signal.is_credit() || nvshmem_uint64_test(word, NVSHMEM_CMP_GE, signal.count) != 0;
}

/// NVSHMEM has no way to poll for a completion. So this waits inside NVSHMEM, where the timeout does not
/// apply.
__device__ uint64_t GpuTransportWarp::flush([[maybe_unused]] const void* port, Backlog backlog) {
#if FERRY_NVSHMEM_HAS_QUEUES
  if (const NvshmemPort& own = port_at(port); own.queues.distinct) {
    quiet_outboxes(own, backlog);
    sync();
    return backlog.wanted;
  }
#endif
  if (lane() == 0) nvshmem_quiet();
  sync();
  return backlog.posted;
}

void quiet_nvshmem_kernels() {
  quiet_kernel<<<1, 1, 0, cudaStreamPerThread>>>();
  check(cudaGetLastError(), "launching NVSHMEM's quiet");
  check(cudaStreamSynchronize(cudaStreamPerThread), "waiting for NVSHMEM's writes");
}

}  // namespace ferry
