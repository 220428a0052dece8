#include "backend/cuda/cuda_device.hpp"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <tuple>

#include "backend/cuda/device_memory.hpp"
#include "backend/cuda/geometry.hpp"
#include "backend/cuda/launcher.hpp"
#include "backend/cuda/nic_access.hpp"
#include "backend/cuda/runtime.hpp"
#include "bootstrap/agree.hpp"
#include "common/log.hpp"

namespace ferry {
namespace {

const char* name_of(Halves halves, const SendBuffer& buffer, const char* send, const char* receive,
                    const char* whole) {
  if (SendBuffer::is_pass(buffer.step)) return "ferry local pass";
  if (halves.half == Halves::kWhole) return whole;
  return halves.sends() ? send : receive;
}

/// Marks a step for a profiler, which ties the kernels launched within to it.
struct ProfilerRange {
  explicit ProfilerRange(const char* name) { nvtxRangePushA(name); }
  ProfilerRange(const ProfilerRange&) = delete;
  ~ProfilerRange() { nvtxRangePop(); }
};

int find_device(int index) {
  int devices = 0;
  if (const cudaError_t code = cudaGetDeviceCount(&devices); code != cudaSuccess) {
    throw Error(
        concat("device is \"cuda\", but no GPU is usable (", cudaGetErrorString(code), "); use \"cpu\""));
  }
  if (index >= devices) throw Error(concat("device is \"cuda:", index, "\"; use an index below ", devices));
  if (index < 0) check(cudaGetDevice(&index), "finding the current device");
  return index;
}

/// Makes a call wait for the one before it, on whichever stream that ran. An event cannot cross the boundary
/// of a capture, so whoever replays a graph must order the replays.
struct Order {
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> last_call{nullptr, cudaEventDestroy};
  Stream stream = nullptr;
  uint64_t capture = 0;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const Settings& settings)
      : device_(find_device(index)),
        settings_(settings),
        kind_(settings.cuda_window),
        nic_access_(device_),
        report_(pin_host_memory(device_, sizeof(Report))) {
    const DeviceScope scope(device_);
    for (Order* order : {&eager_order_, &captured_order_}) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
      order->last_call.reset(event);
    }
    context_ = current_context();
  }

  /// Chooses the kind of window that connects the most ranks.
  Cliques find_cliques(const Group& group, double timeout_seconds) override {
    const DeviceScope scope(device_);
    const int hosts = find_hosts(group).count();
    std::vector<CudaWindow> kinds{kind_};
    if (kind_ == CudaWindow::kAuto) kinds = {CudaWindow::kVmm, CudaWindow::kIpc};
    if (kind_ == CudaWindow::kAuto && hosts > 1) kinds.push_back(CudaWindow::kFabric);
    std::optional<Cliques> best;
    std::string first_error;
    for (const CudaWindow kind : kinds) {
      if (kind == CudaWindow::kIpc && best && best->count() == hosts) continue;
      try {
        const Cliques cliques = probe_windows(group, *make_device_memory(kind, device_), timeout_seconds);
        if (best && cliques.count() >= best->count()) continue;
        best = cliques;
        kind_ = kind;
      } catch (const SetupError& error) {
        if (first_error.empty()) first_error = error.what();
        if (kind == CudaWindow::kFabric && best && group.rank == 0) {
          log(settings_, LogLevel::kInfo, 0, "no multi-node NVLink, because ", error.what());
        }
      }
    }
    if (!best) throw SetupError(first_error);
    return *best;
  }

  CudaWindow window_kind() const override { return kind_; }

  Connection connect(const Group& group, const Nodes& nodes, const Config& config) override {
    const DeviceScope scope(device_);
    const std::vector<Uuid> gpus = agree(group, [&] { return uuid_of(device_); });
    Connection connection;
    agree(group, [&] {
      launcher_.load_kernels(nodes.count() > 1);
      resources_.shared_bytes = launcher_.shared_bytes();
      resources_.bulk_copy = launcher_.has_bulk_copy();
      const Hardware hardware = describe_hardware(device_, gpus, nodes, group.rank);
      resources_.sms = config.num_sms > 0 ? config.num_sms : default_sms(hardware);
      if (resources_.sms < 1 || resources_.sms > max_sms(hardware)) {
        throw Error(concat("num_sms is ", resources_.sms, ", but ", hardware.ranks_on_gpu,
                           " ranks share a GPU of ", hardware.sms, " SMs; use at most ", max_sms(hardware)));
      }
      hardware_ = hardware;
      resources_.cache_bytes = attribute_of(device_, cudaDevAttrL2CacheSize) / hardware.ranks_on_gpu;
      low_latency_sms_ = config.num_sms > 0 ? config.num_sms : max_default_sms(hardware);
      connection.num_sms = resources_.sms;
      connection.max_default_sms = max_default_sms(hardware);
      connection.cycles_per_ns = attribute_of(device_, cudaDevAttrClockRate) / 1e6;
      connection.local_pass = nodes.count() == 1 && takes_local_pass(hardware, settings_, config);
      connection.slow_link = hardware.nvlinks == 0;
      connection.link_bound = link_bound(hardware, resources_.sms);
    });
    connection.await_readers = kind_ == CudaWindow::kIpc;
    connection.movable = kind_ != CudaWindow::kIpc;
    return connection;
  }

  std::function<void()> save_connection() override {
    return [this, saved = std::tuple(hardware_, resources_, low_latency_sms_)] {
      std::tie(hardware_, resources_, low_latency_sms_) = saved;
    };
  }

  Windows map_windows(const Group& group, const std::vector<int>& members, int64_t bytes,
                      double timeout_seconds) override {
    const DeviceScope scope(device_);
    return ferry::map_windows(group, members, *make_device_memory(kind_, device_), bytes, timeout_seconds,
                              prepared_);
  }

  void prepare_window(int64_t bytes) override {
    const DeviceScope scope(device_);
    prepared_ = {};
    if (bytes > 0) prepared_ = {bytes, make_device_memory(kind_, device_)->create(bytes)};
  }

  Mapping reserve_addresses(int64_t bytes) override {
    const DeviceScope scope(device_);
    return reserve_window_addresses(device_, bytes);
  }

  void relocate(const Mapping& from, const Mapping& to, int64_t bytes) override {
    const DeviceScope scope(device_);
    relocate_window(device_, from, to, bytes);
  }

  int64_t shrink_windows(const std::vector<Range>& windows, const std::vector<Range>& kept) override {
    const DeviceScope scope(device_);
    return ferry::shrink_windows(device_, windows, kept);
  }

  Buffer allocate_status() override {
    const DeviceScope scope(device_);
    return allocate_zeroed(device_, sizeof(int32_t));
  }

  void use_kernels(const std::function<void(const Launch&)>& launch) override {
    if (launch && settings_.link_delay_ns > 0) {
      reject("FERRY_LINK_DELAY is set, but this transport brings its own kernels; use libfabric or nixl");
    }
    launcher_.use_plugin(launch);
  }
  bool overlaps_passes(int64_t buffer_bytes) const override {
    return ferry::overlaps_passes(hardware_, settings_, buffer_bytes);
  }
  bool has_quantized_combine() const override { return !launcher_.uses_plugin(); }
  Report& report() override { return *static_cast<Report*>(report_.get()); }
  bool captured() const override { return captured_; }
  bool synchronous() const override { return false; }

  uint64_t capture_of(Stream stream) override {
    const DeviceScope scope(device_, context_);
    return capture_in(stream);
  }

  Stream own_stream() const override { return cudaStreamPerThread; }

  void check_sms(int sms, bool split) const override {
    // Halves need not run at the same time as their peers'.
    const int limit = split ? hardware_.sms : max_sms(hardware_);
    if (sms <= limit) return;
    reject("num_sms is ", sms, ", but the GPU has ", hardware_.sms, " SMs for ", hardware_.ranks_on_gpu,
           hardware_.ranks_on_gpu == 1 ? " rank" : " ranks", "; use at most ", limit);
  }

  void call(Stream stream, const std::function<void()>& queue) override {
    const DeviceScope scope(device_, context_);
    const uint64_t capture = capture_in(stream);
    captured_ = captured_ || capture != 0;
    Order& order = capture != 0 ? captured_order_ : eager_order_;
    if (capture == order.capture && (stream != order.stream || stream == cudaStreamPerThread)) {
      check(cudaStreamWaitEvent(cuda(stream), order.last_call.get()), "ordering the stream");
    }
    order.stream = stream;
    order.capture = capture;
    try {
      queue();
    } catch (...) {
      cudaEventRecord(order.last_call.get(), cuda(stream));
      throw;
    }
    check(Driver::get().record(order.last_call.get(), cuda(stream)), "recording an event");
  }

  void dispatch_layout(const Node& /*node*/, const DispatchLayoutCall& call, Stream stream) override {
    const DeviceScope scope(device_);
    const ProfilerRange range("ferry dispatch layout");
    const size_t bytes = call.length() * sizeof(int32_t);
    check(cudaMemsetAsync(call.counts, 0, bytes, cuda(stream)), "clearing the counts");
    launcher_.launch(dispatch_layout_kernel(), {resources_.sms, kPlannerWarps, static_cast<int>(bytes)},
                     stream, call);
  }

  void balance(const Node& /*node*/, const BalanceCall& call, Stream stream) override {
    const ProfilerRange range("ferry balance");
    const size_t bytes = BalanceScratch(call, nullptr, BalanceCall::kLevels).bytes();
    const Grid grid{std::min(call.sms, call.parts), BalanceCall::kLevels, static_cast<int>(bytes),
                    call.step == BalanceCall::Step::kAssign};
    launcher_.launch(balance_kernel(call.step), grid, stream, call);
  }

  void probe_link(const Node& /*node*/, const LinkProbeCall& call, Stream stream) override {
    launcher_.launch(link_probe_kernel(), {1, LinkProbeCall::kWarps}, stream, call);
  }

  void copy_ids(const CopyIdsCall& call, Stream stream) override {
    constexpr int kWarps = 8;
    const auto blocks =
        static_cast<int>(std::min<int64_t>(ceil_div<int64_t>(call.cells, kWarps * 32), 4 * hardware_.sms));
    launcher_.launch(copy_ids_kernel(), {blocks, kWarps}, stream, call);
  }

  void plan(const Node& node, const PlanCall& call, Stream stream) override {
    const int sms = call.step == PlanStep::kWaitForPeers ? 1 : resources_for(call.sms).sms;
    const ProfilerRange range(call.step == PlanStep::kWaitForPeers ? "ferry wait for peers" : "ferry plan");
    const PlanGeometry geometry = plan_geometry(call, resources_);
    launcher_.launch(Launch::Step::kPlan, key_of_plan(node), {sms, geometry.warps, geometry.shared_bytes},
                     stream, node, call);
  }

  [[gnu::flatten]] void dispatch(const Node& node, const DispatchCall& call, Stream stream) override {
    ScatterGeometry geometry = scatter_geometry(call, resources_for(call.plan.sms, call.has_packet));
    const Halves halves = call.plan.halves;
    // No step starts beside a pass. It would get neighbouring SMs, which write more slowly together.
    int sms = sms_for(call.plan.sms, call.has_packet, halves);
    if (SendBuffer::is_pass(call.buffer.step)) {
      geometry.tuning.num_blocks = sms = sms_for_pass(call.quantizer.active());
      widen_pass(call.buffer, call.plan.route.tokens, sms, geometry.tuning);
    }
    const ProfilerRange range(
        name_of(halves, call.buffer, "ferry dispatch: send", "ferry dispatch: receive", "ferry dispatch"));
    const Scope scope = scope_for(node, call);
    const Grid grid{sms, geometry.warps,
                    std::max(geometry.shared_bytes(), call.has_packet ? kScratchBytes : 0),
                    scope == Scope::kLowLatency};
    launcher_.launch(Launch::Step::kDispatch, key_of(scope, call), grid, stream, node, call, geometry);
  }

  [[gnu::flatten]] void combine(const Node& node, const CombineCall& call, Stream stream) override {
    ReduceGeometry geometry = reduce_geometry(call, resources_for(call.sms, call.may_be_low_latency()));
    // The experts need SMs while their signals are awaited.
    const int asked = call.ready.signals != nullptr && call.sms == 0 ? resources_.sms : call.sms;
    const bool copies = call.copy.rows != nullptr && call.halves.sends();
    const ProfilerRange range(
        name_of(call.halves, call.buffer, "ferry combine: send", "ferry combine: receive", "ferry combine"));
    int sms = sms_for(asked, call.may_be_low_latency() || copies, call.halves);
    if (SendBuffer::is_pass(call.buffer.step)) {
      // A pass leaves room for the step that starts beside it. A spare one has little or nothing to do, and
      // should not have to wait until other kernels have left most SMs.
      const int wanted = call.buffer.spare ? hardware_.sms / 8 : sms_for_pass(call.quantized);
      sms = std::max(std::min(wanted, hardware_.sms - sms), sms);
      geometry.tuning.num_blocks = sms;
      widen_pass(call.buffer, call.rows, sms, geometry.tuning);
    } else if (call.buffer.fills_ahead()) {
      // These keep ahead of the link. More would fill the memory's queues, and slow the peers' reads.
      constexpr int kFewestBlocks = 12;
      const int blocks = std::min(std::max(kFewestBlocks, sms), hardware_.sms - sms);
      widen_pass(call.buffer, call.rows, std::max(blocks, 1), geometry.tuning);
      sms += blocks;
    }
    const Scope scope = scope_for(node, call);
    const Grid grid{sms, kRowWarps, geometry.shared_bytes(),
                    scope == Scope::kLowLatency || SendBuffer::starts_early(call.buffer.step)};
    launcher_.launch(Launch::Step::kCombine, key_of(scope, call), grid, stream, node, call, geometry);
  }

  void await_report(const std::function<bool()>& reported, Stream stream) override {
    const ProfilerRange range("ferry host wait");
    await(
        [&](bool long_wait) { return reported() || (long_wait && is_done(cudaStreamQuery(cuda(stream)))); });
  }

  void synchronize() override {
    const DeviceScope scope(device_);
    await([&](bool /*long_wait*/) { return is_done(cudaEventQuery(eager_order_.last_call.get())); });
  }

  void drain(bool all_work) override {
    const DeviceScope scope(device_);
    const RelaxedCapture relaxed;
    synchronize();
    if (captured_ || all_work) check(cudaDeviceSynchronize(), "work on the GPU");
  }

  /// It runs in destructors, so it leaves an error for the application's next call.
  std::function<void()> kernel_waiter() const override {
    return [device = device_] {
      const DeviceScope scope(device);
      cudaDeviceSynchronize();
    };
  }

  Buffer allocate(int64_t bytes, Stream stream) override {
    void* memory = nullptr;
    check(cudaMallocAsync(&memory, bytes, cuda(stream)), concat("allocating ", bytes, " bytes of output"));
    return {memory, [stream, device = device_](void* allocated) {
              const DeviceScope scope(device);
              cudaFreeAsync(allocated, cuda(stream));
            }};
  }

  void copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda(stream)), "copying an output");
  }

  void read(void* to, const void* from, int64_t bytes) override { copy_aside(device_, to, from, bytes); }
  void write(void* to, const void* from, int64_t bytes) override { copy_aside(device_, to, from, bytes); }

  /// Nothing wakes the proxy. With the timer's slack and the wake-up, each of its sleeps stays under 100 us.
  NetworkTraits network_traits() override {
    using namespace std::chrono_literals;
    return {2ms, 50us, device_, pci_address_of(device_), nic_access_.unavailable_reason()};
  }
  Buffer allocate_host(int64_t bytes) override { return pin_host_memory(device_, bytes); }
  Descriptor export_to_nics(std::byte* base, int64_t bytes) override {
    return nic_access_.export_range(base, bytes);
  }
  std::shared_ptr<void> network_scope() override { return std::make_shared<NetworkScope>(device_); }
  void flush_arrivals() override { nic_access_.flush(); }

 private:
  static cudaStream_t cuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

  static bool is_done(cudaError_t code) {
    if (code != cudaErrorNotReady) check(code, "work on the stream");
    return code == cudaSuccess;
  }

  /// Needs no deadline, since the kernels bound their waits for peers. It spins at first, because the GPU may
  /// be idle until it returns.
  template <class Done>
  void await(Done done) {
    using namespace std::chrono_literals;
    using Clock = std::chrono::steady_clock;
    const Clock::time_point start = Clock::now();
    for (Clock::duration waited{}, notified{}; !done(waited >= 20ms); waited = Clock::now() - start) {
      if (waited < 20ms) {
        std::this_thread::yield();
      } else if (waited - notified < 50ms) {
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 1000, 1ms));
      } else {
        notified = waited;
        on_wait();
      }
    }
  }

  static uint64_t capture_in(Stream stream) {
    CUstreamCaptureStatus capturing = CU_STREAM_CAPTURE_STATUS_NONE;
    check(Driver::get().is_capturing(cuda(stream), &capturing), "inspecting the stream");
    if (capturing == CU_STREAM_CAPTURE_STATUS_NONE) return 0;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    check(cudaStreamGetCaptureInfo(cuda(stream), &status, &id), "inspecting the stream");
    return status != cudaStreamCaptureStatusNone ? id + 1 : 0;
  }

  /// The resources of a high-throughput call that `asked` for this many SMs, or for 0 to get the default.
  Resources resources_for(int asked, bool may_be_low_latency = false) const {
    Resources resources = resources_;
    // A low-latency call loads rows into registers, and each load in flight needs room in L1.
    if (may_be_low_latency) resources.shared_bytes = std::min(resources.shared_bytes, 99 << 10);
    if (asked > 0) resources.sms = std::min(asked, max_sms(hardware_));
    return resources;
  }

  int sms_for(int asked, bool may_be_low_latency, Halves halves) const {
    if (may_be_low_latency) return asked > 0 ? asked : low_latency_sms_;
    return halves.receives() ? resources_for(asked).sms : 1;
  }

  int sms_for_pass(bool quantizes) const {
    return quantizes ? hardware_.sms : sms_that_fill_memory(hardware_);
  }

  /// A local pass waits for nothing, so it takes whichever SMs are free, and its `blocks` need not run at the
  /// same time. It reads about this many `rows`.
  static void widen_pass(const SendBuffer& buffer, int64_t rows, int blocks, Tuning& tuning) {
    const int64_t per_warp = std::min<int64_t>(rows, buffer.records) / (int64_t{blocks} * kRowWarps);
    tuning.batch = static_cast<int32_t>(std::clamp<int64_t>(per_warp / 2, 1, tuning.batch));
  }

  int device_;
  CUcontext context_ = nullptr;
  Settings settings_;
  Launcher launcher_{device_, settings_};
  CudaWindow kind_;
  NicAccess nic_access_;
  Buffer report_;
  PreparedWindow prepared_;
  Resources resources_;
  Hardware hardware_;
  int low_latency_sms_ = 0;
  Order eager_order_;
  Order captured_order_;
  bool captured_ = false;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int index, const Settings& settings) {
  return std::make_unique<CudaDevice>(index, settings);
}

}  // namespace ferry
