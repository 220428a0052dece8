// The specialised kernels of one GPU. Each is made at its first use, from the disk cache if it is there.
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

/// Makes kernels for one GPU. Any method may throw, and threads may call them at once.
class Toolchain {
 public:
  virtual ~Toolchain() = default;

  /// Whether the stream records work and does not run it.
  virtual bool capturing(Stream stream) = 0;
  /// Names all that decides the binary.
  virtual std::string identify(const KernelKey& key) = 0;
  virtual std::string compile(const KernelKey& key) = 0;
  /// For `cudaLaunchKernel`, until the process ends.
  virtual const void* load(const std::string& binary, Stream stream) = 0;
};

class Jit {
 public:
  explicit Jit(std::unique_ptr<Toolchain> toolchain) : toolchain_(std::move(toolchain)) {}

  /// The kernel for a launch on `stream`, or null for the precompiled one: when FERRY_JIT is off, for good
  /// after a failure, and for a key that is first met during a capture. `rank` is for the log.
  const void* kernel(const KernelKey& key, Stream stream, const Settings& settings, int rank);

  /// Those begun by this process.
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
  /// For the two below. Never held while a kernel is made: that may wait for another thread's launch.
  std::shared_mutex mutex_;
  std::map<KernelKey, Entry> entries_;
  std::set<std::string> warnings_;
};

}  // namespace ferry
