// A rail in a process of its own, which a test may kill.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

#include "support/station.hpp"

namespace ferry::test {

/// It answers the first arrival by writing its first `kBytes` to `kAnswerOffset`, and then stops polling.
/// It is this executable started anew, because a forked child cannot use its parent's RDMA devices.
class Echo {
 public:
  static constexpr std::int64_t kBytes = 64;
  static constexpr std::int64_t kAnswerOffset = 2048;
  /// With this and a provider's name as arguments, `main` must call `serve`.
  static constexpr const char* kOption = "--echo";

  [[noreturn]] static void serve(const std::string& provider);

  explicit Echo(const std::string& provider);
  Echo(const Echo&) = delete;
  ~Echo();

  const std::string& address() const { return address_; }
  /// Connects both ends, and returns what `station` calls this one.
  int connect(Station& station) const;
  bool stopped() const;
  void kill();

 private:
  pid_t process_ = 0;
  int socket_ = -1;
  std::string address_;
};

/// Those in /dev/shm whose name starts with what `address` holds.
int count_files(const std::string& address);

}  // namespace ferry::test
