// The `Copier` of a high-throughput dispatch with a local pass: see buffer_rounds.hpp. The pass copies this
// rank's tokens into its send buffer, quantised if asked, and writes their rows on this rank from the same
// read. Each rank that has an expert for a token then reads it from there once, and writes all its output
// rows.
//
// A pushed call writes a token once to each such rank instead. There every source has an equal part of the
// ring's memory.
//
// dispatch.hpp describes the `Scatter`.
#pragma once

#include "kernels/high_throughput/buffer_rounds.hpp"
#include "kernels/high_throughput/pacing.hpp"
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
        batch_(tuning.batch),
        lead_(tuning.lead) {}

  FERRY_WORK void run() {
    // Until its header has arrived, a peer may be pushing a packet into the same memory.
    if (call_.buffer.pushed && !wait_for_headers(ctx_)) return;
    if (BufferRounds<Warp>(ctx_, route_, call_.buffer).run(*this) &&
        SendBuffer::ends_call(call_.buffer.step)) {
      pad_rows(ctx_, call_, route_.extents, route_.totals->used_rows);
    }
  }

  FERRY_WORK Fill room(int32_t token, int32_t records) const {
    const int32_t end = min(token + records, route_.totals->max_tokens);
    return {end, min(end, route_.tokens)};
  }

  FERRY_WORK void fill(int32_t begin, int32_t end) {
    const int32_t copies = call_.buffer.pushed ? 1 + call_.ring.num_peers : 1;
    for_each_batch(ctx_, 0, (end - begin) * copies, batch_, [&](int32_t item, bool valid) {
      scatter_.scatter_rows(valid ? copy_of(begin + item / copies, item % copies) : RowCopy{});
    });
  }

  static FERRY_WORK void announce(int32_t /*begin*/, int32_t /*end*/) {}

  FERRY_WORK void read(int32_t begin, int32_t end) {
    const int32_t first_task = first_task_at(warp_, route_, begin);
    const int32_t end_task = first_task_at(warp_, route_, end);
    const bool paced = !call_.buffer.pushed;
    Pacing<Warp> pacing(ctx_, begin, lead_);
    for_each_batch(ctx_, first_task, end_task, batch_, [&](int32_t index, bool valid) {
      const Task task = valid ? warp_.load(route_.tasks + index) : Task{};
      const int64_t later = index + int64_t{2} * warp_.num_warps() * batch_;
      if (valid && later < end_task) warp_.prefetch_line(route_.tasks + later);
      if (paced) pacing.reach(warp_.shuffle(task.token, 0));
      const bool remote = valid && task.source != me_ && task.source != Task::kHole;
      scatter_.scatter_rows({remote, task, remote ? record(task, me_) : nullptr, nullptr});
      if (remote && !call_.buffer.pushed) count_row(task.source);
    });
    if (paced) pacing.tell_peers(end);
  }

  FERRY_WORK void flush() { scatter_.drain(); }

 private:
  /// A token's first copy writes its rows on this rank, and the send buffer. Each later one pushes it.
  FERRY_WORK RowCopy copy_of(int32_t token, int32_t copy) {
    Task task = warp_.load(route_.own + token);
    const bool buffers = task.shared && !call_.buffer.pushed;
    if (copy == 0) return {true, task, nullptr, buffers ? record(task, me_) : nullptr};
    const int32_t reader = reader_of(token, copy - 1);
    if (reader == kNobody) return {};
    count_row(reader);
    task.count = 0;
    return {true, task, nullptr, record(task, reader)};
  }

  /// One of the other ranks that have an expert for the token, or `kNobody` after the last.
  FERRY_WORK int32_t reader_of(int32_t token, int32_t index) const {
    const TopkEntry* topk_entries = route_.topk_entries_of(token);
    int32_t previous = kNobody;
    FERRY_ROLLED
    for (int32_t i = 0; i < route_.chosen[token]; ++i) {
      const int32_t rank = route_.shape.rank_of(topk_entries[i].expert);
      if (rank != previous && rank != me_ && index-- == 0) return rank;
      previous = rank;
    }
    return kNobody;
  }

  /// Where `reader` finds the task's token.
  FERRY_WORK std::byte* record(const Task& task, int32_t reader) const {
    const SendBuffer& buffer = call_.buffer;
    if (!buffer.pushed) return buffer.record(ctx_.node, task.source, task.token);
    const int32_t ring_slot = task.source * buffer.records + task.token % buffer.records;
    return ctx_.slot(reader).data + call_.ring.record_offset({ring_slot, 0}, 0);
  }

  FERRY_WORK void count_row(int32_t peer) {
    count_link(ctx_, peer, call_.fields[0].bytes + call_.fields[1].bytes);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Scatter& scatter_;
  const DispatchCall& call_;
  const RouteView& route_;
  const int32_t me_;
  const int32_t batch_;
  const int32_t lead_;
};

}  // namespace ferry
