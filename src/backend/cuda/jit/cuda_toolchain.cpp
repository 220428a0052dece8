// The JIT's real toolchain, which compiles with NVRTC and loads with the CUDA runtime.
#include <chrono>
#include <thread>

#include "backend/cuda/jit/jit.hpp"
#include "backend/cuda/jit/nvrtc.hpp"
#include "backend/cuda/runtime.hpp"

namespace ferry {
namespace {

/// A driver loads the cubins of its own major version and of earlier ones.
int driver_major() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "reading the driver's version");
  return version / 1000;
}

const Nvrtc& nvrtc() {
  static const Nvrtc kNvrtc(driver_major());
  return kNvrtc;
}

/// Loading a cubin may wait for running kernels and hold up other threads' launches, which those kernels may
/// be waiting for. Once the stream is idle, the peers have made those launches. The wait is bounded, because
/// this thread may have to make a peer's launch itself.
void wait_until_idle(cudaStream_t stream) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  while (cudaStreamQuery(stream) == cudaErrorNotReady && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

class CudaToolchain final : public Toolchain {
 public:
  explicit CudaToolchain(int device) : device_(device) {}

  bool capturing(Stream stream) override {
    const DeviceScope scope(device_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "inspecting the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  std::string identify(const KernelKey& key) override {
    return concat(compile_options(key).describe(), ", source ", checksum_of(kernel_source()), ", NVRTC ",
                  nvrtc().version());
  }

  std::string compile(const KernelKey& key) override {
    return nvrtc().compile(compile_options(key), kernel_source());
  }

  const void* load(const std::string& binary, Stream stream) override {
    const DeviceScope scope(device_);
    const RelaxedCapture relaxed;
    wait_until_idle(static_cast<cudaStream_t>(stream));

    // The copy aligns the cubin. The driver keeps a copy of its own.
    const std::string cubin = binary.substr(binary.find('\0') + 1);
    cudaLibrary_t library = nullptr;
    check(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
          "loading a cubin");
    try {
      return prepare(library, binary.c_str());
    } catch (...) {
      cudaLibraryUnload(library);
      throw;
    }
  }

 private:
  CompileOptions compile_options(const KernelKey& key) const {
    return compile_options_for(key, attribute_of(device_, cudaDevAttrComputeCapabilityMajor) * 10 +
                                        attribute_of(device_, cudaDevAttrComputeCapabilityMinor));
  }

  const void* prepare(cudaLibrary_t library, const char* symbol) const {
    cudaKernel_t kernel = nullptr;
    check(cudaLibraryGetKernel(&kernel, library, symbol), "finding the kernel in its cubin");
    // This loads the kernel onto the GPU now, when a failure can still fall back, and not at its launch.
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a compiled kernel");
    const int shared_bytes = attribute_of(device_, cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                             static_cast<int>(attributes.sharedSizeBytes);
    check(cudaKernelSetAttributeForDevice(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes,
                                          device_),
          "reserving shared memory");
    return kernel;
  }

  int device_;
};

}  // namespace

Jit& jit_of(int device) {
  static std::mutex mutex;
  // The map is never freed, because an exchange may outlive the static objects.
  static auto& jits = *new std::map<int, Jit>;
  const std::scoped_lock lock(mutex);
  return jits.try_emplace(device, std::make_unique<CudaToolchain>(device)).first->second;
}

}  // namespace ferry
