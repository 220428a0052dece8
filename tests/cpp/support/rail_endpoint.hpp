// A rail with its region, and a record of its events.
#pragma once

#include <sys/mman.h>

#include <array>
#include <chrono>
#include <functional>
#include <thread>

#include "net/transport.hpp"

namespace ferry::test {

/// Returns whether `done` came true in time. It is never called again once it has.
inline bool eventually(const std::function<bool()>& done, double seconds = 30) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

class RailEndpoint {
 public:
  /// Inaccessible pages lie on both sides of the region, so registering or touching more than it fails.
  RailEndpoint(Provider& provider, std::int64_t bytes, int max_arrivals = 1024)
      : mapping_(static_cast<std::byte*>(
                     mmap(nullptr, bytes + 2 * kMargin, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
                 [bytes](std::byte* start) { munmap(start, bytes + 2 * kMargin); }),
        memory_(mapping_.get() + kMargin, bytes) {
    if (mprotect(memory_.data(), bytes, PROT_READ | PROT_WRITE) != 0) throw Error("the test has no memory");
    rail = provider.open(provider.nics().front(), {memory_.data(), bytes}, max_arrivals);
  }

  std::span<std::byte> memory(std::int64_t offset, std::int64_t bytes) const {
    return memory_.subspan(offset, bytes);
  }

  void poll(std::size_t limit = 16) {
    std::array<Event, 16> events{};
    for (const Event& event : std::span(events).first(rail->poll(std::span(events).first(limit)))) {
      if (event.kind == Event::Kind::kDelivered) delivered.push_back(event.value);
      if (event.kind == Event::Kind::kFailed) failed.push_back(event.value);
      if (event.kind == Event::Kind::kArrived) {
        arrived.push_back(event.value);
        if (on_arrival) on_arrival(event.value);
      }
    }
  }

 private:
  static constexpr std::int64_t kMargin = 1 << 16;

  std::unique_ptr<std::byte, std::function<void(std::byte*)>> mapping_;
  std::span<std::byte> memory_;

 public:
  std::unique_ptr<Rail> rail;  // After the memory, which must outlive it.
  std::vector<std::uint32_t> delivered, failed, arrived;
  std::function<void(std::uint32_t tag)> on_arrival;
};

}  // namespace ferry::test
