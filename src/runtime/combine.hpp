// The host's part of a combine: it fits the call to the window, and queues it.
#pragma once

#include "runtime/call_order.hpp"
#include "runtime/window_growth.hpp"

namespace ferry {

class HostCombiner {
 public:
  HostCombiner(RankContext& context, ErrorReporter& errors, CallOrder& order, WindowGrowth& growth)
      : context_(context), device_(*context.device), errors_(errors), order_(order), growth_(growth) {}

  void run(const CombineArgs& args);
  /// Returns the call's number.
  uint64_t send(const CombineArgs& args);
  bool receive_reads_input(const CombineArgs& args, int64_t max_tokens);

 private:
  struct Work {
    CombineCall call;
    const WindowManager& windows;
    // Only a split call sets these two, which must last until its receive half.
    Route route{};
    Buffer pinned{};
  };

  const WindowManager& windows_for(const Route::Plan& plan, const CombineArgs& args, int64_t row_bytes);
  /// Queues the whole call, or its send half.
  Work start(const CombineArgs& args, bool split);

  RankContext& context_;
  Device& device_;
  ErrorReporter& errors_;
  CallOrder& order_;
  WindowGrowth& growth_;
};

}  // namespace ferry
