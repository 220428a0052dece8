// The receive half of a low-latency dispatch. Each block lays out the output for itself from the summaries,
// so no block waits for another. A warp then takes a part of one token of one source. It loads the token's
// top-k entries and its row together, which for a packet in a peer's window is the call's one round trip over
// the link. The route that this leaves serves any later call.
#pragma once

#include "kernels/low_latency/dispatch_send.hpp"
#include "kernels/low_latency/tagged_rows.hpp"
#include "kernels/plan/output_layout.hpp"

namespace ferry {

/// For the last warp. In the rank layout, no summary tells which experts lost a top-k entry with a dropped
/// row.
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
        counts_{scratch_.summaries, call.summary.words},
        me_(ctx.node.rank),
        part_bytes_(tuning.part_bytes) {}

  /// For all warps, whether or not they are `ok` so far.
  FERRY_WORK Mode run(bool ok) {
    const Mode mode = agree_on_mode(ctx_, remote_, call_.wait_ns, ok, [&](int32_t source, int32_t tokens) {
      if constexpr (kAcross) return !is_remote(source) || remote_.accepts(tokens);
      return true;
    });
    if (mode != Mode::kLowLatency) return mode;
    ok = warp_.warp_in_block() != warp_.warps_per_block() - 1 || lay_out();
    return warp_.sync_block(ok) && gather() ? Mode::kLowLatency : Mode::kFailed;
  }

 private:
  /// A part of a token of a source. `item.row` is the index of its task.
  struct SourceToken {
    WorkItem item;
    int32_t source;
    int32_t token;
    int32_t record;  ///< In the source's packet. Negative if the token does not come here.
  };

  /// A token's top-k entries on this node, as this rank sees them.
  struct TokenSummary {
    int32_t lower = 0;    ///< Those on lower ranks.
    bool shared = false;  ///< Whether any is on another rank.
    int32_t rows = 0;     ///< That are kept here.
    Target last{};
  };

  FERRY_WORK bool is_remote(int32_t source) const { return kAcross && source >= shape_.node_ranks; }
  FERRY_WORK int32_t first_expert() const { return ctx_.node.group_rank * shape_.experts_per_rank; }
  FERRY_WORK bool is_here(int32_t expert) const {
    return static_cast<uint32_t>(expert - first_expert()) <
           static_cast<uint32_t>(shape_.experts_on(ctx_.node.group_rank));
  }
  FERRY_WORK RowLimit limit() const { return {scratch_.totals.rows, route_.expert_rows}; }
  FERRY_WORK int32_t batch_of(int32_t source) const { return counts_.of(source, Summary::batch_at(shape_)); }
  FERRY_WORK int32_t tokens_of(int32_t source) const { return batch_of(source) & (Summary::kTagged - 1); }
  FERRY_WORK bool is_tagged(int32_t source) const { return !kAcross && batch_of(source) >= Summary::kTagged; }
  FERRY_WORK Packet layout_of(int32_t source) const {
    return {shape_, call_.summary, tokens_of(source), kAcross};
  }

  FERRY_WORK const std::byte* packet_of(int32_t source) const {
    if constexpr (kAcross) {
      if (is_remote(source)) return remote_.packet_of(source);
    }
    return packet_between(ctx_, call_, source, me_);
  }

  /// For one warp.
  FERRY_WORK bool lay_out() {
    if (!await_summaries()) return false;
    if constexpr (kAcross) {
      if (!remote_.read_summaries(scratch_.summaries)) return false;
    }
    warp_.sync();
    int32_t max_tokens = 0;
    for_each(warp_, shape_.ranks, [&](int32_t source) { max_tokens = max(max_tokens, tokens_of(source)); });
    max_tokens = maximum(warp_, max_tokens);
    OutputLayout<Warp, kAcross, int32_t> output(ctx_, plan_, counts_);
    output.compute(scratch_.first_rows, scratch_.extents, scratch_.kept);
    RouteTotals totals = output.totals(max_tokens);
    totals.tasks = max_tokens * shape_.ranks;
    totals.has_holes = true;
    if (warp_.lane() == 0) scratch_.totals = totals;
    return true;
  }

  /// Copies the summaries of this node's ranks into scratch memory. That of an excluded or skipped rank is
  /// zero.
  FERRY_WORK bool await_summaries() {
    constexpr int32_t kInFlight = Warp::kLanes == 1 ? 1 : 5;
    const uint32_t tag = tag_of(ctx_.epoch);
    const int32_t units = shape_.node_ranks * call_.summary.units();
    const Tagged* from = at_offset<Tagged>(ctx_.slot(me_).tagged, 0);
    const auto source_of = [&](int32_t unit) { return small_quotient(unit, call_.summary.units()); };
    Deadline deadline;
    FERRY_ROLLED
    for (int32_t base = warp_.lane(); base - warp_.lane() < units;) {
      Tagged got[kInFlight];
      FERRY_UNROLL
      for (int32_t i = 0; i < kInFlight; ++i) {
        const int32_t unit = base + i * Warp::kLanes;
        const bool comes = unit < units && !ctx_.excluded(source_of(unit)) && !ctx_.skipped(source_of(unit));
        got[i] = comes ? warp_.load_atomic(from + unit) : Tagged{{}, tag};
      }
      int32_t missing = kNobody;
      FERRY_UNROLL
      for (int32_t i = 0; i < kInFlight; ++i) missing = got[i].tag != tag ? base + i * Warp::kLanes : missing;
      if (warp_.ballot(missing != kNobody) != 0) {
        if (!idle_for(ctx_, deadline, missing != kNobody ? source_of(missing) : kNobody)) {
          return false;
        }
        continue;
      }
      FERRY_UNROLL
      for (int32_t i = 0; i < kInFlight; ++i) {
        const int32_t unit = base + i * Warp::kLanes;
        for (int32_t word = 0; word < 3; ++word) {
          if (unit < units) scratch_.summaries[unit * 3 + word] = static_cast<int32_t>(got[i].words[word]);
        }
      }
      base += kInFlight * Warp::kLanes;
    }
    return true;
  }

  FERRY_WORK bool gather() {
    // With warps to spare, the last part is empty. Its warp then has only the token's task to write.
    const WorkSplit split(scratch_.totals.tasks, max_parts(call_.fields[0].bytes, part_bytes_) + 1,
                          warp_.index(), warp_.num_warps());
    // Each lane looks at one of the warp's items.
    FERRY_ROLLED
    for (int32_t pass = 0; split.has(pass); pass += Warp::kLanes) {
      const SourceToken mine = locate(split.item(pass + warp_.lane()));
      // The planner has written the tasks of this rank's own tokens that stay away.
      if (mine.item.row >= 0 && mine.record < 0 && mine.source != me_) write_task(mine, {});
      for (uint32_t lanes = warp_.ballot(mine.record >= 0); lanes != 0; lanes &= lanes - 1) {
        if (!gather_token(warp_.shuffle(mine, lowest_bit(lanes)))) return false;
      }
    }
    if (kAcross && !fail_if_any(ctx_, suspect_)) return false;
    if (!plan_.repeats() && warp_.warp_in_block() == warp_.warps_per_block() - 1) keep_layout();
    clear_cells();
    pad_rows(ctx_, call_, scratch_.extents, scratch_.totals.used_rows);
    return true;
  }

  FERRY_WORK SourceToken locate(WorkItem item) {
    if (item.row < 0) return {item, 0, 0, -1};
    const int32_t token = small_quotient(item.row, shape_.ranks);
    const int32_t source = source_in_turn(shape_, me_, item.row - token * shape_.ranks);
    if (token >= tokens_of(source)) return {item, Task::kHole, token, -1};
    const auto tile = static_cast<int32_t>(static_cast<uint32_t>(token) / kTileTokens);
    if ((counts_.of(source, Summary::masks_at(shape_) + tile) >> (token - tile * kTileTokens) & 1) == 0) {
      return {item, source, token, -1};
    }
    if constexpr (kAcross) {
      if (is_remote(source)) {
        return {item, source, token, remote_.find_record(source, token, layout_of(source), suspect_)};
      }
    }
    return {item, source, token, token};
  }

  /// Collective: how many earlier tokens of its source come here.
  FERRY_WORK int32_t tokens_before(const SourceToken& incoming) const {
    int32_t tokens = 0;
    for_each(warp_, ceil_div(incoming.token, kTileTokens), [&](int32_t tile) {
      const auto mask = static_cast<uint32_t>(counts_.of(incoming.source, Summary::masks_at(shape_) + tile));
      const int32_t earlier = incoming.token - tile * kTileTokens;
      tokens += count_bits(earlier < kTileTokens ? mask & bits_below(earlier) : mask);
    });
    return total(warp_, tokens);
  }

  /// A lane takes a column, and with it the row that the column's top-k entry has here.
  FERRY_WORK bool gather_token(const SourceToken& incoming) {
    const Part part = incoming.item.part;
    TokenSummary summary;
    FERRY_ROLLED
    for (int32_t base = 0; base < shape_.num_topk; base += Warp::kLanes) {
      const int32_t column = base + warp_.lane();
      Packet::Entry entry{-1, 0, 0};
      int32_t row = -1;
      uint32_t kept = 0;
      const auto destination = [&] {
        row = is_here(entry.expert) ? row_of(incoming.source, entry) : -1;
        kept = warp_.ballot(row >= 0);
        // In the rank layout they are all one row.
        if (!shape_.by_expert) kept = summary.rows > 0 ? 0 : kept & (0U - kept);
        return (kept >> warp_.lane() & 1) != 0 ? call_.destination_for(row) : Destination{};
      };
      if (is_tagged(incoming.source)) {
        std::byte* from = ctx_.slot(me_).tagged + call_.tagged.offset_of(incoming.source, incoming.token);
        const auto load_unit = [&] {
          return column < shape_.num_topk ? warp_.load_atomic(at_offset<Tagged>(from, 0) + column)
                                          : Tagged{{~0U}, tag_of(ctx_.epoch)};
        };
        Tagged unit = load_unit();
        const bool ok = read_tagged_token(ctx_, call_, from, incoming.source, part_of_token(call_, part),
                                          [&](bool& arrived) {
                                            arrived = warp_.ballot(unit.tag != tag_of(ctx_.epoch)) == 0;
                                            if (!arrived) {
                                              unit = load_unit();
                                              return Destination{};
                                            }
                                            entry = Packet::Entry::in(unit);
                                            return destination();
                                          });
        if (!ok) return false;
      } else {
        const Packet layout = layout_of(incoming.source);
        const std::byte* packet = packet_of(incoming.source);
        const auto* entries = reinterpret_cast<const Packet::Entry*>(packet + layout.entries_at);
        delay_loads(warp_, incoming.source != me_ && !call_.pushes());
        if (column < shape_.num_topk) entry = warp_.load(entries + incoming.token * shape_.num_topk + column);
        if (!kAcross && !shape_.by_expert) entry.position = static_cast<int16_t>(tokens_before(incoming));
        scatter_.gather_part(packet + layout.record_at(incoming.record, call_.record_bytes), part,
                             destination);
      }
      if (part.index == part.count - 1) {
        record_entries(incoming, entry, {row, shape_.is_map ? entry.expert - first_expert() : column}, kept,
                       summary);
        if (!shape_.by_expert) write_cell(incoming, entry, column);
      }
      summary.rows += count_bits(kept);
    }
    if (part.index != part.count - 1 || warp_.lane() != 0) return true;
    write_task(incoming, summary);
    if (!is_tagged(incoming.source) && (is_remote(incoming.source) || !call_.pushes())) {
      count_link(
          ctx_,
          is_remote(incoming.source) ? ctx_.cluster().remote_ranks[incoming.source].relay : incoming.source,
          shape_.num_topk * int64_t{sizeof(Packet::Entry)} + call_.fields[0].bytes + call_.fields[1].bytes);
    }
    return true;
  }

  /// The row of an entry on this rank, or -1 if it is dropped.
  FERRY_WORK int32_t row_of(int32_t source, const Packet::Entry& entry) {
    const int32_t expert = entry.expert - first_expert();
    if (kAcross &&
        (entry.position < 0 ||
         entry.position >= counts_.of(source, shape_.by_expert ? expert : shape_.experts_per_rank))) {
      suspect_ = source;
      return -1;
    }
    const int32_t row =
        scratch_.first_rows[source * shape_.bins_per_rank() + (shape_.by_expert ? expert : 0)] +
        entry.position;
    return row < limit().of(expert) ? row : -1;
  }

  /// Each lane has an entry, and those in `kept` have a target.
  FERRY_WORK void record_entries(const SourceToken& incoming, const Packet::Entry& entry, Target target,
                                 uint32_t kept, TokenSummary& summary) {
    if (shape_.by_expert && (kept >> warp_.lane() & 1) != 0) {
      if (plan_.weighted) plan_.out_weights[target.row] = entry.weight;
      const int32_t index = summary.rows + count_bits(kept & bits_below(warp_.lane()));
      if (!plan_.repeats()) warp_.store(route_.targets + incoming.item.row * shape_.num_topk + index, target);
    }
    if (target.row >= 0) {
      plan_.write_source(target, incoming.token);
    } else if (is_here(entry.expert)) {
      plan_.mark_dropped(ctx_.node.group_rank, ctx_.group_rank(incoming.source), incoming.token,
                         entry.expert - first_expert());
    }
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

  /// In the rank layout: writes the id and the weight of one column of the token's row. The column's own
  /// entry may be on another rank, so the row follows from the source's mask.
  FERRY_WORK void write_cell(const SourceToken& incoming, const Packet::Entry& entry, int32_t column) {
    const auto tile = static_cast<int32_t>(static_cast<uint32_t>(incoming.token) / kTileTokens);
    const auto mask = [&](int32_t index) {
      return static_cast<uint32_t>(counts_.of(incoming.source, Summary::masks_at(shape_) + index));
    };
    int64_t row = scratch_.first_rows[incoming.source] +
                  count_bits(mask(tile) & bits_below(incoming.token - tile * kTileTokens));
    FERRY_ROLLED
    for (int32_t earlier = 0; earlier < tile; ++earlier) row += count_bits(mask(earlier));
    const int32_t columns = shape_.columns_on(ctx_.node.group_rank);
    if (shape_.is_map) column -= first_expert();
    if (row >= scratch_.totals.rows || column < 0 || column >= columns) return;
    const bool here = is_here(entry.expert);
    if (plan_.weighted) plan_.out_weights[row * columns + column] = here ? entry.weight : 0;
    if (!plan_.repeats()) plan_.write_id(row * columns + column, here ? entry.expert - first_expert() : -1);
  }

  FERRY_WORK void write_task(const SourceToken& incoming, const TokenSummary& summary) {
    if (plan_.repeats() || incoming.item.part.index != incoming.item.part.count - 1) return;
    const bool own = incoming.source == me_;
    const Task task{incoming.token,
                    static_cast<int16_t>(own || summary.rows > 0 ? incoming.source : Task::kHole),
                    static_cast<uint8_t>(shape_.peer_index(me_, summary.lower)),
                    summary.shared,
                    summary.rows > 1 ? incoming.item.row * shape_.num_topk : summary.last.row,
                    static_cast<int16_t>(summary.rows),
                    static_cast<int16_t>(summary.last.column)};
    warp_.store(route_.tasks + incoming.item.row, task);
    if (own) warp_.store(route_.own + incoming.token, task);
  }

  /// Copies the layout to the route and the outputs. The last warps of the first blocks share this.
  FERRY_WORK void keep_layout() {
    FERRY_ROLLED
    for (int32_t job = warp_.block_index(); job < 4; job += warp_.num_blocks()) {
      if (job == 0) {
        const int32_t bins = shape_.ranks * shape_.bins_per_rank();
        FERRY_UNROLL
        for (int32_t i = warp_.lane(); i < bins; i += Warp::kLanes) {
          route_.first_rows[i] = scratch_.first_rows[i];
        }
        for_each(warp_, shape_.ranks,
                 [&](int32_t source) { route_.source_tokens[source] = tokens_of(source); });
      } else if (job == 1) {
        for_each(warp_, shape_.experts_on(ctx_.node.group_rank), [&](int32_t expert) {
          plan_.out_counts[expert] = route_.counts[expert] = scratch_.kept[expert];
          if (shape_.by_expert) route_.extents[expert] = scratch_.extents[expert];
        });
        if (warp_.lane() != 0) continue;
        *route_.totals = scratch_.totals;
        *plan_.out_overflow = scratch_.totals.dropped;
        report_overflow(ctx_, route_, scratch_.totals);
      } else if (job == 2) {
        describe_sources(ctx_, plan_, counts_, scratch_.first_rows, limit());
      } else {
        count_expert_rows(ctx_, shape_, counts_);
      }
    }
  }

  /// Writes the ids and weights of the rows that no token fills.
  FERRY_WORK void clear_cells() {
    const bool ids = !shape_.by_expert && !plan_.repeats();
    if (!ids && !plan_.weighted) return;
    const int64_t cells = shape_.cells_per_row(ctx_.node.group_rank);
    constexpr int32_t kCellsEach = 1024;
    const auto warps =
        static_cast<int32_t>(min<int64_t>(warp_.num_warps(), 1 + call_.rows * cells / kCellsEach));
    for_each_gap(ctx_, route_, scratch_.extents, scratch_.totals.used_rows, scratch_.totals.rows, true, warps,
                 [&](int32_t first, int32_t count) {
                   if (plan_.weighted) {
                     warp_.fill(reinterpret_cast<std::byte*>(plan_.out_weights + first * cells), 0,
                                count * cells * 4);
                   }
                   if (ids) {
                     plan_.for_both_ids(first * cells, count * cells,
                                        [&](std::byte* gap, int64_t bytes) { warp_.fill(gap, 0xff, bytes); });
                   }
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
  const SourceCounts counts_;
  const int32_t me_;
  const int32_t part_bytes_;
  int32_t suspect_ = kNobody;  ///< A remote rank in whose packet this lane found something out of range.
};

}  // namespace ferry
