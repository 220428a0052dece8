// What a `Route` stands for, and which routes are still valid.
#pragma once

#include "common/route_layout.hpp"
#include "common/text.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

/// Its memory lies outside the windows, so it serves on any of them.
struct Route::Plan {
  static const Plan* of(const Route& route) { return route.plan_.get(); }
  static void attach(std::shared_ptr<const Plan> plan, Route& route) { route.plan_ = std::move(plan); }

  uint64_t exchange = 0;
  uint64_t generation = 0;
  uint64_t number = 0;  ///< Of its dispatch, for the log.
  size_t windows = 0;   ///< The index of those that its dispatch used.
  RouteView view{};
  int64_t rows = 0;
  int64_t align = 1;
  bool wide_ids = false;
  bool has_capacity = false;            ///< If so, `rows` may be far more than those that came.
  mutable bool awaits_combine = false;  ///< Whether it counts in `ErrorReporter::uncombined_`.
  Buffer token_memory{};
  Buffer row_memory{};
  std::array<int64_t, 3> row_sizes{};  ///< What `RouteView::place_rows` was given for `row_memory`.
};

class Routes {
 public:
  explicit Routes(uint64_t exchange) : exchange_(exchange) {}

  /// The plan of the next new dispatch. It takes its number for good only with `count_dispatch`.
  std::shared_ptr<Route::Plan> next() const {
    return std::make_shared<Route::Plan>(Route::Plan{exchange_, generation_, made_});
  }
  void count_dispatch() { ++made_; }
  /// Counts the regroupings.
  uint64_t generation() const { return generation_; }

  const Route::Plan& check(const Route& route) const {
    const Route::Plan* plan = Route::Plan::of(route);
    if (plan == nullptr) reject("route is empty; pass the one that dispatch returned");
    if (plan->exchange != exchange_) {
      reject("route belongs to another exchange; pass one that this exchange returned");
    }
    if (plan->generation != generation_) {
      reject("route is from before the last exclude or include; dispatch again");
    }
    return *plan;
  }

  void invalidate_all() {
    made_ = 0;
    ++generation_;
  }

 private:
  const uint64_t exchange_;
  uint64_t generation_ = 0;
  uint64_t made_ = 0;
};

}  // namespace ferry
