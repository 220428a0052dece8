// The `Copier` of a high-throughput combine with a local pass: see buffer_rounds.hpp. The pass sums this
// rank's rows for each token of another rank into a partial, in its send buffer. The token's rank then reads
// the partials where they lie, as a direct combine reads rows. An SM reads about three times as fast as it
// writes, so few SMs fill the link.
//
// The records follow the order of the tasks, so the buffer is dense whatever the routing and the number of
// ranks. Only the expert's rank knows that order, and it sends the token's rank the number of each record.
//
// A pushed call writes each partial to its place in the ring of the token's rank instead, and a round is one
// phase of that ring.
//
// A rank whose rows lie in its window fills in nothing. sums.hpp describes the `Reducer`.
#pragma once

#include "kernels/high_throughput/buffer_rounds.hpp"
#include "kernels/high_throughput/sums.hpp"

namespace ferry {

template <class Warp, class Reducer, class Order>
class BufferedCombiner {
 public:
  FERRY_WORK BufferedCombiner(WarpContext<Warp>& ctx, Reducer& reducer, const CombineCall& call,
                              Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        reducer_(reducer),
        call_(call),
        route_(call.route),
        buffer_(call.buffer),
        sums_(ctx, reducer, call),
        me_(ctx.node.rank),
        batch_(tuning.batch) {}

  FERRY_WORK bool start() { return sums_.start(); }

  FERRY_WORK Fill room(int32_t token, int32_t records) {
    if (sums_.direct()) return {route_.totals->max_tokens, 0};
    const int32_t end =
        min(token + (buffer_.pushed ? records : buffer_.table_tokens), route_.totals->max_tokens);
    if (!buffer_.pushed) {
      // A token has at most one task for each rank, so the buffer holds at least one token's.
      const int64_t beyond = int64_t{first_task_at(warp_, route_, token)} + records;
      if (beyond < route_.totals->tasks && route_.tasks[beyond].token < end) {
        return {route_.tasks[beyond].token, static_cast<int32_t>(beyond)};
      }
    }
    return {end, first_task_at(warp_, route_, end)};
  }

  FERRY_WORK void fill(int32_t begin, int32_t end) {
    for_each_batch(ctx_, begin, end, batch_, [&](int32_t item, bool valid) {
      // The records that are read first are written last, so that they are still in L2.
      const int32_t index = buffer_.pushed ? item : end - 1 - (item - begin);
      const Task mine = valid ? warp_.load(route_.tasks + index) : Task{};
      const bool sends = valid && has_partial(mine);
      sums_.write_partials(warp_.ballot(sends), mine, sends ? records_of(mine, index) : Records{},
                           buffer_.pushed ? mine.source : me_);
    });
  }

  FERRY_WORK void announce(int32_t begin, int32_t end) {
    if (buffer_.pushed) return;
    FERRY_ROLLED
    for (int64_t base = begin + warp_.index() * Warp::kLanes; base < end;
         base += warp_.num_warps() * Warp::kLanes) {
      const int64_t index = base + warp_.lane();
      if (index >= end) continue;
      const Task task = warp_.load(route_.tasks + index);
      if (!has_partial(task)) continue;
      buffer_.table_entry(ctx_.slot(task.source).data, task.token, task.peer_index) =
          static_cast<int32_t>(index);
      count_link(ctx_, task.source, sizeof(int32_t));
    }
  }

  FERRY_WORK void read(int32_t begin, int32_t end) {
    for_each_batch(ctx_, begin, min(end, route_.tokens), 1, [&](int32_t own, bool /*valid*/) {
      const int32_t token = warp_.shuffle(own, 0);
      prefetch_routing(token + 2 * warp_.num_warps());
      sums_.finish(token);
    });
  }

  FERRY_WORK void flush() { reducer_.flush(); }

 private:
  FERRY_WORK bool has_partial(const Task& task) const {
    return task.source != me_ && task.source != Task::kHole;
  }

  /// `index` is that of the task in the route.
  FERRY_WORK Records records_of(const Task& task, int32_t index) const {
    if (!buffer_.pushed) return {buffer_.record(ctx_.node, me_, index), 0, 1};
    return sums_.in_ring(task.source, call_.ring.position_of(task.token));
  }

  /// The rows push a token's routing out of L2, and its loads depend on each other.
  FERRY_WORK void prefetch_routing(int32_t token) const {
    if (token >= route_.tokens || warp_.lane() != 0) return;
    warp_.prefetch_line(route_.chosen + token);
    warp_.prefetch_line(route_.topk_entries_of(token));
    if (buffer_.pushed || sums_.direct()) return;
    warp_.prefetch_line(&buffer_.table_entry(ctx_.slot(me_).data, token, 0));
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Reducer& reducer_;
  const CombineCall& call_;
  const RouteView& route_;
  const SendBuffer& buffer_;
  Sums<Warp, Reducer, Order, true> sums_;
  const int32_t me_;
  const int32_t batch_;
};

}  // namespace ferry
