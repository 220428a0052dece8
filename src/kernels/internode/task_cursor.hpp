// Hands a warp its tasks round by round, in a high-throughput call across nodes.
#pragma once

#include "kernels/primitives/rounds.hpp"

namespace ferry {

/// A warp's share of the tasks. It takes a batch at a time, and keeps those that belong to a later round.
template <class Warp>
class TaskCursor {
 public:
  FERRY_WORK TaskCursor(WarpContext<Warp>& ctx, int64_t count, int32_t batch)
      : ctx_(ctx), warp_(ctx.warp), count_(count), batch_(batch) {}

  /// Calls `run(task, due)` in all lanes, until this warp has no task left with a token before `end_token`.
  template <class TaskAt, class Run>
  FERRY_WORK bool advance(int32_t end_token, TaskAt task_at, Run run) {
    for (;;) {
      if (warp_.ballot(pending_) == 0 && !drained_) {
        const int64_t first = take_tickets(ctx_, batch_);
        drained_ = first + batch_ >= count_;
        pending_ = warp_.lane() < batch_ && first + warp_.lane() < count_;
        if (pending_) task_ = task_at(first + warp_.lane());
      }
      const bool due = pending_ && task_.token < end_token;
      if (warp_.ballot(due) == 0) return true;
      if (!run(task_, due)) return false;
      pending_ = pending_ && !due;
    }
  }

 private:
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const int64_t count_;
  const int32_t batch_;
  Task task_{};
  bool pending_ = false;
  bool drained_ = false;
};

}  // namespace ferry
