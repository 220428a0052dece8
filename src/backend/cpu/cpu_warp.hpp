// The `Warp` of the CPU backend: the calling thread, as a rank's only warp, with one lane.
#pragma once

#include <cstring>
#include <functional>
#include <utility>

#include "backend/cpu/host_memory.hpp"
#include "common/calls.hpp"

namespace ferry {

inline uint32_t& futex_of(const Node& node, int rank) {
  return at_offset<Control>(node.windows[rank], 0)->asleep;
}

/// A waiting rank sleeps on a futex in its window. Waking is put off for a few signals, so that a
/// sleeper wakes to a run of rows, but never past a wait or the end of the step.
class CpuWarp : public HostMemory {
 public:
  static constexpr int kLanes = 1;
  static constexpr uint32_t kPollsPerCheck = 1;

  /// `spins`: how often a wait polls before it sleeps. `on_wait` runs after a sleep that no peer ended.
  CpuWarp(const Node& node, uint32_t spins, std::byte* scratch, const std::function<void()>& on_wait)
      : node_(node), spins_(spins), scratch_(scratch), on_wait_(on_wait) {}
  CpuWarp(const CpuWarp&) = delete;
  ~CpuWarp() { wake_peers(); }

  static int lane() { return 0; }
  static int index() { return 0; }
  static int num_warps() { return 1; }
  static int block_index() { return 0; }
  static int num_blocks() { return 1; }
  static int warp_in_block() { return 0; }
  static int warps_per_block() { return 1; }
  static bool use_blocks(int /*num_blocks*/) { return true; }
  static bool sync_block(bool bit) { return bit; }
  std::byte* scratch() const { return scratch_; }

  static void sync() {}
  static uint32_t ballot(bool bit) { return bit ? 1 : 0; }
  static uint32_t match(int32_t /*key*/) { return 1; }
  template <class T>
  static T shuffle(const T& value, int /*lane*/) {
    return value;
  }

  static void acquire() {}
  static void release() {}
  static void release_loads() {}
  void signal(uint64_t* flag, uint64_t value) {
    HostMemory::signal(flag, value);
    if (++unannounced_ >= kSignalsPerWake + node_.ranks) wake_peers();
  }
  template <class T>
  void store_atomic(T* to, const T& record) {
    HostMemory::store_atomic(to, record);
    unannounced_ = max(unannounced_, 1);
  }
  template <class T>
  static T add(T* word, T amount) {
    return std::exchange(*word, *word + amount);
  }
  static uint32_t set_bits(uint32_t* word, uint32_t bits) { return std::exchange(*word, *word | bits); }

  void wake_peers();
  void idle(uint32_t polls);

  static void fill(std::byte* to, uint8_t byte, int64_t bytes) {
    if (bytes > 0) std::memset(to, byte, bytes);
  }
  static void copy(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

 private:
  static constexpr int kSignalsPerWake = 32;

  const Node& node_;
  uint32_t spins_;
  std::byte* scratch_;
  const std::function<void()>& on_wait_;
  int unannounced_ = 0;
  bool armed_ = false;
};

}  // namespace ferry
