#include "backend/cpu/cpu_warp.hpp"

#include "bootstrap/futex.hpp"

namespace ferry {
namespace {

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

void CpuWarp::idle(uint32_t polls) {
  wake_peers();
  if (polls <= spins_) return relax();
  constexpr int64_t kDeadlineCheckNs = 50'000'000;
  uint32_t& word = futex_of(node_, node_.rank);
  if (armed_) {
    if (!futex::sleep(word, kDeadlineCheckNs)) on_wait_();
  } else {
    futex::arm(word);
  }
  armed_ = !armed_;
}

void CpuWarp::wake_peers() {
  if (std::exchange(unannounced_, 0) == 0) return;
  if (node_.across()) futex::wake(node_.net.fifo->asleep);
  for (int rank = 0; rank < node_.ranks; ++rank) {
    if (rank != node_.rank && node_.windows[rank] != nullptr) futex::wake(futex_of(node_, rank));
  }
}

}  // namespace ferry
