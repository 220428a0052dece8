// The lock that lets host threads take turns on an exchange.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "bootstrap/fork_guard.hpp"
#include "ferry/error.hpp"

namespace ferry {

/// It throws where waiting would never end: in a forked child, and in a signal handler that `Config::on_wait`
/// runs while its thread holds the lock.
class CallLock {
 public:
  void lock() {
    if (forked())
      throw Error("this process was forked from the exchange's; call it there, or make a new one here");
    if (holder_ == std::this_thread::get_id()) {
      throw Error(
          "the exchange was called from within its own call, as by a signal handler; raise an exception "
          "there");
    }
    mutex_.lock();
    holder_ = std::this_thread::get_id();
  }

  void unlock() {
    holder_ = std::thread::id();
    mutex_.unlock();
  }

  bool held() const { return holder_ != std::thread::id(); }
  bool forked() const { return fork_guard_.inherited(); }

 private:
  const ForkGuard fork_guard_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

}  // namespace ferry
