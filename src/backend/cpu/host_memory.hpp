// The memory operations of a `Warp` that runs on a CPU. Each flag access carries its own ordering,
// which costs nothing on x86 and which ThreadSanitizer can follow.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <chrono>

#include "common/records.hpp"
#include "common/tagged.hpp"

namespace ferry {

struct HostMemory {
  template <class Word>
  static Word load_flag(const Word* flag) {
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
  }
  static CallHeader load_flag(const CallHeader* flag) { return load_atomic(flag); }
  static void signal(uint64_t* flag, uint64_t value) {
    std::atomic_ref(*flag).store(value, std::memory_order_release);
  }
  static uint64_t arrive(uint64_t* counter, uint64_t amount) {
    return std::atomic_ref(*counter).fetch_add(amount, std::memory_order_acq_rel);
  }
  static uint64_t arrive_after_loads(uint64_t* counter, uint64_t amount) { return arrive(counter, amount); }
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

  template <class T>
  static Bits<T> load_bits(const T* record) {
    return bits_as<Bits<T>>(*record);
  }

  template <class T>
  static T load_once(const T* unit) {
    return *unit;
  }
  template <class T>
  static T load_last(const T* unit) {
    return *unit;
  }
  template <class T>
  static void store_once(T* to, const T& unit) {
    *to = unit;
  }
  template <class T>
  static void store_last(T* to, const T& unit) {
    *to = unit;
  }

  /// Not every CPU has atomic accesses of 16 bytes. The second half is written last and read first, and
  /// nothing changes the first half while the second is valid.
  template <class T>
  static T load_atomic(const T* record) {
    const auto* words = reinterpret_cast<const uint64_t*>(record);
    const uint64_t second = load_flag(words + 1);
    return std::bit_cast<T>(std::array{__atomic_load_n(words, __ATOMIC_RELAXED), second});
  }
  template <class T>
  static void store_atomic(T* to, const T& record) {
    const auto words = std::bit_cast<std::array<uint64_t, 2>>(record);
    __atomic_store_n(reinterpret_cast<uint64_t*>(to), words[0], __ATOMIC_RELAXED);
    signal(reinterpret_cast<uint64_t*>(to) + 1, words[1]);
  }

  static void release_earlier_kernels() {}
  static void let_next_kernel_start() {}
  static void await_previous_kernel() {}
  static void discard_line(const void* /*memory*/) {}
  static void prefetch_line(const void* /*memory*/) {}
  static void prefetch_range(const void* /*memory*/, int32_t /*bytes*/) {}
  static void prefetch(const void* /*memory*/, int32_t /*bytes*/) {}

  static int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
};

}  // namespace ferry
