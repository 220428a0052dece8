// The interface of a backend: what an exchange needs from the CPU or the GPU that runs its warps. The runtime
// maps the windows through it at set-up, and queues each step of a call on it.
#pragma once

#include <chrono>
#include <cstring>
#include <functional>
#include <memory>

#include "bootstrap/windows.hpp"
#include "common/balance_call.hpp"
#include "common/link_probe_call.hpp"
#include "common/settings.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

/// Only such an exchange gets a send buffer unasked, which up to doubles its window.
inline bool is_for_large_batches(const Config& config) {
  if (config.max_ranks == 1) return false;
  if (config.large_batches) return true;
  if (!config.low_latency || config.low_latency->max_tokens > kMaxSizedTokens) return true;
  return !config.low_latency_round_once && config.window_bytes > window_bytes_for(*config.low_latency);
}

class Device {
 public:
  struct Connection {
    bool movable = false;        ///< Whether `relocate` works.
    bool await_readers = false;  ///< See `Node::await_readers`.
    /// Whether the link, and not the work of summing, limits a combine. Reading experts' rows in place
    /// then costs more than it saves, as it moves a row per top-k entry.
    bool link_bound = false;
    bool slow_link = false;   ///< Whether some peer is across PCIe. See `Node::push`.
    bool local_pass = false;  ///< Whether this rank would take one: see `takes_local_pass`.
    int num_sms = 0;
    int max_default_sms = 0;  ///< The most that leave room for other kernels.
    double cycles_per_ns = 1;
  };

  struct NetworkTraits {
    std::chrono::microseconds spin{};  ///< See `ProxyOptions`.
    std::chrono::microseconds max_sleep{};
    int cuda_device = -1;
    std::string pci{};
    std::string unavailable_reason{};  ///< Why no NIC can write to the window, if none can.
  };

  /// One kernel of a step across nodes, for `cudaLaunchKernel`. Its arguments are those in kernels.hpp.
  struct Launch {
    enum class Step { kPlan, kDispatch, kCombine };

    Step step;
    Type type;  ///< Of a combine.
    int blocks;
    int threads;
    int shared_bytes;
    Stream stream;
    void** arguments;
  };

  struct Range {
    std::byte* begin;
    int64_t bytes;
  };

  virtual ~Device() = default;

  /// Runs every so often while the calling thread waits for a step.
  std::function<void()> on_wait = [] {};

  /// Collective, like `connect`, which follows. Both run again when a new process joins.
  virtual Cliques find_cliques(const Group& group, double timeout_seconds) = 0;
  /// The kind that `find_cliques` has chosen.
  virtual CudaWindow window_kind() const { return CudaWindow::kAuto; }
  virtual Connection connect(const Group& group, const Nodes& nodes, const Config& config) = 0;
  /// Returns a function that takes the device back to what the last `connect` chose.
  virtual std::function<void()> save_connection() = 0;
  /// Makes the window that a later `map_windows` of this size will use. With 0, it only frees such a window.
  virtual void prepare_window(int64_t bytes) = 0;
  /// Collective: see `ferry::map_windows`.
  virtual Windows map_windows(const Group& group, const std::vector<int>& members, int64_t bytes,
                              double timeout_seconds) = 0;
  /// Where `relocate` works: addresses for it, with no memory yet.
  virtual Mapping reserve_addresses(int64_t /*bytes*/) { return nullptr; }
  /// Puts the memory of `from` at the addresses of `to`, or with no `from` only frees what was there.
  virtual void relocate(const Mapping& /*from*/, const Mapping& /*to*/, int64_t /*bytes*/) {}
  /// Where `relocate` works: frees the windows, but leaves their addresses valid. Those that are `kept` read
  /// as zeros, and all others share one page. Returns the bytes that this takes.
  virtual int64_t shrink_windows(const std::vector<Range>& /*windows*/, const std::vector<Range>& /*kept*/) {
    return 0;
  }
  /// Frees the memory that the backend caches for later calls.
  virtual void trim() {}
  virtual Report& report() = 0;
  /// Zeroed memory that outlasts the windows.
  virtual Buffer allocate_status() = 0;
  /// From now on `launch` starts every kernel, with the rank's GPU current.
  virtual void use_kernels(const std::function<void(const Launch&)>& /*launch*/) {}
  /// False once it uses such kernels, which leave that call out to keep their plugins' builds short.
  virtual bool has_quantized_combine() const { return true; }
  /// See `SendBuffer::overlaps`. The ranks need not agree.
  virtual bool overlaps_passes(int64_t buffer_bytes) const = 0;

  /// How many slots of a ring that fits the window are worth using. It must not depend on the rank.
  virtual int32_t ring_depth_to_use(const Ring& ring) const { return ring.depth; }

  /// Whether a step has ended when its method returns.
  virtual bool synchronous() const { return true; }
  /// The id of the graph capture that the stream is in, or 0 if it runs its work.
  virtual uint64_t capture_of(Stream /*stream*/) { return 0; }
  /// Whether any call was ever captured.
  virtual bool captured() const { return false; }
  /// A stream that waits for no other.
  virtual Stream own_stream() const { return nullptr; }
  /// Rejects a call's own count of SMs, if it is too high.
  virtual void check_sms(int /*sms*/, bool /*split*/) const {}
  /// Runs `queue`, which queues the steps of one call, and orders them after those of the call before.
  virtual void call(Stream /*stream*/, const std::function<void()>& queue) { queue(); }

  /// Not a step of a call, so it needs no order among those.
  virtual void dispatch_layout(const Node& node, const DispatchLayoutCall& call, Stream stream) = 0;
  virtual void balance(const Node& node, const BalanceCall& call, Stream stream) = 0;
  virtual void probe_link(const Node& node, const LinkProbeCall& call, Stream stream) = 0;
  virtual void copy_ids(const CopyIdsCall& call, Stream /*stream*/) {
    for (int64_t cell = 0; cell < call.cells; ++cell) call.copy(cell);
  }
  virtual void plan(const Node& node, const PlanCall& call, Stream stream) = 0;
  virtual void dispatch(const Node& node, const DispatchCall& call, Stream stream) = 0;
  virtual void combine(const Node& node, const CombineCall& call, Stream stream) = 0;

  /// Waits until a queued step has made `reported` true.
  virtual void await_report(const std::function<bool()>& /*reported*/, Stream /*stream*/) {}
  virtual void synchronize() {}
  /// For shutdown: also waits for replays of captured calls, which need the windows and the proxy. With
  /// `all_work`, it waits for the application's work too.
  virtual void drain(bool /*all_work*/) {}
  /// Returns a function that waits for all of the process's work on the device. It may outlive this object.
  virtual std::function<void()> kernel_waiter() const {
    return [] {};
  }
  virtual Buffer allocate(int64_t bytes, Stream stream) = 0;
  /// Within the device's memory, in stream order.
  virtual void copy(void* to, const void* from, int64_t bytes, Stream /*stream*/) {
    std::memcpy(to, from, bytes);
  }
  /// Reads whole words from the window, in any thread, and waits for no step.
  virtual void read(void* to, const void* from, int64_t bytes) = 0;
  /// Writes to the window, while none of this rank's steps runs.
  virtual void write(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

  virtual NetworkTraits network_traits() = 0;
  /// Zeroed host memory, aligned to a page, that the warps can reach.
  virtual Buffer allocate_host(int64_t bytes) = 0;
  /// A dmabuf for part of the window, if there can be one.
  virtual Descriptor export_to_nics(std::byte* /*base*/, int64_t /*bytes*/) { return {}; }
  /// A thread holds the result while it calls a network library, which may make CUDA calls of its own. They
  /// then go to this rank's GPU, and do not break a capture in another thread.
  virtual std::shared_ptr<void> network_scope() { return nullptr; }
  /// These two are for the proxy's thread. See `ProxyOptions`.
  virtual void flush_arrivals() {}
  virtual void wake(const Node& /*node*/) {}
};

}  // namespace ferry
