// Plays a link that is slower to answer than a GPU's own memory, for `ferry bench --link-delay`. The delay is
// the round trip of one load. Only the JIT compiles kernels with it, and in all others this code is empty.
#pragma once

#include "common/portable.hpp"

namespace ferry {

#ifdef FERRY_KEY_LINK_DELAY_NS
inline constexpr int64_t kLinkDelayNs = FERRY_KEY_LINK_DELAY_NS;
#else
inline constexpr int64_t kLinkDelayNs = 0;
#endif

/// Is made just before some loads from a peer's window, or a fence. Those in flight together pay once.
class LinkTrip {
 public:
  template <class Warp>
  FERRY_WORK explicit LinkTrip(const Warp& warp) {
    if constexpr (kLinkDelayNs > 0) issued_ns_ = static_cast<uint32_t>(warp.now_ns());
  }

  /// Must precede the use of their results.
  template <class Warp>
  FERRY_WORK void hold(const Warp& warp, bool remote = true, int64_t ns = kLinkDelayNs) const {
    if constexpr (kLinkDelayNs > 0) {
      // A warp that waits for a load issues no instructions, so this one sleeps for most of the time.
      constexpr int32_t kSpinNs = 256;
      while (remote) {
        const auto left = static_cast<int32_t>(issued_ns_ + ns - warp.now_ns());
        if (left <= 0) return;
        if (left > kSpinNs) warp.pause(left);
      }
    }
  }

 private:
  uint32_t issued_ns_ = 0;
};

/// Precedes loads from a peer whose results cannot be held afterwards, so it adds the whole delay.
template <class Warp>
FERRY_WORK void delay_loads(const Warp& warp, bool remote = true) {
  LinkTrip(warp).hold(warp, remote);
}

/// Precedes the flags or tagged data that a warp stores to peers, which arrive after half a round trip. On a
/// real link the warp would not wait. Other stores need no delay: a fence follows them, or nobody is waiting.
template <class Warp>
FERRY_WORK void delay_stores(const Warp& warp) {
  LinkTrip(warp).hold(warp, true, kLinkDelayNs / 2);
}

}  // namespace ferry
