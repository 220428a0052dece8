// A transport within this process whose writes arrive at once, so that a fuzzer's run is short.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "net/transport.hpp"

namespace ferry::fuzz {

/// A write that has arrived, and whose tags are about to be queued.
struct Arrival {
  int sender = 0;
  int receiver = 0;
  std::span<std::byte> bytes;
  std::vector<std::uint32_t> tags;
};

/// It must outlive its rails.
class LoopNetwork {
 public:
  using Tamper = std::function<void(Arrival&)>;

  LoopNetwork(int ranks, Tamper tamper) : ports_(ranks), tamper_(std::move(tamper)) {}

  std::shared_ptr<Provider> provider_of(int rank);

 private:
  class LoopRail;
  class LoopProvider;

  struct Port {
    Region region;  ///< Empty while no rail is open.
    std::deque<Event> events;
  };

  std::mutex mutex_;
  std::vector<Port> ports_;
  Tamper tamper_;
};

}  // namespace ferry::fuzz
