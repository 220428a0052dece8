#include "runtime/kernel_calls.hpp"

#include "common/text.hpp"
#include "runtime/formats.hpp"
#include "runtime/sizing.hpp"
#include "runtime/terms.hpp"

namespace ferry {
namespace {

const char* name_of(Summation summation) { return kSummationWords[static_cast<size_t>(summation)]; }

void check_scalars(const CombineArgs::Scalars& scalars, int rank, CombineCall& call) {
  const Shape& shape = call.route.shape;
  check_pointer("scalars.in", scalars.in, call.rows * shape.cells_per_row(rank), sizeof(float));
  check_pointer("scalars.out", scalars.out, int64_t{call.route.tokens} * shape.num_topk, sizeof(float));
  if (scalars.summed && (shape.by_expert || shape.is_map)) {
    reject("scalars.summed is set, but the route is ", shape.is_map ? "of a map" : "by expert",
           "; use ids and the rank layout");
  }
  if (relays_forward(call.summation)) {
    reject("scalars is set, but summation is ", name_of(call.summation),
           "; send them in a call of their own");
  }
  call.scalars = {true, scalars.summed, scalars.in, scalars.out};
}

void check_given_ids(const CombineArgs::GivenIds& given_ids, CombineCall& call) {
  const int64_t tokens = call.route.tokens;
  const bool wide = given_ids.ids.kind == Routing::Kind::kInt64;
  if (given_ids.ids.kind == Routing::Kind::kMap) reject("given_ids.ids is a map; pass ids");
  require_range("the number of columns in topk_idx", given_ids.ids.topk, 1, kMaxTopk);
  check_pointer("given_ids.ids", given_ids.ids.data, tokens * given_ids.ids.topk, wide ? 8 : 4);
  check_pointer("topk_weights", call.token_weights.values, tokens * given_ids.ids.topk, sizeof(float));
  check_pointer("given_ids.scratch", given_ids.scratch, tokens * call.route.shape.num_topk, sizeof(float));
  call.token_weights = {given_ids.scratch, given_ids.ids.data, wide, static_cast<int32_t>(given_ids.ids.topk),
                        call.token_weights.values};
}

void check_sum(const CombineArgs& args, const Node& node, CombineCall& call) {
  const Shape& shape = call.route.shape;
  require_range("summation", static_cast<int>(args.summation), 0, static_cast<int>(Summation::kFlat));
  call.summation = args.summation;
  if (args.summation != Summation::kByRank && shape.is_map) {
    reject("summation is ", name_of(args.summation),
           ", but the route is of a map; dispatch with ids, or use kByRank");
  }
  if (rows_travel_apart(call.summation) && args.weights != nullptr) {
    reject("weights is set, but summation is kOnce; pass this rank's own as topk_weights");
  }
  if (args.topk_weights != nullptr) {
    if (!rows_travel_apart(call.summation) || !shape.by_expert) {
      reject("topk_weights is set, but ", shape.by_expert ? "summation is not kOnce" : "the route is by rank",
             "; pass a weight for each row as weights, with another summation than kOnce");
    }
    check_pointer("topk_weights", args.topk_weights, int64_t{call.route.tokens} * shape.num_topk,
                  sizeof(float));
    call.token_weights.values = args.topk_weights;
  }
  if (args.given_ids) check_given_ids(*args.given_ids, call);
  for (const void* bias : args.biases) {
    if (bias == nullptr) continue;
    check_pointer("a bias", bias, call.route.tokens * args.y.columns, size_of(call.type));
    // Across nodes, `out` holds this node's sum before the biases are read.
    if (node.across() || bias != args.out) {
      check_apart(args.out, call.route.tokens * args.y.columns * size_of(call.type), "a bias",
                  {bias, call.route.tokens, args.y.columns, call.type});
    }
    (call.biases.count++ == 0 ? call.biases.first : call.biases.second) = static_cast<const std::byte*>(bias);
  }
}

void check_terms(const CombineArgs& args, const Node& node, CombineCall& call) {
  if (args.terms == 0) return;
  if (call.summation == Summation::kByRank) {
    reject("terms is ", args.terms, ", but summation is kByRank; use another, or leave terms out");
  }
  if (call.biases.count > 0 || args.topk_weights != nullptr) {
    reject("terms is ", args.terms, ", but there is a bias or topk_weights; apply them to the terms instead");
  }
  const Shape& shape = call.route.shape;
  const int32_t most = most_terms(call.summation, shape.num_topk, shape.ranks, node.net.other_nodes + 1);
  require_range("terms", args.terms, most, max(most, kMaxTopk));
  call.terms = args.terms;
}

void check_quantize(const CombineArgs& args, CombineCall& call) {
  require_range("quantize", static_cast<int>(args.quantize), 0, static_cast<int>(Quantize::kNvFp4Pow2));
  if (args.quantize == Quantize::kNone) return;
  if (args.quantize != Quantize::kFp8) {
    reject("quantize is \"", kQuantizeWords[static_cast<size_t>(args.quantize)],
           R"(", which only a dispatch has; use "fp8")");
  }
  if (call.summation != Summation::kByRank) {
    reject(R"(quantize is "fp8", but summation is )", name_of(call.summation),
           "; use kByRank, or leave quantize out");
  }
  if (call.biases.count > 0) {
    reject(R"(quantize is "fp8", but there is a bias; add it to the result instead)");
  }
  if (args.scalars) reject(R"(quantize is "fp8", but scalars is set; send them in a call of their own)");
  call.quantized = true;
}

void check_ready(const CombineArgs::Ready& ready, int rank, CombineCall& call) {
  if (!call.route.shape.by_expert) {
    reject(
        "ready is set, but a row of the rank layout has no one expert; use the expert or the masked layout");
  }
  require_range("ready.block_rows", ready.block_rows, 0, kMaxRows);
  if (ready.block_rows > 0) {
    if (call.route.expert_rows == 0) reject("ready.block_rows is set, but the layout is not masked; use 0");
    call.ready.rows = static_cast<int32_t>(ready.block_rows);
    call.ready.per_expert = ceil_div(call.route.expert_rows, call.ready.rows);
  }
  check_pointer("ready", ready.signals, call.route.shape.experts_on(rank), sizeof(int32_t));
  call.ready.signals = ready.signals;
  call.ready.value = ready.value;
}

/// Biases have a rule of their own.
void check_apart_from_inputs(const CombineArgs& args, int rank, const CombineCall& call) {
  const Shape& shape = call.route.shape;
  const int64_t bytes = call.output_bytes();
  const int64_t cells = call.route.tokens * (args.given_ids ? args.given_ids->ids.topk : shape.num_topk);
  const CombineCall::TokenWeights& given = call.token_weights;
  if (!args.copy || !args.copy->always) check_apart(args.out, bytes, "y", args.y);
  check_apart(args.out, bytes, "weights", args.weights, call.rows * 4);
  check_apart(args.out, bytes, "topk_weights", args.topk_weights, cells * 4);
  check_apart(args.out, bytes, "topk_idx", given.given_ids, cells * (given.wide_ids ? 8 : 4));
  if (!args.scalars) return;
  check_apart(args.out, bytes, "scalars.in", args.scalars->in, call.rows * shape.cells_per_row(rank) * 4);
  check_apart(args.out, bytes, "scalars.out", args.scalars->out, cells * 4);
}

}  // namespace

CombineCall make_combine_call(const CombineArgs& args, const RouteView& route, int64_t rows, const Node& node,
                              bool split) {
  if (args.y.type == Type::kByte) {
    reject("y has a 1-byte type, which cannot be summed; use BF16, FP16 or FP32");
  }
  if (args.y.count != rows) {
    reject("y has ", args.y.count, " rows; pass the ", rows, " that the dispatch gave");
  }
  const Field y = check_rows("y", args.y);
  check_pointer("out", args.out, route.tokens * args.y.columns, size_of(args.y.type));
  if (args.weights != nullptr) check_pointer("weights", args.weights, rows, sizeof(float));

  CombineCall call;
  call.route = route;
  call.type = args.y.type;
  call.rows = rows;
  call.row_bytes = y.bytes;
  call.input = y.input;
  call.input_stride = y.input_stride;
  call.weights = args.weights;
  call.output = static_cast<std::byte*>(args.out);
  check_sum(args, node, call);
  check_terms(args, node, call);
  check_quantize(args, call);
  check_apart_from_inputs(args, node.group_rank, call);
  call.aligned =
      all_aligned(16, {y.input, args.out, call.biases.first, call.biases.second}, {y.input_stride, y.bytes});
  call.narrow = max(route.shape.num_topk, node.net.other_nodes + 1) + call.biases.count <= 32;
  if (args.scalars) check_scalars(*args.scalars, node.group_rank, call);
  if (args.ready) check_ready(*args.ready, node.group_rank, call);
  if (args.copy) {
    if (!split) reject("copy is set, but a whole call has read y when it has run; leave it out");
    check_pointer("copy.rows", args.copy->rows, rows * args.y.columns, 16);
    call.copy.rows = static_cast<std::byte*>(args.copy->rows);
    call.copy.always = args.copy->always;
  }

  return call;
}

}  // namespace ferry
