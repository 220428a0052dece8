// A plugin for NCCL_RMA_PLUGIN, under the host proxy of NCCL's GIN. It has puts and weak signals.
//
// NCCL installs no header for its plugins, so this file lays out version 15 of their interface itself.
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "link.hpp"

namespace ferry::simulated_gin {
namespace {

enum Result { kSuccess = 0, kSystemError = 2 };
constexpr int kHostMemory = 1;
constexpr int kGpuMemory = 2;
constexpr size_t kHandleBytes = 128;

struct DeviceProperties {
  const char* name = "simulated_gin";
  const char* pci_path = nullptr;
  uint64_t guid = 0;
  int kinds_of_memory = kHostMemory | kGpuMemory;
  int registers_globally = 0;
  int needs_flush = 0;
  int megabits = 100'000;
  int port = 0;
  float latency = 0;
  int max_communicators = 1 << 16;
  int max_receives = 1;  ///< The proxy's queue for each context and peer has 32 times as many entries.
  int gin_type = 2;      ///< The host proxy.
  int gin_version = 0;
  int physical_devices = 1;
  int physical_indices[8] = {};
  size_t max_put_bytes = size_t{1} << 30;
  size_t max_collective_bytes = size_t{1} << 30;
  int max_requests_at_once = 1;
  int16_t rail = -1;
  int16_t plane = -1;
};
static_assert(sizeof(DeviceProperties) == 128);

/// NCCL ignores what `progress` returns, so errors are printed. The kernels then time out.
template <class Action>
Result reporting(Action action) {
  try {
    action();
    return kSuccess;
  } catch (const std::exception& error) {
    static std::atomic<int> reports = 0;
    if (reports++ < 8) std::fprintf(stderr, "simulated GIN: %s\n", error.what());
    return kSystemError;
  }
}

/// It stands in for any function, since on Linux the caller removes the arguments.
Result do_nothing() { return kSuccess; }
Result refuse() {
  return reporting([] { throw std::runtime_error("it has no get, flush or dmabuf"); });
}

Result open_plugin(void** plugin, uint64_t /*communicator*/, void* /*logger*/) {
  static int state = 0;
  *plugin = &state;
  return kSuccess;
}

Result count_devices(int* count) {
  *count = 1;
  return kSuccess;
}

Result describe_device(int /*device*/, DeviceProperties* properties) {
  *properties = {};
  return kSuccess;
}

/// Each rank offers a name for the shared memory, and all take the first rank's.
Result offer_name(void* plugin, int /*device*/, char* handle, void** listener) {
  std::snprintf(handle, kHandleBytes, "/ferry-simulated-gin-%d-%x", getpid(), std::random_device()());
  *listener = plugin;
  return kSuccess;
}

Result open_link(void* /*plugin*/, char** handles, int ranks, int rank, void* /*listener*/, Link** link) {
  return reporting([&] { *link = new Link(handles[0], rank, ranks); });
}

Result close_link(Link* link) {
  delete link;
  return kSuccess;
}

/// Weak signals order nothing within a context, so all contexts are the link itself.
Result open_contexts(Link* link, void* /*options*/, Link** contexts) {
  *contexts = link;
  return kSuccess;
}

Result add_region(Link* link, void* start, size_t bytes, int kind, uint64_t /*flags*/, uintptr_t* key) {
  return reporting([&] { *key = link->add_region(start, bytes, kind == kGpuMemory); });
}

Result remove_region(Link* link, uintptr_t key) {
  return reporting([&] { link->remove_region(key); });
}

Result put(Link* link, int /*context*/, uint64_t from, uintptr_t from_key, size_t bytes, uint64_t to,
           uintptr_t to_key, int rank, uint32_t /*flags*/, void** request) {
  return reporting([&] { *request = link->start({rank, {from_key, from}, {to_key, to}, bytes, {}, 0}); });
}

Result put_with_signal(Link* link, int /*context*/, uint64_t from, uintptr_t from_key, size_t bytes,
                       uint64_t to, uintptr_t to_key, int rank, uint64_t signal, uintptr_t signal_key,
                       uint64_t value, uint32_t operation, bool strong, uint32_t /*flags*/, void** request) {
  return reporting([&] {
    if (strong) throw std::runtime_error("it has no strong signals");
    constexpr uint32_t kIncrement = 1;
    const uint64_t addend = operation == kIncrement ? 1 : value;
    *request = link->start({rank, {from_key, from}, {to_key, to}, bytes, {signal_key, signal}, addend});
  });
}

Result test(Link* link, void* request, int* done) {
  return reporting([&] { *done = link->has_completed(request) ? 1 : 0; });
}

Result progress(Link* link) {
  return reporting([&] { link->progress(); });
}

Result last_error(Link* /*link*/, bool* has_error) {
  *has_error = false;
  return kSuccess;
}

template <class Function>
const void* entry(Function* function) {
  return reinterpret_cast<const void*>(function);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const void* const ncclRmaPlugin_v15[] = {
    "simulated",          entry(open_plugin),     entry(count_devices), entry(describe_device),
    entry(offer_name),    entry(open_link),       entry(open_contexts), entry(add_region),
    entry(refuse),  // Registers a dmabuf.
    entry(remove_region),
    entry(do_nothing),  // Closes contexts.
    entry(close_link),
    entry(do_nothing),  // Closes a listener.
    entry(put),           entry(put_with_signal),
    entry(refuse),  // Gets.
    entry(refuse),  // Flushes gets.
    entry(test),          entry(progress),        entry(last_error),
    entry(do_nothing),  // Closes the plugin.
};

}  // namespace ferry::simulated_gin
