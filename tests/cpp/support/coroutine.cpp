#include "support/coroutine.hpp"

#include <ucontext.h>

namespace ferry::test {
namespace {

// `makecontext` passes only integers.
thread_local void (*starting_body)(void*) = nullptr;
thread_local void* starting_argument = nullptr;

void start_body() { starting_body(starting_argument); }

}  // namespace

void Coroutine::resume(void (*body)(void*), void* argument) {
  if (_setjmp(caller_) != 0) return;
  if (started_) _longjmp(own_, 1);
  started_ = true;
  starting_body = body;
  starting_argument = argument;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stack_.data(), 0, stack_.size()};
  makecontext(&start, start_body, 0);
  setcontext(&start);
}

void Coroutine::yield() {
  if (_setjmp(own_) == 0) _longjmp(caller_, 1);
}

}  // namespace ferry::test
