// What the send half of a combine saves, so that the caller may change its arguments before the receive half.
#pragma once

#include "kernels/primitives/steps.hpp"

namespace ferry {

template <class Warp>
class CombineInputs {
 public:
  FERRY_WORK CombineInputs(WarpContext<Warp>& ctx, const CombineCall& call)
      : ctx_(ctx), warp_(ctx.warp), call_(call), route_(call.route), shape_(call.route.shape) {}

  /// Gives each column of the dispatch's routing the weight that the caller's ids give its expert, or
  /// `kLeftOut`. The last warps take the first cells, since they are the least likely to have rows.
  FERRY_WORK void match_weights() {
    const int32_t columns = max(shape_.num_topk, weights().given_columns);
    const int32_t cells = route_.tokens * columns;
    FERRY_ROLLED
    for (int32_t base = (warp_.num_warps() - 1 - warp_.index()) * Warp::kLanes; base < cells;
         base += warp_.num_warps() * Warp::kLanes) {
      const int32_t cell = base + warp_.lane();
      if (cell >= cells) continue;
      const int32_t token = cell / columns;
      const int32_t column = cell % columns;
      const float weight = match_and_report(token, column);
      if (column < shape_.num_topk) {
        const_cast<float*>(weights().values)[token * shape_.num_topk + column] = weight;
      }
    }
  }

  /// Copies the rows that hold a token, and no others: most of a masked input is unused.
  FERRY_WORK void copy_rows() {
    FERRY_ROLLED
    for (int32_t index = warp_.index(); index < route_.totals->tasks; index += warp_.num_warps()) {
      const Task task = warp_.load(route_.tasks + index);
      FERRY_ROLLED
      for (int32_t i = 0; i < task.count; ++i) {
        const int64_t row = route_.target(task, i).row;
        std::byte* to = call_.copy.rows + row * call_.row_bytes;
        const std::byte* from = call_.input + row * call_.input_stride;
        if (call_.aligned) {
          warp_.copy(to, from, call_.row_bytes);
        } else {
          for_each(warp_, static_cast<int32_t>(call_.row_bytes),
                   [&](int32_t byte) { to[byte] = from[byte]; });
        }
      }
    }
  }

  /// For one lane: the weight of `match`. It tells the host of an id that the dispatch lacked.
  FERRY_WORK float match_and_report(int32_t token, int32_t column) const {
    const Match matched = match(token, column);
    if (matched.unsent) warp_.signal(&ctx_.node.report->unsent_id, Report::cell_word(token, column));
    return matched.weight;
  }

  struct Match {
    float weight;  ///< For the dispatch's expert in the column.
    bool unsent;   ///< Whether the caller's id in the column is one that the dispatch lacked.
  };
  /// For one lane. An id that is still in its column stays there. The others pair up in order, each with
  /// one column of the dispatch, so no weight counts twice, and an id that is named too often is unsent.
  FERRY_WORK Match match(int32_t token, int32_t column) const {
    const int64_t given = given_id(token, column);
    int64_t dispatched = -1;
    uint64_t sources = 0;  // The caller's columns that this column's expert has moved to.
    int32_t taken = 0;     // How many of them belong to earlier columns of the dispatch.
    int32_t spare = 0;     // The dispatch's columns that are left for the caller's id in this column.
    // The first step looks at the column itself, which nearly always decides it.
    FERRY_ROLLED
    for (int32_t step = -1; step < max(shape_.num_topk, weights().given_columns); ++step) {
      const int32_t other = step < 0 ? column : step;
      const int64_t there = dispatched_id(token, other);
      if (step < 0) {
        dispatched = there;
        if (dispatched == given) break;
        continue;
      }
      const int64_t wanted = given_id(token, other);
      if (wanted == there) continue;
      if (wanted == dispatched) sources |= uint64_t{1} << other;
      if (there == given) ++spare;
      if (other < column && there == dispatched) ++taken;
      if (other < column && wanted == given) --spare;
    }
    int32_t source = dispatched == given ? column : -1;  // The caller's column with this column's weight.
    FERRY_ROLLED
    for (int32_t other = 0; sources != 0; ++other, sources >>= 1) {
      if ((sources & 1) != 0 && taken-- == 0) source = other;
    }
    const bool known = given == -1 || given == dispatched || spare > 0;
    const bool in_range = given >= 0 && given < shape_.experts;
    return {dispatched >= 0 && source >= 0 ? weights().given_values[token * weights().given_columns + source]
                                           : float_of(CombineCall::TokenWeights::kLeftOut),
            !known && !(in_range && ctx_.expert_excluded(shape_, static_cast<int32_t>(given)))};
  }

 private:
  FERRY_WORK const CombineCall::TokenWeights& weights() const { return call_.token_weights; }

  /// The expert that the dispatch had in this column, as the group numbers it, or -1.
  FERRY_WORK int64_t dispatched_id(int32_t token, int32_t column) const {
    const TopkEntry* topk_entries = route_.topk_entries_of(token);
    int32_t number = -1;
    FERRY_ROLLED
    for (int32_t i = 0; i < route_.chosen_anywhere[token]; ++i) {
      const TopkEntry entry = warp_.load(topk_entries + i);
      if (entry.column == column) number = entry.expert;
    }
    if (number < 0) return -1;
    return ctx_.group_rank(shape_.rank_of(number)) * shape_.experts_per_rank + shape_.local_expert(number);
  }

  FERRY_WORK int64_t given_id(int32_t token, int32_t column) const {
    const int32_t columns = weights().given_columns;
    return column < columns ? read_id(weights().given_ids, weights().wide_ids, token * columns + column) : -1;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
};

}  // namespace ferry
