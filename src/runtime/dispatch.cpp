#include "runtime/dispatch.hpp"

#include "backend/cpu/host_memory.hpp"
#include "common/log.hpp"
#include "fault/error_messages.hpp"
#include "runtime/formats.hpp"
#include "runtime/row_steps.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

template <class T>
T* as(const Buffer& buffer) {
  return static_cast<T*>(buffer.get());
}

/// For a routing in host memory.
void check_ids(const PlanCall& call, ErrorReporter& errors) {
  const Shape& shape = call.route.shape;
  const int64_t cells = shape.is_map ? 0 : int64_t{call.route.tokens} * shape.num_topk;
  for (int64_t cell = 0; cell < cells; ++cell) {
    const int64_t id = call.id_in(call.routing, cell);
    if (id < -1 || id >= shape.experts) {
      errors.reject_bad_id({cell / shape.num_topk, cell % shape.num_topk, id, shape.experts});
    }
  }
}

}  // namespace

/// A dispatch and its outputs, from its checks to its last step.
struct HostDispatcher::Work {
  // NOLINTNEXTLINE(modernize-pass-by-value): the callers have nothing to move, and a move is no cheaper.
  Work(const DispatchArgs& args, Device& device) : args(args), device(device) {}

  DispatchArgs args;
  Device& device;
  const Node* node = nullptr;
  DispatchCall call{};
  std::shared_ptr<Route::Plan> route{};  ///< Null if the call repeats one.
  Dispatched got{};

  /// Whether the number of output rows is known without a host wait.
  bool sized() const { return call.plan.capacity >= 0; }

  Buffer allocate(Output what, int64_t rows, int64_t bytes);
  void allocate_if_sized();
  void allocate_route();
  void allocate_lists(int64_t room);
  void allocate_rows(int64_t rows);
  void check_apart_from_inputs(const void* out, int64_t bytes) const;
  void copy_counts();
};

Dispatched HostDispatcher::run(const DispatchArgs& args) {
  Work work{args, device_};
  prepare(work, false);
  device_.call(args.stream, [&] {
    work.allocate_if_sized();
    queue_last_steps(work);
  });
  count_call(work, true);
  return std::move(work.got);
}

uint64_t HostDispatcher::send(const DispatchArgs& args) {
  auto kept = order_.pool().make<Work>(args, device_);
  Work* work = kept.get();
  prepare(*work, true);
  device_.call(args.stream, [&] {
    work->allocate_if_sized();
    device_.dispatch(*work->node, work->call, args.stream);
  });
  count_call(*work, false);
  return order_.add_pending(std::move(kept), [this, work](Stream stream) {
    work->args.stream = stream;
    work->call.plan.halves.half = Halves::kReceive;
    errors_.set_mid_call(true);
    device_.call(stream, [&] { queue_last_steps(*work); });
    return std::move(work->got);
  });
}

void HostDispatcher::count_call(const Work& work, bool whole) {
  order_.count_call();
  ++context_.stats.dispatches;
  if (work.route != nullptr) context_.routes.count_dispatch();
  errors_.end_call(Moment::kDispatch, whole);
}

void HostDispatcher::count_layout(const DispatchLayoutArgs& args) {
  if (args.routing.kind == Routing::Kind::kMap) reject("routing is a map; pass ids");
  require_range("the number of tokens in topk_idx", args.tokens, 0, kMaxTokens);
  require_range("ranks", args.ranks, 1, kMaxRanks);
  require_range("node_ranks", args.node_ranks, 1, kMaxRanks);
  const Shape shape = check_shape(args.routing, args.ranks, Layout::kRank);
  const bool wide = args.routing.kind == Routing::Kind::kInt64;
  check_pointer("routing", args.routing.data, args.tokens * shape.num_topk, wide ? 8 : 4);
  check_pointer("counts", args.counts, shape.experts, sizeof(int32_t));
  check_pointer("in_rank", args.in_rank, args.tokens * args.ranks, 1);
  device_.dispatch_layout(context_.windows.front().node(),
                          {shape, static_cast<int32_t>(args.tokens), args.node_ranks, args.routing.data, wide,
                           args.counts, static_cast<std::byte*>(args.in_rank)},
                          args.stream);
}

bool HostDispatcher::receive_reads_input(const DispatchArgs& args, int64_t max_tokens) {
  require_range("max_tokens", max_tokens, 0, std::numeric_limits<int64_t>::max());
  Work work{args, device_};
  check(work);
  DispatchCall& call = work.call;
  const Node& node = *work.node;
  call.plan.route.tokens = static_cast<int32_t>(std::min(max_tokens, kMaxTokens));
  // Another node may be larger, and may push its small batches, which leaves less room for each.
  Node tightest = node;
  if (node.across()) {
    tightest.push = true;
    tightest.ranks = node.net.max_node_ranks;
  }
  fit_dispatch(tightest, call);
  return !work.sized() || !makes_packet(tightest, call);
}

/// Checks the rows and the routing, and chooses the windows.
void HostDispatcher::check(Work& work) {
  const DispatchArgs& args = work.args;
  DispatchCall& call = work.call;
  PlanCall& plan = call.plan;
  context_.check_open();
  require_range("the number of tokens in x", args.x.count, 0, kMaxTokens);
  check_fields(args, call);

  size_t first_windows = 0;
  if (args.route) {
    const Route::Plan& known = context_.routes.check(*args.route);
    if (args.x.count != known.view.tokens) {
      reject("x has ", args.x.count, " tokens; the route was made for ", known.view.tokens,
             ". Pass as many, or pass topk_idx in place of route");
    }
    plan.step = PlanStep::kWeights;
    plan.route = known.view;
    plan.align = known.align;
    plan.capacity = known.rows;
    plan.wide_ids = known.wide_ids;
    first_windows = known.windows;
    work.got.route = *args.route;
  } else {
    plan.route.shape = check_routing(args, context_.windows.front().node());
    plan.route.tokens = static_cast<int32_t>(args.x.count);
    plan.route.may_drop = args.drop;
    plan.routing = args.routing.data;
    plan.wide_ids = args.routing.kind == Routing::Kind::kInt64;
    plan.align = args.align;
    plan.capacity = args.capacity.value_or(-1);
    if (args.layout == Layout::kMasked) {
      plan.route.expert_rows = static_cast<int32_t>(plan.capacity);
      plan.capacity *= plan.route.shape.experts_on(context_.rank);
    }
    if (!args.capacity && device_.capture_of(args.stream) != 0) {
      reject(
          "capacity is not set, so dispatch would wait on the host inside a graph capture; pass capacity or "
          "a route");
    }
    if (device_.synchronous()) check_ids(plan, errors_);
    work.route = context_.routes.next();
    work.route->align = plan.align;
    work.route->wide_ids = plan.wide_ids;
    work.route->has_capacity = work.sized();
    Route::Plan::attach(work.route, work.got.route);
  }

  // Rows that are quantised on the way still come back in their own type. An FP32 value needs no more room
  // than a 2-byte one, since windows are sized for a combine in FP32.
  const int64_t row_bytes =
      args.x.columns * std::min<int64_t>(size_of(args.x.type), 2) + (args.scales ? call.fields[1].bytes : 0);
  const WindowManager& windows = growth_.windows_for(
      plan.route.shape, "x", args.x, ceil_div<int64_t>(row_bytes, 2), first_windows, args.stream);
  work.node = &windows.node();
  if (work.route != nullptr) work.route->windows = windows.index();
}

void HostDispatcher::prepare(Work& work, bool split) {
  check(work);
  const DispatchArgs& args = work.args;
  const Node& node = *work.node;
  DispatchCall& call = work.call;
  PlanCall& plan = call.plan;
  const Shape& shape = plan.route.shape;
  plan.weighted = args.weights.has_value();
  plan.weights = args.weights.value_or(nullptr);
  if (plan.weighted) check_pointer("weights", plan.weights, args.x.count * shape.num_topk, sizeof(float));
  fit_dispatch(node, call);
  if (!node.across()) call.ring.depth = device_.ring_depth_to_use(call.ring);
  call.has_packet = work.sized() && makes_packet(node, call);
  call.zero_unused = args.zero_unused;
  if (args.wait_ns != nullptr) check_pointer("wait_ns", args.wait_ns, 1, sizeof(int64_t));
  call.wait_ns = args.wait_ns;
  if (args.expected_ranks != nullptr && (split || work.sized())) {
    reject("expected_ranks is set, but the call is split or has no host wait; leave it out");
  }
  plan.expected_ranks = static_cast<const uint8_t*>(args.expected_ranks);
  require_range("dropped.tokens", args.dropped.tokens, 0, kMaxTokens);
  if (args.dropped.table != nullptr && !args.route) {
    plan.dropped = {static_cast<uint8_t*>(args.dropped.table), static_cast<int32_t>(args.dropped.tokens)};
  }
  plan.global_scale = args.global_scale;
  if (args.checksum != nullptr) {
    if (args.global_scale != nullptr) reject("checksum and global_scale are both set; pass at most one");
    check_pointer("checksum", args.checksum, 1, sizeof(uint32_t));
    plan.global_scale = reinterpret_cast<const float*>(args.checksum);  // Only its bits are compared.
  }
  plan.sms = args.num_sms;
  plan.halves = order_.next_halves(split, args.num_sms, args.stream);
  plan.opens = !split && !call.has_packet;
  plan.bad_ids =
      call.has_packet ? BadIds::kKnown : (split || work.sized() ? BadIds::kReport : BadIds::kReject);
  plan.signature = sign(work) | (args.flag ? Signature::kFlag : 0);
  errors_.check_earlier_calls(Moment::kDispatch, args.stream, args.auxiliary);
  errors_.begin_call(args.stream);
  log(context_.settings, LogLevel::kDebug, context_.rank, "call ", order_.calls() + 1,
      args.route ? " repeats" : " makes", " route ", Route::Plan::of(work.got.route)->number, ", with ",
      args.x.count, " tokens of ", call.fields[0].bytes, " bytes");
  max_local_experts_ = max(max_local_experts_, shape.experts_on(context_.rank));
  errors_.count_dispatch(work.route.get(), work.sized() && !args.drop && !args.auxiliary);
}

uint64_t HostDispatcher::sign(const Work& work) {
  static constexpr const char* kRoutings[] = {"ids", "a map"};
  static constexpr const char* kLayouts[] = {"by rank", "by expert or masked"};
  static constexpr const char* kGiven[] = {"not given", "given"};
  static constexpr const char* kChecksum[] = {"not given", "#"};
  static constexpr const char* kPacking[] = {"not packed", "packed"};
  const DispatchArgs& args = work.args;
  const Shape& shape = work.call.plan.route.shape;
  const Rows scales = args.scales.value_or(Rows{});
  return context_.signatures.sign(
      {{"the operation", args.route ? kRepeat : kDispatch, kOperationWords},
       errors_.follows_overflow(args.stream),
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
       {"the size that scale_layout gives a row's scales", work.call.fields[1].bytes},
       {"checksum", args.checksum != nullptr, kChecksum}},
      args.agreed);
}

void HostDispatcher::queue_last_steps(Work& work) {
  const Node& node = *work.node;
  const DispatchCall& call = work.call;
  if (!work.sized()) {
    plan_and_wait(work);
  } else if (!call.has_packet && call.planned()) {
    device_.plan(node, call.plan, work.args.stream);
    errors_.set_mid_call(true);
    // The plan has sent the signature. Without this word, the rows can take the high-throughput path.
    if (work.args.checksum != nullptr) work.call.plan.global_scale = nullptr;
  }
  queue_rows(device_, errors_, node, call, work.args.stream);
  errors_.set_mid_call(false);
  if (work.route == nullptr && work.args.counted) work.copy_counts();
}

[[gnu::noinline]] void HostDispatcher::plan_and_wait(Work& work) {
  const Node& node = *work.node;
  PlanCall& call = work.call.plan;
  Stream stream = work.args.stream;
  int64_t& guess = guessed_rows_[call.route.shape.by_expert ? 1 : 0];
  work.allocate_route();
  work.allocate_lists(guess);
  call.serial = ++host_waits_begun_;
  device_.plan(node, call, stream);
  errors_.set_mid_call(true);

  const Report& report = context_.report();
  const auto sized = [&] { return HostMemory::load_flag(&report.size) >> 32 == call.serial; };
  ++context_.stats.host_waits;
  device_.await_report([&] { return sized() || errors_.failed(); }, stream);
  if (errors_.failed() || !sized() || errors_.interrupted()) {
    // The ranks may regroup, which the queued plan must not outlast.
    device_.await_report([] { return false; }, stream);
    errors_.check_failure(Moment::kDispatch);
  }
  int64_t rows = static_cast<uint32_t>(HostMemory::load_flag(&report.size));
  if (rows == Report::kRejected) errors_.reject_bad_id();

  work.got.flagged = (rows & Report::kFlagged) != 0;
  rows &= ~Report::kFlagged;
  if (rows > call.room) {
    call.step = PlanStep::kLists;
    work.allocate_lists(rows);
    device_.plan(node, call, stream);
  }
  // The guess is a quarter above the recent peak, and decays.
  guess = max(rows + rows / 4 + 64, guess - guess / 8);
  work.allocate_rows(rows);
}

/// Allocates all that can be, before anything is sent.
void HostDispatcher::Work::allocate_if_sized() {
  if (!sized()) return;
  if (route != nullptr) allocate_route();
  allocate_lists(call.plan.capacity);
  allocate_rows(call.plan.capacity);
}

/// Copies from the route's own copies, since the caller may have changed what the first dispatch returned.
void HostDispatcher::Work::copy_counts() {
  const PlanCall& plan = call.plan;
  const Shape& shape = plan.route.shape;
  const auto copy = [&](Output what, const void* from, int64_t bytes) {
    Buffer buffer = allocate(what, 0, bytes);
    if (bytes > 0) device.copy(buffer.get(), from, bytes, args.stream);
    return buffer;
  };
  got.counts = copy(Output::kCounts, plan.route.counts, shape.experts_on(node->group_rank) * int64_t{4});
  got.overflow = copy(Output::kOverflow, &plan.route.totals->dropped, 4);
  if (shape.by_expert) return;
  const int64_t cells = plan.capacity * shape.cells_per_row(node->group_rank);
  got.topk_idx = allocate(Output::kTopkIdx, plan.capacity, cells * plan.id_bytes());
  if (cells > 0) device.copy_ids({plan.route.ids, cells, got.topk_idx.get(), plan.wide_ids}, args.stream);
}

void HostDispatcher::Work::allocate_route() {
  PlanCall& plan = call.plan;
  route->token_memory = allocate(Output::kRoute, 0, plan.route.place_tokens(nullptr));
  plan.route.place_tokens(route->token_memory.get());
  got.counts = allocate(Output::kCounts, 0, plan.route.shape.experts_on(node->group_rank) * int64_t{4});
  got.overflow = allocate(Output::kOverflow, 0, 4);
  plan.out_counts = as<int32_t>(got.counts);
  plan.out_overflow = as<int32_t>(got.overflow);
  if (!args.sources) return;
  const Shape& shape = plan.route.shape;
  got.sources.counts = allocate(Output::kSourceCounts, 0, shape.ranks * int64_t{4});
  if (shape.by_expert) {
    const int64_t ranges = int64_t{shape.experts_on(node->group_rank)} * shape.ranks;
    got.sources.ranges = allocate(Output::kSourceRanges, 0, ranges * 8);
  }
  plan.sources.counts = as<int32_t>(got.sources.counts);
  plan.sources.ranges = as<int32_t>(got.sources.ranges);
}

/// Allocates what planning writes, for `room` rows.
void HostDispatcher::Work::allocate_lists(int64_t room) {
  PlanCall& plan = call.plan;
  const int64_t cells = room * plan.route.shape.cells_per_row(node->group_rank);
  if (route != nullptr) {
    const int32_t tokens = call.has_packet ? call.packet_tokens : 0;
    const int64_t num_ids = plan.route.shape.by_expert ? 0 : cells;
    route->row_memory = allocate(Output::kRoute, 0, plan.route.place_rows(nullptr, room, tokens, num_ids));
    plan.route.place_rows(route->row_memory.get(), room, tokens, num_ids);
    route->row_sizes = {room, tokens, num_ids};
    if (!plan.route.shape.by_expert) {
      got.topk_idx = allocate(Output::kTopkIdx, room, num_ids * plan.id_bytes());
    }
    if (args.sources) got.sources.tokens = allocate(Output::kSourceTokens, room, room * 4);
    if (args.sources && plan.route.shape.by_expert) {
      got.sources.columns = allocate(Output::kSourceColumns, room, room * 4);
    }
  }
  if (plan.weighted) got.weights = allocate(Output::kWeights, room, cells * 4);
  plan.room = room;
  plan.out_weights = as<float>(got.weights);
  plan.out_ids = got.topk_idx.get();
  plan.sources.tokens = as<int32_t>(got.sources.tokens);
  plan.sources.columns = as<int32_t>(got.sources.columns);
}

void HostDispatcher::Work::allocate_rows(int64_t rows) {
  got.rows = call.rows = rows;
  if (route != nullptr) {
    route->rows = rows;
    route->view = call.plan.route;
  }
  got.x = allocate(Output::kX, rows, rows * call.fields[0].bytes);
  check_apart_from_inputs(got.x.get(), rows * call.fields[0].bytes);
  call.fields[0].output = as<std::byte>(got.x);
  if (call.fields[1].bytes == 0) return;
  const int64_t expert_rows = call.plan.route.expert_rows;
  call.scale_map =
      ScaleMap::make(args.scale_layout, call.fields[1].bytes, expert_rows > 0 ? rows / expert_rows : 1,
                     expert_rows > 0 ? expert_rows : rows);
  got.scales = allocate(Output::kScales, rows, call.scale_map.total_bytes);
  check_apart_from_inputs(got.scales.get(), call.scale_map.total_bytes);
  check_apart(got.x.get(), rows * call.fields[0].bytes, "the output's scales", got.scales.get(),
              call.scale_map.total_bytes);
  call.fields[1].output = as<std::byte>(got.scales);
}

void HostDispatcher::Work::check_apart_from_inputs(const void* out, int64_t bytes) const {
  const PlanCall& plan = call.plan;
  const int64_t cells = args.x.count * plan.route.shape.num_topk;
  check_apart(out, bytes, "x", args.x);
  if (args.scales) check_apart(out, bytes, "scales", *args.scales);
  check_apart(out, bytes, "topk_idx", plan.routing, cells * (plan.route.shape.is_map ? 1 : plan.id_bytes()));
  check_apart(out, bytes, "topk_weights", plan.weights, cells * 4);
  check_apart(out, bytes, "global_scale", args.global_scale, 4);
}

Buffer HostDispatcher::Work::allocate(Output what, int64_t rows, int64_t bytes) {
  if (!args.allocator) return bytes > 0 ? device.allocate(bytes, args.stream) : nullptr;
  Buffer buffer = args.allocator(what, rows, bytes);
  if (bytes > 0 && (buffer == nullptr || reinterpret_cast<std::uintptr_t>(buffer.get()) % 16 != 0)) {
    throw Error(concat("the allocator returned ", buffer.get(), " for ", bytes,
                       " bytes; return memory aligned to 16"));
  }
  return buffer;
}

}  // namespace ferry
