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

  /// Goes over the tasks from `first` to `end` again and again, until it has sent each partial as soon as its
  /// rows were written. With `rows_apart` a task has a partial for each row, and otherwise one.
  /// `send(ready, task, index, partial)` is collective. In the lanes that are `ready`, `partial` is the task
  /// cut down to the rows of its partial `index`.
  template <class Send>
  FERRY_WORK bool send_as_written(int32_t first, int32_t end, bool rows_apart, Send send) {
    // A lane has a bit for each of its partials. It seldom has more than a word holds, and those come after.
    for (Progress progress; progress.more; progress.skipped += Progress::kBits) {
      progress.sent = 0;
      for (Deadline deadline;;) {
        const uint64_t before = progress.sent;
        if (sweep(first, end, rows_apart, progress, send)) break;
        if (warp_.ballot(progress.sent != before) != 0) {
          deadline = {};
        } else if (!idle_or_fail(ctx_, deadline, Wait::kForHeader, Failure::kUnready)) {
          return false;
        }
      }
    }
    return true;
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
  struct Progress {
    static constexpr int32_t kBits = 64;

    int32_t skipped = 0;  ///< This lane's partials before those that `sent` is about.
    uint64_t sent = 0;
    bool more = true;  ///< Whether any lane has partials after them.
  };

  /// Sends what is written, and returns whether that was all that `progress` has bits for.
  template <class Send>
  FERRY_WORK bool sweep(int32_t first, int32_t end, bool rows_apart, Progress& progress, Send& send) {
    bool waiting = false;
    int32_t bit = -progress.skipped;
    FERRY_ROLLED
    for (int32_t base = first; base < end; base += Warp::kLanes) {
      const Task task = base + warp_.lane() < end ? warp_.load(route_.tasks + base + warp_.lane()) : Task{};
      const int32_t partials = rows_apart ? task.count : min<int32_t>(task.count, 1);
      FERRY_ROLLED
      for (int32_t index = 0; warp_.ballot(index < partials) != 0; ++index) {
        const bool due =
            index < partials && bit >= 0 && bit < Progress::kBits && (progress.sent >> bit & 1) == 0;
        const Task partial = due ? (rows_apart ? row_of(task, index) : task) : Task{};
        const bool ready = written(partial) && due;
        if (warp_.ballot(ready) != 0) {
          warp_.acquire();
          send(ready, task, index, partial);
        }
        if (ready) progress.sent |= uint64_t{1} << bit;
        waiting = waiting || (due && !ready);
        bit += index < partials ? 1 : 0;
      }
    }
    progress.more = warp_.ballot(bit > Progress::kBits) != 0;
    return warp_.ballot(waiting) == 0;
  }

  FERRY_WORK Task row_of(Task task, int32_t index) const {
    const Target target = route_.target(task, index);
    task.first = target.row;
    task.column = static_cast<int16_t>(target.column);
    task.count = 1;
    return task;
  }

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
