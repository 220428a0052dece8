// Writes the ids and weights of the rank layout, where a row has a cell for each column of the routing. Most
// cells are empty, and whole cache lines cost much less than clearing the rows and then scattering cells.
#pragma once

#include "common/calls.hpp"

namespace ferry {

/// A cell that is not empty.
struct RowCell {
  int32_t row;  ///< -1 for none.
  int32_t expert;
  int32_t column;
  float weight;
};

template <class Warp>
class RowCells {
 public:
  FERRY_WORK RowCells(Warp& warp, const PlanCall& call, int32_t columns)
      : warp_(warp), call_(call), columns_(columns) {}

  /// Collective: writes all cells of each lane's row, as if it had only this one.
  FERRY_WORK void fill_rows(RowCell mine) const {
    if (Warp::kLanes == 1 || columns_ % 2 != 0) {
      fill_rows_by<1>(mine, call_.weighted, !call_.repeats(), call_.wide_ids);
    } else if (call_.weighted && !call_.repeats() && call_.wide_ids) {
      // The usual call gets a loop without branches.
      fill_rows_by<2>(mine, true, true, true);
    } else {
      fill_rows_by<2>(mine, call_.weighted, !call_.repeats(), call_.wide_ids);
    }
    warp_.sync();
  }

  /// For one lane, after `fill_rows`.
  FERRY_WORK void write(RowCell cell) const {
    const auto index = static_cast<int64_t>(index_of(cell.row, columns_, cell.column));
    if (call_.weighted) call_.out_weights[index] = cell.weight;
    if (!call_.repeats()) call_.write_id(index, cell.expert);
  }

 private:
  template <class T, int kCount>
  struct alignas(sizeof(T) * kCount) Run {
    T cells[kCount];
  };

  /// Without signs, this is one instruction.
  static FERRY_WORK uint64_t index_of(uint32_t row, uint32_t length, uint32_t column) {
    return uint64_t{row} * length + column;
  }

  /// A lane writes a run of `kCount` cells at a time.
  template <int kCount>
  FERRY_WORK void fill_rows_by(RowCell mine, bool weights, bool ids, bool wide) const {
    const int32_t runs = columns_ / kCount;
    FERRY_ROLLED
    for (int32_t step = 0; step < runs; ++step) {
      const int32_t i = step * Warp::kLanes + warp_.lane();
      const int32_t lane = Warp::kLanes == 1 ? 0 : small_quotient(i, runs);
      const int32_t run = i - lane * runs;
      const RowCell theirs = warp_.shuffle(mine, lane);
      if (theirs.row < 0) continue;
      const uint64_t index = index_of(theirs.row, runs, run);
      const int32_t filled = theirs.column - run * kCount;
      if (weights) store<kCount, float>(call_.out_weights, index, filled, theirs.weight, 0.0F);
      if (!ids) continue;
      store<kCount, int16_t>(call_.route.ids, index, filled, theirs.expert, -1);
      wide ? store<kCount, int64_t>(call_.out_ids, index, filled, theirs.expert, -1)
           : store<kCount, int32_t>(call_.out_ids, index, filled, theirs.expert, -1);
    }
  }

  /// The run has `value` at the index `filled`, if that lies within it.
  template <int kCount, class T, class Value>
  FERRY_WORK void store(void* array, uint64_t index, int32_t filled, Value value, Value empty) const {
    Run<T, kCount> run;
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kCount; ++i) run.cells[i] = static_cast<T>(i == filled ? value : empty);
    Run<T, kCount>* const to = static_cast<Run<T, kCount>*>(array) + index;
    if constexpr (sizeof run < 8) {
      *to = run;
    } else {
      warp_.store(to, run);
    }
  }

  Warp& warp_;
  const PlanCall& call_;
  const int32_t columns_;
};

}  // namespace ferry
