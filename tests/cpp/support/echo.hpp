// A rail in a process of its own, which a test may kill.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

#include "support/rail_endpoint.hpp"

namespace ferry::test {

/// The child is this executable started anew, because a forked child cannot use its parent's RDMA devices.
class PeerProcess {
 public:
  /// With `option` and the provider's name as arguments, `main` must call the subclass's `serve`.
  PeerProcess(const char* option, const std::string& provider);
  PeerProcess(const PeerProcess&) = delete;
  ~PeerProcess();

  const std::string& address() const { return address_; }
  /// Connects both ends, and returns the peer number by which `endpoint` knows the child.
  int connect(RailEndpoint& endpoint) const;
  /// Whether its writes were delivered, after which it no longer polls.
  bool stopped() const;
  void kill();

 private:
  pid_t process_ = 0;
  int socket_ = -1;
  std::string address_;
};

/// It answers the first arrival by writing its first `kBytes` to `kAnswerOffset`.
class Echo : public PeerProcess {
 public:
  static constexpr std::int64_t kBytes = 64;
  static constexpr std::int64_t kAnswerOffset = 2048;
  static constexpr const char* kOption = "--echo";

  [[noreturn]] static void serve(const std::string& provider);

  explicit Echo(const std::string& provider) : PeerProcess(kOption, provider) {}
};

/// It answers the first arrival with `kWrites` writes, whose tags count up from that arrival's tag. Each goes
/// to `tag * kBytes`, and is filled with `content(tag)`.
class Sender : public PeerProcess {
 public:
  static constexpr std::uint32_t kWrites = 200;
  static constexpr std::int64_t kBytes = 16384;
  static constexpr const char* kOption = "--send";

  static std::byte content(std::uint32_t tag) { return static_cast<std::byte>(1 + tag % 255); }
  [[noreturn]] static void serve(const std::string& provider);

  explicit Sender(const std::string& provider) : PeerProcess(kOption, provider) {}
};

/// Counts the files in /dev/shm that belong to the rail with this address.
int count_files(const std::string& address);

}  // namespace ferry::test
