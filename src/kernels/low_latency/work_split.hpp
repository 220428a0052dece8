// How a quick call deals out its work. There is too little of it for tickets to pay, and there are often
// fewer rows than workers, so rows are cut into parts and each worker knows its own.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

/// A part of one of the rows, or none.
struct Item {
  int32_t row = -1;
  Part part;
};

/// Into how many parts at most a row is cut.
FERRY_WORK int32_t most_parts(int64_t row_bytes, int32_t part_bytes) {
  return row_bytes < Part::kLongest ? small_quotient(static_cast<int32_t>(row_bytes) - 1, part_bytes) + 1 : 1;
}

class Shares {
 public:
  FERRY_WORK Shares(int32_t rows, int32_t parts, int32_t worker, int32_t workers)
      : worker_(worker), workers_(workers) {
    if (rows > 0 && 2 * rows <= workers) parts_ = lesser(small_quotient(workers, rows), parts);
    items_ = rows * parts_;
  }

  /// Whether any worker has an item in this turn.
  FERRY_WORK bool has(int32_t turn) const { return turn * workers_ < items_; }

  /// The workers move on by one each turn, or one of them would get all the rows of one source.
  FERRY_WORK Item item(int32_t turn) const {
    const int32_t index =
        turn * workers_ + worker_ + turn - small_quotient(worker_ + turn, workers_) * workers_;
    if (index >= items_) return {};
    const int32_t row = small_quotient(index, parts_);
    return {row, {index - row * parts_, parts_}};
  }

 private:
  int32_t worker_;
  int32_t workers_;
  int32_t parts_ = 1;
  int32_t items_ = 0;
};

/// Ends the sending of a quick call, or of a send half, for all workers. The last runs `offer` unless the
/// call has failed, and sees all that the others wrote.
template <class Team, class Offer>
FERRY_WORK void end_sending(Worker<Team>& worker, Offer offer) {
  if (!worker.end_sending()) return;
  if (!worker.failed()) {
    offer();
    worker.team.wake_peers();
    worker.flush_link_bytes();
  } else if (!worker.turn.receives()) {
    worker.report_failure();
  }
}

}  // namespace ferry
