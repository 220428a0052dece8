#include "runtime/combine.hpp"

#include "common/log.hpp"
#include "runtime/formats.hpp"
#include "runtime/kernel_calls.hpp"
#include "runtime/row_steps.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

int64_t input_bytes(const CombineCall& call) { return (call.rows - 1) * call.input_stride + call.row_bytes; }

/// Where peers read the rows in place, if they can and if that is faster.
int64_t direct_offset(const WindowManager& windows, const CombineCall& call) {
  const Node& node = windows.node();
  // Readers rely on their own `aligned`, and only the length of a row is the same for all.
  const bool alike = call.row_bytes % 16 != 0 || all_aligned(16, {call.input}, {call.input_stride});
  const bool possible = call.rows > 0 && alike && !call.scalars.present &&
                        !(node.across() && call.may_be_low_latency()) && call.copy.rows == nullptr &&
                        (call.weights == nullptr || call.rows <= node.layout.num_weights) &&
                        windows.pool().holds(call.input, input_bytes(call));
  // In the halves of a small batch, reading in place would put the link's time in the receive half, and make
  // that wait for the peers' receive halves. And rows in place would cross the link without being quantised.
  const bool pays = !call.quantized && !(node.push && call.buffer.pushed && !call.may_be_low_latency()) &&
                    !(call.route.shape.by_expert && windows.connection().link_bound &&
                      !rows_travel_apart(call.summation)) &&
                    !(call.may_be_low_latency() && !call.halves.receives());
  return possible && pays ? call.input - node.windows[node.rank] : RowOffsets::kNotDirect;
}

}  // namespace

void HostCombiner::run(const CombineArgs& args) {
  start(args, false);
  errors_.end_call(Moment::kCombine, true);
}

uint64_t HostCombiner::send(const CombineArgs& args) {
  auto kept = order_.pool().make<Work>(start(args, true));
  Work* work = kept.get();
  errors_.end_call(Moment::kDispatch, false);

  CombineCall& call = work->call;
  call.halves.half = Halves::kReceive;
  if (call.copy.rows != nullptr) {
    call.input = call.copy.rows;
    call.input_stride = call.row_bytes;
    call.ready.signals = nullptr;
    call.copy.always = false;
  }
  DirectPool& pool = context_.windows.front().pool();
  if (call.rows > 0 && pool.holds(call.input, 1)) work->pinned = pool.pin(call.input);
  work->route = args.route;
  return order_.add_pending(std::move(kept), [this, work](Stream stream) {
    device_.call(stream, [&] {
      queue_rows(device_, errors_, work->windows.node(), work->call, *Route::Plan::of(work->route), stream);
    });
    if (work->pinned) context_.windows.front().pool().add_readers(work->call.input, input_bytes(work->call));
    return Dispatched{};
  });
}

const WindowManager& HostCombiner::windows_for(const Route::Plan& plan, const CombineArgs& args,
                                               int64_t row_bytes) {
  return growth_.windows_for(plan.view.shape, "y", args.y, ceil_div<int64_t>(row_bytes, 4), plan.windows,
                             args.stream);
}

bool HostCombiner::receive_reads_input(const CombineArgs& args, int64_t max_tokens) {
  context_.check_open();
  const Route::Plan& plan = context_.routes.check(args.route);
  CombineCall call;
  call.route = plan.view;
  call.row_bytes = check_rows("y", args.y).bytes;
  call.type = args.y.type;
  call.quantized = args.quantize != Quantize::kNone;
  call.summation = args.summation;
  call.scalars.present = args.scalars.has_value();
  const Node& node = windows_for(plan, args, call.row_bytes).node();
  fit_combine(node, args.rank_partials, true, call);
  return !stays_low_latency(node, args.rank_partials, call, max_tokens);
}

HostCombiner::Work HostCombiner::start(const CombineArgs& args, bool split) {
  context_.check_open();
  const Route::Plan& plan = context_.routes.check(args.route);
  CombineCall call = make_combine_call(args, plan.view, plan.rows, context_.windows.front().node(), split);
  if (call.quantized && !device_.has_quantized_combine()) {
    reject(
        R"(quantize is "fp8", but this transport brings its own kernels, which have no quantised combine; )"
        "leave quantize out, or use libfabric or nixl");
  }
  const WindowManager& windows = windows_for(plan, args, call.row_bytes);
  const Node& node = windows.node();
  const bool rank_partials = args.rank_partials && node.across() && args.summation != Summation::kByColumn;
  fit_combine(node, rank_partials, split, call);
  // If relays pass partials on, the chunks of all nodes count on the whole ring. So do pushed rounds.
  if (!(relays_forward(call.summation) && node.across()) && !call.buffer.pushed) {
    call.ring.depth = device_.ring_depth_to_use(call.ring);
  }
  call.slice_tokens = slice_tokens(node, call);
  if (args.wait_ns != nullptr) check_pointer("wait_ns", args.wait_ns, 1, sizeof(int64_t));
  call.wait_ns = args.wait_ns;
  call.sms = args.num_sms;
  call.halves = order_.next_halves(split, args.num_sms, args.stream);
  // Ranks choose tagged partials by the dispatch's largest batch, and differ on that if only some had skipped
  // its rank. With `auto_exclude`, a peer may skip although this rank does not.
  const bool skips_alike = call.halves.skips && !context_.config.auto_exclude;
  if (skips_alike || context_.config.auto_exclude) call.tagged = {};
  call.direct_offset = direct_offset(windows, call);
  static constexpr const char* kScalars[] = {"not sent", "sent", "summed"};
  call.signature =
      context_.signatures.sign({{"the operation", kCombine, kOperationWords},
                                errors_.follows_overflow(args.stream),
                                {"the type of y", static_cast<int64_t>(call.type), kTypeWords},
                                {"the width of y", args.y.columns},
                                {"quantize", static_cast<int64_t>(args.quantize), kQuantizeWords},
                                {"round_once", rows_travel_apart(call.summation), kFlagWords},
                                {"summation", static_cast<int64_t>(call.summation), kSummationWords},
                                {"rank_partials", rank_partials, kFlagWords},
                                {"skip_silent_ranks", skips_alike, kFlagWords},
                                {"a second payload, such as the weights' gradient,",
                                 int64_t{call.scalars.present} + int64_t{call.scalars.summed}, kScalars}}) |
      (args.flag ? Signature::kFlag : 0);
  errors_.check_earlier_calls(Moment::kCombine, args.stream);
  errors_.begin_call(args.stream);
  log(context_.settings, LogLevel::kDebug, context_.rank, "call ", order_.calls() + 1, " combines route ",
      plan.number, ", with ", call.rows, " rows of ", call.row_bytes, " bytes");

  device_.call(args.stream, [&] {
    split ? device_.combine(node, call, args.stream)
          : queue_rows(device_, errors_, node, call, plan, args.stream);
  });
  order_.count_call();
  errors_.count_combine(plan);
  ++context_.stats.combines;
  return {call, windows};
}

}  // namespace ferry
