#include "devices/cuda/cuda_device.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <thread>

#include "devices/cuda/bandwidth_model.hpp"
#include "devices/cuda/device_memory.hpp"
#include "devices/cuda/geometry.hpp"
#include "devices/cuda/kernels.hpp"
#include "devices/cuda/runtime.hpp"
#include "platform/agree.hpp"

namespace ferry {
namespace {

using Uuid = std::array<char, sizeof(cudaUUID_t)>;

struct Gpu {
  Uuid uuid;
  uint64_t host;
};

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  return properties;
}

Uuid uuid_of(int device) { return std::bit_cast<Uuid>(properties_of(device).uuid); }

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "reading the GPU's properties");
  return value;
}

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

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const Settings& settings) : device_(find_device(index)), kind_(settings.cuda_window) {
    Driver::get();
    const DeviceScope scope(device_);
    load_kernels();
    void* report = nullptr;
    check(cudaHostAlloc(&report, sizeof(Report), cudaHostAllocMapped | cudaHostAllocPortable),
          "pinning host memory");
    report_.reset(new (report) Report{});
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    last_call_.reset(event);
  }

  Connection connect(const Group& group, const Config& config, int64_t bytes) override {
    const DeviceScope scope(device_);
    const std::vector<Gpu> gpus = agree(group, [&] { return Gpu{uuid_of(device_), host_id()}; });
    Connection connection;
    agree(group, [&] {
      const Hardware hardware = survey(gpus, group.rank);
      resources_.sms = config.num_sms > 0 ? config.num_sms : default_sms(hardware);
      if (resources_.sms < 1 || resources_.sms > most_sms(hardware)) {
        throw Error(concat("num_sms is ", resources_.sms, ", but ", hardware.ranks_on_gpu,
                           " ranks share a GPU of ", hardware.sms, " SMs; use at most ", most_sms(hardware)));
      }
      connection.num_sms = resources_.sms;
      connection.link_bound = link_bound(hardware, resources_.sms);
    });

    std::vector<CudaWindow> kinds{kind_};
    if (kind_ == CudaWindow::kAuto) {
      kinds =
          one_host(gpus) ? std::vector{CudaWindow::kVmm, CudaWindow::kIpc} : std::vector{CudaWindow::kFabric};
    }
    for (const CudaWindow kind : kinds) {
      try {
        connection.windows =
            map_windows(group, *make_device_memory(kind, device_), bytes, config.timeout_seconds);
        connection.linger = kind == CudaWindow::kIpc;
        break;
      } catch (const SetupError& error) {
        if (kind != kinds.back()) continue;
        if (one_host(gpus)) throw;
        throw SetupError(
            concat("ranks on several hosts need multi-node NVLink and its IMEX service, and ", error.what()));
      }
    }
    return connection;
  }

  Report& report() override { return *report_; }
  bool synchronous() const override { return false; }

  bool capturing(Stream stream) override {
    const DeviceScope scope(device_);
    return is_capturing(stream);
  }

  void call(Stream stream, const std::function<void()>& queue) override {
    const DeviceScope scope(device_);
    // An event cannot cross the edge of a capture. The graph's owner orders its replays.
    if (is_capturing(stream)) return queue();
    if (stream != last_stream_ || stream == cudaStreamPerThread) {
      check(cudaStreamWaitEvent(cuda(stream), last_call_.get()), "ordering the stream");
    }
    last_stream_ = stream;
    try {
      queue();
    } catch (...) {
      cudaEventRecord(last_call_.get(), cuda(stream));
      throw;
    }
    check(cudaEventRecord(last_call_.get(), cuda(stream)), "recording an event");
  }

  void plan(const Node& node, const PlanCall& call, Stream stream) override {
    launch(plan_kernel(), kPlannerWarps, 0, stream, node, call);
  }

  void dispatch(const Node& node, const DispatchCall& call, Stream stream) override {
    const FanOutGeometry geometry = fan_out_geometry(call, resources_);
    launch(dispatch_kernel(), geometry.warps, geometry.shared_bytes(), stream, node, call, geometry);
  }

  void combine(const Node& node, const CombineCall& call, Stream stream) override {
    const FanInGeometry geometry = fan_in_geometry(call, resources_);
    launch(combine_kernel(call.type), kMoverWarps, geometry.shared_bytes(), stream, node, call, geometry);
  }

  /// The kernel bounds the wait for peers. Spins at first, because the GPU idles until this returns.
  void await_report(const std::function<bool()>& reported, Stream stream) override {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point start = Clock::now();
    while (!reported()) {
      const Clock::duration waited = Clock::now() - start;
      if (waited < std::chrono::milliseconds(20)) {
        std::this_thread::yield();
        continue;
      }
      const cudaError_t code = cudaStreamQuery(cuda(stream));
      if (code != cudaErrorNotReady) return check(code, "work on the stream");
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 1000, std::chrono::milliseconds(1)));
    }
  }

  void synchronize() override {
    const DeviceScope scope(device_);
    check(cudaEventSynchronize(last_call_.get()), "work on the stream");
  }

  Buffer allocate(int64_t bytes, Stream stream) override {
    void* memory = nullptr;
    check(cudaMallocAsync(&memory, bytes, cuda(stream)), concat("allocating ", bytes, " bytes of output"));
    return {memory, [stream, device = device_](void* allocated) {
              const DeviceScope scope(device);
              cudaFreeAsync(allocated, cuda(stream));
            }};
  }

  uint64_t read(const uint64_t* word) override {
    const DeviceScope scope(device_);
    uint64_t value = 0;
    check(cudaMemcpyAsync(&value, word, sizeof value, cudaMemcpyDeviceToHost, cudaStreamPerThread),
          "reading a counter");
    check(cudaStreamSynchronize(cudaStreamPerThread), "reading a counter");
    return value;
  }

 private:
  static cudaStream_t cuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

  static bool is_capturing(Stream stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(cuda(stream), &status), "inspecting the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  static bool one_host(const std::vector<Gpu>& gpus) {
    return std::all_of(gpus.begin(), gpus.end(), [&](const Gpu& gpu) { return gpu.host == gpus[0].host; });
  }

  /// Now, because loading a kernel at its first launch can wait for another thread's running kernel.
  void load_kernels() {
    const int shared_bytes = attribute_of(device_, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    cudaFuncAttributes attributes{};
    for (const void* kernel : {plan_kernel(), dispatch_kernel(), combine_kernel(Type::kBFloat16),
                               combine_kernel(Type::kFloat16), combine_kernel(Type::kFloat32)}) {
      const cudaError_t code = cudaFuncGetAttributes(&attributes, kernel);
      if (code == cudaErrorNoKernelImageForDevice || code == cudaErrorInvalidDeviceFunction) {
        const cudaDeviceProp gpu = properties_of(device_);
        throw Error(concat("this build has kernels for ", FERRY_CUDA_ARCHITECTURES, ", and the GPU is SM",
                           gpu.major, gpu.minor, "; rebuild with it in CMAKE_CUDA_ARCHITECTURES"));
      }
      check(code, "loading the kernels");
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
            "reserving shared memory");
    }
    resources_.shared_bytes = shared_bytes;
    resources_.bulk_copy = attributes.ptxVersion >= 90;
  }

  Hardware survey(const std::vector<Gpu>& gpus, int rank) const {
    Hardware hardware;
    hardware.sms = attribute_of(device_, cudaDevAttrMultiProcessorCount);
    hardware.generation = attribute_of(device_, cudaDevAttrComputeCapabilityMajor);
    // Two transfers a clock; kHz and bits to GB/s.
    hardware.memory_rate = 2e-6 / 8 * attribute_of(device_, cudaDevAttrMemoryClockRate) *
                           attribute_of(device_, cudaDevAttrGlobalMemoryBusWidth);
    hardware.ranks = static_cast<int>(gpus.size());
    const auto ranks_on = [&](const Uuid& uuid) {
      return static_cast<int>(
          std::count_if(gpus.begin(), gpus.end(), [&](const Gpu& gpu) { return gpu.uuid == uuid; }));
    };
    hardware.ranks_on_gpu = ranks_on(gpus[rank].uuid);

    // Peer atomics come with NVLink and not with PCIe. A peer that this process cannot see is taken to
    // be on NVLink, where a wrong guess costs SMs and not speed.
    hardware.nvlink = true;
    int devices = 0;
    check(cudaGetDeviceCount(&devices), "counting the GPUs");
    for (int peer = 0; peer < devices; ++peer) {
      if (peer == device_ || ranks_on(uuid_of(peer)) == 0) continue;
      int atomics = 0;
      check(cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, device_, peer),
            "probing a link");
      hardware.nvlink = hardware.nvlink && atomics != 0;
    }
    return hardware;
  }

  /// A block takes a whole SM's registers or shared memory, so a rank stays inside its SMs.
  template <class... Arguments>
  void launch(const void* kernel, int warps, int shared_bytes, Stream stream, const Arguments&... arguments) {
    std::array<void*, sizeof...(Arguments)> pointers{const_cast<Arguments*>(&arguments)...};
    check(cudaLaunchKernel(kernel, dim3(resources_.sms), dim3(warps * 32), pointers.data(), shared_bytes,
                           cuda(stream)),
          "launching a kernel");
  }

  int device_;
  CudaWindow kind_;
  Resources resources_;
  std::unique_ptr<Report, cudaError_t (*)(void*)> report_{nullptr, cudaFreeHost};
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> last_call_{nullptr, cudaEventDestroy};
  Stream last_stream_ = nullptr;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int index, const Settings& settings) {
  return std::make_unique<CudaDevice>(index, settings);
}

}  // namespace ferry
