// A clock that stands still while the process is stopped, as by SIGSTOP, a debugger or a checkpoint.
// Host-side timeouts use it, so that they do not expire because the whole job was paused.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

namespace ferry {

/// A long gap between two readings counts as a stop, so the clock is right only if it is read regularly. The
/// control socket's thread does that for as long as any exchange lives.
struct RunningClock {
  using duration = std::chrono::nanoseconds;
  using time_point = std::chrono::time_point<RunningClock>;
  static constexpr duration kLongestGap = std::chrono::milliseconds(200);

  static time_point now() {
    // This takes no lock, because a forked child could inherit one that is held.
    static std::atomic<duration> last_reading = real_time();
    static std::atomic<duration::rep> running = real_time().count();
    duration before = last_reading;
    duration reading = real_time();
    while (!last_reading.compare_exchange_weak(before, reading)) reading = real_time();
    return time_point(duration(running += std::min(reading - before, kLongestGap).count()));
  }

 private:
  static duration real_time() { return std::chrono::steady_clock::now().time_since_epoch(); }
};

}  // namespace ferry
