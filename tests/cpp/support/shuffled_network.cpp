#include "support/shuffled_network.hpp"

#include <gtest/gtest.h>

#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <random>

#include "common/text.hpp"

namespace ferry::test {
namespace {

using Clock = std::chrono::steady_clock;

/// What other rails touch. It outlives its rail.
struct Port {
  std::mutex mutex;
  bool open = true;
  Region region;
  size_t max_arrivals = 0;
  std::deque<std::uint32_t> tags;
};

class ShuffledRail final : public Rail {
 public:
  ShuffledRail(int rank, Weather weather, const Region& region, int max_arrivals)
      : rank_(rank), weather_(std::move(weather)), random_(weather_.seed), port_(std::make_shared<Port>()) {
    port_->region = region;
    port_->max_arrivals = max_arrivals;
    const std::scoped_lock lock(mutex);
    address_ = std::to_string(ports.size());
    ports[address_] = port_;
  }
  ShuffledRail(const ShuffledRail&) = delete;
  ~ShuffledRail() override {
    const std::scoped_lock lock(port_->mutex);
    port_->open = false;
  }

  std::string address() const override { return address_; }
  int connect(const std::string& address) override {
    const std::scoped_lock lock(mutex);
    peers_.push_back(ports.at(address).lock());
    return static_cast<int>(peers_.size()) - 1;
  }

  std::int64_t max_write_bytes() const override { return std::int64_t{1} << 30; }
  int max_in_flight() const override { return max_in_flight_; }
  std::string last_failure() const override { return "the cable is cut"; }

  bool write(const Write& write) override {
    EXPECT_LT(std::ssize(flying_), max_in_flight_);
    EXPECT_GE(write.bytes, 16);
    if (one_in(8)) return false;
    flying_.emplace(Clock::now() + delay(), Flight{write, std::nullopt});
    return true;
  }

  /// The source is read only when a write lands, and its event comes later still.
  std::size_t poll(std::span<Event> events) override {
    size_t count = 0;
    while (count < events.size() && !flying_.empty() && flying_.begin()->first <= Clock::now()) {
      Flight flight = flying_.extract(flying_.begin()).mapped();
      if (flight.outcome) {
        events[count++] = {*flight.outcome, flight.write.cookie};
        continue;
      }
      flight.outcome = land(flight.write) ? Event::Kind::kDelivered : Event::Kind::kFailed;
      flying_.emplace(Clock::now() + delay(), flight);
    }
    const std::scoped_lock lock(port_->mutex);
    for (; count < events.size() && !port_->tags.empty(); port_->tags.pop_front()) {
      events[count++] = {Event::Kind::kArrived, port_->tags.front()};
    }
    return count;
  }

 private:
  struct Flight {
    Write write;
    std::optional<Event::Kind> outcome;
  };

  bool one_in(unsigned count) { return random_() % count == 0; }
  Clock::duration delay() { return std::chrono::microseconds(random_() % (one_in(16) ? 3000 : 100)); }

  bool land(const Write& write) {
    Port& port = *peers_.at(write.peer);
    if (write.from + write.bytes > port_->region.bytes || write.to + write.bytes > port.region.bytes) {
      ADD_FAILURE() << "a write leaves its region";
      return false;
    }
    NetPacket packet{rank_, write.tag, std::vector<std::byte>(write.bytes)};
    weather_.copy(packet.bytes.data(), port_->region.base + write.from, write.bytes);
    if (weather_.tamper) weather_.tamper(packet);
    const std::scoped_lock lock(landing, port.mutex);
    if (packet.fails || !port.open) return false;
    weather_.copy(port.region.base + write.to, packet.bytes.data(), write.bytes);
    port.tags.push_back(packet.tag);
    EXPECT_LE(port.tags.size(), port.max_arrivals);
    return true;
  }

  static inline std::mutex mutex;
  static inline std::map<std::string, std::weak_ptr<Port>> ports;
  /// All rails of a rank share the bytes that a tag's write lands on.
  static inline std::mutex landing;

  const int rank_;
  const Weather weather_;
  std::minstd_rand random_;
  const int max_in_flight_ = 1 + static_cast<int>(random_() % 16);
  std::shared_ptr<Port> port_;
  std::string address_;
  std::vector<std::shared_ptr<Port>> peers_;
  std::multimap<Clock::time_point, Flight> flying_;
};

class ShuffledProvider final : public Provider {
 public:
  ShuffledProvider(int rank, Weather weather) : rank_(rank), weather_(std::move(weather)) {}

  std::string name() const override { return "shuffled"; }
  std::vector<Nic> nics() const override {
    std::vector<Nic> nics(weather_.rails);
    for (int i = 0; i < weather_.rails; ++i) nics[i] = {concat("mock", i), "", 100, true, true};
    return nics;
  }
  std::unique_ptr<Rail> open(const Nic& /*nic*/, const Region& region, int max_arrivals) override {
    weather_.seed = weather_.seed * 31 + 7;
    return std::make_unique<ShuffledRail>(rank_, weather_, region, max_arrivals);
  }

 private:
  int rank_;
  Weather weather_;
};

}  // namespace

std::shared_ptr<Provider> make_shuffled_provider(int rank, Weather weather) {
  return std::make_shared<ShuffledProvider>(rank, std::move(weather));
}

}  // namespace ferry::test
