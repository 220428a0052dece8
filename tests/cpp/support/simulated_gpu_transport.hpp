// A GPU-initiated transport for ranks that are threads, with the least that a real one promises. Its writes
// leave late and in any order, read their source only then, and are lost if their rank closes first.
#pragma once

#include <functional>

#include "common/wire.hpp"
#include "net/transport.hpp"

namespace ferry::test {

/// What `Network::port` points to. Any lane of any warp may call it.
class SimulatedPort {
 public:
  virtual ~SimulatedPort() = default;

  static SimulatedPort& at(const void* port) { return *static_cast<SimulatedPort*>(const_cast<void*>(port)); }

  /// A request with no bytes sends only its signal.
  virtual void post(const PutDescriptor& request) = 0;
  virtual bool has_reached(Signal signal) = 0;
  virtual uint64_t flush(const Backlog& backlog) = 0;
};

struct GpuTransportOptions {
  unsigned seed = 0;
  bool maps = true;
  /// If set, it flushes by waiting for all its writes, like NVSHMEM. Otherwise it counts them, like GIN.
  bool quiets = false;
  std::function<bool(const PutDescriptor&)> loses{};
};

std::shared_ptr<Provider> make_simulated_gpu_transport(const GpuTransportOptions& options);

}  // namespace ferry::test
