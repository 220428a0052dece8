// The `Copier` of a high-throughput dispatch with a local pass: see buffer_rounds.hpp. The pass copies this
// rank's tokens into its send buffer, quantised if asked, and writes their rows on this rank from the same
// read. Each rank that has an expert for a token then reads it from there once, and writes all its output
// rows.
//
// dispatch.hpp describes the `Scatter`.
#pragma once

#include "kernels/high_throughput/buffer_rounds.hpp"
#include "kernels/plan/output_layout.hpp"

namespace ferry {

template <class Warp, class Scatter>
class BufferedDispatcher {
 public:
  FERRY_WORK BufferedDispatcher(WarpContext<Warp>& ctx, Scatter& scatter, const DispatchCall& call,
                                Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        scatter_(scatter),
        call_(call),
        route_(call.plan.route),
        me_(ctx.node.rank),
        batch_(tuning.batch) {}

  FERRY_WORK void run() {
    if (BufferRounds<Warp>(ctx_, route_, call_.buffer.step).run(*this) && call_.buffer.ends_call()) {
      pad_rows(ctx_, call_, route_.extents, route_.totals->used_rows);
    }
  }

  FERRY_WORK Fill fill_from(int32_t token) const {
    const int32_t end = min(token + call_.buffer.records, route_.totals->max_tokens);
    return {end, min(end, route_.tokens)};
  }

  FERRY_WORK void fill(int32_t begin, int32_t end) {
    for_each_batch(ctx_, begin, end, batch_, [&](int32_t token, bool valid) {
      const Task task = valid ? warp_.load(route_.own + token) : Task{};
      scatter_.scatter_rows({valid, task, nullptr, task.shared ? record(task) : nullptr});
    });
  }

  static FERRY_WORK void announce(int32_t /*begin*/, int32_t /*end*/) {}

  FERRY_WORK void read(int32_t begin, int32_t end) {
    const int32_t first_task = first_task_at(warp_, route_, begin);
    for_each_batch(ctx_, first_task, first_task_at(warp_, route_, end), batch_,
                   [&](int32_t index, bool valid) {
                     const Task task = valid ? warp_.load(route_.tasks + index) : Task{};
                     const bool remote = valid && task.source != me_ && task.source != Task::kHole;
                     scatter_.scatter_rows({remote, task, remote ? record(task) : nullptr, nullptr});
                     if (remote) count_link(ctx_, task.source, call_.fields[0].bytes + call_.fields[1].bytes);
                   });
  }

  FERRY_WORK void flush() { scatter_.drain(); }

 private:
  FERRY_WORK std::byte* record(const Task& task) const {
    return call_.buffer.record(ctx_.node, task.source, task.token);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Scatter& scatter_;
  const DispatchCall& call_;
  const RouteView& route_;
  const int32_t me_;
  const int32_t batch_;
};

}  // namespace ferry
