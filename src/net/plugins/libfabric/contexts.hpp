// A pool of operation contexts. libfabric holds one during each operation, and returns it in the completion.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry::libfabric {

struct Context {
  fi_context2 scratch{};  ///< The provider owns this while the operation lasts.
  std::uint32_t cookie = 0;
  int peer = 0;
  bool in_use = false;
};

class Contexts {
 public:
  explicit Contexts(int count) : all_(count) {
    for (Context& context : all_) free_.push_back(&context);
  }

  /// Returns the context for the next operation, or null if all are in use.
  Context* next() const { return free_.empty() ? nullptr : free_.back(); }

  /// Call it once libfabric has accepted `next()`.
  void acquire() {
    free_.back()->in_use = true;
    free_.pop_back();
  }

  /// Returns null unless `pointer` is a context in use, because arrivals and errors may carry any value as
  /// their context.
  const Context* release(const void* pointer) {
    const std::uintptr_t offset =
        reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(all_.data());
    const std::size_t index = offset / sizeof(Context);
    if (offset % sizeof(Context) != 0 || index >= all_.size() || !all_[index].in_use) return nullptr;
    all_[index].in_use = false;
    free_.push_back(&all_[index]);
    return &all_[index];
  }

 private:
  std::vector<Context> all_;
  std::vector<Context*> free_;
};

}  // namespace ferry::libfabric
