// The interface of a transport plugin: register memory, write with a tag, and poll. Each network library is a
// plugin behind it, which is loaded at run time. No code above it relies on the order of two writes.
//
// Set-up methods throw `Error`. One thread at a time uses an object, though not always the same thread.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "bootstrap/nic.hpp"
#include "common/settings.hpp"
#include "common/text.hpp"
#include "ferry/error.hpp"
#include "ferry/group.hpp"

namespace ferry {

/// The one range of memory that a rail writes from, and that its peers write to.
struct Region {
  std::byte* base = nullptr;
  std::int64_t bytes = 0;
  int cuda_device = -1;  ///< It is -1 for host memory.
  int dmabuf = -1;       ///< For GPU memory, a descriptor of exactly this range, if the driver gives one.
};

/// A write of 16 bytes or more, between offsets of two regions.
struct Write {
  int peer = 0;  ///< The number that `Rail::connect` returned.
  std::int64_t from = 0;
  std::int64_t to = 0;
  std::int64_t bytes = 0;
  std::uint32_t tag = 0;
  std::uint32_t cookie = 0;  ///< It comes back in the write's own completion event.
};

struct Event {
  enum class Kind {
    kDelivered,  ///< The write with this cookie is in the peer's memory, and its tag is queued there.
    kFailed,     ///< The write with this cookie has failed for good. See `Rail::last_failure`.
    kArrived,    ///< A peer's write with this tag is wholly in this region.
  };

  Kind kind;
  std::uint32_t value;
};

/// One endpoint on one NIC.
class Rail {
 public:
  virtual ~Rail() = default;

  /// Returns all that a peer needs to write to this rail's region.
  virtual std::string address() const = 0;
  /// Both ends call it before either writes. The address comes from a peer, and is checked.
  virtual int connect(const std::string& address) = 0;

  virtual std::int64_t max_write_bytes() const = 0;
  /// The most writes that the caller may have posted without having seen their events.
  virtual int max_in_flight() const = 0;

  /// Never blocks. False means that nothing was done: poll, then try again. A write that cannot
  /// succeed returns true, and gives a `kFailed` event.
  virtual bool write(const Write& write) = 0;
  /// Never blocks. Makes progress, and returns how many events it stored. Throws if the rail is broken.
  virtual std::size_t poll(std::span<Event> events) = 0;
  virtual std::string last_failure() const = 0;

  /// Call this before the first write, to measure the library alone. It turns off whatever the plugin adds to
  /// its library's writes. `kDelivered` may then mean only that the library has finished with a write.
  virtual void use_plain_writes() {}
};

class GpuTransport;

/// One way to reach other nodes, such as a libfabric provider.
class Provider {
 public:
  Provider(std::string name, std::vector<Nic> nics) : name_(std::move(name)), nics_(std::move(nics)) {}
  virtual ~Provider() = default;

  /// Returns a name such as "efa" or "tcp".
  const std::string& name() const { return name_; }
  /// Lists every NIC that works with this provider. The list is never empty.
  const std::vector<Nic>& nics() const { return nics_; }
  /// Binds only to that NIC, and registers only `region`. At most `max_arrivals` tags will be waiting to be
  /// polled.
  virtual std::unique_ptr<Rail> open(const Nic& nic, const Region& region, int max_arrivals) = 0;

  /// For an RDMA NIC without `device_memory`, returns the likely cause and its remedy.
  virtual std::string why_no_device_memory() const { return ""; }
  /// Whether its network has traffic classes or service levels, but it cannot set them.
  virtual bool ignores_traffic_marks() const { return false; }

  /// Whether kernels post its writes. It then has a GPU-initiated transport in place of rails, and chooses
  /// its own NICs.
  virtual bool posts_from_kernels() const { return false; }
  /// Collective. See gpu_transport.hpp.
  virtual std::shared_ptr<GpuTransport> open_gpu_transport(const Group& /*group*/) { return nullptr; }

 protected:
  /// Checks the arguments of `open`, and returns the NIC's index in `nics`.
  std::size_t check_open(const Nic& nic, const Region& region, int max_arrivals) const {
    if (region.base == nullptr || region.bytes <= 0 || max_arrivals <= 0) {
      throw Error("a rail needs a region, and room for one arrival or more");
    }
    const auto found = std::ranges::find(nics_, nic.name, &Nic::name);
    if (found == nics_.end()) throw Error("there is no such NIC; use one of " + join(nics_, &Nic::name));
    return found - nics_.begin();
  }

 private:
  std::string name_;
  std::vector<Nic> nics_;
};

struct ProviderQuery {
  std::string name;       ///< If it is empty, the query is for all providers that may be chosen by default.
  bool one_host = false;  ///< All ranks share a host and its network namespace, so IP stays on loopback.
  int cuda_device = -1;   ///< The rank's GPU, or -1 on CPU.
  TrafficMarks traffic_marks{};
};

/// What a plugin exports, as `extern "C" const Plugin* ferry_plugin()`.
struct Plugin {
  /// Raise this when the binary interface in this file changes.
  static constexpr int kVersion = 5;

  int version = kVersion;
  /// Lists the best provider first. If there is none, it throws an error that says what is missing.
  std::vector<std::shared_ptr<Provider>> (*providers)(const ProviderQuery& query) = nullptr;
};

}  // namespace ferry
