// One allocation for a dispatch's route and its rarely read outputs. Each call back into Python, and each of
// torch's allocations, is a good part of a decode call's time on the host.
#pragma once

#include <array>
#include <optional>

#include "common/portable.hpp"
#include "ferry/types.hpp"

namespace ferry {

class Block {
 public:
  /// Where an output begins and ends in the block, in bytes.
  using Spot = std::pair<int64_t, int64_t>;

  /// Of the counts, the rows and their scales, if the caller knows their sizes and has allocated them.
  using Given = std::array<std::uintptr_t, 3>;

  Block(std::uintptr_t address, int64_t bytes, std::optional<Given> given)
      : address_(address), bytes_(bytes), given_(given) {}

  /// Nothing if the output is not one of those, or does not fit.
  std::optional<std::uintptr_t> take(Output what, int64_t bytes) {
    if (given_ && what == Output::kCounts) return (*given_)[0];
    if (given_ && what >= Output::kX) return (*given_)[what == Output::kX ? 1 : 2];
    if (what == Output::kCounts || what == Output::kWeights || what == Output::kTopkIdx ||
        what >= Output::kX) {
      return std::nullopt;
    }
    const int64_t start = needed_;
    needed_ += round_up(bytes, 16);
    if (needed_ > bytes_) return std::nullopt;
    spots_.at(static_cast<size_t>(what)) = {start, start + bytes};
    return address_ + start;
  }

  /// For all that was asked of it.
  int64_t needed_bytes() const { return needed_; }
  Spot spot_of(Output what) const { return spots_.at(static_cast<size_t>(what)); }

 private:
  std::uintptr_t address_;
  int64_t bytes_;
  std::optional<Given> given_;
  int64_t needed_ = 0;
  std::array<Spot, static_cast<size_t>(Output::kX)> spots_{};
};

}  // namespace ferry
