#include "support/simulated_gpu_transport.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <condition_variable>
#include <random>
#include <thread>

#include "backend/cpu/host_memory.hpp"
#include "bootstrap/agree.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"

namespace ferry::test {
namespace {

/// One rank's memory and signals, which last while any peer may write to them.
struct Premises {
  Mapping memory;
  int64_t bytes;
  std::vector<uint64_t> words;
};

std::shared_ptr<Premises> make_premises(int64_t bytes, int channels) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Error("no memory for a simulated courier");
  const Mapping mapping(static_cast<std::byte*>(memory), [bytes](std::byte* base) { munmap(base, bytes); });
  return std::make_shared<Premises>(
      Premises{mapping, bytes, std::vector<uint64_t>(size_t{Signal::kWordsPerChannel} * channels)});
}

class SimulatedCourier final : public Courier, public SimulatedPort {
 public:
  SimulatedCourier(int rank, CourierHabits habits) : rank_(rank), habits_(std::move(habits)) {}

  bool maps(int /*rank*/) const override { return habits_.maps; }

  Depot allocate(const Group& group, int64_t bytes, int channels) override {
    std::shared_ptr<Premises> own;
    const std::vector<void*> all = agree(group, [&]() -> void* {
      own = make_premises(bytes, channels);
      return &own;
    });
    Depot depot{{}, static_cast<SimulatedPort*>(this)};
    agree(group, [&] {
      for (void* address : all) {
        const auto* theirs = static_cast<std::shared_ptr<Premises>*>(address);
        EXPECT_EQ((*theirs)->bytes, bytes);
        EXPECT_EQ((*theirs)->words.size(), own->words.size());
        premises_.push_back(*theirs);
        depot.mappings.push_back(habits_.maps || theirs == &own ? (*theirs)->memory : nullptr);
      }
    });
    completed_.resize(size_t{kOutboxes} * channels);
    nic_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
    return depot;
  }

  void launch(const Device::Launch& /*launch*/) override { throw Error("a CPU rank has no kernels"); }
  std::string describe() const override { return "a simulated courier"; }

  void post(const Shipment& shipment) override {
    if (habits_.loses && habits_.loses(shipment)) return;
    const std::scoped_lock lock(mutex_);
    queue_.push_back(shipment);
    changed_.notify_all();
  }

  bool has_reached(Signal signal) override {
    return HostMemory::observe(&premises_[rank_]->words.at(signal.word)) >= signal.count;
  }

  uint64_t settle(const Backlog& backlog) override {
    if (backlog.delivered >= backlog.wanted) return backlog.delivered;
    std::unique_lock lock(mutex_);
    if (habits_.quiets) {
      EXPECT_TRUE(changed_.wait_for(lock, std::chrono::seconds(60), [&] { return queue_.empty(); }));
      return backlog.posted;
    }
    uint64_t message = backlog.delivered;
    while (message < backlog.wanted &&
           completed(backlog.channel, Signal::arrival(0, message)) > message / kOutboxes) {
      ++message;
    }
    return message;
  }

 private:
  uint64_t& completed(int32_t channel, Signal signal) {
    return completed_.at(channel * kOutboxes + signal.queue());
  }

  void run(const std::stop_token& stop) {
    std::minstd_rand random(habits_.seed + 1);
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      // Now and then long enough for the workers to go round all outboxes.
      const auto delay = std::chrono::microseconds(random() % 32 == 0 ? 3000 : random() % 4 * 50);
      changed_.wait_for(lock, stop, delay, [] { return false; });
      if (stop.stop_requested()) return;
      const auto next = queue_.begin() + static_cast<int64_t>(random() % queue_.size());
      deliver(*next);
      queue_.erase(next);
      changed_.notify_all();
    }
  }

  void deliver(const Shipment& shipment) {
    Premises& to = *premises_.at(shipment.rank);
    uint64_t* word = &to.words.at(shipment.signal.word);
    ASSERT_EQ(HostMemory::observe(word) + 1, shipment.signal.count);
    if (shipment.bytes > 0) {
      ASSERT_LE(shipment.to + shipment.bytes, to.bytes);
      std::memcpy(to.memory.get() + shipment.to, shipment.from, shipment.bytes);
      ++completed(shipment.channel, shipment.signal);
    }
    HostMemory::signal(word, shipment.signal.count);
  }

  const int rank_;
  const CourierHabits habits_;
  std::vector<std::shared_ptr<Premises>> premises_;  ///< By rank.
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Shipment> queue_;
  std::vector<uint64_t> completed_;  ///< [channel][outbox]
  std::jthread nic_;
};

class SimulatedCourierProvider final : public CourierProvider {
 public:
  explicit SimulatedCourierProvider(CourierHabits habits) : habits_(std::move(habits)) {}

  std::string name() const override { return "simulated"; }
  std::vector<Nic> nics() const override { return {{"mock0", ""}}; }
  std::shared_ptr<Courier> open_courier(const Group& group) override {
    return std::make_shared<SimulatedCourier>(group.rank, habits_);
  }

 private:
  CourierHabits habits_;
};

}  // namespace

std::shared_ptr<Provider> make_simulated_courier(const CourierHabits& habits) {
  return std::make_shared<SimulatedCourierProvider>(habits);
}

}  // namespace ferry::test
