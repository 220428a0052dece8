// Passes the plain loads and stores of the kernels to the thread's `Observer`. kernels.cpp is compiled with
// -fsanitize=thread, which calls a function before each access, and this file supplies those functions in
// place of ThreadSanitizer. The linker sends the copies of the C library through here too.
#include <cstdlib>
#include <new>
#include <utility>

#include "ordering/happens_before.hpp"

namespace ferry::test {
namespace {

thread_local Observer* thread_observer = nullptr;

/// The observer's own accesses are not observed.
void pass_on(const void* address, size_t bytes, AccessKind kind, const void* code) {
  Observer* observer = thread_observer;
  if (observer == nullptr) return;
  thread_observer = nullptr;
  observer->on_access(address, bytes, kind, code);
  thread_observer = observer;
}

}  // namespace

Observer::Scope::Scope(Observer* observer) : before_(thread_observer) { thread_observer = observer; }
Observer::Scope::~Scope() { thread_observer = before_; }

[[gnu::noinline]] void observe(const void* address, size_t bytes, AccessKind kind) {
  pass_on(address, bytes, kind, __builtin_return_address(0));
}

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the compiler and the linker set
// these names.
extern "C" {

#define FERRY_PASS_ON(address, bytes, kind) \
  pass_on(address, bytes, AccessKind::kind, __builtin_return_address(0))
#define FERRY_ACCESSES(bytes)                                                                \
  void __tsan_read##bytes(void* address) { FERRY_PASS_ON(address, bytes, kRead); }           \
  void __tsan_write##bytes(void* address) { FERRY_PASS_ON(address, bytes, kWrite); }         \
  void __tsan_unaligned_read##bytes(void* address) { FERRY_PASS_ON(address, bytes, kRead); } \
  void __tsan_unaligned_write##bytes(void* address) { FERRY_PASS_ON(address, bytes, kWrite); }
FERRY_ACCESSES(1)
FERRY_ACCESSES(2)
FERRY_ACCESSES(4)
FERRY_ACCESSES(8)
FERRY_ACCESSES(16)
void __tsan_read_range(void* address, size_t bytes) { FERRY_PASS_ON(address, bytes, kRead); }
void __tsan_write_range(void* address, size_t bytes) { FERRY_PASS_ON(address, bytes, kWrite); }

#define FERRY_COPY(name)                                          \
  void* __real_##name(void* to, const void* from, size_t bytes);  \
  void* __wrap_##name(void* to, const void* from, size_t bytes) { \
    FERRY_PASS_ON(from, bytes, kRead);                            \
    FERRY_PASS_ON(to, bytes, kWrite);                             \
    return __real_##name(to, from, bytes);                        \
  }                                                               \
  [[gnu::alias("__wrap_" #name)]] void* __tsan_##name(void* to, const void* from, size_t bytes);
FERRY_COPY(memcpy)
FERRY_COPY(memmove)
void* __real_memset(void* to, int byte, size_t bytes);
void* __wrap_memset(void* to, int byte, size_t bytes) {
  FERRY_PASS_ON(to, bytes, kWrite);
  return __real_memset(to, byte, bytes);
}
[[gnu::alias("__wrap_memset")]] void* __tsan_memset(void* to, int byte, size_t bytes);

void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void** /*pointer*/) {}
void __tsan_vptr_update(void** /*pointer*/, void* /*value*/) {}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)

}  // namespace ferry::test

// Rows are summed in memory from the heap, which one warp frees and another gets next.
void* operator new(size_t bytes) {
  using ferry::test::Observer;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  if (Observer* observer = ferry::test::thread_observer; observer != nullptr) {
    const Observer::Scope unobserved(nullptr);
    observer->on_allocation(memory, bytes);
  }
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
