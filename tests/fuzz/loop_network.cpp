// The rails of the fuzzers' in-process network.
#include "loop_network.hpp"

#include "input.hpp"

namespace ferry::fuzz {

class LoopNetwork::LoopRail final : public Rail {
 public:
  LoopRail(LoopNetwork& network, int rank, const Region& region) : network_(network), rank_(rank) {
    reset({region, {}});
  }
  LoopRail(const LoopRail&) = delete;
  ~LoopRail() override { reset({}); }

  std::string address() const override { return {static_cast<char>(rank_)}; }
  int connect(const std::string& address) override {
    if (address.size() != 1 || static_cast<std::uint8_t>(address[0]) >= network_.ports_.size()) {
      throw Error("no rail has this address");
    }
    return static_cast<std::uint8_t>(address[0]);
  }

  std::int64_t max_write_bytes() const override { return std::int64_t{1} << 30; }
  int max_in_flight() const override { return 16; }
  std::string last_failure() const override { return "the peer has no such memory"; }

  bool write(const Write& write) override {
    const std::scoped_lock lock(network_.mutex_);
    Port& here = network_.ports_[rank_];
    Port& there = network_.ports_.at(write.peer);
    require(write.from >= 0 && write.to >= 0 && write.bytes >= 16 &&
                write.from + write.bytes <= here.region.bytes,
            "a write has 16 bytes or more, from its own region");
    const bool fits = write.to + write.bytes <= there.region.bytes;
    here.events.push_back({fits ? Event::Kind::kDelivered : Event::Kind::kFailed, write.cookie});
    if (!fits) return true;

    Arrival arrival{rank_, write.peer, std::span(there.region.base + write.to, write.bytes), {write.tag}};
    std::memmove(arrival.bytes.data(), here.region.base + write.from, write.bytes);
    if (network_.tamper_) network_.tamper_(arrival);
    for (const std::uint32_t tag : arrival.tags) there.events.push_back({Event::Kind::kArrived, tag});
    return true;
  }

  std::size_t poll(std::span<Event> events) override {
    const std::scoped_lock lock(network_.mutex_);
    std::deque<Event>& waiting = network_.ports_[rank_].events;
    std::size_t count = 0;
    for (; count < events.size() && !waiting.empty(); waiting.pop_front()) events[count++] = waiting.front();
    return count;
  }

 private:
  void reset(Port port) {
    const std::scoped_lock lock(network_.mutex_);
    network_.ports_[rank_] = std::move(port);
  }

  LoopNetwork& network_;
  int rank_;
};

class LoopNetwork::LoopProvider final : public Provider {
 public:
  LoopProvider(LoopNetwork& network, int rank)
      : Provider("loop", {{"loop0", "", 100, true}}), network_(network), rank_(rank) {}

  std::unique_ptr<Rail> open(const Nic& /*nic*/, const Region& region, int /*max_arrivals*/) override {
    return std::make_unique<LoopRail>(network_, rank_, region);
  }

 private:
  LoopNetwork& network_;
  int rank_;
};

std::shared_ptr<Provider> LoopNetwork::provider_of(int rank) {
  return std::make_shared<LoopProvider>(*this, rank);
}

}  // namespace ferry::fuzz
