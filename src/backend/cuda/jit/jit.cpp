// Finds a specialised kernel in memory, then on disk, and otherwise compiles it.
#include "backend/cuda/jit/jit.hpp"

#include "backend/cuda/jit/kernel_cache.hpp"
#include "common/log.hpp"

namespace ferry {

const void* Jit::kernel(KernelKey key, Stream stream, const Settings& settings, int rank) {
  key.link_delay_ns = settings.link_delay_ns;
  const bool delays = key.link_delay_ns > 0;
  if (!delays && (!settings.jit || key.kernel == Kernel::kPlan)) return nullptr;
  Entry& entry = entry_of(key);
  if (entry.made) return entry.kernel;
  if (toolchain_->capturing(stream)) {
    if (!delays) return nullptr;
    throw Error("FERRY_LINK_DELAY is set, and a capture cannot compile kernels; make the call once before");
  }

  const std::scoped_lock lock(entry.making);
  if (entry.made) return entry.kernel;
  try {
    entry.kernel = make(key, stream, settings, rank);
  } catch (const std::exception& error) {
    if (delays) throw Error(concat("FERRY_LINK_DELAY needs kernels of its own, but ", error.what()));
    warn_once(settings, rank, concat("using a precompiled kernel, because ", error.what()));
  }
  entry.made = true;
  return entry.kernel;
}

Jit::Entry& Jit::entry_of(const KernelKey& key) {
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
  }
  const std::scoped_lock lock(mutex_);
  return entries_[key];
}

const void* Jit::make(const KernelKey& key, Stream stream, const Settings& settings, int rank) {
  const std::string identity = toolchain_->identify(key);
  bool compiled = false;
  const KernelCache::Fetched fetched = KernelCache{settings.cache_dir}.fetch(identity, [&] {
    compiled = true;
    ++compilations_;
    return toolchain_->compile(key);
  });
  if (!fetched.store_error.empty()) {
    warn_once(
        settings, rank,
        concat("a compiled kernel is not kept, because ", fetched.store_error, "; set FERRY_CACHE_DIR"));
  }
  const void* kernel = toolchain_->load(fetched.binary, stream);
  log(settings, LogLevel::kInfo, rank, compiled ? "compiled " : "found in the cache: ", identity);
  return kernel;
}

void Jit::warn_once(const Settings& settings, int rank, const std::string& warning) {
  const std::scoped_lock lock(mutex_);
  if (warnings_.insert(warning).second) log(settings, LogLevel::kWarn, rank, warning);
}

}  // namespace ferry
