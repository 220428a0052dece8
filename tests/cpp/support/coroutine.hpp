// A function with a stack of its own, which takes turns with its caller: one lane of a simulated warp.
#pragma once

#include <array>
#include <csetjmp>
#include <cstddef>

namespace ferry::test {

/// Unlike `swapcontext`, a turn makes no system call. Sanitizers cannot follow it.
class Coroutine {
 public:
  /// Runs until the next `yield`. The first call starts `body(argument)`, which must never return.
  void resume(void (*body)(void*), void* argument);
  /// From within the body.
  void yield();

 private:
  bool started_ = false;
  std::jmp_buf caller_;
  std::jmp_buf own_;
  /// Within the object, where the checker knows that no other warp reaches it.
  std::array<char, std::size_t{64} << 10> stack_;
};

}  // namespace ferry::test
