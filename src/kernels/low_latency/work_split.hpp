// How a low-latency call shares out its work. There is too little of it for tickets to pay, and there are
// often fewer rows than warps. So rows are cut into parts, and each warp works out which are its own.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

/// A part of one of the rows, or none.
struct WorkItem {
  int32_t row = -1;
  Part part;
};

/// Into how many parts at most a row is cut.
FERRY_WORK int32_t max_parts(int64_t row_bytes, int32_t part_bytes) {
  return row_bytes < Part::kLongest ? small_quotient(static_cast<int32_t>(row_bytes) - 1, part_bytes) + 1 : 1;
}

/// The share of warp `index` of `count`. In each pass a warp has one item.
class WorkSplit {
 public:
  FERRY_WORK WorkSplit(int32_t rows, int32_t parts, int32_t index, int32_t count)
      : index_(index), count_(count) {
    if (rows > 0 && 2 * rows <= count) parts_ = min(small_quotient(count, rows), parts);
    items_ = rows * parts_;
  }

  /// Whether any warp has an item in this pass.
  FERRY_WORK bool has(int32_t pass) const { return pass * count_ < items_; }

  /// The warps move on by one in each pass, or one of them would get all the rows of one source.
  FERRY_WORK WorkItem item(int32_t pass) const {
    const int32_t index =
        pass == 0 ? index_ : pass * count_ + index_ + pass - small_quotient(index_ + pass, count_) * count_;
    if (index >= items_) return {};
    const int32_t row = small_quotient(index, parts_);
    return {row, {index - row * parts_, parts_}};
  }

 private:
  int32_t index_;
  int32_t count_;
  int32_t parts_ = 1;
  int32_t items_ = 0;
};

}  // namespace ferry
