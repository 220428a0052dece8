// The send half of a low-latency dispatch. It waits only for its slot and its outboxes.
//
// The planner pushes a summary to each rank of the node. The other warps copy the rows into a packet, which
// the header follows after a fence. Each token is written once for this node, or once for each of its ranks
// if the link is slow, and once for each other node. Only the fast path sends tagged tokens.
//
// Here and in dispatch_receive.hpp, a `Scatter` has two collective methods:
//   scatter_part(record, token, part, destination)
//       copies a part of the record, or if that is null of the input's token, to each lane's destination
//   gather_part(record, part, destination)
//       the same, but `destination` is a function, which it may call when the first loads are on their way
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
  using Planner = PacketPlanner<Warp, kAcross>;

 public:
  FERRY_WORK PacketSender(WarpContext<Warp>& ctx, Scatter& scatter, Remote& remote, const DispatchCall& call,
                          Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        scatter_(scatter),
        remote_(remote),
        call_(call),
        route_(call.plan.route),
        shape_(route_.shape),
        layout_(shape_, call.summary, call.has_packet ? route_.tokens : 0, kAcross),
        me_(ctx.node.rank),
        part_bytes_(tuning.part_bytes),
        // Entries that are copied to several packets have one maker.
        planner_blocks_(kAcross || call.pushes() ? 1 : max(1, warp_.num_blocks() >> tuning.planner_shift)) {}

  /// Returns false if this warp knows that the call has failed.
  FERRY_WORK bool run() {
    const bool ok = write();
    end_sending(ctx_, [&] {
      const int32_t ready_tokens = call_.has_packet ? route_.tokens : CallHeader::kFallBack;
      const uint64_t signature = signature_of(ctx_, call_.plan);
      if constexpr (kAcross) remote_.send(signature, ready_tokens, layout_);
      send_ready_header(ctx_, signature, ready_tokens);
    });
    return ok;
  }

 private:
  /// From this many blocks on, those that plan copy no rows.
  static constexpr int32_t kManyBlocks = 8;

  FERRY_WORK bool write() {
    const Part share{warp_.block_index() - warp_.num_blocks() + planner_blocks_, planner_blocks_};
    const bool plans = call_.has_packet && share.index >= 0;
    Planner planner(ctx_, call_, share);
    if (plans) planner.start();
    const WorkSplit split = split_rows();
    WorkItem item = split.item(0);
    if (item.row >= 0) scatter_.prefetch(item.row, item.part);

    bool ok = true;
    if constexpr (kAcross) ok = remote_.make_room();
    if (ok && warp_.warp_in_block() == warp_.warps_per_block() - 1) {
      ok = begin_step(ctx_);
      if constexpr (kAcross) ok = ok && remote_.await_outboxes();
    }
    if (!warp_.sync_block(ok)) return false;
    if (plans) plan(planner);
    FERRY_ROLLED
    for (int32_t pass = 0; split.has(pass); item = split.item(++pass)) {
      if (item.row >= 0) write_records(item.row, item.part);
    }
    return true;
  }

  /// The last warps come first, since the first has the header to send.
  FERRY_WORK WorkSplit split_rows() const {
    const int32_t blocks = warp_.num_blocks() - (warp_.num_blocks() >= kManyBlocks ? planner_blocks_ : 0);
    // Across nodes, a token's parts would have to share a record's index.
    const int32_t length =
        call_.quantizer.active() ? call_.quantizer.columns : static_cast<int32_t>(call_.fields[0].bytes);
    const int32_t parts = kAcross ? 1 : max_parts(length, part_bytes_);
    return {call_.has_packet && warp_.block_index() < blocks ? route_.tokens : 0, parts,
            (warp_.warps_per_block() - 1 - warp_.warp_in_block()) * blocks + warp_.block_index(),
            warp_.warps_per_block() * blocks};
  }

  FERRY_WORK void plan(Planner& planner) {
    planner.count(route_.tokens, planner.has_summaries());
    if (planner.has_summaries()) planner.send_summaries();
    if constexpr (kAcross) {
      for_each_in_block(warp_, shape_.ranks * call_.summary.words, [&](int32_t i) {
        at_offset<int32_t>(packet_for(me_), layout_.summaries_at)[i] = planner.summary(0)[i];
      });
    }
    planner.find_positions();
    planner.write_entries([&](int32_t token, int32_t column, Packet::Entry entry) {
      warp_.store(
          at_offset<Packet::Entry>(packet_for(me_), layout_.entries_at) + token * shape_.num_topk + column,
          entry);
    });
    if (!call_.plan.repeats()) planner.write_route();
    if (!kAcross && !call_.pushes()) return;
    warp_.sync_block(true);
    copy_entries();
  }

  /// Whether a token has a top-k entry on these ranks, by position.
  FERRY_WORK bool goes_to(int32_t token, int32_t first_rank, int32_t ranks) const {
    const PlanCall& plan = call_.plan;
    const int32_t count = plan.repeats() ? route_.chosen_anywhere[token] : shape_.num_topk;
    bool found = false;
    FERRY_UNROLL
    for (int32_t column = 0; column < count; ++column) {
      const int32_t i = token * shape_.num_topk + column;
      const int64_t id = plan.repeats() ? route_.topk_entries[i].expert : plan.id_at(i);
      const bool valid = plan.repeats() || (id >= 0 && id < shape_.experts);
      const int32_t rank = shape_.rank_of(valid ? static_cast<int32_t>(id) : 0);
      const int32_t position = plan.repeats() || !kAcross ? rank : ctx_.position_of(rank);
      found |= valid && position >= first_rank && position < first_rank + ranks && !ctx_.excluded(position);
    }
    return found;
  }

  // Packets. Those on this node are numbered first, and then those for other nodes.

  FERRY_WORK std::byte* packet_for(int32_t reader) const { return packet_between(ctx_, call_, me_, reader); }
  FERRY_WORK int32_t local_packets() const { return call_.pushes() ? shape_.node_ranks : 1; }
  FERRY_WORK int32_t packets() const { return local_packets() + (kAcross ? ctx_.connections().relays : 0); }

  /// Copies what precedes the records from this rank's own packet to the others.
  FERRY_WORK void copy_entries() {
    const std::byte* own = packet_for(me_);
    for (int32_t i = 0; i < packets(); ++i) {
      const bool local = !kAcross || i < local_packets();
      if (local && (ctx_.excluded(i) || (ctx_.skips && warp_.ballot(ctx_.to_skip(i)) != 0))) continue;
      std::byte* to = local ? packet_for(i) : nullptr;
      if constexpr (kAcross) {
        if (!local && ctx_.skips && warp_.ballot(!remote_.may_pack_for(i - local_packets())) != 0) continue;
        to = local ? to : remote_.outbox(i - local_packets());
      }
      if (to == own) continue;
      const int32_t begin = local ? layout_.entries_at : layout_.summaries_at;
      const Part::Range share =
          Part{warp_.warp_in_block(), warp_.warps_per_block()}.of(layout_.records_at - begin, 512);
      warp_.copy(to + begin + share.begin, own + begin + share.begin, share.end - share.begin);
      if (local && warp_.lane() == 0) count_link(ctx_, i, share.end - share.begin);
    }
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

  FERRY_WORK void write_records(int32_t token, Part part) {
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
  Remote& remote_;
  const DispatchCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Packet layout_;
  const int32_t me_;
  const int32_t part_bytes_;
  const int32_t planner_blocks_;  ///< They are the last.
};

}  // namespace ferry
