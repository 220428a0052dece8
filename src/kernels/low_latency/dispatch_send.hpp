// The send half of a low-latency dispatch: each token is written once for this node, or once for each of its
// ranks if the link is slow, and once for each other node. It waits only for its slot and its outboxes.
//
// For this and dispatch_receive.hpp a `Scatter` has `scatter_part(record, token, part, destination)`, which
// is collective. It reads a part of the record, or if that is null of the input's token, and writes it to
// each lane's destination.
#pragma once

#include "kernels/low_latency/dispatch_plan.hpp"
#include "kernels/low_latency/mode.hpp"
#include "kernels/low_latency/work_split.hpp"

namespace ferry {

/// Where the packet of one rank of the node lies for another.
template <class Warp>
FERRY_WORK std::byte* packet_between(const WarpContext<Warp>& ctx, const DispatchCall& call, int32_t source,
                                     int32_t reader) {
  return ctx.slot(call.pushes() ? reader : source).data + source * call.packet_pitch;
}

template <class Warp, class Scatter, class Remote>
class PacketSender {
  static constexpr bool kAcross = Remote::kAcross;

 public:
  /// This warp's tokens. It starts to fetch its input, which needs no slot.
  FERRY_WORK static WorkSplit start(Warp& warp, Scatter& scatter, const DispatchCall& call, Tuning tuning) {
    const PlanCall& plan = call.plan;
    const int32_t num_blocks =
        warp.num_blocks() - (warp.num_blocks() >= kManyBlocks ? planner_blocks(warp, call, tuning) : 0);
    // Across nodes, a token's parts would have to share a record's index.
    const int32_t parts =
        kAcross ? 1 : max_parts(max<int64_t>(call.input_bytes(), call.record_bytes), tuning.part_bytes);
    const WorkSplit split(call.has_packet && warp.block_index() < num_blocks ? plan.route.tokens : 0, parts,
                          warp.warp_in_block() * num_blocks + warp.block_index(),
                          warp.warps_per_block() * num_blocks);
    if (const WorkItem item = split.item(0); item.row >= 0) scatter.prefetch(nullptr, item.row, item.part);
    if (call.has_packet && warp.index() == warp.num_blocks() - 1 && !plan.repeats()) {
      const int32_t cells = plan.route.tokens * plan.route.shape.num_topk;
      warp.prefetch(plan.routing, plan.route.shape.is_map ? cells : cells * plan.id_bytes());
      if (plan.weighted) warp.prefetch(plan.weights, cells * 4);
    }
    return split;
  }

  FERRY_WORK PacketSender(WarpContext<Warp>& ctx, Scatter& scatter, Remote& remote, const DispatchCall& call,
                          Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        scatter_(scatter),
        call_(call),
        route_(call.plan.route),
        shape_(route_.shape),
        layout_(shape_, call.has_packet ? route_.tokens : 0),
        remote_(remote),
        me_(ctx.node.rank),
        planner_blocks_(planner_blocks(warp_, call, tuning)) {}

  /// Returns false if this warp knows that the call has failed.
  FERRY_WORK bool run(const WorkSplit& split) {
    const bool ok = publish(split);
    if (ctx_.fast_path && !ok) return false;
    end_sending(ctx_, [&] {
      const int32_t ready_tokens = call_.has_packet ? route_.tokens : CallHeader::kFallBack;
      const uint64_t signature = signature_of(ctx_, call_.plan);
      if constexpr (kAcross) remote_.send(signature, ready_tokens, layout_);
      send_header(ctx_, signature, ready_tokens);
    });
    return ok;
  }

 private:
  static constexpr int32_t kManyBlocks = 32;

  /// The last blocks. If there are many blocks, they do nothing else. Lists that are copied have one maker.
  FERRY_WORK static int32_t planner_blocks(Warp& warp, const DispatchCall& call, Tuning tuning) {
    return kAcross || call.pushes() ? 1 : max(1, warp.num_blocks() >> tuning.planner_shift);
  }

  FERRY_WORK bool open() {
    bool ok = true;
    if (warp_.warp_in_block() == warp_.warps_per_block() - 1) {
      ok = begin_step(ctx_);
      if constexpr (kAcross) ok = ok && remote_.await_outboxes();
    }
    return warp_.sync_block(ok);
  }

  FERRY_WORK bool publish(const WorkSplit& split) {
    const Part share{warp_.block_index() - warp_.num_blocks() + planner_blocks_, planner_blocks_};
    const bool plans = call_.has_packet && share.index >= 0;
    PacketPlanner<Warp, kAcross> planner(ctx_, call_.plan, share);
    if (plans && !planner.count()) return false;
    if (!open()) return false;
    if (plans) {
      planner.write(packet_for(me_));
      if (kAcross || call_.pushes()) copy_lists();
    }
    FERRY_ROLLED
    for (int32_t pass = 0; split.has(pass); ++pass) {
      if (const WorkItem item = split.item(pass); item.row >= 0) publish(item.row, item.part);
    }
    return true;
  }

  FERRY_WORK std::byte* packet_for(int32_t reader) const { return packet_between(ctx_, call_, me_, reader); }
  /// Packets on this node, and then those for other nodes.
  FERRY_WORK int32_t local_packets() const { return call_.pushes() ? shape_.node_ranks : 1; }
  FERRY_WORK int32_t packets() const { return local_packets() + (kAcross ? ctx_.node.net.relays : 0); }

  FERRY_WORK void copy_lists() {
    warp_.sync_block(true);
    const std::byte* own = packet_for(me_);
    const int32_t bytes = layout_.records_at - layout_.counts_at;
    for (int32_t i = 0; i < packets(); ++i) {
      const bool local = !kAcross || i < local_packets();
      if (local && (ctx_.excluded(i) || (ctx_.skips && warp_.ballot(ctx_.to_skip(i)) != 0))) continue;
      std::byte* to = local ? packet_for(i) : nullptr;
      if constexpr (kAcross) to = local ? to : remote_.outbox(i - local_packets());
      if (to == own) continue;
      const Part::Range share = Part{warp_.warp_in_block(), warp_.warps_per_block()}.of(bytes, 512);
      const int32_t offset = layout_.counts_at + share.begin;
      warp_.copy(to + offset, own + offset, share.end - share.begin);
      if (local && warp_.lane() == 0) count_link(ctx_, i, share.end - share.begin);
    }
  }

  /// Whether a token has a top-k entry on these ranks, by position.
  FERRY_WORK bool goes_to(int32_t token, int32_t first_rank, int32_t ranks) const {
    const PlanCall& plan = call_.plan;
    const int32_t count = plan.repeats() ? route_.chosen_anywhere[token] : shape_.num_topk;
    bool found = false;
    FERRY_ROLLED
    for (int32_t i = token * shape_.num_topk; i < token * shape_.num_topk + count; ++i) {
      const int64_t id = plan.repeats() ? route_.topk_entries[i].expert : plan.id_at(i);
      if (!plan.repeats() && (id < 0 || id >= shape_.experts)) continue;
      const int32_t rank = shape_.rank_of(static_cast<int32_t>(id));
      const int32_t position = plan.repeats() ? rank : ctx_.position_of(rank);
      found = found || (position >= first_rank && position < first_rank + ranks && !ctx_.excluded(position));
    }
    return found;
  }

  /// Null if the packet does without the token.
  FERRY_WORK std::byte* record_in(int32_t packet, int32_t token, Part part) {
    if constexpr (kAcross) {
      if (packet >= local_packets()) {
        return remote_.add_record(
            packet - local_packets(), token, layout_,
            [&](int32_t first_rank, int32_t ranks) { return goes_to(token, first_rank, ranks); });
      }
    }
    if (call_.pushes()) {
      if (!goes_to(token, packet, 1) || ctx_.to_skip(packet)) return nullptr;
      if (part.index == 0) count_link(ctx_, packet, call_.fields[0].bytes + call_.fields[1].bytes);
    }
    return packet_for(packet) + layout_.record_at(token, call_.record_bytes);
  }

  FERRY_WORK void publish(int32_t token, Part part) {
    FERRY_ROLLED
    for (int32_t base = 0; base < packets(); base += Warp::kLanes) {
      const int32_t packet = base + warp_.lane();
      std::byte* record = packet < packets() ? record_in(packet, token, part) : nullptr;
      scatter_.scatter_part(nullptr, token, part,
                            record != nullptr ? call_.destination_at(record) : Destination{});
    }
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Scatter& scatter_;
  const DispatchCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Packet layout_;
  Remote& remote_;
  const int32_t me_;
  const int32_t planner_blocks_;
};

}  // namespace ferry
