// A clock that stands still while the process is stopped, as by SIGSTOP, a debugger or a checkpoint.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

namespace ferry {

/// It takes a long gap between two readings for a stop, so it serves only code that reads it regularly. The
/// control socket's thread does, for as long as any exchange lives.
struct RunningClock {
  using duration = std::chrono::nanoseconds;
  using time_point = std::chrono::time_point<RunningClock>;
  static constexpr duration kLongestGap = std::chrono::milliseconds(200);

  static time_point now() {
    // No lock, since a forked child could inherit it held.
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
