// Chooses the windows that a call runs on, and with `Config::grow` opens larger ones if none fit.
//
// Smaller windows stay open, because captured graphs and pending calls hold their addresses. The choice
// depends only on the shape, which is equal on all ranks, so the ranks grow together without a vote. A shape
// keeps the first windows that fit it, so one rank's eager call still meets another rank's older graph.
#pragma once

#include <algorithm>

#include "runtime/error_reporter.hpp"

namespace ferry {

class WindowGrowth {
 public:
  WindowGrowth(RankContext& context, ErrorReporter& errors, const Group& group)
      : context_(context), errors_(errors), group_(context.config.grow ? group : Group{}) {}

  /// For rows of `hidden` values in a 2-byte type, and their combine in FP32. The windows before the one with
  /// index `first` are not considered.
  WindowManager& windows_for(const Shape& shape, int64_t hidden, size_t first, Stream stream) {
    std::list<WindowManager>& all = context_.windows;
    if (!context_.config.grow) return all.front();
    const Sizing sizing{shape.ranks, shape.experts, hidden, shape.is_map ? 1 : shape.num_topk, 1};
    const int64_t window_bytes = window_bytes_for(sizing);
    const int64_t message_bytes = all.front().node().across() ? message_bytes_for(sizing) : 0;
    // Ranks that regroup on their own compare their progress, so they must all be on the same windows.
    if (context_.config.auto_exclude) first = all.back().index();
    for (WindowManager& windows : all) {
      const Config& config = windows.config();
      if (windows.index() >= first && window_bytes <= config.window_bytes &&
          message_bytes <= config.message_bytes) {
        context_.current_windows = &windows;
        return windows;
      }
    }
    return grow(sizing, window_bytes, message_bytes, stream);
  }

 private:
  WindowManager& grow(Sizing sizing, int64_t window_bytes, int64_t message_bytes, Stream stream) {
    std::list<WindowManager>& all = context_.windows;
    if (context_.device->capture_of(stream) != 0) {
      throw Error(
          "this shape needs a larger window, which cannot be opened during CUDA graph capture; make the "
          "call once before the capture");
    }
    errors_.check_failure(Moment::kDispatch, stream);
    if (all.front().excluded().any()) {
      throw Error("this shape needs a larger window, which takes all ranks; include or unmask them first");
    }

    // Large batches are fast in a window of this size, and growth stays rare.
    constexpr int64_t kMaxRoomyBytes = int64_t{128} << 20;
    sizing.max_tokens = 4096;
    Config config = all.back().config();
    config.window_bytes =
        std::max({config.window_bytes, window_bytes, std::min(window_bytes_for(sizing), kMaxRoomyBytes)});
    config.message_bytes = std::max(config.message_bytes, message_bytes);
    config.direct_bytes = 0;  // The first windows keep the pool.
    std::list<WindowManager> larger;
    larger.emplace_back(group_, config, all.back()).open(group_, {});
    const std::scoped_lock lock(context_.windows_mutex);
    all.splice(all.end(), larger);
    context_.current_windows = &all.back();
    return all.back();
  }

  RankContext& context_;
  ErrorReporter& errors_;
  Group group_;  ///< It is kept only with `Config::grow`.
};

}  // namespace ferry
