// A warp on a CPU: its lanes are coroutines of one thread, which take turns between collective calls.
#pragma once

#include <algorithm>
#include <array>
#include <barrier>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "backend/cpu/host_memory.hpp"
#include "common/packet.hpp"
#include "support/coroutine.hpp"
#include "support/simulated_gpu_transport.hpp"

namespace ferry::test {

/// What the warps of a block share.
class SimulatedBlock {
 public:
  explicit SimulatedBlock(int warps_per_block) : bits_(warps_per_block), barrier_(warps_per_block) {}

  int warps_per_block() const { return static_cast<int>(bits_.size()); }
  std::byte* scratch() { return scratch_.data(); }

  bool sync_block(int warp_in_block, bool bit) {
    bits_[warp_in_block] = bit ? 1 : 0;
    barrier_.arrive_and_wait();
    const bool all = std::count(bits_.begin(), bits_.end(), 0) == 0;
    barrier_.arrive_and_wait();
    return all;
  }

 private:
  std::vector<int> bits_;
  std::barrier<> barrier_;
  std::vector<std::byte> scratch_ = std::vector<std::byte>(kScratchBytes, std::byte{0xa5});
};

template <int kCount>
class SimulatedWarp : public HostMemory {
 public:
  static constexpr int kLanes = kCount;
  static constexpr uint32_t kPollsPerCheck = 4;
  static constexpr uint32_t kFastPathPolls = 24;

  SimulatedWarp(SimulatedBlock& shared, int warp_in_block, int block_index, int num_blocks, unsigned seed)
      : shared_(shared),
        warp_in_block_(warp_in_block),
        block_index_(block_index),
        num_blocks_(num_blocks),
        random_(seed) {
    active_blocks_.fill(num_blocks);
  }

  /// Runs `body` in every lane. The lanes go in a new order each time, which shows a missing `sync`.
  void run(const std::function<void()>& body) {
    if constexpr (kLanes == 1) return body();
    body_ = &body;
    std::array<int, kLanes> order{};
    std::iota(order.begin(), order.end(), 0);
    do {
      std::shuffle(order.begin(), order.end(), random_);
      for (const int lane : order) lanes_[lane_ = lane].resume(run_lane, this);
      if (std::count(calls_.begin(), calls_.end(), calls_[0]) != kLanes) {
        std::fputs("the lanes of a warp made different collective calls\n", stderr);
        std::abort();
      }
      posted_ = posting_;
    } while (calls_[0] != Call::kExit);
  }

  int lane() const { return lane_; }
  int warp_in_block() const { return warp_in_block_; }
  int warps_per_block() const { return shared_.warps_per_block(); }
  int block_index() const { return block_index_; }
  int num_blocks() const { return num_blocks_; }
  int index() const { return warp_in_block_ * active_blocks_[lane_] + block_index_; }
  int num_warps() const { return warps_per_block() * active_blocks_[lane_]; }
  bool use_blocks(int num_blocks) {
    active_blocks_[lane_] = num_blocks;
    return block_index_ < num_blocks;
  }
  std::byte* scratch() const { return shared_.scratch(); }
  /// Launches of three blocks have too little for the fast path of planning.
  int32_t scratch_bytes() const { return num_blocks_ < 3 ? kScratchBytes : 0; }
  bool sync_block(bool bit) {
    const bool all = ballot(!bit) == 0;
    return shuffle(lane_ == 0 && shared_.sync_block(warp_in_block_, all), 0);
  }

  void sync() { post(Call::kSync, 0); }
  void acquire() { post(Call::kAcquire, 0); }
  void release() { post(Call::kRelease, 0); }
  void release_loads() { release(); }
  uint32_t ballot(bool bit) {
    post(Call::kBallot, int32_t{bit});
    return lanes_with(1);
  }
  uint32_t match(int32_t key) {
    post(Call::kMatch, key);
    return lanes_with(key);
  }
  template <class T>
  T shuffle(T value, int from) {
    post(Call::kShuffle, value);
    return posted<T>(from);
  }

  template <class T>
  static T add(T* word, T amount) {
    return std::atomic_ref(*word).fetch_add(amount, std::memory_order_relaxed);
  }
  static uint32_t set_bits(uint32_t* word, uint32_t bits) {
    return std::atomic_ref(*word).fetch_or(bits, std::memory_order_relaxed);
  }

  void put(const void* port, const PutDescriptor& put_descriptor) {
    sync();
    if (lane_ == 0) SimulatedPort::at(port).post(put_descriptor);
    sync();
  }
  static void advance(const void* port, int32_t rank, Signal signal) {
    SimulatedPort::at(port).post({rank, 0, nullptr, 0, 0, signal});
  }
  static bool has_reached(const void* port, Signal signal) {
    return SimulatedPort::at(port).has_reached(signal);
  }
  uint64_t flush(const void* port, const Backlog& backlog) {
    sync();
    return SimulatedPort::at(port).flush(backlog);
  }

  static void wake_peers() {}
  void idle(uint32_t polls) const {
    if (lane_ != 0) return;
    if (polls < 16) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  void fill(std::byte* to, uint8_t byte, int64_t bytes) const {
    for (int64_t i = lane_; i < bytes; i += kLanes) to[i] = std::byte{byte};
  }
  void copy(void* to, const void* from, int64_t bytes) const {
    if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0) std::abort();
    for (int64_t i = int64_t{lane_} * 16; i < bytes; i += int64_t{kLanes} * 16) {
      std::memcpy(static_cast<std::byte*>(to) + i, static_cast<const std::byte*>(from) + i, 16);
    }
  }

 private:
  enum class Call { kSync, kAcquire, kRelease, kBallot, kMatch, kShuffle, kExit };
  using Value = std::array<std::byte, 32>;

  static void run_lane(void* self) {
    for (auto& warp = *static_cast<SimulatedWarp*>(self);; warp.post(Call::kExit, 0)) (*warp.body_)();
  }

  template <class T>
  void post(Call call, const T& value) {
    static_assert(sizeof(T) <= sizeof(Value));
    std::memcpy((kLanes == 1 ? posted_ : posting_)[lane_].data(), &value, sizeof value);
    calls_[lane_] = call;
    if constexpr (kLanes > 1) lanes_[lane_].yield();
  }

  template <class T>
  T posted(int lane) const {
    T value;
    std::memcpy(&value, posted_.at(lane).data(), sizeof value);
    return value;
  }

  uint32_t lanes_with(int32_t key) const {
    uint32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      bits |= static_cast<uint32_t>(posted<int32_t>(lane) == key) << lane;
    }
    return bits;
  }

  SimulatedBlock& shared_;
  int warp_in_block_;
  int block_index_;
  int num_blocks_;
  std::array<int, kLanes> active_blocks_{};
  std::minstd_rand random_;
  int lane_ = 0;
  const std::function<void()>* body_ = nullptr;
  std::array<Coroutine, kLanes == 1 ? 0 : kLanes> lanes_;
  std::array<Call, kLanes> calls_{};
  std::array<Value, kLanes> posting_{};
  std::array<Value, kLanes> posted_{};
};

}  // namespace ferry::test
