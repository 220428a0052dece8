// A GPU-initiated transport's operations, in NCCL's public GIN device API, on DOCA GPUNetIO or the host
// proxy.
//
// A signal's word is one of GIN's indexed signals, and each outbox has a counter of its completed puts. The
// caller has released at system scope, and acquires after each read, so GIN's default fences are enough.
#include "net/gpu_initiated/gpu_transport_warp.cuh"
#include "net/plugins/gin/port.hpp"

namespace ferry {
namespace {

__device__ const GinPort& port_at(const void* port) { return *static_cast<const GinPort*>(port); }

/// Each context has its own signals and counters, so both ends derive it from the word. NCCL may have made
/// fewer contexts than were asked for, and deals them out over the rank's NICs.
__device__ ncclGin context_for(const GinPort& port, Signal signal) {
  return ncclGin(port.communicator, static_cast<int>(signal.queue() % port.communicator.ginContextCount));
}

__device__ ncclGinCounter_t counter_for(int32_t channel, Signal signal) {
  return channel * kOutboxes + signal.queue();
}

}  // namespace

/// A weak signal covers only its own put, which is all that Ferry needs.
__device__ void GpuTransportWarp::put(const void* port, PutDescriptor request) {
  const GinPort& own = port_at(port);
  context_for(own, request.signal)
      .put(ncclTeamWorld(own.communicator), request.rank, own.window, request.to, own.window,
           request.from - own.memory, request.bytes,
           ncclGin_WeakSignalInc{static_cast<ncclGinSignal_t>(request.signal.word)},
           ncclGin_WeakCounterInc{counter_for(request.channel, request.signal)}, ncclCoopWarp{});
}

__device__ void GpuTransportWarp::advance(const void* port, int32_t rank, Signal signal) {
  const GinPort& own = port_at(port);
  context_for(own, signal)
      .signal(ncclTeamWorld(own.communicator), rank,
              ncclGin_WeakSignalInc{static_cast<ncclGinSignal_t>(signal.word)});
}

__device__ bool GpuTransportWarp::has_reached(const void* port, Signal signal) {
  return context_for(port_at(port), signal).readSignal(signal.word) >= signal.count;
}

/// Never waits. On the back ends' reliable connections, a write completes once the peer's NIC has it.
__device__ uint64_t GpuTransportWarp::flush(const void* port, Backlog backlog) {
  uint64_t message = backlog.delivered;
  for (; message < backlog.wanted; ++message) {
    const Signal signal = Signal::arrival(0, message);
    const uint64_t completed =
        context_for(port_at(port), signal).readCounter(counter_for(backlog.channel, signal));
    if (completed <= message / kOutboxes) break;
  }
  sync();
  return message;
}

}  // namespace ferry
