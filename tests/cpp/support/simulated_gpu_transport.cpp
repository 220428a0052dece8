// A thread for each rank plays the NIC of the simulated GPU-initiated transport.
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
struct RankMemory {
  Mapping memory;
  int64_t bytes;
  std::vector<uint64_t> words;
};

std::shared_ptr<RankMemory> make_rank_memory(int64_t bytes, int channels) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Error("no memory for a simulated transport");
  const Mapping mapping(static_cast<std::byte*>(memory), [bytes](std::byte* base) { munmap(base, bytes); });
  return std::make_shared<RankMemory>(
      RankMemory{mapping, bytes, std::vector<uint64_t>(size_t{Signal::kWordsPerChannel} * channels)});
}

class SimulatedGpuTransport final : public GpuTransport, public SimulatedPort {
 public:
  SimulatedGpuTransport(int rank, GpuTransportOptions options) : rank_(rank), options_(std::move(options)) {}

  bool maps(int /*rank*/) const override { return options_.maps; }

  SymmetricHeap allocate(const Group& group, int64_t bytes, int channels) override {
    std::shared_ptr<RankMemory> own;
    const std::vector<void*> all = agree(group, [&]() -> void* {
      own = make_rank_memory(bytes, channels);
      return &own;
    });
    SymmetricHeap heap{{}, static_cast<SimulatedPort*>(this)};
    agree(group, [&] {
      for (void* address : all) {
        const auto* theirs = static_cast<std::shared_ptr<RankMemory>*>(address);
        EXPECT_EQ((*theirs)->bytes, bytes);
        EXPECT_EQ((*theirs)->words.size(), own->words.size());
        memories_.push_back(*theirs);
        heap.mappings.push_back(options_.maps || theirs == &own ? (*theirs)->memory : nullptr);
      }
    });
    completed_.resize(size_t{kOutboxes} * channels);
    nic_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
    return heap;
  }

  void launch(const Device::Launch& /*launch*/) override { throw Error("a CPU rank has no kernels"); }
  std::string describe() const override { return "a simulated transport"; }

  void post(const PutDescriptor& request) override {
    if (options_.loses && options_.loses(request)) return;
    const std::scoped_lock lock(mutex_);
    queue_.push_back(request);
    changed_.notify_all();
  }

  bool has_reached(Signal signal) override {
    return HostMemory::load_flag(&memories_[rank_]->words.at(signal.word)) >= signal.count;
  }

  uint64_t flush(const Backlog& backlog) override {
    if (backlog.delivered >= backlog.wanted) return backlog.delivered;
    std::unique_lock lock(mutex_);
    if (options_.quiets) {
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
    std::minstd_rand random(options_.seed + 1);
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      // Now and then long enough for the warps to go round all outboxes.
      const auto delay = std::chrono::microseconds(random() % 32 == 0 ? 3000 : random() % 4 * 50);
      changed_.wait_for(lock, stop, delay, [] { return false; });
      if (stop.stop_requested()) return;
      const auto next = queue_.begin() + static_cast<int64_t>(random() % queue_.size());
      deliver(*next);
      queue_.erase(next);
      changed_.notify_all();
    }
  }

  void deliver(const PutDescriptor& request) {
    RankMemory& to = *memories_.at(request.rank);
    uint64_t* word = &to.words.at(request.signal.word);
    ASSERT_EQ(HostMemory::load_flag(word) + 1, request.signal.count);
    if (request.bytes > 0) {
      ASSERT_LE(request.to + request.bytes, to.bytes);
      std::memcpy(to.memory.get() + request.to, request.from, request.bytes);
      ++completed(request.channel, request.signal);
    }
    HostMemory::signal(word, request.signal.count);
  }

  const int rank_;
  const GpuTransportOptions options_;
  std::vector<std::shared_ptr<RankMemory>> memories_;  ///< Indexed by rank.
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<PutDescriptor> queue_;
  std::vector<uint64_t> completed_;  ///< [channel][outbox]
  std::jthread nic_;
};

}  // namespace

std::shared_ptr<Provider> make_simulated_gpu_transport(const GpuTransportOptions& options) {
  const auto open = [options](const Group& group) {
    return std::make_shared<SimulatedGpuTransport>(group.rank, options);
  };
  return std::make_shared<GpuTransportProvider>("simulated", std::vector<Nic>{{"mock0", ""}}, open);
}

}  // namespace ferry::test
