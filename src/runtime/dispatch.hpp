// The host's part of a dispatch: it checks the arguments, allocates the outputs, and queues the steps.
#pragma once

#include "runtime/call_order.hpp"
#include "runtime/window_growth.hpp"

namespace ferry {

class HostDispatcher {
 public:
  HostDispatcher(RankContext& context, ErrorReporter& errors, CallOrder& order, WindowGrowth& growth)
      : context_(context), device_(*context.device), errors_(errors), order_(order), growth_(growth) {}

  Dispatched run(const DispatchArgs& args);
  /// Returns the call's number.
  uint64_t send(const DispatchArgs& args);
  bool receive_reads_input(const DispatchArgs& args, int64_t max_tokens);
  void count_layout(const DispatchLayoutArgs& args);
  /// The most that this rank has had in any dispatch.
  int32_t max_local_experts() const { return max_local_experts_; }

 private:
  struct Work;

  void check(Work& work);
  void prepare(Work& work, bool split);
  uint64_t sign(const Work& work);
  void count_call(const Work& work, bool whole);
  void queue_last_steps(Work& work);
  void plan_and_wait(Work& work);

  RankContext& context_;
  Device& device_;
  ErrorReporter& errors_;
  CallOrder& order_;
  WindowGrowth& growth_;
  std::array<int64_t, 2> guessed_rows_{};  ///< Of the next dispatch, by rank and by expert.
  uint32_t host_waits_begun_ = 0;          ///< Those of rejected calls too.
  int32_t max_local_experts_ = 0;
};

}  // namespace ferry
