// The host's part of a dispatch.
#include "backend/cpu/host_memory.hpp"
#include "common/log.hpp"
#include "fault/error_messages.hpp"
#include "runtime/formats.hpp"
#include "runtime/impl.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

template <class T>
T* as(const Buffer& buffer) {
  return static_cast<T*>(buffer.get());
}

}  // namespace

/// A dispatch, from its checks to its last step.
struct Exchange::Impl::Dispatching {
  DispatchArgs args;
  DispatchCall call{};
  std::shared_ptr<Route::Plan> route{};  ///< Null if the call repeats one.
  Dispatched got{};

  /// Whether the number of output rows is known without a host wait.
  bool sized() const { return call.plan.capacity >= 0; }
};

Dispatched Exchange::Impl::dispatch(const DispatchArgs& args) {
  const Lock lock(*this);
  Dispatching work{args};
  prepare(work, false);
  device_->call(args.stream, [&] {
    start(work);
    end(work);
  });
  ++calls_;
  ++stats_.dispatches;
  routes_ += work.route != nullptr ? 1 : 0;
  end_call(Moment::kDispatch);
  return std::move(work.got);
}

Pending<Dispatched> Exchange::Impl::send(const DispatchArgs& args) {
  const Lock lock(*this);
  const auto work = std::make_shared<Dispatching>(Dispatching{args});
  prepare(*work, true);
  device_->call(args.stream, [&] {
    start(*work);
    device_->dispatch(node_, work->call, args.stream);
  });
  ++calls_;
  ++stats_.dispatches;
  routes_ += work->route != nullptr ? 1 : 0;
  end_call(Moment::kDispatch);

  Pending<Dispatched> pending;
  pending.exchange_ = id_;
  pending.call_ = remember(args.stream, [this, work](Stream stream) {
    work->args.stream = stream;
    work->call.plan.halves.half = Halves::kReceive;
    mid_call_ = true;
    device_->call(stream, [&] { end(*work); });
    return std::move(work->got);
  });
  return pending;
}

void Exchange::Impl::dispatch_layout(const Routing& routing, int64_t tokens, int ranks, int group_ranks,
                                     int32_t* counts, std::byte* map, Stream stream) {
  const Lock lock(*this);
  require_range("the number of tokens in topk_idx", tokens, 0, kMaxTokens);
  const Shape shape = check_shape(routing, ranks, Layout::kRank);
  const bool wide = routing.kind == Routing::Kind::kInt64;
  device_->dispatch_layout(
      node_, {shape, static_cast<int32_t>(tokens), group_ranks, routing.data, wide, counts, map}, stream);
}

bool Exchange::Impl::reads_late(const DispatchArgs& args, int64_t max_tokens) {
  const Lock lock(*this);
  check_open();
  DispatchCall call;
  check_fields(args, call);
  call.plan.route.shape = check_routing(args, node_);
  call.plan.route.tokens = static_cast<int32_t>(std::min(max_tokens, kMaxTokens));
  call.plan.align = args.align;
  // Another node may be larger, and may push its small batches, which leaves less room for each.
  Node tightest = node_;
  if (node_.across()) {
    tightest.push = true;
    tightest.ranks = node_.net.max_node_ranks;
  }
  fit_dispatch(tightest, call);
  return !args.capacity || !makes_packet(tightest, call);
}

void Exchange::Impl::prepare(Dispatching& work, bool split) {
  const DispatchArgs& args = work.args;
  DispatchCall& call = work.call;
  PlanCall& plan = call.plan;
  check_open();
  require_range("the number of tokens in x", args.x.count, 0, kMaxTokens);
  check_fields(args, call);

  uint64_t number = routes_;
  if (args.route) {
    const Route::Plan& known = plan_of(*args.route);
    if (args.x.count != known.view.tokens) {
      reject("x has ", args.x.count, " tokens; the route was made for ", known.view.tokens);
    }
    plan.step = PlanStep::kWeights;
    plan.route = known.view;
    plan.align = known.align;
    plan.capacity = known.rows;
    plan.wide_ids = known.wide_ids;
    number = known.number;
    work.got.route = *args.route;
  } else {
    plan.route.shape = check_routing(args, node_);
    plan.route.tokens = static_cast<int32_t>(args.x.count);
    plan.route.may_drop = args.drop;
    plan.routing = args.routing.data;
    plan.wide_ids = args.routing.kind == Routing::Kind::kInt64;
    plan.align = args.align;
    plan.capacity = args.capacity.value_or(-1);
    if (args.layout == Layout::kMasked) {
      plan.route.expert_rows = static_cast<int32_t>(plan.capacity);
      plan.capacity *= plan.route.shape.experts_on(node_.group_rank);
    }
    if (!args.capacity && device_->capture_of(args.stream) != 0) {
      reject(
          "capacity is not set, so dispatch would wait on the host inside a graph capture; pass capacity or "
          "a route");
    }
    if (device_->synchronous()) check_ids(plan);
    work.got.route.plan_ = work.route = std::make_shared<Route::Plan>(
        Route::Plan{id_, route_generation_, number, {}, 0, plan.align, plan.wide_ids, {}, {}});
  }

  const Shape& shape = plan.route.shape;
  plan.weighted = args.weights.has_value();
  plan.weights = args.weights.value_or(nullptr);
  if (plan.weighted) check_pointer("weights", plan.weights, args.x.count * shape.num_topk, sizeof(float));
  fit_dispatch(node_, call);
  call.ring.depth = device_->ring_depth_to_use(call.ring);
  call.has_packet = work.sized() && makes_packet(node_, call);
  call.zero_unused = args.zero_unused;
  if (args.wait_ns != nullptr) check_pointer("wait_ns", args.wait_ns, 1, sizeof(int64_t));
  call.wait_ns = args.wait_ns;
  if (args.expected_ranks != nullptr && (split || work.sized())) {
    reject("expected_ranks is set, but the call is split or has no host wait; leave it out");
  }
  plan.expected_ranks = static_cast<const uint8_t*>(args.expected_ranks);
  plan.global_scale = args.global_scale;
  plan.sms = args.num_sms;
  plan.halves = next_halves(split, args.num_sms, args.stream);
  plan.opens = !split && !call.has_packet;
  plan.bad_ids =
      call.has_packet ? BadIds::kKnown : (split || work.sized() ? BadIds::kReport : BadIds::kReject);
  plan.signature = sign(work, number);
  check_earlier_calls(Moment::kDispatch, args.stream);
  log(settings_, LogLevel::kDebug, node_.group_rank, "call ", calls_ + 1, args.route ? " repeats" : " makes",
      " route ", number, ", with ", args.x.count, " tokens of ", call.fields[0].bytes, " bytes");
  max_local_experts_ = max(max_local_experts_, shape.experts_on(node_.group_rank));
  ++uncombined_;
}

uint64_t Exchange::Impl::sign(const Dispatching& work, uint64_t route) {
  static constexpr const char* kRoutings[] = {"ids", "a map"};
  static constexpr const char* kLayouts[] = {"by rank", "by expert or masked"};
  static constexpr const char* kGiven[] = {"not given", "given"};
  static constexpr const char* kPacking[] = {"not packed", "packed"};
  const DispatchArgs& args = work.args;
  const Shape& shape = work.call.plan.route.shape;
  const Rows scales = args.scales.value_or(Rows{});
  return signatures_.sign(
      {{"the operation", args.route ? kRepeat : kDispatch, kOperationWords},
       {"the routing", shape.is_map, kRoutings},
       {"num_experts", shape.experts},
       {"topk", shape.num_topk},
       {"layout", shape.by_expert, kLayouts},
       {"topk_weights", args.weights.has_value(), kGiven},
       {"the type of x", static_cast<int64_t>(args.x.type), kTypeWords},
       {"the width of x", args.x.columns},
       {"quantize", static_cast<int64_t>(args.quantize), kQuantizeWords},
       {"scale_layout", args.quantize == Quantize::kFp8Pow2 && args.scale_layout == ScaleLayout::kPacked,
        kPacking},
       {"scales", args.scales.has_value(), kGiven},
       {"the type of scales", static_cast<int64_t>(scales.type), kTypeWords},
       {"the width of scales", scales.columns},
       {"the size that scale_layout gives a row's scales", work.call.fields[1].bytes}},
      args.agreed, route);
}

/// For a routing in host memory.
void Exchange::Impl::check_ids(const PlanCall& call) {
  const Shape& shape = call.route.shape;
  const int64_t cells = shape.is_map ? 0 : int64_t{call.route.tokens} * shape.num_topk;
  for (int64_t cell = 0; cell < cells; ++cell) {
    const int64_t id = call.id_in(call.routing, cell);
    if (id < -1 || id >= shape.experts) {
      reject(describe({cell / shape.num_topk, cell % shape.num_topk, id, shape.experts}));
    }
  }
}

/// Allocates all that can be, before anything is sent.
void Exchange::Impl::start(Dispatching& work) {
  if (!work.sized()) return;
  if (work.route != nullptr) allocate_route(work);
  allocate_lists(work, work.call.plan.capacity);
  allocate_rows(work, work.call.plan.capacity);
}

void Exchange::Impl::end(Dispatching& work) {
  const DispatchCall& call = work.call;
  if (!work.sized()) {
    plan_and_await(work);
  } else if (!call.has_packet && call.planned()) {
    device_->plan(node_, call.plan, work.args.stream);
    mid_call_ = true;
  }
  device_->dispatch(node_, call, work.args.stream);
  mid_call_ = false;
  if (work.route == nullptr && work.args.counted) copy_counts(work);
}

/// From the route's own copies, since the caller may have changed what the first dispatch returned.
void Exchange::Impl::copy_counts(Dispatching& work) {
  const PlanCall& plan = work.call.plan;
  const Shape& shape = plan.route.shape;
  const auto copy = [&](Output what, int64_t rows, const void* from, int64_t bytes) {
    Buffer buffer = allocate(work.args, what, rows, bytes);
    if (bytes > 0) device_->copy(buffer.get(), from, bytes, work.args.stream);
    return buffer;
  };
  work.got.counts =
      copy(Output::kCounts, 0, plan.route.counts, shape.experts_on(node_.group_rank) * int64_t{4});
  work.got.overflow = copy(Output::kOverflow, 0, &plan.route.totals->dropped, 4);
  if (shape.by_expert) return;
  const int64_t cells = plan.capacity * shape.cells_per_row(node_.group_rank);
  work.got.topk_idx = copy(Output::kTopkIdx, plan.capacity, plan.route.ids, cells * plan.id_bytes());
}

void Exchange::Impl::plan_and_await(Dispatching& work) {
  PlanCall& call = work.call.plan;
  Stream stream = work.args.stream;
  int64_t& guess = room_[call.route.shape.by_expert ? 1 : 0];
  allocate_route(work);
  allocate_lists(work, guess);
  call.serial = ++attempts_;
  device_->plan(node_, call, stream);
  mid_call_ = true;

  const Report& report = *node_.report;
  const auto sized = [&] { return HostMemory::load_flag(&report.size) >> 32 == call.serial; };
  ++stats_.host_waits;
  device_->await_report([&] { return sized() || HostMemory::load_flag(&report.error_word) != 0; }, stream);
  if (HostMemory::load_flag(&report.error_word) != 0 || !sized() || interruption_) {
    // The ranks may regroup, which the queued plan must not outlast.
    device_->await_report([] { return false; }, stream);
    check_failure(Moment::kDispatch);
  }
  int64_t rows = static_cast<uint32_t>(HostMemory::load_flag(&report.size));
  if (rows == Report::kRejected) {
    mid_call_ = false;
    ++bad_calls_seen_;
    reject(describe(report.bad_id));
  }

  work.got.unexpected = (rows & Report::kFlagged) != 0;
  rows &= ~Report::kFlagged;
  if (rows > call.room) {
    call.step = PlanStep::kLists;
    allocate_lists(work, rows);
    device_->plan(node_, call, stream);
  }
  // A quarter above the recent peak, which fades.
  guess = max(rows + rows / 4 + 64, guess - guess / 8);
  allocate_rows(work, rows);
}

void Exchange::Impl::allocate_route(Dispatching& work) {
  PlanCall& call = work.call.plan;
  Dispatched& got = work.got;
  work.route->token_memory = allocate(work.args, Output::kRoute, 0, call.route.place_tokens(nullptr));
  call.route.place_tokens(work.route->token_memory.get());
  got.counts =
      allocate(work.args, Output::kCounts, 0, call.route.shape.experts_on(node_.group_rank) * int64_t{4});
  got.overflow = allocate(work.args, Output::kOverflow, 0, 4);
  call.out_counts = as<int32_t>(got.counts);
  call.out_overflow = as<int32_t>(got.overflow);
  if (!work.args.sources) return;
  const Shape& shape = call.route.shape;
  got.sources.counts = allocate(work.args, Output::kSourceCounts, 0, shape.ranks * int64_t{4});
  if (shape.by_expert) {
    const int64_t ranges = int64_t{shape.experts_on(node_.group_rank)} * shape.ranks;
    got.sources.ranges = allocate(work.args, Output::kSourceRanges, 0, ranges * 8);
  }
  call.sources.counts = as<int32_t>(got.sources.counts);
  call.sources.ranges = as<int32_t>(got.sources.ranges);
}

/// What planning writes, for `room` rows.
void Exchange::Impl::allocate_lists(Dispatching& work, int64_t room) {
  PlanCall& call = work.call.plan;
  Dispatched& got = work.got;
  const int64_t cells = room * call.route.shape.cells_per_row(node_.group_rank);
  if (work.route != nullptr) {
    const int32_t tokens = work.call.has_packet ? work.call.packet_tokens : 0;
    const int64_t ids_bytes = call.route.shape.by_expert ? 0 : cells * call.id_bytes();
    work.route->row_memory =
        allocate(work.args, Output::kRoute, 0, call.route.place_rows(nullptr, room, tokens, ids_bytes));
    call.route.place_rows(work.route->row_memory.get(), room, tokens, ids_bytes);
    if (!call.route.shape.by_expert) {
      got.topk_idx = allocate(work.args, Output::kTopkIdx, room, ids_bytes);
    }
    if (work.args.sources) got.sources.tokens = allocate(work.args, Output::kSourceTokens, room, room * 4);
    if (work.args.sources && call.route.shape.by_expert) {
      got.sources.columns = allocate(work.args, Output::kSourceColumns, room, room * 4);
    }
  }
  if (call.weighted) got.weights = allocate(work.args, Output::kWeights, room, cells * 4);
  call.room = room;
  call.out_weights = as<float>(got.weights);
  call.out_ids = got.topk_idx.get();
  call.sources.tokens = as<int32_t>(got.sources.tokens);
  call.sources.columns = as<int32_t>(got.sources.columns);
}

void Exchange::Impl::allocate_rows(Dispatching& work, int64_t rows) {
  DispatchCall& call = work.call;
  Dispatched& got = work.got;
  got.rows = call.rows = rows;
  if (work.route != nullptr) {
    work.route->rows = rows;
    work.route->view = call.plan.route;
  }
  got.x = allocate(work.args, Output::kX, rows, rows * call.fields[0].bytes);
  call.fields[0].output = as<std::byte>(got.x);
  if (call.fields[1].bytes == 0) return;
  const int64_t expert_rows = call.plan.route.expert_rows;
  call.scale_map =
      ScaleMap::make(work.args.scale_layout, call.fields[1].bytes, expert_rows > 0 ? rows / expert_rows : 1,
                     expert_rows > 0 ? expert_rows : rows);
  got.scales = allocate(work.args, Output::kScales, rows, call.scale_map.total_bytes);
  call.fields[1].output = as<std::byte>(got.scales);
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

}  // namespace ferry
