#include "runtime/row_steps.hpp"

#include <algorithm>

#include "kernels/paths.hpp"

namespace ferry {
namespace {

/// `records` is a guess at how many this rank writes. The general kernel takes no local pass.
template <class Call, class Queue>
void queue_with_passes(const Call& given, int64_t records, Queue queue) {
  if (records == 0 || !serves<HighThroughputPath>(given)) return queue(given);
  Call call = given;
  for (int64_t passes = ceil_div<int64_t>(records, call.buffer.records); passes > 0; --passes) {
    call.buffer.step = SendBuffer::Step::kLocalPass;
    queue(call);
    call.buffer.step = passes > 1 ? SendBuffer::Step::kOneRound : SendBuffer::Step::kLastRounds;
    queue(call);
  }
}

/// The host knows the rows or a capacity, which may be far more. So the guess is also bounded by twice the
/// rows that a rank gets on average if all batches are like its own.
int64_t guess_tasks(const CombineCall& call) {
  const Shape& shape = call.route.shape;
  const int64_t tokens = call.route.tokens;
  return std::min(call.rows + tokens, tokens * std::min(shape.ranks, 2 * shape.num_topk));
}

}  // namespace

void queue_rows(Device& device, const Node& node, const DispatchCall& call, Stream stream) {
  const bool passes = call.buffer.used() && !call.has_packet;
  queue_with_passes(call, passes ? call.plan.route.tokens : 0,
                    [&](const DispatchCall& step) { device.dispatch(node, step, stream); });
}

void queue_rows(Device& device, const Node& node, const CombineCall& call, Stream stream) {
  const bool passes =
      call.buffer.used() && !call.may_be_low_latency() && call.direct_offset == RowOffsets::kNotDirect;
  queue_with_passes(call, passes ? guess_tasks(call) : 0,
                    [&](const CombineCall& step) { device.combine(node, step, stream); });
}

}  // namespace ferry
