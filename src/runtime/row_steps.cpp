#include "runtime/row_steps.hpp"

#include <algorithm>

#include "kernels/paths.hpp"

namespace ferry {
namespace {

/// `records` is a guess at how many this rank writes. The general kernel takes no local pass.
template <class Call, class Queue>
void queue_with_passes(ErrorReporter& errors, const Call& given, int64_t records, Queue queue) {
  if (records == 0 || !serves<HighThroughputPath>(given)) return queue(given);
  Call call = given;
  const int64_t passes = ceil_div<int64_t>(records, call.buffer.records);
  for (int64_t pass = 1; pass <= passes; ++pass) {
    call.buffer.step = pass == 1 ? SendBuffer::Step::kFirstPass : SendBuffer::Step::kLaterPass;
    queue(call);
    call.buffer.step = pass < passes ? SendBuffer::Step::kOneRound : SendBuffer::Step::kLastRounds;
    queue(call);
    errors.set_mid_call(pass < passes);
  }
}

/// The fullest rank decides the number of rounds, and a spare pass costs only two launches. So the guess is
/// twice the rows that a rank gets on average if all batches are like its own, unless it knows of more.
int64_t guess_tasks(const CombineCall& call, const Route::Plan& route) {
  const Shape& shape = call.route.shape;
  const int64_t tokens = call.route.tokens;
  return std::max(tokens * std::min(shape.ranks, 2 * shape.num_topk), route.has_capacity ? 0 : route.rows);
}

}  // namespace

void queue_rows(Device& device, ErrorReporter& errors, const Node& node, const DispatchCall& call,
                Stream stream) {
  const bool passes = call.buffer.has_local_pass() && !call.has_packet;
  queue_with_passes(errors, call, passes ? call.plan.route.tokens : 0,
                    [&](const DispatchCall& step) { device.dispatch(node, step, stream); });
}

void queue_rows(Device& device, ErrorReporter& errors, const Node& node, const CombineCall& call,
                const Route::Plan& route, Stream stream) {
  const bool passes = call.buffer.has_local_pass() && !call.may_be_low_latency() &&
                      call.direct_offset == RowOffsets::kNotDirect;
  queue_with_passes(errors, call, passes ? guess_tasks(call, route) : 0,
                    [&](const CombineCall& step) { device.combine(node, step, stream); });
}

}  // namespace ferry
