#include "devices/cpu/thread_team.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace ferry {
namespace {

uint32_t& futex_of(const Node& node, int rank) { return at_offset<Control>(node.windows[rank], 0)->asleep; }

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

// A sleeper sets its word, polls once more, and sleeps only if the word is still set. A waker signals
// and then clears the word. Both use an exchange, so one of them comes first: either the poll sees the
// signal, or the waker sees the sleeper.
void ThreadTeam::idle(uint32_t polls) {
  wake_peers();
  if (polls <= spins_) return relax();
  uint32_t& word = futex_of(node_, node_.rank);
  if (armed_) {
    constexpr timespec kDeadlineCheck{0, 50'000'000};
    syscall(SYS_futex, &word, FUTEX_WAIT, 1, &kDeadlineCheck, nullptr, 0);
  } else {
    std::atomic_ref(word).exchange(1);
  }
  armed_ = !armed_;
}

void ThreadTeam::wake_peers() {
  if (std::exchange(unannounced_, 0) == 0) return;
  for (int rank = 0; rank < node_.ranks; ++rank) {
    uint32_t& word = futex_of(node_, rank);
    if (rank != node_.rank && std::atomic_ref(word).exchange(0) != 0) {
      syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
    }
  }
}

}  // namespace ferry
