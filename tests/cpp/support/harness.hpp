// Runs a test's ranks as threads, on each kind of device and network.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <vector>

#include "backend/device.hpp"
#include "common/settings.hpp"
#include "ferry/exchange.hpp"
#include "support/shuffled_network.hpp"

namespace ferry::test {

using Bytes = std::vector<std::byte>;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

enum class Backend { kCpu, kOneLane, kWarps, kCuda };

/// `kVerbs` needs an RDMA stack, `kShuffled` is the test transport, and `kNixl` is UCX over tcp,
/// unless FERRY_TEST_PROVIDER is nixl:LIBFABRIC.
enum class Net { kNone, kShuffled, kTcp, kShm, kVerbs, kNixl };

struct Platform {
  Backend backend = Backend::kCpu;
  Net net = Net::kNone;
  /// The largest node. A smaller group still gets two nodes, and 0 draws nodes whose ranks are not adjacent.
  int ranks_per_node = 0;
};

/// One rank of a test: its group, its stream, and memory on its device.
class Rank {
 public:
  Rank(Platform platform, Group group);
  Rank(const Rank&) = delete;
  ~Rank();

  int index() const { return group_.rank; }
  const Group& group() const { return group_; }
  Stream stream() const { return stream_; }
  /// A test on a GPU ends with a barrier. Destroying an exchange synchronises the device, which holds up the
  /// shuffled network's copies while other ranks' kernels wait for them.
  void barrier() const { group_.all_gather(""); }

  /// Sets the device and the network, and on a GPU a small number of SMs if there is none.
  Exchange connect(Config config, unsigned seed = 0) const;
  /// Like `connect`, for a ticket. This rank stands for the new process.
  Exchange join(const std::string& ticket, JoinOptions options = {}, unsigned seed = 0) const;
  bool push = false;  ///< Applies to the next `connect`, which also pushes for every third seed.
  std::function<void(Settings&)> adjust;  ///< Applies to the next `connect`.
  /// These apply to the next `connect` on a shuffled network.
  std::function<void(NetPacket&)> tamper;
  std::vector<int> cliques;
  int rails = 0;  ///< With 0 the number is drawn at random.
  bool has_network = true;
  bool captured = false;  ///< See `Simulation`, as for the next two.
  std::function<void()> before_cliques;
  std::function<Device::Connection(int ranks)> connection;

  /// Returns memory that is filled with junk.
  Buffer allocate(std::int64_t bytes) const;
  void write(void* to, const void* from, std::int64_t bytes) const;
  /// Another thread may call these two while a call runs.
  void write_meanwhile(void* to, const void* from, std::int64_t bytes) const;
  void signal_meanwhile(std::int32_t* signal, std::int32_t value) const;

  template <class T>
  Buffer upload(const std::vector<T>& values) const {
    const auto bytes = static_cast<std::int64_t>(values.size() * sizeof(T));
    Buffer buffer = allocate(bytes);
    write(buffer.get(), values.data(), bytes);
    return buffer;
  }

  template <class T = std::byte>
  std::vector<T> download(const Buffer& buffer, size_t count) const {
    std::vector<T> values(count);
    write(values.data(), buffer.get(), static_cast<std::int64_t>(count * sizeof(T)));
    return values;
  }

 private:
  /// With a `ticket`, `config` only names the device.
  Exchange build(const Config& config, unsigned seed, const std::string& ticket = "",
                 const JoinOptions& joining = {}) const;

  Platform platform_;
  Group group_;
  Stream stream_ = nullptr;
};

/// An exception that leaves `body` fails the test.
void run_ranks(Platform platform, int ranks, const std::function<void(Rank&)>& body);

/// Skips a platform that this machine or build lacks.
class BackendTest : public testing::TestWithParam<Platform> {
 protected:
  void SetUp() override;
  static Backend backend() { return GetParam().backend; }
  static bool across() { return GetParam().net != Net::kNone; }
  static void run(int ranks, const std::function<void(Rank&)>& body) { run_ranks(GetParam(), ranks, body); }
};

std::string platform_name(const testing::TestParamInfo<Platform>& info);

/// One node on each backend.
std::vector<Platform> node_platforms();
/// Each backend on the shuffled network.
std::vector<Platform> shuffled_platforms();
/// Both of the lists above, and real networks with nodes of several sizes.
std::vector<Platform> all_platforms();

/// Matches a callable that throws an `Exception` whose message has all these parts.
template <class Exception, class... Parts>
auto throws(const Parts&... parts) {
  return testing::ThrowsMessage<Exception>(testing::AllOf(testing::_, testing::HasSubstr(parts)...));
}

}  // namespace ferry::test
