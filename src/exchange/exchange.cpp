// The calls of an exchange.
#include "core/text.hpp"
#include "devices/cpu/host_memory.hpp"
#include "exchange/failure.hpp"
#include "exchange/impl.hpp"
#include "exchange/sizing.hpp"

namespace ferry {
namespace {

enum Operation : int64_t { kDispatch, kRepeat, kCombine };

template <class T>
T* as(const Buffer& buffer) {
  return static_cast<T*>(buffer.get());
}

}  // namespace

Dispatched Exchange::Impl::dispatch(const DispatchArgs& args) {
  const std::scoped_lock lock(mutex_);
  require_range("the number of tokens in x", args.x.count, 0, kMaxTokens);
  DispatchCall rows;
  rows.fields[0] = check_rows("x", args.x);
  if (args.scales) {
    if (args.scales->count != args.x.count) {
      reject("scales has ", args.scales->count, " rows; give it one for each of the ", args.x.count, " of x");
    }
    rows.fields[1] = check_rows("scales", *args.scales);
  }

  PlanCall call;
  const bool repeat = args.route.has_value();
  if (repeat) {
    const Route::Plan& plan = plan_of(*args.route);
    if (args.x.count != plan.view.tokens) {
      reject("x has ", args.x.count, " tokens; the route was made for ", plan.view.tokens);
    }
    call.route = plan.view;
    call.step = PlanStep::kWeights;
  } else {
    call.route.shape = check_routing(args, node_);
    call.route.tokens = static_cast<int32_t>(args.x.count);
    if (!args.capacity && device_->capturing(args.stream)) {
      reject(
          "capacity is not set, so dispatch would wait on the host inside a graph capture; pass capacity or "
          "a route");
    }
  }
  const Shape& shape = call.route.shape;
  call.weighted = args.weights.has_value();
  call.weights = args.weights.value_or(nullptr);
  if (call.weighted) check_pointer("weights", call.weights, args.x.count * shape.width, sizeof(float));
  call.lists = fit_lists(node_, shape);
  fit_dispatch(node_, shape, call.lists, rows);
  rows.ring.places = device_->places_to_use(rows.ring);
  rows.greeted = !repeat || call.weighted;
  rows.zero_unused = args.zero_unused;
  const uint64_t number = repeat ? args.route->plan_->number : routes_;
  call.signature = rows.signature =
      signature_of({repeat ? kRepeat : kDispatch, static_cast<int64_t>(number), shape.experts, shape.width,
                    shape.is_map, shape.by_expert, call.weighted, static_cast<int64_t>(args.x.type),
                    rows.fields[0].bytes, rows.fields[1].bytes});
  check_earlier_calls();

  Dispatched got;
  device_->call(args.stream, [&] {
    if (repeat) {
      got.route = *args.route;
      if (call.weighted) plan(args, call, got.route.plan_->rows, nullptr, got);
    } else {
      make_route(args, call, got);
    }
    got.rows = rows.rows = got.route.plan_->rows;
    rows.route = call.route;
    move(args, rows, got);
  });
  ++stats_.dispatches;
  if (device_->synchronous()) check_failure();
  return got;
}

void Exchange::Impl::make_route(const DispatchArgs& args, PlanCall& call, Dispatched& got) {
  const auto route = std::make_shared<Route::Plan>();
  route->token_memory = allocate(args, Output::kRoute, 0, call.route.place_tokens(nullptr));
  call.route.place_tokens(route->token_memory.get());
  got.counts = allocate(args, Output::kCounts, 0, call.route.shape.experts_on(node_.group_rank) * int64_t{4});
  got.overflow = allocate(args, Output::kOverflow, 0, 4);
  call.out_counts = as<int32_t>(got.counts);
  call.out_overflow = as<int32_t>(got.overflow);
  call.routing = args.routing.data;
  call.wide_ids = args.routing.kind == Routing::Kind::kInt64;
  call.align = args.align;
  call.capacity = args.capacity.value_or(-1);
  call.serial = ++attempts_;
  call.reject_bad_ids = !args.capacity || device_->synchronous();

  int64_t& guess = room_[call.route.shape.by_expert ? 1 : 0];
  plan(args, call, args.capacity.value_or(guess), route.get(), got);
  route->rows = await_rows(args, call);
  if (route->rows > call.room) {
    call.step = PlanStep::kLists;
    plan(args, call, route->rows, route.get(), got);
  }
  // A quarter above the recent peak, which fades.
  if (!args.capacity) guess = greater(route->rows + route->rows / 4 + 64, guess - guess / 8);
  route->exchange = id_;
  route->number = routes_++;
  route->view = call.route;
  got.route.plan_ = route;
}

/// Queues a planning step with outputs of `room` rows. `route` is null if it is complete already.
void Exchange::Impl::plan(const DispatchArgs& args, PlanCall& call, int64_t room, Route::Plan* route,
                          Dispatched& got) {
  const int64_t cells = room * call.route.shape.cells_per_row(node_.group_rank);
  if (route != nullptr) {
    route->row_memory = allocate(args, Output::kRoute, 0, call.route.place_rows(nullptr, room));
    call.route.place_rows(route->row_memory.get(), room);
    if (!call.route.shape.by_expert) {
      got.topk_idx = allocate(args, Output::kTopkIdx, room, cells * (call.wide_ids ? 8 : 4));
    }
  }
  if (call.weighted) got.weights = allocate(args, Output::kWeights, room, cells * 4);
  call.room = room;
  call.out_weights = as<float>(got.weights);
  call.out_ids = got.topk_idx.get();
  device_->plan(node_, call, args.stream);
  mid_call_ = true;
}

int64_t Exchange::Impl::await_rows(const DispatchArgs& args, const PlanCall& call) {
  const Report& report = *node_.report;
  const auto sized = [&] { return HostMemory::observe(&report.size) >> 32 == call.serial; };
  if (!args.capacity) {
    ++stats_.host_waits;
    device_->await_report([&] { return sized() || HostMemory::observe(&report.notice) != 0; }, args.stream);
    if (HostMemory::observe(&report.notice) != 0 || !sized()) check_failure();
  }
  const uint64_t size = HostMemory::observe(&report.size);
  if (call.reject_bad_ids && size == Report::size_word(call.serial, Report::kRejected)) {
    mid_call_ = false;
    ++bad_calls_seen_;
    reject(describe(report.bad_id));
  }
  return args.capacity.value_or(static_cast<uint32_t>(size));
}

void Exchange::Impl::move(const DispatchArgs& args, DispatchCall& call, Dispatched& got) {
  got.x = allocate(args, Output::kX, call.rows, call.rows * call.fields[0].bytes);
  if (args.scales) got.scales = allocate(args, Output::kScales, call.rows, call.rows * call.fields[1].bytes);
  call.fields[0].output = as<std::byte>(got.x);
  call.fields[1].output = as<std::byte>(got.scales);
  device_->dispatch(node_, call, args.stream);
  mid_call_ = false;
}

Buffer Exchange::Impl::allocate(const DispatchArgs& args, Output what, int64_t rows, int64_t bytes) {
  if (!args.allocator) return bytes > 0 ? device_->allocate(bytes, args.stream) : nullptr;
  Buffer buffer = args.allocator(what, rows, bytes);
  if (bytes > 0 && (buffer == nullptr || reinterpret_cast<std::uintptr_t>(buffer.get()) % 16 != 0)) {
    throw Error(concat("the allocator returned ", buffer.get(), " for ", bytes,
                       " bytes; return memory aligned to 16"));
  }
  return buffer;
}

void Exchange::Impl::combine(const CombineArgs& args) {
  const std::scoped_lock lock(mutex_);
  const Route::Plan& plan = plan_of(args.route);
  if (args.y.type == Type::kByte) {
    reject("y has a 1-byte type, which cannot be summed; use BF16, FP16 or FP32");
  }
  if (args.y.count != plan.rows) {
    reject("y has ", args.y.count, " rows; pass the ", plan.rows, " that the dispatch gave");
  }
  const Field y = check_rows("y", args.y);
  check_pointer("out", args.out, plan.view.tokens * args.y.columns, size_of(args.y.type));
  if (args.weights != nullptr) check_pointer("weights", args.weights, plan.rows, sizeof(float));

  CombineCall call;
  call.route = plan.view;
  call.type = args.y.type;
  call.rows = plan.rows;
  call.row_bytes = y.bytes;
  call.input = y.input;
  call.input_stride = y.input_stride;
  call.weights = args.weights;
  call.output = static_cast<std::byte*>(args.out);
  if (args.scalars) {
    const Shape& shape = plan.view.shape;
    const int64_t cells = plan.rows * shape.cells_per_row(node_.group_rank);
    check_pointer("scalars.in", args.scalars->in, cells, sizeof(float));
    check_pointer("scalars.out", args.scalars->out, int64_t{plan.view.tokens} * shape.width, sizeof(float));
    call.has_scalars = true;
    call.scalars_in = args.scalars->in;
    call.scalars_out = args.scalars->out;
  }
  fit_combine(node_, call);
  call.ring.places = device_->places_to_use(call.ring);
  call.slice_tokens = slice_tokens(node_, call);
  call.direct_offset = direct_offset(call);
  call.signature = signature_of({kCombine, static_cast<int64_t>(plan.number), static_cast<int64_t>(call.type),
                                 call.row_bytes, call.has_scalars});
  check_earlier_calls();

  device_->call(args.stream, [&] { device_->combine(node_, call, args.stream); });
  ++stats_.combines;
  if (device_->synchronous()) check_failure();
}

int64_t Exchange::Impl::direct_offset(const CombineCall& call) const {
  const bool possible = call.rows > 0 && !call.has_scalars &&
                        (call.weights == nullptr || call.rows <= node_.layout.factors) &&
                        pool_->holds(call.input, (call.rows - 1) * call.input_stride + call.row_bytes);
  const bool pays = !(call.route.shape.by_expert && connection_.link_bound);
  return possible && pays ? call.input - node_.windows[node_.rank] : Placement::kStaged;
}

const Route::Plan& Exchange::Impl::plan_of(const Route& route) const {
  if (route.plan_ == nullptr) reject("route is empty; pass the one that dispatch returned");
  if (route.plan_->exchange != id_) {
    reject("route belongs to another exchange; pass one that this exchange returned");
  }
  return *route.plan_;
}

void Exchange::Impl::check_failure() {
  if (HostMemory::observe(&node_.report->notice) != 0) {
    failure_thrown_ = true;
    throw_failure(node_, gateway_ ? gateway_->proxy().cause() : "");
  }
  if (mid_call_) {
    throw Error(concat("rank ", node_.group_rank,
                       ": a dispatch was cut short after it had begun to communicate; ",
                       "this exchange cannot be used again"));
  }
}

void Exchange::Impl::check_earlier_calls() {
  check_failure();
  const uint64_t bad_calls = HostMemory::observe(&node_.report->bad_calls);
  if (std::exchange(bad_calls_seen_, bad_calls) == bad_calls) return;
  throw Error(concat("rank ", node_.group_rank, ": in an earlier dispatch, ", describe(node_.report->bad_id),
                     ". That id selected nothing. The present call did nothing, and can be made again"));
}

void Exchange::Impl::synchronize() {
  const std::scoped_lock lock(mutex_);
  device_->synchronize();
  check_earlier_calls();
}

void Exchange::Impl::finish() {
  const std::scoped_lock lock(mutex_);
  device_->drain();
  if (!failure_thrown_ && !mid_call_) check_earlier_calls();
}

Stats Exchange::Impl::stats() {
  const std::scoped_lock lock(mutex_);
  device_->synchronize();
  Stats stats = stats_;
  stats.link_bytes = static_cast<int64_t>(
      device_->read(&at_offset<Control>(node_.windows[node_.rank], 0)->state.link_bytes));
  if (gateway_) {
    const Proxy::Totals totals = gateway_->proxy().totals();
    stats.net_bytes_sent = totals.bytes;
    stats.net_writes = totals.data_writes;
  }
  return stats;
}

Exchange::Exchange(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Exchange::Exchange(Exchange&&) noexcept = default;
Exchange& Exchange::operator=(Exchange&&) noexcept = default;
Exchange::~Exchange() = default;

Dispatched Exchange::dispatch(const DispatchArgs& args) { return impl_->dispatch(args); }
void Exchange::combine(const CombineArgs& args) { impl_->combine(args); }
Buffer Exchange::allocate(int64_t bytes) { return impl_->allocate(bytes); }
void Exchange::synchronize() { impl_->synchronize(); }
void Exchange::finish() { impl_->finish(); }
Stats Exchange::stats() { return impl_->stats(); }
int64_t Exchange::window_bytes() const { return impl_->window_bytes(); }
int Exchange::num_sms() const { return impl_->num_sms(); }
std::vector<int> Exchange::nodes() const { return impl_->nodes(); }

}  // namespace ferry
