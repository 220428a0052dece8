// The host's part of a combine.
#include "core/log.hpp"
#include "exchange/impl.hpp"
#include "exchange/sizing.hpp"

namespace ferry {
namespace {

const char* name_of(Summation summation) {
  return std::array{"kByRank", "kByColumn", "kOnce", "kFlat"}.at(static_cast<size_t>(summation));
}

int64_t input_bytes(const CombineCall& call) { return (call.rows - 1) * call.input_stride + call.row_bytes; }

void check_scalars(const CombineArgs::Scalars& scalars, int rank, CombineCall& call) {
  const Shape& shape = call.route.shape;
  check_pointer("scalars.in", scalars.in, call.rows * shape.cells_per_row(rank), sizeof(float));
  check_pointer("scalars.out", scalars.out, int64_t{call.route.tokens} * shape.width, sizeof(float));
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
    check_pointer("topk_weights", args.topk_weights, int64_t{call.route.tokens} * shape.width, sizeof(float));
    call.topk_weights = args.topk_weights;
  }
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
  check_pointer("ready", ready.signals, call.route.shape.experts_on(rank), sizeof(int32_t));
  call.signals = ready.signals;
  call.signal_value = ready.value;
}

}  // namespace

void Exchange::Impl::combine(const CombineArgs& args) {
  const Hold hold(*this);
  start(prepare(args, false), args.stream);
}

Pending<void> Exchange::Impl::send(const CombineArgs& args) {
  const Hold hold(*this);
  CombineCall call = prepare(args, true);
  start(call, args.stream);

  call.turn.half = Turn::kReceive;
  const Buffer pinned =
      call.rows > 0 && quarters_.pool().holds(call.input, 1) ? quarters_.pool().pin(call.input) : nullptr;
  Pending<void> pending;
  pending.exchange_ = id_;
  pending.call_ = remember(args.stream, [this, call, pinned, route = args.route](Stream stream) {
    device_->call(stream, [&] { device_->combine(node_, call, stream); });
    if (call.direct_offset != Placement::kStaged) quarters_.pool().lend(call.input, input_bytes(call));
    return Dispatched{};
  });
  return pending;
}

void Exchange::Impl::start(const CombineCall& call, Stream stream) {
  device_->call(stream, [&] { device_->combine(node_, call, stream); });
  ++calls_;
  ++stats_.combines;
  if (device_->synchronous()) check_failure();
}

CombineCall Exchange::Impl::prepare(const CombineArgs& args, bool split) {
  check_phase();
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
  call.narrow = greater(plan.view.shape.width, node_.net.relays + 1) + call.biases <= 32;
  if (args.scalars) check_scalars(*args.scalars, node_.group_rank, call);
  if (args.ready) check_ready(*args.ready, node_.group_rank, call);

  const bool rank_partials = args.rank_partials && node_.across() && args.summation != Summation::kByColumn;
  fit_combine(node_, rank_partials, call);
  // If relays pass partials on, the chunks of all nodes count on the whole ring.
  if (!(call.passes_on() && node_.across())) call.ring.places = device_->places_to_use(call.ring);
  call.slice_tokens = slice_tokens(node_, call);
  if (args.wait_ns != nullptr) check_pointer("wait_ns", args.wait_ns, 1, sizeof(int64_t));
  call.wait_ns = args.wait_ns;
  call.sms = args.num_sms;
  call.turn = next_turn(split, args.num_sms, args.stream);
  call.direct_offset = direct_offset(call, rank_partials);
  call.signature = signature_of({kCombine, static_cast<int64_t>(plan.number), static_cast<int64_t>(call.type),
                                 call.row_bytes, call.has_scalars, call.sums_scalars,
                                 static_cast<int64_t>(call.summation), rank_partials});
  check_earlier_calls(args.stream);
  log(settings_, LogLevel::kDebug, node_.group_rank, "call ", calls_ + 1, " combines route ", plan.number,
      ", with ", call.rows, " rows of ", call.row_bytes, " bytes");
  return call;
}

int64_t Exchange::Impl::direct_offset(const CombineCall& call, bool rank_partials) const {
  // Readers rely on their own `aligned`, and only the length of a row is the same for all.
  const bool in_step = call.row_bytes % 16 != 0 || all_aligned(16, {call.input}, {call.input_stride});
  const bool possible = call.rows > 0 && in_step && !call.has_scalars && !rank_partials &&
                        (call.weights == nullptr || call.rows <= node_.layout.factors) &&
                        quarters_.pool().holds(call.input, input_bytes(call));
  // Reading in place puts the link's time in the receive half.
  const bool pays =
      !(call.route.shape.by_expert && quarters_.connection().link_bound && !call.rows_apart()) &&
      !(node_.push && !call.turn.receives());
  return possible && pays ? call.input - node_.windows[node_.rank] : Placement::kStaged;
}

}  // namespace ferry
