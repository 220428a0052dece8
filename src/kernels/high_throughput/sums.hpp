// The two sums of a high-throughput combine, however its partials travel. An expert's rank sums its rows for
// a token into a partial, and the token's rank finishes the token: it sums the partials.
//
// A rank whose rows lie in its window sends its node no partials. The token's rank reads those rows in place,
// as it does its own, and rounds their sum as the partial would have been. Each rank decides this for itself.
//
// The backend supplies a `Reducer`, which has a constant `kQuantizes` and these collective methods:
//
//   reduce<sum>(count, operand_of, output, part)   sums a part of one row; lane i % kLanes gives operand i
//   sum_partials(operand, part)                    sums several partials at once, with one row in each lane
//   flush()                                        after it, a release covers all its reads and writes
#pragma once

#include "kernels/reduce/operands.hpp"
#include "kernels/reduce/ready_signals.hpp"
#include "kernels/reduce/scalars.hpp"

namespace ferry {

/// The `remote` of summation.hpp, if no relay forwards any partial.
struct NoRemoteRows {
  FERRY_WORK const std::byte* operator()(TopkEntry /*entry*/) const { return nullptr; }
};

/// All methods are collective. For `kInRounds`, see `Operands`.
template <class Warp, class Reducer, class Order, bool kInRounds>
class Sums {
 public:
  FERRY_WORK Sums(WarpContext<Warp>& ctx, Reducer& reducer, const CombineCall& call)
      : operands(ctx, call), ctx_(ctx), warp_(ctx.warp), reducer_(reducer), call_(call) {}

  Operands<Warp, Order, kInRounds> operands;

  FERRY_WORK bool direct() const { return call_.direct_offset != RowOffsets::kNotDirect; }

  /// For all warps. In rounds, the first barrier covers what this writes.
  FERRY_WORK bool start() {
    // The tasks go by token, so the first few need nearly every expert.
    if (!ReadySignals<Warp>(ctx_, call_).await_all()) return false;
    if (prepare_weights<Order>(ctx_, call_) && !kInRounds && !grid_barrier(ctx_)) return false;
    operands.send_row_offsets(!kInRounds);
    return true;
  }

  /// For the tasks in `lanes`. A lane's `records` lie in the memory of the rank `owner`.
  FERRY_WORK void write_partials(uint32_t lanes, const Task& mine, Records records, int32_t owner) {
    operands.write_partials(reducer_, lanes, mine, records, {});
    if ((lanes >> warp_.lane() & 1) != 0) {
      count_link(ctx_, owner, operands.partials_of(mine) * sum_bytes<Reducer>(call_));
    }
    for (; call_.scalars.present && lanes != 0; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      const Task task = warp_.shuffle(mine, lane);
      const Records to = warp_.shuffle(records, lane);
      ScalarCopier(ctx_, operands)
          .send(task, to.first + int64_t{to.stride} * task.peer_index, warp_.shuffle(owner, lane));
    }
  }

  /// The records of a token in the ring of its rank.
  FERRY_WORK Records in_ring(int32_t source, Ring::Position ring_pos) const {
    return {ctx_.slot(source).data + call_.ring.record_offset(ring_pos, 0),
            static_cast<int32_t>(call_.ring.record_bytes), 0};
  }

  /// Sums one of this rank's tokens. Unless that `is_total`, it is this node's sum, which has no biases yet
  /// and goes to the token's last output row. `await(awaited)` waits for each lane's operand, and may fail.
  template <class Remote, class Await>
  FERRY_WORK bool finish(int32_t index, bool is_total, Remote remote, Await await) {
    const Token token = operands.token(index, call_.ring.position_of(index));
    const int32_t biases = is_total ? call_.biases.count : 0;
    const int32_t count = biases + operands.count(token);
    const auto operand_at = [&](int32_t i) { return operands.after_biases(biases, token, i, remote); };

    // From the back, so that each lane is left with its first operand.
    Awaited first;
    FERRY_ROLLED
    for (int32_t base = max(count - 1, 0) / Warp::kLanes * Warp::kLanes; base >= 0; base -= Warp::kLanes) {
      first = operand_at(base + warp_.lane());
      operands.template count_read<Reducer>(first);
      if (!await(first)) return false;
    }
    FERRY_ROLLED
    for (int32_t term = is_total ? 0 : call_.rows_per_token() - 1; term < call_.rows_per_token(); ++term) {
      const auto operand_of = [&](int32_t i) {
        const Operand operand = i < Warp::kLanes ? first.operand : operand_at(i).operand;
        return !is_total || call_.is_in_term(operand.group, term) ? operand : Operand{};
      };
      reducer_.template reduce<Sum::kFinal>(count, operand_of, call_.output_row(index, term), {});
    }
    if (call_.scalars.present) ScalarCopier(ctx_, operands).receive(token);
    return true;
  }

  /// The same after a barrier, which has waited for all operands.
  template <class Remote = NoRemoteRows>
  FERRY_WORK void finish(int32_t index, bool is_total = true, Remote remote = {}) {
    finish(index, is_total, remote, [](const Awaited& /*awaited*/) { return true; });
  }

 private:
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Reducer& reducer_;
  const CombineCall& call_;
};

}  // namespace ferry
