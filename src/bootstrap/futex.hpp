// A futex on which a CPU rank or a proxy sleeps, and which other threads and processes can wake.
//
// A sleeper arms its word, polls once more, and sleeps only if the word is still armed. A waker signals and
// then disarms the word. Both use an atomic exchange, so one of them comes first: either the poll sees the
// signal, or the waker sees the sleeper.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <ctime>

namespace ferry::futex {

inline void arm(uint32_t& word) { std::atomic_ref(word).exchange(1); }

/// Sleeps for less than a second. Returns whether it was woken.
inline bool sleep(uint32_t& word, int64_t nanoseconds) {
  const timespec limit{0, nanoseconds};
  syscall(SYS_futex, &word, FUTEX_WAIT, 1, &limit, nullptr, 0);
  return std::atomic_ref(word).exchange(0) == 0;
}

inline void wake(uint32_t& word) {
  if (std::atomic_ref(word).exchange(0) != 0) syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

}  // namespace ferry::futex
