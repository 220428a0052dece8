#include "runtime/replicator.hpp"

#include <limits>

#include "runtime/balancer.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

/// The pieces must divide an expert evenly, so that no copy with padding is needed. The widest of whole
/// 16-byte units moves fastest.
int64_t piece_columns(const Rows& weights, int64_t hidden) {
  for (const int64_t unit : {int64_t{16} / size_of(weights.type), int64_t{1}}) {
    for (int64_t width = std::min(hidden, weights.columns) / unit * unit; width > 0; width -= unit) {
      if (weights.columns % width == 0) return width;
    }
  }
  return 1;
}

Rows pieces_of(const ReplicateArgs& args, int32_t local_experts) {
  const Rows& weights = args.weights;
  if (weights.count != local_experts) {
    reject("weights has ", weights.count, " rows; give it one for each of the ", local_experts,
           " local experts");
  }
  require_range("the columns of weights", weights.columns, 1, int64_t{1} << 40);
  require_range("hidden", args.hidden, 1, kMaxRowBytes / 4);
  if (weights.stride_bytes != Rows::kDense &&
      weights.stride_bytes != weights.columns * size_of(weights.type)) {
    reject("weights has a stride of ", weights.stride_bytes, " bytes; pass a dense matrix");
  }
  check_pointer("weights", weights.data, weights.count, size_of(weights.type));
  const int64_t width = piece_columns(weights, args.hidden);
  return {weights.data, weights.count * (weights.columns / width), width, weights.type};
}

}  // namespace

Replicated replicate_weights(RankContext& context, HostDispatcher& dispatcher, const Balancing& balancing,
                             const ReplicateArgs& args) {
  context.check_open();
  Device& device = *context.device;
  BalanceCall call = make_balance_call(balancing, context.ranks,
                                       {nullptr, Routing::Kind::kMap, 0, balancing.num_experts}, 0, 1);
  const int32_t local_experts = call.shape.experts_on(context.rank);
  const Rows tokens = pieces_of(args, local_experts);
  const int64_t pieces = args.weights.columns / tokens.columns;
  // This is the same on all ranks, so that all reject the call or none does.
  if (pieces * call.slots_per_rank > kMaxTokens) {
    reject("weights has ", args.weights.columns, " columns, which make ", pieces, " pieces of ",
           tokens.columns, "; use at most ", kMaxTokens / call.slots_per_rank,
           ", or pad them to a multiple of hidden");
  }
  check_pointer("slot_experts", args.slot_experts, call.slots(), sizeof(int32_t));
  require_range("num_sms", args.num_sms, 0, std::numeric_limits<int>::max());
  device.check_sms(args.num_sms, false);

  const WindowManager& windows = context.windows.front();
  const int64_t columns = int64_t{context.ranks} * call.most_spare_slots();
  call.step = BalanceCall::Step::kRoutePieces;
  call.rank = context.rank;
  call.tokens = static_cast<int32_t>(tokens.count);
  call.pieces = static_cast<int32_t>(pieces);
  call.parts = BalanceCall::kMaxParts;
  call.sms = args.num_sms > 0 ? args.num_sms : windows.connection().num_sms;
  call.slot_experts = args.slot_experts;
  Buffer map;  // It is freed in stream order.
  if (call.tokens > 0) {
    device.call(args.stream, [&] {
      map = device.allocate(call.tokens * columns, args.stream);
      call.out.routing = map.get();
      device.balance(windows.node(), call, args.stream);
    });
  }
  const Dispatched got = dispatcher.run({.x = tokens,
                                         .routing = {map.get(), Routing::Kind::kMap, 0, columns},
                                         .capacity = (call.slots_per_rank - local_experts) * pieces,
                                         .num_sms = args.num_sms,
                                         .stream = args.stream,
                                         .allocator = args.allocator,
                                         .agreed = concat("the columns of weights=", args.weights.columns),
                                         .auxiliary = true});
  return {got.x, {got.x.get(), got.rows, tokens.columns, tokens.type}, got.route};
}

}  // namespace ferry
