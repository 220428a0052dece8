// A function with a stack of its own, which takes turns with its caller: one lane of a simulated warp.
#pragma once

#include <csetjmp>
#include <cstddef>
#include <memory>

namespace ferry::test {

/// Unlike `swapcontext`, a turn makes no system call. Sanitizers cannot follow it.
class Coroutine {
 public:
  /// Runs until the next `yield`. The first call starts `body(argument)`, which must never return.
  void resume(void (*body)(void*), void* argument);
  /// From within the body.
  void yield();

 private:
  static constexpr std::size_t kStackBytes = std::size_t{64} << 10;

  std::unique_ptr<char[]> stack_;
  std::jmp_buf caller_{};
  std::jmp_buf own_{};
};

}  // namespace ferry::test
