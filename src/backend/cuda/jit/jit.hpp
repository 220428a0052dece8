// Run-time compilation (JIT) of kernels that are specialised for a call's shape. The CUDA backend asks for
// one before each launch. A kernel is compiled at its first use, unless the disk cache has it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <string>

#include "backend/cuda/jit/kernel_key.hpp"
#include "common/settings.hpp"

namespace ferry {

/// Builds kernels for one GPU. Any method may throw, and several threads may call them at once.
class Toolchain {
 public:
  virtual ~Toolchain() = default;

  /// Whether the stream is being captured into a graph.
  virtual bool capturing(Stream stream) = 0;
  /// Returns a text that covers everything on which the binary depends.
  virtual std::string identify(const KernelKey& key) = 0;
  virtual std::string compile(const KernelKey& key) = 0;
  /// Returns a handle for `cudaLaunchKernel`, which is valid until the process ends.
  virtual const void* load(const std::string& binary, Stream stream) = 0;
};

class Jit {
 public:
  explicit Jit(std::unique_ptr<Toolchain> toolchain) : toolchain_(std::move(toolchain)) {}

  /// Returns the kernel to launch on `stream`, or null to use the precompiled one. It is null when FERRY_JIT
  /// is off, after building this key has failed once, and when a key is first seen during a capture. With
  /// FERRY_LINK_DELAY it is never null, and throws instead. `rank` is for the log.
  const void* kernel(KernelKey key, Stream stream, const Settings& settings, int rank);

  /// The number of compilations that this process has begun.
  int compilations() const { return compilations_; }

 private:
  struct Entry {
    std::mutex making;
    std::atomic<bool> made = false;
    const void* kernel = nullptr;
  };

  Entry& entry_of(const KernelKey& key);
  const void* make(const KernelKey& key, Stream stream, const Settings& settings, int rank);
  void warn_once(const Settings& settings, int rank, const std::string& warning);

  std::unique_ptr<Toolchain> toolchain_;
  std::atomic<int> compilations_ = 0;
  /// Guards the two members below. It is never held while a kernel is built, because that may wait for
  /// another thread's launch.
  std::shared_mutex mutex_;
  std::map<KernelKey, Entry> entries_;
  std::set<std::string> warnings_;
};

/// Returns the GPU's JIT, which all exchanges of the process share. It touches neither CUDA nor NVRTC until
/// it is asked for a kernel.
Jit& jit_of(int device);

}  // namespace ferry
