// Chooses the windows that a call runs on, and with `Config::grow` opens larger ones if none fit.
//
// Smaller windows stay open, because captured graphs and pending calls hold their addresses. The choice
// depends only on the shape, which is equal on all ranks, so the ranks grow together. They check that
// before they do, since a rank would write past the end of a peer's smaller window. A shape keeps the first
// windows that fit it, so one rank's eager call still meets another rank's older graph.
#pragma once

#include <algorithm>

#include "bootstrap/agree.hpp"
#include "fault/error_messages.hpp"
#include "runtime/error_reporter.hpp"
#include "runtime/sizing.hpp"

namespace ferry {

class WindowGrowth {
 public:
  WindowGrowth(RankContext& context, ErrorReporter& errors, const Group& group)
      : context_(context), errors_(errors), group_(context.config.grow ? group : Group{}) {}

  /// The windows hold `hidden` values in any type up to FP32. `name` and `rows` are the call's argument, for
  /// errors. The windows before the one with index `first` are not considered.
  WindowManager& windows_for(const Shape& shape, const char* name, const Rows& rows, int64_t hidden,
                             size_t first, Stream stream) {
    std::list<WindowManager>& all = context_.windows;
    if (!context_.config.grow) return all.front();
    const Sizing sizing{shape.ranks, shape.experts, hidden, shape.is_map ? 1 : shape.num_topk, 1};
    const int64_t window_bytes = window_bytes_for(sizing);
    // Messages are sized for a map of all the experts too, which a call by ids does not send.
    Sizing sent = sizing;
    if (!shape.is_map) sent.num_experts = std::min(shape.experts, shape.ranks);
    const int64_t message_bytes = all.front().node().across() ? message_bytes_for(sent) : 0;
    // Ranks that regroup on their own compare their progress, so they must all be on the same windows.
    if (context_.config.auto_exclude) first = all.back().index();
    for (WindowManager& windows : all) {
      const Config& config = windows.config();
      // Messages of the default size are often larger than the least that the default promises.
      if (windows.index() >= first && window_bytes <= config.window_bytes &&
          (message_bytes <= config.message_bytes ||
           min_message_bytes(sent) <= windows.node().net.chunk_bytes)) {
        context_.current_windows = &windows;
        return windows;
      }
    }
    check_can_grow(stream);
    const std::string routing = concat("num_experts=", shape.experts, ";topk=", shape.num_topk, ';');
    const std::string row = concat("the type of ", name, '=', kTypeWords[static_cast<int>(rows.type)],
                                   ";the width of ", name, '=', rows.columns, ';');
    meet(concat(name, " of ", rows.columns, " columns and top-", shape.num_topk, " of ", shape.experts,
                " experts"),
         row + routing);
    require_same_call(concat("the rows' argument=", name, ';', routing, row, "the width with scales=", hidden,
                             ";the window's size=", window_bytes, ";the size of a message=", message_bytes,
                             ';'));
    return grow(sizing, window_bytes, message_bytes);
  }

 private:
  [[gnu::cold, gnu::noinline]] void check_can_grow(Stream stream) {
    if (context_.device->capture_of(stream) != 0) {
      throw Error(
          "this shape needs a larger window, which cannot be opened during CUDA graph capture; make the "
          "call once before the capture");
    }
    // The peers compare their progress with this rank's. The empty call comes after the stream's replays.
    context_.device->call(stream, [] {});
    context_.device->synchronize();
    errors_.check_failure(Moment::kDispatch, stream);
    if (context_.windows.front().excluded().any()) {
      throw Error("this shape needs a larger window, which takes all ranks; include or unmask them first");
    }
  }

  /// `call` is for people, and `arguments` are as `first_difference` takes them.
  [[gnu::noinline]] void meet(const std::string& call, const std::string& arguments) {
    const std::function<void()> on_wait = context_.config.on_wait ? context_.config.on_wait : [] {};
    const auto [absent, dead, other_call] = context_.fault_manager.meet_to_grow(call, on_wait);
    if (absent.none()) return;
    if (dead) errors_.throw_dead(ranks_in(absent), "before the ranks could open a larger window");
    if (other_call) throw_mismatch(call, arguments, ranks_in(absent).front(), *other_call);
    // They may be healthy and in another call, so this is no reason to exclude them.
    throw Error(concat("rank ", context_.rank, ": a call with ", call, " needs a larger window, but ",
                       name_ranks(ranks_in(absent)), " did not ask for one within the timeout of ",
                       context_.config.timeout_seconds,
                       " s. Pass the same shape on all ranks, or raise the timeout if one is only slow. The "
                       "call did nothing"));
  }

  [[noreturn]] void throw_mismatch(const std::string& call, const std::string& arguments, int other,
                                   const std::string& other_call) {
    // The first value of a name counts, so the arguments that this rank does not list compare as equal.
    const std::string difference = first_difference(context_.rank, arguments + other_call, other, other_call);
    const std::string cause =
        concat("rank ", context_.rank, " needs a larger window for ", call, ", and rank ", other, " does not",
               difference.empty() ? "" : ", as ", difference);
    context_.fault_manager.report_mismatch(cause);
    throw Error(concat("rank ", context_.rank, ": rank ", other, " made a different call: ", cause,
                       ". Pass the same shape on all ranks. ", recovery_or(context_.remedy)));
  }

  /// `call` is as `first_difference` takes it.
  [[gnu::noinline]] void require_same_call(const std::string& call) const {
    const std::vector<std::string> calls = agree_on_bytes(group_, [&] { return call; });
    for (int rank = 1; rank < group_.size; ++rank) {
      if (calls[rank] == calls[0]) continue;
      throw Error(concat("rank ", context_.rank, ": the ranks need larger windows for different calls: ",
                         first_difference(0, calls[0], rank, calls[rank]),
                         ". Pass the same shape on all ranks. The call did nothing"));
    }
  }

  [[gnu::noinline]] WindowManager& grow(Sizing sizing, int64_t window_bytes, int64_t message_bytes) {
    std::list<WindowManager>& all = context_.windows;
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
