// The rails of the shuffled network, which copy between regions in this process.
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
  ShuffledRail(int rank, ShuffleOptions options, const Region& region, int max_arrivals)
      : rank_(rank), options_(std::move(options)), random_(options_.seed), port_(std::make_shared<Port>()) {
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
    EXPECT_LT(std::ssize(in_flight_), max_in_flight_);
    EXPECT_GE(write.bytes, 16);
    if (one_in(8)) return false;
    in_flight_.emplace(Clock::now() + delay(), PendingWrite{write, std::nullopt});
    return true;
  }

  /// The source is read only when a write is delivered, and its event comes later still.
  std::size_t poll(std::span<Event> events) override {
    size_t count = 0;
    while (count < events.size() && !in_flight_.empty() && in_flight_.begin()->first <= Clock::now()) {
      PendingWrite pending = in_flight_.extract(in_flight_.begin()).mapped();
      if (pending.outcome) {
        events[count++] = {*pending.outcome, pending.write.cookie};
        continue;
      }
      pending.outcome = deliver(pending.write) ? Event::Kind::kDelivered : Event::Kind::kFailed;
      in_flight_.emplace(Clock::now() + delay(), pending);
    }
    const std::scoped_lock lock(port_->mutex);
    for (; count < events.size() && !port_->tags.empty(); port_->tags.pop_front()) {
      events[count++] = {Event::Kind::kArrived, port_->tags.front()};
    }
    return count;
  }

 private:
  struct PendingWrite {
    Write write;
    std::optional<Event::Kind> outcome;
  };

  bool one_in(unsigned count) { return random_() % count == 0; }
  Clock::duration delay() { return std::chrono::microseconds(random_() % (one_in(16) ? 3000 : 100)); }

  bool deliver(const Write& write) {
    Port& port = *peers_.at(write.peer);
    if (write.from + write.bytes > port_->region.bytes || write.to + write.bytes > port.region.bytes) {
      ADD_FAILURE() << "a write leaves its region";
      return false;
    }
    NetPacket packet{rank_, write.tag, std::vector<std::byte>(write.bytes)};
    options_.copy(packet.bytes.data(), port_->region.base + write.from, write.bytes);
    if (options_.tamper) options_.tamper(packet);
    const std::scoped_lock lock(delivery_mutex, port.mutex);
    if (packet.fails || !port.open) return false;
    options_.copy(port.region.base + write.to, packet.bytes.data(), write.bytes);
    port.tags.push_back(packet.tag);
    EXPECT_LE(port.tags.size(), port.max_arrivals);
    return true;
  }

  static inline std::mutex mutex;
  static inline std::map<std::string, std::weak_ptr<Port>> ports;
  /// All rails of a rank share the bytes that a bare tag's write goes to.
  static inline std::mutex delivery_mutex;

  const int rank_;
  const ShuffleOptions options_;
  std::minstd_rand random_;
  const int max_in_flight_ = 1 + static_cast<int>(random_() % 16);
  std::shared_ptr<Port> port_;
  std::string address_;
  std::vector<std::shared_ptr<Port>> peers_;
  std::multimap<Clock::time_point, PendingWrite> in_flight_;
};

std::vector<Nic> mock_nics(int count) {
  std::vector<Nic> nics(count);
  for (int i = 0; i < count; ++i) nics[i] = {concat("mock", i), "", 100, true, true};
  return nics;
}

class ShuffledProvider final : public Provider {
 public:
  ShuffledProvider(int rank, ShuffleOptions options)
      : Provider("shuffled", mock_nics(options.rails)), rank_(rank), options_(std::move(options)) {}

  std::unique_ptr<Rail> open(const Nic& /*nic*/, const Region& region, int max_arrivals) override {
    options_.seed = options_.seed * 31 + 7;
    return std::make_unique<ShuffledRail>(rank_, options_, region, max_arrivals);
  }

 private:
  int rank_;
  ShuffleOptions options_;
};

}  // namespace

std::shared_ptr<Provider> make_shuffled_provider(int rank, ShuffleOptions options) {
  return std::make_shared<ShuffledProvider>(rank, std::move(options));
}

}  // namespace ferry::test
