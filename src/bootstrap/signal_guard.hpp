// Keeps the application's signal handlers across calls into libraries that install their own.
#pragma once

#include <array>
#include <csignal>
#include <mutex>

namespace ferry {

/// Restores the handlers that changed during its lifetime. Only one guard exists at a time, because otherwise
/// one could save a handler that another is about to undo.
class SignalGuard {
 public:
  SignalGuard() {
    for (int number = 1; number < kSignals; ++number) sigaction(number, nullptr, &saved_[number]);
  }
  SignalGuard(const SignalGuard&) = delete;

  ~SignalGuard() {
    for (int number = 1; number < kSignals; ++number) {
      struct sigaction now {};
      if (sigaction(number, nullptr, &now) == 0 && now.sa_handler != saved_[number].sa_handler) {
        sigaction(number, &saved_[number], nullptr);
      }
    }
  }

 private:
  static constexpr int kSignals = 32;  // The real-time signals above these belong to the C library first.
  static inline std::mutex mutex_;

  std::lock_guard<std::mutex> lock_{mutex_};
  std::array<struct sigaction, kSignals> saved_{};
};

}  // namespace ferry
