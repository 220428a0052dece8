// Lets a combine start while the experts still run on another stream: they signal each expert, or each block
// of its rows, as it is finished.
#pragma once

#include "kernels/primitives/steps.hpp"

namespace ferry {

template <class Warp>
class ReadySignals {
 public:
  FERRY_WORK ReadySignals(WarpContext<Warp>& ctx, const CombineCall& call)
      : ctx_(ctx), warp_(ctx.warp), call_(call), route_(call.route) {}

  /// Collective: whether the experts have written the rows of this lane's task. An acquire must follow.
  FERRY_WORK bool written(const Task& task) const {
    bool all = true;
    FERRY_ROLLED
    for (int32_t i = 0; warp_.ballot(all && i < task.count) != 0; ++i) {
      if (all && i < task.count) all = signalled(signal_of(route_.target(task, i).row));
    }
    return all;
  }

  FERRY_WORK bool await_all() {
    return call_.ready.signals == nullptr || await_experts(ctx_, [&] {
             const int32_t* starts = route_.first_rows_of(ctx_.position_of(0));
             bool all = true;
             for_each(warp_, experts() * call_.ready.per_expert, [&](int32_t signal) {
               const int32_t expert = signal / call_.ready.per_expert;
               const int32_t before = signal % call_.ready.per_expert * call_.ready.rows;
               all = all && (route_.extents[expert].end - starts[expert] <= before || signalled(signal));
             });
             return warp_.ballot(!all) == 0;
           });
  }

 private:
  FERRY_WORK int32_t experts() const { return route_.shape.experts_on(ctx_.node.group_rank); }
  FERRY_WORK bool signalled(int32_t signal) const {
    return warp_.load_flag(call_.ready.signals + signal) == call_.ready.value;
  }

  /// The signal for a row. Outside the masked layout it is that of the first expert whose rows end after it.
  FERRY_WORK int32_t signal_of(int32_t row) const {
    if (route_.expert_rows > 0) {
      return row / route_.expert_rows * call_.ready.per_expert + row % route_.expert_rows / call_.ready.rows;
    }
    int32_t low = 0;
    for (int32_t high = experts() - 1; low < high;) {
      const int32_t middle = (low + high) / 2;
      if (route_.extents[middle].end > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const CombineCall& call_;
  const RouteView& route_;
};

}  // namespace ferry
