// Loads the kernels onto one GPU, and launches them. A step's kernel is precompiled, or comes from the JIT or
// from a GPU-initiated transport.
#pragma once

#include <array>
#include <unordered_map>

#include "backend/cuda/hardware.hpp"
#include "backend/cuda/jit/jit.hpp"
#include "backend/cuda/kernel_choice.hpp"

namespace ferry {

struct Grid {
  int blocks = 0;
  int warps = 0;
  int shared_bytes = 0;
  /// By programmatic dependent launch, the kernel may get onto the GPU while the one before it still runs.
  bool starts_early = false;
};

class Launcher {
 public:
  using Launch = Device::Launch;

  /// `settings` must outlive it.
  Launcher(int device, const Settings& settings) : device_(device), settings_(settings) {}

  /// At set-up, because loading a kernel at its first launch can wait for another thread's running kernel.
  void load_kernels(bool across) {
    bool& loaded = across ? loaded_across_ : loaded_within_;
    if (loaded) return;
    const int shared_bytes = attribute_of(device_, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    cudaFuncAttributes attributes{};
    for (const void* kernel : kernels_for(across)) {
      const cudaError_t code = cudaFuncGetAttributes(&attributes, kernel);
      if (code == cudaErrorNoKernelImageForDevice || code == cudaErrorInvalidDeviceFunction) {
        const cudaDeviceProp gpu = properties_of(device_);
        throw Error(concat("this build has kernels for ", FERRY_CUDA_ARCHITECTURES, ", and the GPU is SM",
                           gpu.major, gpu.minor, "; rebuild with it in CMAKE_CUDA_ARCHITECTURES"));
      }
      check(code, "loading the kernels");
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
            "reserving shared memory");
      check(cudaGetFuncBySymbol(&functions_[kernel], kernel), "loading the kernels");
    }
    shared_bytes_ = shared_bytes;
    has_bulk_copy_ = attributes.ptxVersion >= 90;
    loaded = true;
  }

  // These two are known once kernels are loaded.
  int shared_bytes() const { return shared_bytes_; }
  bool has_bulk_copy() const { return has_bulk_copy_; }

  void use_plugin(const std::function<void(const Launch&)>& launch) { plugin_launch_ = launch; }
  bool uses_plugin() const { return static_cast<bool>(plugin_launch_); }

  /// A block takes a whole SM's registers or shared memory, so a rank stays inside its SMs.
  template <class... Arguments>
  void launch(Launch::Step step, const KernelKey& key, const Grid& grid, Stream stream, const Node& node,
              const Arguments&... arguments) {
    std::array<void*, 1 + sizeof...(Arguments)> pointers{const_cast<Node*>(&node),
                                                         const_cast<Arguments*>(&arguments)...};
    if (plugin_launch_) {
      return plugin_launch_(
          {step, key.type, grid.blocks, grid.warps * 32, grid.shared_bytes, stream, pointers.data()});
    }
    start(kernel_for(node, key, stream), grid, stream, pointers.data());
  }

  /// For a kernel that is always precompiled.
  template <class Call>
  void launch(const void* kernel, const Grid& grid, Stream stream, const Call& call) const {
    void* argument = const_cast<Call*>(&call);
    start(functions_.at(kernel), grid, stream, &argument);
  }

 private:
  CUfunction kernel_for(const Node& node, const KernelKey& key, Stream stream) {
    const void* specialised = jit_.kernel(key, stream, settings_, node.group_rank);
    // The driver takes a library's kernel in the place of a function.
    if (specialised != nullptr) return static_cast<CUfunction>(const_cast<void*>(specialised));
    return functions_.at(key.kernel == Kernel::kPlan ? plan_kernel(node.across())
                                                     : row_kernel(key.scope, key.type, {key.fast_path}));
  }

  void start(CUfunction kernel, const Grid& grid, Stream stream, void** arguments) const {
    CUlaunchAttribute early{};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(grid.blocks),
                                .gridDimY = 1,
                                .gridDimZ = 1,
                                .blockDimX = static_cast<unsigned>(grid.warps * 32),
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                                .hStream = static_cast<cudaStream_t>(stream),
                                .attrs = &early,
                                .numAttrs = grid.starts_early && has_bulk_copy_ ? 1U : 0U};
    check(Driver::get().launch(&config, kernel, arguments, nullptr), "launching a kernel");
  }

  int device_;
  const Settings& settings_;
  Jit& jit_ = jit_of(device_);
  std::unordered_map<const void*, CUfunction> functions_;  ///< Of the precompiled kernels.
  bool loaded_within_ = false;                             ///< Whether it has all kernels for one node.
  bool loaded_across_ = false;
  int shared_bytes_ = 0;
  bool has_bulk_copy_ = false;
  std::function<void(const Launch&)> plugin_launch_;
};

}  // namespace ferry
