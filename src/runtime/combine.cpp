// The host's part of a combine.
#include "common/log.hpp"
#include "runtime/impl.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

constexpr const char* kSummationWords[] = {"kByRank", "kByColumn", "kOnce", "kFlat"};

const char* name_of(Summation summation) { return kSummationWords[static_cast<size_t>(summation)]; }

int64_t input_bytes(const CombineCall& call) { return (call.rows - 1) * call.input_stride + call.row_bytes; }

void check_scalars(const CombineArgs::Scalars& scalars, int rank, CombineCall& call) {
  const Shape& shape = call.route.shape;
  check_pointer("scalars.in", scalars.in, call.rows * shape.cells_per_row(rank), sizeof(float));
  check_pointer("scalars.out", scalars.out, int64_t{call.route.tokens} * shape.num_topk, sizeof(float));
  if (scalars.summed && (shape.by_expert || shape.is_map)) {
    reject("scalars.summed is set, but the route is ", shape.is_map ? "of a map" : "by expert",
           "; use ids and the rank layout");
  }
  if (call.passes_on()) {
    reject("scalars is set, but summation is ", name_of(call.summation),
           "; send them in a call of their own");
  }
  call.has_scalars = true;
  call.sums_scalars = scalars.summed;
  call.scalars_in = scalars.in;
  call.scalars_out = scalars.out;
}

void check_given_ids(const CombineArgs::GivenIds& given_ids, CombineCall& call) {
  const int64_t tokens = call.route.tokens;
  const bool wide = given_ids.ids.kind == Routing::Kind::kInt64;
  if (given_ids.ids.kind == Routing::Kind::kMap) reject("given_ids.ids is a map; pass ids");
  require_range("the number of columns in topk_idx", given_ids.ids.topk, 1, kMaxTopk);
  check_pointer("given_ids.ids", given_ids.ids.data, tokens * given_ids.ids.topk, wide ? 8 : 4);
  check_pointer("topk_weights", call.topk_weights, tokens * given_ids.ids.topk, sizeof(float));
  check_pointer("given_ids.scratch", given_ids.scratch, tokens * call.route.shape.num_topk, sizeof(float));
  call.given = {given_ids.ids.data, wide, static_cast<int32_t>(given_ids.ids.topk), call.topk_weights,
                given_ids.scratch};
  call.topk_weights = given_ids.scratch;
}

void check_sum(const CombineArgs& args, CombineCall& call) {
  const Shape& shape = call.route.shape;
  require_range("summation", static_cast<int>(args.summation), 0, static_cast<int>(Summation::kFlat));
  call.summation = args.summation;
  if (args.summation != Summation::kByRank && shape.is_map) {
    reject("summation is ", name_of(args.summation),
           ", but the route is of a map; dispatch with ids, or use kByRank");
  }
  if (call.rows_apart() && args.weights != nullptr) {
    reject("weights is set, but summation is kOnce; pass this rank's own as topk_weights");
  }
  if (args.topk_weights != nullptr) {
    if (!call.rows_apart() || !shape.by_expert) {
      reject("topk_weights is set, but ", shape.by_expert ? "summation is not kOnce" : "the route is by rank",
             "; pass a factor for each row as weights, with another summation than kOnce");
    }
    check_pointer("topk_weights", args.topk_weights, int64_t{call.route.tokens} * shape.num_topk,
                  sizeof(float));
    call.topk_weights = args.topk_weights;
  }
  if (args.given_ids) check_given_ids(*args.given_ids, call);
  for (const void* bias : args.biases) {
    if (bias == nullptr) continue;
    check_pointer("a bias", bias, call.route.tokens * args.y.columns, size_of(call.type));
    (call.biases++ == 0 ? call.first_bias : call.second_bias) = static_cast<const std::byte*>(bias);
  }
}

void check_ready(const CombineArgs::Ready& ready, int rank, CombineCall& call) {
  if (!call.route.shape.by_expert) {
    reject(
        "ready is set, but a row of the rank layout has no one expert; use the expert or the masked layout");
  }
  require_range("ready.block_rows", ready.block_rows, 0, kMaxRows);
  if (ready.block_rows > 0) {
    if (call.route.expert_rows == 0) reject("ready.block_rows is set, but the layout is not masked; use 0");
    call.signal_rows = static_cast<int32_t>(ready.block_rows);
    call.expert_signals = ceil_div(call.route.expert_rows, call.signal_rows);
  }
  check_pointer("ready", ready.signals, call.route.shape.experts_on(rank), sizeof(int32_t));
  call.signals = ready.signals;
  call.signal_value = ready.value;
}

}  // namespace

void Exchange::Impl::combine(const CombineArgs& args) {
  const Lock lock(*this);
  start(prepare(args, false), args.stream);
  end_call(Moment::kCombine);
}

Pending<void> Exchange::Impl::send(const CombineArgs& args) {
  const Lock lock(*this);
  CombineCall call = prepare(args, true);
  start(call, args.stream);
  end_call(Moment::kDispatch);

  call.halves.half = Halves::kReceive;
  if (call.input_copy != nullptr) {
    call.input = call.input_copy;
    call.input_stride = call.row_bytes;
    call.signals = nullptr;
    call.copies_always = false;
  }
  const Buffer pinned = call.rows > 0 && window_manager_.pool().holds(call.input, 1)
                            ? window_manager_.pool().pin(call.input)
                            : nullptr;
  Pending<void> pending;
  pending.exchange_ = id_;
  pending.call_ = remember(args.stream, [this, call, pinned, route = args.route](Stream stream) {
    device_->call(stream, [&] { device_->combine(node_, call, stream); });
    if (call.direct_offset != RowOffsets::kNotDirect)
      window_manager_.pool().lend(call.input, input_bytes(call));
    return Dispatched{};
  });
  return pending;
}

void Exchange::Impl::start(const CombineCall& call, Stream stream) {
  device_->call(stream, [&] { device_->combine(node_, call, stream); });
  ++calls_;
  ++stats_.combines;
  uncombined_ = 0;
}

bool Exchange::Impl::reads_late(const CombineArgs& args, int64_t max_tokens) {
  const Lock lock(*this);
  check_open();
  CombineCall call;
  call.route = plan_of(args.route).view;
  call.row_bytes = check_rows("y", args.y).bytes;
  call.summation = args.summation;
  call.has_scalars = args.scalars.has_value();
  fit_combine(node_, args.rank_partials, call);
  // Across nodes, whether a rank's partials fit its messages depends on the routing.
  return node_.across() || max_tokens > call.low_latency_tokens;
}

CombineCall Exchange::Impl::prepare(const CombineArgs& args, bool split) {
  check_open();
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
  check_sum(args, call);
  call.aligned =
      all_aligned(16, {y.input, args.out, call.first_bias, call.second_bias}, {y.input_stride, y.bytes});
  call.narrow = max(plan.view.shape.num_topk, node_.net.relays + 1) + call.biases <= 32;
  if (args.scalars) check_scalars(*args.scalars, node_.group_rank, call);
  if (args.ready) check_ready(*args.ready, node_.group_rank, call);
  if (args.copy) {
    if (!split) reject("copy is set, but a whole call has read y when it has run; leave it out");
    check_pointer("copy.rows", args.copy->rows, plan.rows * args.y.columns, 16);
    call.input_copy = static_cast<std::byte*>(args.copy->rows);
    call.copies_always = args.copy->always;
  }

  const bool rank_partials = args.rank_partials && node_.across() && args.summation != Summation::kByColumn;
  fit_combine(node_, rank_partials, call);
  // If relays pass partials on, the chunks of all nodes count on the whole ring.
  if (!(call.passes_on() && node_.across())) call.ring.depth = device_->ring_depth_to_use(call.ring);
  call.slice_tokens = slice_tokens(node_, call);
  if (args.wait_ns != nullptr) check_pointer("wait_ns", args.wait_ns, 1, sizeof(int64_t));
  call.wait_ns = args.wait_ns;
  call.sms = args.num_sms;
  call.halves = next_halves(split, args.num_sms, args.stream);
  call.direct_offset = direct_offset(call, rank_partials);
  static constexpr const char* kScalars[] = {"not sent", "sent", "summed"};
  call.signature = signatures_.sign({{"the operation", kCombine, kOperationWords},
                                     {"the type of y", static_cast<int64_t>(call.type), kTypeWords},
                                     {"the width of y", args.y.columns},
                                     {"round_once", call.rows_apart(), kFlagWords},
                                     {"summation", static_cast<int64_t>(call.summation), kSummationWords},
                                     {"rank_partials", rank_partials, kFlagWords},
                                     {"a second payload, such as the weights' gradient,",
                                      int64_t{call.has_scalars} + int64_t{call.sums_scalars}, kScalars}},
                                    "", plan.number) |
                   (args.flag ? Signature::kFlag : 0);
  check_earlier_calls(Moment::kCombine, args.stream);
  log(settings_, LogLevel::kDebug, node_.group_rank, "call ", calls_ + 1, " combines route ", plan.number,
      ", with ", call.rows, " rows of ", call.row_bytes, " bytes");
  return call;
}

int64_t Exchange::Impl::direct_offset(const CombineCall& call, bool rank_partials) const {
  // Readers rely on their own `aligned`, and only the length of a row is the same for all.
  const bool in_step = call.row_bytes % 16 != 0 || all_aligned(16, {call.input}, {call.input_stride});
  const bool possible = call.rows > 0 && in_step && !call.has_scalars && !rank_partials &&
                        call.input_copy == nullptr &&
                        (call.weights == nullptr || call.rows <= node_.layout.num_weights) &&
                        window_manager_.pool().holds(call.input, input_bytes(call));
  // Reading in place puts the link's time in the receive half.
  const bool pays =
      !(call.route.shape.by_expert && window_manager_.connection().link_bound && !call.rows_apart()) &&
      !(node_.push && !call.halves.receives());
  return possible && pays ? call.input - node_.windows[node_.rank] : RowOffsets::kNotDirect;
}

}  // namespace ferry
