// The values that a high-throughput combine carries beside its rows, such as the gradient of the routing
// weights. Each partial's record has those of its rows at its end.
#pragma once

#include "kernels/reduce/operands.hpp"

namespace ferry {

template <class Warp, class Operands>
class ScalarCopier {
 public:
  FERRY_WORK ScalarCopier(WarpContext<Warp>& ctx, const Operands& operands)
      : ctx_(ctx),
        warp_(ctx.warp),
        operands_(operands),
        call_(operands.call()),
        shape_(operands.call().route.shape) {}

  /// On the expert's rank. The task's `record` lies in the window of the rank `owner`.
  FERRY_WORK void send(const Task& task, std::byte* record, int32_t owner) {
    float* scalars = at_offset<float>(record, call_.tail_offset());
    const int32_t count = shape_.by_expert ? task.count : columns();
    // Across nodes, the source does not know which rows were dropped here.
    if (task.source >= shape_.node_ranks) {
      for_each(warp_, shape_.max_columns(), [&](int32_t i) { scalars[i] = 0; });
      warp_.sync();
    }
    for (int32_t i = warp_.lane(); i < count; i += Warp::kLanes) {
      const Target target = shape_.by_expert ? call_.route.target(task, i) : Target{task.first, i};
      scalars[target.column] = own(target.row, target.column);
      count_link(ctx_, owner, sizeof(float));
    }
  }

  /// On the token's rank, once its records have arrived.
  FERRY_WORK void receive(const Token& token) {
    const auto& row_offsets = operands_.row_offsets;
    float* out = call_.scalars.out + int64_t{token.index} * shape_.num_topk;
    for (int32_t column = warp_.lane(); column < shape_.num_topk; column += Warp::kLanes) {
      float sum = 0;
      FERRY_ROLLED
      for (int32_t i = 0; i < (call_.scalars.summed ? token.chosen : 0); ++i) {
        if (row_offsets.first_on_rank(token.topk_entries, i) && row_offsets.kept(token.topk_entries[i])) {
          sum += of_entry(token, i, column);
        }
      }
      out[column] = sum;
    }
    warp_.sync();
    for (int32_t i = warp_.lane(); i < (call_.scalars.summed ? 0 : token.chosen); i += Warp::kLanes) {
      const TopkEntry entry = token.topk_entries[i];
      if (row_offsets.kept(entry)) out[entry.column] = of_entry(token, i, shape_.local_column(entry));
    }
  }

 private:
  FERRY_WORK int32_t columns() const { return shape_.columns_on(ctx_.node.group_rank); }
  FERRY_WORK float own(int64_t row, int32_t column) const {
    return call_.scalars.in[shape_.by_expert ? row : row * columns() + column];
  }

  /// A scalar from the rank of the token's top-k entry `index`. On this rank it is that of the entry's row.
  FERRY_WORK float of_entry(const Token& token, int32_t index, int32_t column) const {
    const TopkEntry entry = token.topk_entries[index];
    const int32_t rank = shape_.rank_of(entry.expert);
    if (rank == ctx_.node.rank) return own(operands_.row_offsets.row_of(entry), column);
    while (!operands_.row_offsets.first_on_rank(token.topk_entries, index)) --index;
    if (operands_.reads_peers()) {
      delay_loads(warp_);
      count_link(ctx_, rank, sizeof(float));
    }
    std::byte* record = operands_.record(token, rank, shape_.peer_index(rank, index));
    return at_offset<float>(record, call_.tail_offset())[column];
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const Operands& operands_;
  const CombineCall& call_;
  const Shape& shape_;
};

}  // namespace ferry
