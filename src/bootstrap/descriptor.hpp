// Owns file descriptors, and passes them between the processes of one host so that they can map each other's
// windows.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <random>
#include <string_view>
#include <utility>

namespace ferry {

/// Throws an `Error` that names `call` and `errno`.
[[noreturn]] void throw_system_error(std::string_view call, std::string_view remedy = {});

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// A Unix socket in the abstract namespace, which leaves no file behind. It exchanges descriptors only with
/// processes of the same user.
class DescriptorSocket {
 public:
  struct Received {
    int sender;
    Descriptor descriptor;
  };

  explicit DescriptorSocket(double timeout_seconds);

  std::uint64_t address() const { return address_; }
  /// This does not wait for the receiver.
  void send(std::uint64_t address, int sender, const Descriptor& descriptor) const;
  Received receive() const;

 private:
  Descriptor open_socket() const;

  double timeout_seconds_;
  std::uint64_t address_;
  Descriptor listener_;
};

inline std::uint64_t random_word() {
  std::random_device device;
  return std::uint64_t{device()} << 32 | device();
}

/// The id is equal for the threads of one process.
inline std::uint64_t process_id() {
  // The random part tells containers apart, and the pid tells forked children apart.
  static const std::uint64_t kRandom = random_word();
  return kRandom + static_cast<std::uint64_t>(getpid());
}

}  // namespace ferry
