#include "runtime/row_steps.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/paths.hpp"

namespace ferry {
namespace {

/// The general kernel takes no local pass.
template <class Call, class Queue>
void queue_with_passes(ErrorReporter& errors, const Call& given, RecordGuess records, bool overlaps,
                       Queue queue) {
  if (records.own == 0 || !serves<HighThroughputPath>(given)) return queue(given);
  using enum SendBuffer::Step;
  Call call = given;
  SendBuffer& buffer = call.buffer;
  buffer.overlaps = overlaps && records.own > buffer.records / 2;
  const int64_t in_round = buffer.overlaps ? buffer.records / 2 : buffer.records;
  const int64_t rounds = records.rounds(in_round);
  for (int64_t round = 0; round < rounds; ++round) {
    buffer.follows_round = buffer.overlaps && round > 0;
    if (!buffer.follows_round) {
      buffer.step = round == 0 ? kFirstPass : kLaterPass;
      buffer.spare = round > 0 && round * in_round >= records.own;
      queue(call);
    }
    buffer.step = round + 1 < rounds ? kOneRound : kLastRounds;
    queue(call);
    errors.set_mid_call(round + 1 < rounds);
  }
}

/// A spare pass costs only two launches. So the fullest rank is taken to have twice the rows that a rank gets
/// on average if all batches are like this one's, unless this rank knows of more.
RecordGuess guess_tasks(const CombineCall& call, const Route::Plan& route) {
  const Shape& shape = call.route.shape;
  const int64_t tokens = call.route.tokens;
  const int64_t known = route.has_capacity ? 0 : route.rows;
  // With even loads, a rank has a task for each of its tokens, and for this share of its peers'.
  const double share = 1 - std::pow(1 - 1.0 / shape.ranks, shape.num_topk);
  const auto even = static_cast<int64_t>(static_cast<double>(tokens) * (1 + (shape.ranks - 1) * share));
  return {std::max(even, shape.by_expert ? known - tokens * shape.num_topk + even : known),
          std::max(tokens * std::min(shape.ranks, 2 * shape.num_topk), known), !route.has_capacity};
}

}  // namespace

int64_t RecordGuess::rounds(int64_t in_round) const {
  // The fullest rank cuts the rounds short, so a later pass may find room for fewer of this rank's records.
  const auto at_worst = static_cast<double>(own_is_known ? own : most);
  const double later = (1 - static_cast<double>(in_round) / at_worst) * most / in_round;
  // The last kernel can well fill half a round alone, which spares each call two launches.
  return std::max<int64_t>(ceil_div(own, in_round), 1 + std::llround(later));
}

void queue_rows(Device& device, ErrorReporter& errors, const Node& node, const DispatchCall& call,
                Stream stream) {
  const int64_t tokens = call.buffer.has_local_pass() && !call.has_packet ? call.plan.route.tokens : 0;
  queue_with_passes(errors, call, {tokens, tokens}, false,
                    [&](const DispatchCall& step) { device.dispatch(node, step, stream); });
}

void queue_rows(Device& device, ErrorReporter& errors, const Node& node, const CombineCall& call,
                const Route::Plan& route, Stream stream) {
  const bool passes = call.buffer.has_local_pass() && !call.may_be_low_latency() &&
                      call.direct_offset == RowOffsets::kNotDirect;
  queue_with_passes(errors, call, passes ? guess_tasks(call, route) : RecordGuess{},
                    passes && device.overlaps_passes(call.buffer.records * call.buffer.record_bytes),
                    [&](const CombineCall& step) { device.combine(node, step, stream); });
}

}  // namespace ferry
