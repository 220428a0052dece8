#include "runtime/route_copies.hpp"

#include "runtime/sizing.hpp"

namespace ferry {
namespace {

/// Calls `visit` with each field of a plan that is not an address. `Plan` may be const.
template <class Plan, class Visit>
void for_each_number(Plan& plan, Visit visit) {
  auto& view = plan.view;
  auto& shape = view.shape;
  const auto visit_all = [&](auto&... numbers) { (visit(numbers), ...); };
  visit_all(plan.exchange, plan.generation, plan.number, plan.windows, plan.rows, plan.align, plan.wide_ids,
            plan.has_capacity);
  visit_all(plan.row_sizes[0], plan.row_sizes[1], plan.row_sizes[2]);
  visit_all(view.tokens, view.expert_rows, view.may_drop);
  visit_all(shape.ranks, shape.node_ranks, shape.experts, shape.num_topk, shape.experts_per_rank,
            shape.reciprocal, shape.is_map, shape.by_expert);
}

/// In a copy, the memory that is sized by tokens comes first.
struct CopyLayout {
  explicit CopyLayout(const Route::Plan& plan) {
    RouteView view = plan.view;
    token_bytes = view.place_tokens(nullptr);
    row_bytes = view.place_rows(nullptr, plan.row_sizes[0], plan.row_sizes[1], plan.row_sizes[2]);
  }

  int64_t token_bytes;
  int64_t row_bytes;
};

}  // namespace

RouteDescription description_of(const Route::Plan& plan) {
  const CopyLayout layout(plan);
  RouteDescription description{{}, layout.token_bytes + layout.row_bytes};
  for_each_number(plan, [&](auto number) { description.numbers.push_back(static_cast<int64_t>(number)); });
  return description;
}

void copy_memory(const Route::Plan& plan, Device& device, void* memory, Stream stream) {
  const CopyLayout layout(plan);
  check_pointer("memory", memory, layout.token_bytes, 1);
  device.copy(memory, plan.token_memory.get(), layout.token_bytes, stream);
  if (layout.row_bytes == 0) return;
  device.copy(static_cast<std::byte*>(memory) + layout.token_bytes, plan.row_memory.get(), layout.row_bytes,
              stream);
}

Route route_from(const RankContext& context, const RouteDescription& description, const Buffer& memory) {
  const std::shared_ptr<Route::Plan> plan = context.routes.next();
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the original is overwritten.
  const Route::Plan here = *plan;
  const size_t count = description_of(here).numbers.size();
  if (description.numbers.size() != count) {
    reject("description has ", description.numbers.size(), " numbers; pass all ", count,
           " of describe_route");
  }
  auto next = description.numbers.begin();
  for_each_number(*plan, [&]<class Number>(Number& number) { number = static_cast<Number>(*next++); });

  const Shape& shape = plan->view.shape;
  const int node_ranks = context.windows.front().node().ranks;
  if (shape.ranks != context.ranks || shape.node_ranks != node_ranks) {
    reject("route is from ", shape.ranks, " ranks, ", shape.node_ranks, " of them on this node, but the ",
           "exchange has ", context.ranks, " and ", node_ranks, "; restore it on the same ranks and nodes");
  }
  const CopyLayout layout(*plan);
  if (description.bytes != layout.token_bytes + layout.row_bytes) {
    reject("the route's copy has ", description.bytes, " bytes; pass all ",
           layout.token_bytes + layout.row_bytes);
  }
  check_pointer("memory", memory.get(), description.bytes, 16);
  if (plan->exchange != here.exchange) {
    plan->exchange = here.exchange;
    plan->generation = here.generation;
    plan->windows = 0;
  }
  plan->token_memory = memory;
  plan->row_memory = Buffer(memory, static_cast<std::byte*>(memory.get()) + layout.token_bytes);
  plan->view.place_tokens(plan->token_memory.get());
  plan->view.place_rows(plan->row_memory.get(), plan->row_sizes[0], plan->row_sizes[1], plan->row_sizes[2]);
  Route route;
  Route::Plan::attach(plan, route);
  return route;
}

}  // namespace ferry
