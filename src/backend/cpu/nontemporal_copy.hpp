// Copies into an output that is too large to stay in cache. An ordinary store first reads its line from
// memory, which halves the rate.
#pragma once

#include <cstring>

#include "common/portable.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace ferry {

/// Outputs from this size on bypass the cache. A smaller one may still be in cache when the experts read it.
inline constexpr int64_t kMinNontemporalBytes = 16 << 20;

/// Other threads see the bytes only after `end_nontemporal_copies`. Wider stores were no faster.
inline void nontemporal_copy(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t done = 0;
#if defined(__x86_64__)
  constexpr int64_t kLine = 64;
  const auto address = reinterpret_cast<std::intptr_t>(to);
  done = min(bytes, round_up(address, kLine) - address);
  std::memcpy(to, from, done);
  for (const int64_t end = done + (bytes - done) / kLine * kLine; done < end; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

inline void end_nontemporal_copies() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace ferry
