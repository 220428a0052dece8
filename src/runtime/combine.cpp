// The host's part of a combine.
#include "common/log.hpp"
#include "runtime/impl.hpp"
#include "runtime/kernel_calls.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

int64_t input_bytes(const CombineCall& call) { return (call.rows - 1) * call.input_stride + call.row_bytes; }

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
  if (call.copy.rows != nullptr) {
    call.input = call.copy.rows;
    call.input_stride = call.row_bytes;
    call.ready.signals = nullptr;
    call.copy.always = false;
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
  call.scalars.present = args.scalars.has_value();
  fit_combine(node_, args.rank_partials, call);
  // Across nodes, whether a rank's partials fit its messages depends on the routing.
  return node_.across() || max_tokens > call.low_latency_tokens;
}

CombineCall Exchange::Impl::prepare(const CombineArgs& args, bool split) {
  check_open();
  const Route::Plan& plan = plan_of(args.route);
  CombineCall call = make_combine_call(args, plan.view, plan.rows, node_, split);
  const bool rank_partials = args.rank_partials && node_.across() && args.summation != Summation::kByColumn;
  fit_combine(node_, rank_partials, call);
  // If relays pass partials on, the chunks of all nodes count on the whole ring.
  if (!(relays_forward(call.summation) && node_.across()))
    call.ring.depth = device_->ring_depth_to_use(call.ring);
  call.slice_tokens = slice_tokens(node_, call);
  if (args.wait_ns != nullptr) check_pointer("wait_ns", args.wait_ns, 1, sizeof(int64_t));
  call.wait_ns = args.wait_ns;
  call.sms = args.num_sms;
  call.halves = next_halves(split, args.num_sms, args.stream);
  call.direct_offset = direct_offset(call, rank_partials);
  static constexpr const char* kScalars[] = {"not sent", "sent", "summed"};
  call.signature =
      signatures_.sign({{"the operation", kCombine, kOperationWords},
                        {"the type of y", static_cast<int64_t>(call.type), kTypeWords},
                        {"the width of y", args.y.columns},
                        {"round_once", rows_travel_apart(call.summation), kFlagWords},
                        {"summation", static_cast<int64_t>(call.summation), kSummationWords},
                        {"rank_partials", rank_partials, kFlagWords},
                        {"a second payload, such as the weights' gradient,",
                         int64_t{call.scalars.present} + int64_t{call.scalars.summed}, kScalars}},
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
  const bool possible = call.rows > 0 && in_step && !call.scalars.present && !rank_partials &&
                        call.copy.rows == nullptr &&
                        (call.weights == nullptr || call.rows <= node_.layout.num_weights) &&
                        window_manager_.pool().holds(call.input, input_bytes(call));
  // Reading in place puts the link's time in the receive half.
  const bool pays = !(call.route.shape.by_expert && window_manager_.connection().link_bound &&
                      !rows_travel_apart(call.summation)) &&
                    !(node_.push && !call.halves.receives());
  return possible && pays ? call.input - node_.windows[node_.rank] : RowOffsets::kNotDirect;
}

}  // namespace ferry
