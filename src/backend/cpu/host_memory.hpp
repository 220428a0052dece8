// The memory operations of a `Warp` that runs on a CPU. Each flag access carries its own ordering,
// which costs nothing on x86 and which ThreadSanitizer can follow.
#pragma once

#include <atomic>
#include <chrono>

#include "common/portable.hpp"

namespace ferry {

struct HostMemory {
  template <class Word>
  static Word load_flag(const Word* flag) {
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
  }
  static void signal(uint64_t* flag, uint64_t value) {
    std::atomic_ref(*flag).store(value, std::memory_order_release);
  }
  static uint64_t arrive(uint64_t* counter) {
    return std::atomic_ref(*counter).fetch_add(1, std::memory_order_acq_rel);
  }
  static uint64_t swap(uint64_t* word, uint64_t value) {
    return std::atomic_ref(*word).exchange(value, std::memory_order_relaxed);
  }
  static bool claim(uint64_t* word) {
    return std::atomic_ref(*word).exchange(1, std::memory_order_acquire) == 0;
  }

  template <class T>
  static T load(const T* record) {
    return *record;
  }
  template <class T>
  static void store(T* to, const T& record) {
    *to = record;
  }

  static void prefetch_line(const void* /*memory*/) {}
  static void prefetch(const void* /*memory*/, int32_t /*bytes*/) {}

  static int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
};

}  // namespace ferry
