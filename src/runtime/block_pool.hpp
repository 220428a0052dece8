// Memory for what a call keeps between its halves. From cold caches, `malloc` and `free` would be a good part
// of a decode call's time on the host.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

namespace ferry {

/// Blocks of one size, which are used again. It is not thread-safe, and must outlive what it makes.
class BlockPool {
  struct Block {
    alignas(64) std::array<std::byte, 4096> bytes;
  };

 public:
  class Deleter {
   public:
    Deleter() : Deleter(nullptr, nullptr) {}
    Deleter(BlockPool* pool, void (*destroy)(void*)) : pool_(pool), destroy_(destroy) {}

    void operator()(void* object) const {
      destroy_(object);
      pool_->unused_.push_back(object);
    }

   private:
    BlockPool* pool_;
    void (*destroy_)(void*);
  };

  template <class T>
  using Pointer = std::unique_ptr<T, Deleter>;

  template <class T, class... Arguments>
  Pointer<T> make(Arguments&&... arguments) {
    static_assert(sizeof(T) <= sizeof(Block));
    static_assert(alignof(T) <= alignof(Block));
    if (unused_.empty()) add_block();
    T* object = new (unused_.back()) T(std::forward<Arguments>(arguments)...);
    unused_.pop_back();
    return {object, Deleter(this, [](void* made) { static_cast<T*>(made)->~T(); })};
  }

 private:
  [[gnu::cold, gnu::noinline]] void add_block() {
    unused_.reserve(blocks_.size() + 1);  // A deleter then never allocates.
    unused_.push_back(&blocks_.emplace_back());
  }

  std::deque<Block> blocks_;
  std::vector<void*> unused_;
};

}  // namespace ferry
