#include "runtime/replicator.hpp"

#include <limits>

#include "common/balance_call.hpp"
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

void queue_piece_map(RankContext& context, const PieceMapArgs& args) {
  context.check_open();
  require_range("the slots of a rank", args.slots_per_rank, 1, kMaxExperts / context.ranks);
  require_range("first_slot", args.first_slot, 0, args.slots_per_rank - 1);
  require_range("own_slots", args.own_slots, 0, args.slots_per_rank);
  require_range("first_expert", args.first_expert, 0, std::numeric_limits<int32_t>::max());
  require_range("the pieces of an expert", args.pieces, 1, kMaxTokens);
  require_range("the number of experts to send", args.experts, 0, kMaxTokens / args.pieces);
  require_range("num_sms", args.num_sms, 0, std::numeric_limits<int>::max());
  Device& device = *context.device;
  device.check_sms(args.num_sms, false);

  const WindowManager& windows = context.windows.front();
  BalanceCall call;
  call.step = BalanceCall::Step::kRoutePieces;
  call.shape = Shape::make(context.ranks, 1, 1, true, Layout::kExpert);  // Only its ranks are read.
  call.slots_per_rank = static_cast<int32_t>(args.slots_per_rank);
  call.rank = context.rank;
  call.tokens = static_cast<int32_t>(args.experts * args.pieces);
  call.parts = BalanceCall::kMaxParts;
  call.sms = args.num_sms > 0 ? args.num_sms : windows.connection().num_sms;
  call.piece_map = args;
  check_pointer("slot_experts", args.slot_experts, call.slots(), sizeof(int32_t));
  if (args.local_experts != nullptr) check_pointer("local_experts", args.local_experts, 1, sizeof(int64_t));
  check_pointer("map", args.map, call.tokens, 1);
  check_pointer("checksum", args.checksum, 1, sizeof(uint32_t));
  device.call(args.stream, [&] { device.balance(windows.node(), call, args.stream); });
}

Replicated replicate_weights(RankContext& context, HostDispatcher& dispatcher, const Balancing& balancing,
                             const ReplicateArgs& args) {
  context.check_open();
  const int64_t slots_per_rank = balanced_slots(balancing, context.ranks) / context.ranks;
  const Shape shape =
      check_shape({nullptr, Routing::Kind::kMap, 0, balancing.num_experts}, context.ranks, Layout::kExpert);
  const int32_t local_experts = shape.experts_on(context.rank);
  const Rows tokens = pieces_of(args, local_experts);
  const int64_t pieces = args.weights.columns / tokens.columns;
  // This is the same on all ranks, so that all reject the call or none does.
  if (pieces * slots_per_rank > kMaxTokens) {
    reject("weights has ", args.weights.columns, " columns, which make ", pieces, " pieces of ",
           tokens.columns, "; use at most ", kMaxTokens / slots_per_rank,
           ", or pad them to a multiple of hidden");
  }

  const int64_t fewest_experts = shape.experts_on(context.ranks - 1);
  const int64_t columns = context.ranks * (slots_per_rank - fewest_experts);
  const int64_t map_bytes = round_up(tokens.count * columns, 16);
  Buffer memory;  // It is freed in stream order.
  context.device->call(args.stream, [&] { memory = context.device->allocate(map_bytes + 4, args.stream); });
  auto* checksum = at_offset<uint32_t>(static_cast<std::byte*>(memory.get()), map_bytes);
  queue_piece_map(context, {.slot_experts = args.slot_experts,
                            .slots_per_rank = slots_per_rank,
                            .first_slot = fewest_experts,
                            .own_slots = local_experts,
                            .first_expert = int64_t{context.rank} * shape.experts_per_rank,
                            .experts = local_experts,
                            .pieces = pieces,
                            .map = memory.get(),
                            .checksum = checksum,
                            .num_sms = args.num_sms,
                            .stream = args.stream});
  const Dispatched got = dispatcher.run(
      {.x = tokens,
       .routing = {memory.get(), Routing::Kind::kMap, 0, columns},
       .capacity = (slots_per_rank - local_experts) * pieces,
       .num_sms = args.num_sms,
       .stream = args.stream,
       .allocator = args.allocator,
       .agreed = concat("the columns of weights=", args.weights.columns, ";the checksum of slot_experts=#"),
       .auxiliary = true,
       .checksum = checksum});
  return {got.x, {got.x.get(), got.rows, tokens.columns, tokens.type}, got.route};
}

}  // namespace ferry
