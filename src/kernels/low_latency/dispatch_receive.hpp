// The receive half of a low-latency dispatch. Each block lays out the output for itself, from the packets'
// counts, so no block waits for another. A warp then takes a token of a source: its lanes read the token's
// entries, and it gathers the row and writes the task. The route that this leaves serves any later call.
#pragma once

#include "kernels/low_latency/dispatch_send.hpp"
#include "kernels/plan/output_layout.hpp"

namespace ferry {

/// For the last warp. In the rank layout, no count tells which experts lost a top-k entry with a dropped row.
template <class Warp>
FERRY_WORK void count_kept(WarpContext<Warp>& ctx, const DispatchCall& call) {
  const PlanCall& plan = call.plan;
  if (plan.route.shape.by_expert || plan.repeats() || plan.route.totals->dropped == 0) return;
  const int64_t cells = call.rows * plan.route.shape.columns_on(ctx.node.group_rank);
  for_each(ctx.warp, static_cast<int32_t>(cells), [&](int32_t cell) {
    const int64_t expert = plan.id_in(plan.out_ids, cell);
    if (expert >= 0) count_row(ctx.warp, plan, expert);
  });
}

template <class Warp, class Scatter, class Remote>
class PacketReceiver {
  static constexpr bool kAcross = Remote::kAcross;

 public:
  FERRY_WORK PacketReceiver(WarpContext<Warp>& ctx, Scatter& scatter, Remote& remote,
                            const DispatchCall& call, Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        scatter_(scatter),
        remote_(remote),
        call_(call),
        plan_(call.plan),
        route_(call.plan.route),
        shape_(route_.shape),
        scratch_(*at_offset<LayoutScratch>(warp_.scratch(), 0)),
        me_(ctx.node.rank),
        part_bytes_(tuning.part_bytes) {}

  /// For all warps, whether or not they are `ok` so far.
  FERRY_WORK Mode run(bool ok) {
    if (warp_.warp_in_block() == warp_.warps_per_block() - 1) prefetch_lists();
    const Mode mode = agree_on_mode(ctx_, remote_, call_.wait_ns, ok, [&](int32_t source, int32_t tokens) {
      scratch_.tokens[source] = tokens;
      if constexpr (kAcross) return !is_remote(source) || remote_.accepts(tokens);
      return true;
    });
    return mode != Mode::kLowLatency || gather() ? mode : Mode::kFailed;
  }

 private:
  /// A part of a token of a source. `item.row` is the index of its task.
  struct SourceToken {
    WorkItem item;
    int32_t source;
    int32_t token;
    int32_t record;  ///< In the source's packet; negative if the token does not come here.
  };

  FERRY_WORK bool is_remote(int32_t source) const { return kAcross && source >= shape_.node_ranks; }
  FERRY_WORK int32_t columns() const { return shape_.columns_on(ctx_.node.group_rank); }
  FERRY_WORK int32_t first_expert() const { return ctx_.node.group_rank * shape_.experts_per_rank; }
  FERRY_WORK RowLimit limit() const { return {scratch_.totals.rows, route_.expert_rows}; }
  FERRY_WORK Packet layout_of(int32_t source) const { return {shape_, scratch_.tokens[source]}; }

  template <class T>
  FERRY_WORK const T* in_packet(int32_t source, int64_t offset) const {
    const std::byte* packet = is_remote(source) ? nullptr : packet_between(ctx_, call_, source, me_);
    if constexpr (kAcross) packet = is_remote(source) ? remote_.packet_of(source, ctx_.slot_index()) : packet;
    return reinterpret_cast<const T*>(packet + offset);
  }

  FERRY_WORK void count_read(int32_t source, int64_t bytes) {
    if (is_remote(source)) {
      count_link(ctx_, ctx_.cluster().remote_ranks[source].relay, bytes);
    } else if (!call_.pushes()) {
      count_link(ctx_, source, bytes);
    }
  }

  /// The blocks take a line each. If a source is late, or has another number of tokens, it is only in vain.
  FERRY_WORK void prefetch_lists() {
    const int32_t offset = warp_.block_index() * static_cast<int32_t>(kLineBytes);
    if (offset >= Packet(shape_, route_.tokens).records_at || ctx_.state.excluded_ranks.any != 0) return;
    for_each(warp_, shape_.node_ranks,
             [&](int32_t source) { warp_.prefetch_line(in_packet<std::byte>(source, offset)); });
  }

  FERRY_WORK bool gather() {
    int32_t max_tokens = 0;
    for_each(warp_, shape_.ranks, [&](int32_t i) { max_tokens = max(max_tokens, scratch_.tokens[i]); });
    max_tokens = maximum(warp_, max_tokens);
    const WorkSplit split(max_tokens * shape_.ranks, max_parts(call_.record_bytes, part_bytes_),
                          warp_.index(), warp_.num_warps());

    // Each lane looks at one of the warp's items. The first row is on its way while the layout is made.
    SourceToken mine = locate(split.item(warp_.lane()));
    if (!warp_.sync_block(fetch_counts())) return false;
    if (warp_.warp_in_block() == warp_.warps_per_block() - 1) {
      lay_out(max_tokens);
    } else if (const SourceToken first = warp_.shuffle(mine, 0); first.record >= 0) {
      scatter_.prefetch(record_of(first), 0, first.item.part);
    }
    // So early that the closing fence need not wait for it.
    if (!plan_.repeats() && warp_.index() == warp_.num_blocks() - 1) {
      count_expert_rows(ctx_, shape_, scratch_.counts);
    }
    warp_.sync_block(true);

    FERRY_ROLLED
    for (int32_t pass = 0; split.has(pass); pass += Warp::kLanes) {
      if (pass > 0) mine = locate(split.item(pass + warp_.lane()));
      if (mine.item.row >= 0 && mine.record < 0) write_task(mine, {});
      for (uint32_t lanes = warp_.ballot(mine.record >= 0); lanes != 0; lanes &= lanes - 1) {
        gather_token(warp_.shuffle(mine, lowest_bit(lanes)));
      }
    }
    if (kAcross && !fail_if_any(ctx_, suspect_)) return false;
    if (!plan_.repeats() && warp_.block_index() == warp_.num_blocks() - 1) keep_layout();
    clear_cells();
    pad_rows(ctx_, call_, scratch_.extents, scratch_.totals.used_rows);
    return true;
  }

  /// As in a streamed route, each rank starts a token's sources after itself.
  FERRY_WORK SourceToken locate(WorkItem item) {
    if (item.row < 0) return {item, 0, 0, -1};
    const int32_t token = small_quotient(item.row, shape_.ranks);
    int32_t source = item.row - token * shape_.ranks + me_ + 1;
    if (source >= shape_.ranks) source -= shape_.ranks;
    if (token >= scratch_.tokens[source]) return {item, Task::kHole, token, -1};
    const Packet layout = layout_of(source);
    const uint32_t* masks = in_packet<uint32_t>(source, layout.masks_at);
    if ((masks[ctx_.node.group_rank * layout.tiles + token / kTileTokens] >> token % kTileTokens & 1) == 0) {
      return {item, source, token, -1};
    }
    if constexpr (kAcross) {
      if (is_remote(source))
        return {item, source, token, remote_.find_record(source, token, layout, suspect_)};
    }
    return {item, source, token, token};
  }

  FERRY_WORK const std::byte* record_of(const SourceToken& incoming) const {
    return in_packet<std::byte>(incoming.source,
                                layout_of(incoming.source).record_at(incoming.record, call_.record_bytes));
  }

  FERRY_WORK bool fetch_counts() {
    const int32_t length = shape_.experts_per_rank + 1;
    for_each_in_block(warp_, shape_.ranks * length, [&](int32_t i) {
      const int32_t source = small_quotient(i, length);
      const int32_t count = ctx_.excluded(source) || ctx_.skipped(source)
                                ? 0
                                : in_packet<int32_t>(source, layout_of(source).counts_at)[shape_.count_index(
                                      ctx_.node.group_rank, i - source * length)];
      if (kAcross && (count < 0 || count > ListScratch::kMaxTopkEntries)) suspect_ = source;
      scratch_.counts[i] = count;
    });
    if (warp_.warp_in_block() == 0) {
      for_each(warp_, shape_.ranks, [&](int32_t source) {
        if (!ctx_.excluded(source)) count_read(source, length * int64_t{4});
      });
    }
    return !kAcross || fail_if_any(ctx_, suspect_);
  }

  FERRY_WORK void lay_out(int32_t max_tokens) {
    OutputLayout<Warp, kAcross, int32_t> output(ctx_, plan_, scratch_.counts);
    output.compute(scratch_.first_rows, scratch_.extents, scratch_.kept);
    RouteTotals totals = output.totals(max_tokens);
    totals.tasks = max_tokens * shape_.ranks;
    totals.has_holes = true;
    if (warp_.lane() == 0) scratch_.totals = totals;
  }

  FERRY_WORK void keep_layout() {
    for_each_in_block(warp_, shape_.ranks * shape_.bins_per_rank(),
                      [&](int32_t i) { route_.first_rows[i] = scratch_.first_rows[i]; });
    if (warp_.warp_in_block() == max(warp_.warps_per_block() - 2, 0)) {
      describe_sources(ctx_, plan_, scratch_.counts, scratch_.first_rows, limit());
    }
    if (warp_.warp_in_block() != warp_.warps_per_block() - 1) return;
    for_each(warp_, shape_.ranks, [&](int32_t i) { route_.source_tokens[i] = scratch_.tokens[i]; });
    for_each(warp_, shape_.experts_on(ctx_.node.group_rank), [&](int32_t expert) {
      plan_.out_counts[expert] = route_.counts[expert] = scratch_.kept[expert];
      if (shape_.by_expert) route_.extents[expert] = scratch_.extents[expert];
    });
    if (warp_.lane() != 0) return;
    *route_.totals = scratch_.totals;
    *plan_.out_overflow = scratch_.totals.dropped;
    report_overflow(ctx_, route_, scratch_.totals);
  }

  /// The ids and weights of the rows that no token fills.
  FERRY_WORK void clear_cells() {
    const bool ids = !shape_.by_expert && !plan_.repeats();
    if (!ids && !plan_.weighted) return;
    const int64_t cells = shape_.cells_per_row(ctx_.node.group_rank);
    constexpr int32_t kCellsEach = 1024;
    const auto workers =
        static_cast<int32_t>(min<int64_t>(warp_.num_warps(), 1 + call_.rows * cells / kCellsEach));
    for_each_gap(
        ctx_, route_, scratch_.extents, scratch_.totals.used_rows, scratch_.totals.rows, true, workers,
        [&](int32_t first, int32_t count) {
          if (plan_.weighted) {
            warp_.fill(reinterpret_cast<std::byte*>(plan_.out_weights + first * cells), 0, count * cells * 4);
          }
          if (ids) {
            const int64_t bytes = cells * plan_.id_bytes();
            plan_.for_both_ids([&](std::byte* all) { warp_.fill(all + first * bytes, 0xff, count * bytes); });
          }
        });
  }

  /// A token's top-k entries on this node, as this rank sees them.
  struct TokenSummary {
    int32_t lower = 0;  ///< On lower ranks.
    bool shared = false;
    int32_t rows = 0;  ///< Kept here.
    Target last{};
  };

  FERRY_WORK void write_task(const SourceToken& incoming, const TokenSummary& summary) {
    if (plan_.repeats() || incoming.item.part.index != 0) return;
    const bool own = incoming.source == me_;
    const Task task{incoming.token,
                    static_cast<int16_t>(own || summary.rows > 0 ? incoming.source : Task::kHole),
                    static_cast<uint8_t>(shape_.peer_index(me_, summary.lower)),
                    incoming.record >= 0 ? summary.shared : own && route_.chosen[incoming.token] > 0,
                    summary.rows > 1 ? incoming.item.row * shape_.num_topk : summary.last.row,
                    static_cast<int16_t>(summary.rows),
                    static_cast<int16_t>(summary.last.column)};
    warp_.store(route_.tasks + incoming.item.row, task);
    if (own) warp_.store(route_.own + incoming.token, task);
  }

  /// The row of an entry on this rank, or -1 if it is dropped.
  FERRY_WORK int32_t row_of(int32_t source, const Packet::Entry& entry) {
    const int32_t expert = entry.expert - first_expert();
    const int32_t count =
        scratch_.counts[shape_.count_index(source, shape_.by_expert ? expert : shape_.experts_per_rank)];
    if (kAcross && (entry.position < 0 || entry.position >= count)) {
      suspect_ = source;
      return -1;
    }
    const int32_t row =
        scratch_.first_rows[source * shape_.bins_per_rank() + (shape_.by_expert ? expert : 0)] +
        entry.position;
    return row < limit().of(expert) ? row : -1;
  }

  FERRY_WORK bool here(int32_t expert) const {
    return expert >= first_expert() && expert < min(first_expert() + shape_.experts_per_rank, shape_.experts);
  }

  FERRY_WORK void gather_token(const SourceToken& incoming) {
    const Packet::Entry* entries =
        in_packet<Packet::Entry>(incoming.source, layout_of(incoming.source).entries_at) +
        incoming.token * shape_.num_topk;
    const bool first_part = incoming.item.part.index == 0;
    TokenSummary summary;
    FERRY_ROLLED
    for (int32_t base = 0; base < shape_.num_topk; base += Warp::kLanes) {
      const int32_t column = base + warp_.lane();
      const Packet::Entry entry =
          column < shape_.num_topk ? warp_.load(entries + column) : Packet::Entry{-1, 0, 0};
      const int32_t row = here(entry.expert) ? row_of(incoming.source, entry) : -1;
      uint32_t kept = warp_.ballot(row >= 0);
      // In the rank layout they are all one row.
      if (!shape_.by_expert) kept = summary.rows > 0 ? 0 : kept & (0U - kept);
      const bool takes = (kept >> warp_.lane() & 1) != 0;
      if (kept != 0) {
        scatter_.scatter_part(record_of(incoming), 0, incoming.item.part,
                              takes ? call_.destination_for(row) : Destination{});
      }
      if (first_part) {
        summarize(incoming, entry, {row, shape_.is_map ? entry.expert - first_expert() : column}, kept,
                  summary);
      }
      summary.rows += count_bits(kept);
    }
    if (!first_part) return;
    if (!shape_.by_expert && summary.rows > 0) write_cells(entries, summary.last.row);
    if (warp_.lane() != 0) return;
    write_task(incoming, summary);
    count_read(incoming.source, shape_.num_topk * int64_t{sizeof(Packet::Entry)} + 4 +
                                    (summary.rows > 0 ? call_.fields[0].bytes + call_.fields[1].bytes : 0));
  }

  /// Each lane has an entry, and those in `kept` have a target.
  FERRY_WORK void summarize(const SourceToken& incoming, const Packet::Entry& entry, Target target,
                            uint32_t kept, TokenSummary& summary) {
    if (shape_.by_expert && (kept >> warp_.lane() & 1) != 0) {
      if (plan_.weighted) plan_.out_weights[target.row] = entry.weight;
      const int32_t index = summary.rows + count_bits(kept & bits_below(warp_.lane()));
      if (!plan_.repeats()) warp_.store(route_.targets + incoming.item.row * shape_.num_topk + index, target);
    }
    if (target.row >= 0) plan_.write_source(target, incoming.token);
    if (const uint32_t lanes = warp_.ballot(target.row >= 0); lanes != 0) {
      summary.last = warp_.shuffle(target, highest_bit(lanes));
    }
    int32_t rank = shape_.ranks;
    if (entry.expert >= 0 && entry.expert < shape_.experts) {
      rank =
          kAcross ? ctx_.cluster().position_of[shape_.rank_of(entry.expert)] : shape_.rank_of(entry.expert);
    }
    summary.lower += count_bits(warp_.ballot(rank < me_));
    summary.shared = warp_.ballot(rank != me_ && rank < shape_.node_ranks) != 0 || summary.shared;
  }

  FERRY_WORK void write_cells(const Packet::Entry* entries, int64_t row) {
    for_each(warp_, columns(), [&](int32_t column) {
      const Packet::Entry entry = warp_.load(entries + (shape_.is_map ? first_expert() : 0) + column);
      const int64_t cell = row * columns() + column;
      if (plan_.weighted) plan_.out_weights[cell] = here(entry.expert) ? entry.weight : 0;
      if (!plan_.repeats()) plan_.write_id(cell, here(entry.expert) ? entry.expert - first_expert() : -1);
    });
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Scatter& scatter_;
  Remote& remote_;
  const DispatchCall& call_;
  const PlanCall& plan_;
  const RouteView& route_;
  const Shape& shape_;
  LayoutScratch& scratch_;
  const int32_t me_;
  const int32_t part_bytes_;
  int32_t suspect_ = kNobody;  ///< A remote rank in whose packet this lane found something out of range.
};

}  // namespace ferry
