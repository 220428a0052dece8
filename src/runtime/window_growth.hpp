// Chooses the windows that a call runs on, and with `Config::grow` opens larger ones if none fit.
//
// Smaller windows stay open, because captured graphs and pending calls hold their addresses. The choice
// depends only on the shape, which is equal on all ranks, so the ranks grow together without a vote. A shape
// keeps the first windows that fit it, so one rank's eager call still meets another rank's older graph.
#pragma once

#include "runtime/error_reporter.hpp"

namespace ferry {

class WindowGrowth {
 public:
  WindowGrowth(RankContext& context, ErrorReporter& errors, const Group& group);

  /// For rows of `hidden` values in a 2-byte type, and their combine in FP32. The windows before the one with
  /// index `first` are not considered.
  WindowManager& windows_for(const Shape& shape, int64_t hidden, size_t first, Stream stream);

 private:
  WindowManager& grow(Sizing sizing, int64_t window_bytes, int64_t message_bytes, Stream stream);

  RankContext& context_;
  ErrorReporter& errors_;
  Group group_;  ///< It is kept only with `Config::grow`.
};

}  // namespace ferry
