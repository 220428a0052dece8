// What the two halves of a combine on the fast path share: the form of the call, where its partials lie, and
// the order and the weights of a token's sum.
#pragma once

#include "kernels/low_latency/fast/chunks.hpp"
#include "kernels/low_latency/fast/step.hpp"
#include "kernels/reduce/operands.hpp"

namespace ferry {

/// For the lanes that have a column. Reports an id that the dispatch lacked.
template <class Warp>
FERRY_OUT_OF_LINE float match_weight_slowly(WarpArgument<Warp> warp, const Node& node,
                                            const CombineCall& call, int32_t token) {
  if (warp.lane() >= call.route.shape.num_topk) return 0;
  WarpContext<Warp> ctx(warp, node, call.halves);
  return CombineInputs<Warp>(ctx, call).match_and_report(token, warp.lane());
}

template <class Warp, bool kTagged>
class CombineForm {
 public:
  /// `given` is the call as the kernel got it.
  FERRY_WORK CombineForm(WarpContext<Warp>& ctx, const CombineCall& call, const CombineCall& given,
                         FastPath path)
      : row_bytes(static_cast<int32_t>(call.row_bytes)),
        row_pieces((row_bytes + kPieceBytes - 1) >> 9),
        once(path.has(FastPath::kRoundsOnce)),
        groups(path.has(FastPath::kSumsRows)),
        pushes(kTagged || path.has(FastPath::kPushes)),
        // The first warp of each block waits for the slot and the headers, so it comes last.
        workers(ctx.warp, ctx.warp.warps_per_block() - 1 - ctx.warp.warp_in_block(), 0),
        ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        given_(given),
        route_(call.route),
        shape_(route_.shape) {}

  const int32_t row_bytes;
  const int32_t row_pieces;
  const bool once;
  const bool groups;  ///< Whether a rank's rows for a token have weights, or may be several.
  const bool pushes;  ///< Whether it serves only calls in which no peer's rows are read in place.
  const Workers workers;

  FERRY_WORK bool direct() const { return !pushes && call_.direct_offset != RowOffsets::kNotDirect; }
  FERRY_WORK bool own_rows_in_ring() const { return kTagged || call_.halves.half != Halves::kWhole; }
  FERRY_WORK bool matches_weights() const { return once && call_.token_weights.given_ids != nullptr; }
  FERRY_WORK const float* weights() const { return groups ? call_.weights : nullptr; }
  FERRY_WORK std::byte* partial_at(int32_t rank, int32_t token, int32_t peer_index) const {
    return kTagged ? ctx_.slot(rank).tagged + call_.tagged.offset_of(token, peer_index)
                   : ctx_.slot(rank).data + call_.ring.record_offset({token, 0}, peer_index);
  }

  /// The token's top-k entries in the order of their sum, one for each lane. The expert of a lane with none
  /// is -1.
  FERRY_WORK TopkEntry entry_of_lane(int32_t token) const {
    const int32_t chosen = route_.chosen[token];
    TopkEntry entry = warp_.load(route_.topk_entries_of(token) + min(warp_.lane(), shape_.num_topk - 1));
    int32_t index = once ? chosen : warp_.lane();
    FERRY_ROLLED
    for (int32_t i = 0; once && i < chosen; ++i) {
      if (warp_.shuffle(int32_t{entry.column}, i) == warp_.lane()) index = i;
    }
    if (once) entry = warp_.shuffle(entry, index % Warp::kLanes);
    if (index >= chosen) entry.expert = -1;
    return entry;
  }

  /// The weight that the caller's ids give the lane's column. They nearly always are the dispatch's.
  FERRY_WORK float matched_weight(int32_t token, TopkEntry entry) const {
    const CombineCall::TokenWeights& given = call_.token_weights;
    const int32_t cell = token * shape_.num_topk + min(warp_.lane(), shape_.num_topk - 1);
    const float weight = given.given_values[cell];
    if (warp_.ballot(warp_.lane() < shape_.num_topk &&
                     read_id(given.given_ids, given.wide_ids, cell) != entry.expert) != 0) {
      const float matched = match_weight_slowly<Warp>(warp_, ctx_.node, given_, token);
      warp_.sync();
      return matched;
    }
    return entry.expert >= 0 ? weight : float_of(CombineCall::TokenWeights::kLeftOut);
  }

 private:
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const CombineCall& call_;
  const CombineCall& given_;
  const RouteView& route_;
  const Shape& shape_;
};

}  // namespace ferry
