// The receive half of a quick dispatch. Each crew lays out the output for itself, from the parcels' counts,
// so no crew waits for another. A worker then takes a token of a source: its lanes read the token's entries,
// and it gathers the row and writes the job. The route that this leaves serves any later call.
#pragma once

#include "kernels/plan/output_layout.hpp"
#include "kernels/low_latency/dispatch_send.hpp"

namespace ferry {

/// For the last worker. In the rank layout, no count tells which experts lost a choice with a dropped row.
template <class Team>
FERRY_WORK void count_kept(Worker<Team>& worker, const DispatchCall& call) {
  const PlanCall& plan = call.plan;
  if (plan.route.shape.by_expert || plan.repeats() || plan.route.totals->dropped == 0) return;
  const int64_t cells = call.rows * plan.route.shape.columns_on(worker.node.group_rank);
  for_each(worker.team, static_cast<int32_t>(cells), [&](int32_t cell) {
    const int64_t expert = plan.id_in(plan.out_ids, cell);
    if (expert >= 0) count_row(worker.team, plan, expert);
  });
}

template <class Team, class Mover, bool kAcross>
class ParcelReceiver {
 public:
  FERRY_WORK ParcelReceiver(Worker<Team>& worker, Mover& mover, const DispatchCall& call, Pace pace)
      : worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        plan_(call.plan),
        route_(call.plan.route),
        shape_(route_.shape),
        scratch_(*at_offset<LayoutScratch>(team_.scratch(), 0)),
        me_(worker.node.rank),
        part_bytes_(pace.part_bytes) {}

  /// For all workers, whether or not they are `sound` so far.
  FERRY_WORK Outcome run(bool sound) {
    if (team_.mate() == team_.mates() - 1) prefetch_lists();
    const Outcome outcome =
        collect_offers<kAcross>(worker_, route_, call_.wait_ns, sound, [&](int32_t source, int32_t tokens) {
          scratch_.tokens[source] = tokens;
          return !stranger(source) || (tokens <= call_.parcel_tokens && fits(Parcel(shape_, tokens), 0));
        });
    return outcome != Outcome::kQuick || gather() ? outcome : Outcome::kFailed;
  }

 private:
  /// A part of a token of a source. `item.row` is the index of its job.
  struct Visit {
    Item item;
    int32_t source;
    int32_t token;
    int32_t record;  ///< In the source's parcel; negative if the token does not come here.
  };

  FERRY_WORK bool stranger(int32_t source) const { return kAcross && source >= shape_.node_ranks; }
  FERRY_WORK int32_t columns() const { return shape_.columns_on(worker_.node.group_rank); }
  FERRY_WORK int32_t first_expert() const { return worker_.node.group_rank * shape_.experts_per_rank; }
  FERRY_WORK RowLimit limit() const { return {scratch_.totals.rows, route_.expert_rows}; }
  FERRY_WORK Parcel layout_of(int32_t source) const { return {shape_, scratch_.tokens[source]}; }
  FERRY_WORK bool fits(const Parcel& layout, int32_t records) const {
    return layout.record_at(records, call_.record_bytes) <= worker_.node.net.berths.parcel_bytes;
  }

  template <class T>
  FERRY_WORK const T* in_parcel(int32_t source, int64_t offset) const {
    const std::byte* parcel = stranger(source) ? worker_.parcel_of(source, worker_.slot_index())
                                               : parcel_between(worker_, call_, source, me_);
    return reinterpret_cast<const T*>(parcel + offset);
  }

  FERRY_WORK void count_read(int32_t source, int64_t bytes) {
    if (stranger(source)) {
      worker_.count_link(worker_.cluster().strangers[source].host, bytes);
    } else if (!call_.pushes()) {
      worker_.count_link(source, bytes);
    }
  }

  /// The crews take a line each. If a source is late, or has another number of tokens, it is only in vain.
  FERRY_WORK void prefetch_lists() {
    const int32_t offset = team_.crew() * static_cast<int32_t>(kLineBytes);
    if (offset >= Parcel(shape_, route_.tokens).records_at || worker_.state.absences.any != 0) return;
    for_each(team_, shape_.node_ranks,
             [&](int32_t source) { team_.prefetch_line(in_parcel<std::byte>(source, offset)); });
  }

  FERRY_WORK bool gather() {
    int32_t most_tokens = 0;
    for_each(team_, shape_.ranks, [&](int32_t i) { most_tokens = greater(most_tokens, scratch_.tokens[i]); });
    most_tokens = maximum(team_, most_tokens);
    const Shares shares(most_tokens * shape_.ranks, most_parts(call_.record_bytes, part_bytes_),
                        team_.worker(), team_.workers());

    // Each lane looks at one of the worker's items. The first row is on its way while the layout is made.
    Visit mine = look_at(shares.item(team_.lane()));
    if (!team_.rally(fetch_counts())) return false;
    if (team_.mate() == team_.mates() - 1) {
      lay_out(most_tokens);
    } else if (const Visit first = team_.shuffle(mine, 0); first.record >= 0) {
      mover_.prefetch(record_of(first), 0, first.item.part);
    }
    // So early that the closing fence need not wait for it.
    if (!plan_.repeats() && team_.worker() == team_.crews() - 1) {
      tally_experts(worker_, shape_, scratch_.counts);
    }
    team_.rally(true);

    FERRY_ROLLED
    for (int32_t turn = 0; shares.has(turn); turn += Team::kLanes) {
      if (turn > 0) mine = look_at(shares.item(turn + team_.lane()));
      if (mine.item.row >= 0 && mine.record < 0) write_job(mine, {});
      for (uint32_t lanes = team_.ballot(mine.record >= 0); lanes != 0; lanes &= lanes - 1) {
        deliver(team_.shuffle(mine, lowest_bit(lanes)));
      }
    }
    if (kAcross && !worker_.trust(suspect_)) return false;
    if (!plan_.repeats() && team_.crew() == team_.crews() - 1) keep_layout();
    clear_cells();
    pad_rows(worker_, call_, scratch_.extents, scratch_.totals.used_rows);
    return true;
  }

  /// As in a streamed route, each rank starts a token's sources after itself.
  FERRY_WORK Visit look_at(Item item) {
    if (item.row < 0) return {item, 0, 0, -1};
    const int32_t token = small_quotient(item.row, shape_.ranks);
    int32_t source = item.row - token * shape_.ranks + me_ + 1;
    if (source >= shape_.ranks) source -= shape_.ranks;
    if (token >= scratch_.tokens[source]) return {item, Job::kHole, token, -1};
    const Parcel layout = layout_of(source);
    const uint32_t* masks = in_parcel<uint32_t>(source, layout.masks_at);
    int32_t record = token;
    if (stranger(source)) record = RowMessage::indices_in(in_parcel<std::byte>(source, 0))[token];
    if ((masks[worker_.node.group_rank * layout.blocks + token / kBlockTokens] >> token % kBlockTokens & 1) ==
        0) {
      record = -1;
    } else if (stranger(source) && !fits(layout, record + 1)) {
      suspect_ = source;
      record = -1;
    }
    return {item, source, token, record};
  }

  FERRY_WORK const std::byte* record_of(const Visit& visit) const {
    return in_parcel<std::byte>(visit.source,
                                layout_of(visit.source).record_at(visit.record, call_.record_bytes));
  }

  FERRY_WORK bool fetch_counts() {
    const int32_t length = shape_.experts_per_rank + 1;
    for_each_in_crew(team_, shape_.ranks * length, [&](int32_t i) {
      const int32_t source = small_quotient(i, length);
      const int32_t count = worker_.absent(source) || worker_.skipped(source)
                                ? 0
                                : in_parcel<int32_t>(source, layout_of(source).counts_at)[shape_.count_index(
                                      worker_.node.group_rank, i - source * length)];
      if (kAcross && (count < 0 || count > ListScratch::kMostChoices)) suspect_ = source;
      scratch_.counts[i] = count;
    });
    if (team_.mate() == 0) {
      for_each(team_, shape_.ranks, [&](int32_t source) {
        if (!worker_.absent(source)) count_read(source, length * int64_t{4});
      });
    }
    return !kAcross || worker_.trust(suspect_);
  }

  FERRY_WORK void lay_out(int32_t most_tokens) {
    Arranger<Team, kAcross, int32_t> arranger(worker_, plan_, scratch_.counts);
    arranger.arrange(scratch_.first_rows, scratch_.extents, scratch_.kept);
    RouteTotals totals = arranger.totals(most_tokens);
    totals.jobs = most_tokens * shape_.ranks;
    totals.has_holes = true;
    if (team_.lane() == 0) scratch_.totals = totals;
  }

  FERRY_WORK void keep_layout() {
    for_each_in_crew(team_, shape_.ranks * shape_.bins_per_rank(),
                     [&](int32_t i) { route_.first_rows[i] = scratch_.first_rows[i]; });
    if (team_.mate() == greater(team_.mates() - 2, 0)) {
      describe_sources(worker_, plan_, scratch_.counts, scratch_.first_rows, limit());
    }
    if (team_.mate() != team_.mates() - 1) return;
    for_each(team_, shape_.ranks, [&](int32_t i) { route_.source_tokens[i] = scratch_.tokens[i]; });
    for_each(team_, shape_.experts_on(worker_.node.group_rank), [&](int32_t expert) {
      plan_.out_counts[expert] = route_.counts[expert] = scratch_.kept[expert];
      if (shape_.by_expert) route_.extents[expert] = scratch_.extents[expert];
    });
    if (team_.lane() != 0) return;
    *route_.totals = scratch_.totals;
    *plan_.out_overflow = scratch_.totals.dropped;
    report_overflow(worker_, route_, scratch_.totals);
  }

  /// The ids and weights of the rows that no token fills.
  FERRY_WORK void clear_cells() {
    const bool ids = !shape_.by_expert && !plan_.repeats();
    if (!ids && !plan_.weighted) return;
    const int64_t cells = shape_.cells_per_row(worker_.node.group_rank);
    constexpr int32_t kCellsEach = 1024;
    const auto workers =
        static_cast<int32_t>(lesser<int64_t>(team_.workers(), 1 + call_.rows * cells / kCellsEach));
    for_each_gap(
        worker_, route_, scratch_.extents, scratch_.totals.used_rows, scratch_.totals.rows, true, workers,
        [&](int32_t first, int32_t count) {
          if (plan_.weighted) {
            team_.fill(reinterpret_cast<std::byte*>(plan_.out_weights + first * cells), 0, count * cells * 4);
          }
          if (ids) {
            const int64_t bytes = cells * plan_.id_bytes();
            plan_.for_both_ids([&](std::byte* all) { team_.fill(all + first * bytes, 0xff, count * bytes); });
          }
        });
  }

  /// A token's choices on this node, as this rank sees them.
  struct Tally {
    int32_t lower = 0;  ///< On lower ranks.
    bool shared = false;
    int32_t rows = 0;  ///< Kept here.
    Target last{};
  };

  FERRY_WORK void write_job(const Visit& visit, const Tally& tally) {
    if (plan_.repeats() || visit.item.part.index != 0) return;
    const bool own = visit.source == me_;
    const Job job{visit.token,
                  static_cast<int16_t>(own || tally.rows > 0 ? visit.source : Job::kHole),
                  static_cast<uint8_t>(shape_.seat(me_, tally.lower)),
                  visit.record >= 0 ? tally.shared : own && route_.chosen[visit.token] > 0,
                  tally.rows > 1 ? visit.item.row * shape_.width : tally.last.row,
                  static_cast<int16_t>(tally.rows),
                  static_cast<int16_t>(tally.last.column)};
    team_.store(route_.jobs + visit.item.row, job);
    if (own) team_.store(route_.own + visit.token, job);
  }

  /// The row of an entry on this rank, or -1 if it is dropped.
  FERRY_WORK int32_t row_of(int32_t source, const Parcel::Entry& entry) {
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
    return expert >= first_expert() &&
           expert < lesser(first_expert() + shape_.experts_per_rank, shape_.experts);
  }

  FERRY_WORK void deliver(const Visit& visit) {
    const Parcel::Entry* entries =
        in_parcel<Parcel::Entry>(visit.source, layout_of(visit.source).entries_at) +
        visit.token * shape_.width;
    const bool leads = visit.item.part.index == 0;
    Tally tally;
    FERRY_ROLLED
    for (int32_t base = 0; base < shape_.width; base += Team::kLanes) {
      const int32_t column = base + team_.lane();
      const Parcel::Entry entry =
          column < shape_.width ? team_.load(entries + column) : Parcel::Entry{-1, 0, 0};
      const int32_t row = here(entry.expert) ? row_of(visit.source, entry) : -1;
      uint32_t kept = team_.ballot(row >= 0);
      // In the rank layout they are all one row.
      if (!shape_.by_expert) kept = tally.rows > 0 ? 0 : kept & (0U - kept);
      const bool takes = (kept >> team_.lane() & 1) != 0;
      if (kept != 0) {
        mover_.spread(record_of(visit), 0, visit.item.part, takes ? call_.outlet_for(row) : Outlet{});
      }
      if (leads) {
        note(visit, entry, {row, shape_.is_map ? entry.expert - first_expert() : column}, kept, tally);
      }
      tally.rows += count_bits(kept);
    }
    if (!leads) return;
    if (!shape_.by_expert && tally.rows > 0) write_cells(entries, tally.last.row);
    if (team_.lane() != 0) return;
    write_job(visit, tally);
    count_read(visit.source, shape_.width * int64_t{sizeof(Parcel::Entry)} + 4 +
                                 (tally.rows > 0 ? call_.fields[0].bytes + call_.fields[1].bytes : 0));
  }

  /// Each lane has an entry, and those in `kept` have a target.
  FERRY_WORK void note(const Visit& visit, const Parcel::Entry& entry, Target target, uint32_t kept,
                       Tally& tally) {
    if (shape_.by_expert && (kept >> team_.lane() & 1) != 0) {
      if (plan_.weighted) plan_.out_weights[target.row] = entry.weight;
      const int32_t index = tally.rows + count_bits(kept & bits_below(team_.lane()));
      if (!plan_.repeats()) team_.store(route_.targets + visit.item.row * shape_.width + index, target);
    }
    if (target.row >= 0) plan_.write_source(target, visit.token);
    if (const uint32_t lanes = team_.ballot(target.row >= 0); lanes != 0) {
      tally.last = team_.shuffle(target, highest_bit(lanes));
    }
    int32_t rank = shape_.ranks;
    if (entry.expert >= 0 && entry.expert < shape_.experts) {
      rank = kAcross ? worker_.cluster().position_of[shape_.rank_of(entry.expert)]
                     : shape_.rank_of(entry.expert);
    }
    tally.lower += count_bits(team_.ballot(rank < me_));
    tally.shared = team_.ballot(rank != me_ && rank < shape_.node_ranks) != 0 || tally.shared;
  }

  FERRY_WORK void write_cells(const Parcel::Entry* entries, int64_t row) {
    for_each(team_, columns(), [&](int32_t column) {
      const Parcel::Entry entry = team_.load(entries + (shape_.is_map ? first_expert() : 0) + column);
      const int64_t cell = row * columns() + column;
      if (plan_.weighted) plan_.out_weights[cell] = here(entry.expert) ? entry.weight : 0;
      if (!plan_.repeats()) plan_.write_id(cell, here(entry.expert) ? entry.expert - first_expert() : -1);
    });
  }

  Worker<Team>& worker_;
  Team& team_;
  Mover& mover_;
  const DispatchCall& call_;
  const PlanCall& plan_;
  const RouteView& route_;
  const Shape& shape_;
  LayoutScratch& scratch_;
  const int32_t me_;
  const int32_t part_bytes_;
  int32_t suspect_ = kNobody;  ///< A stranger in whose parcel this lane found something out of range.
};

}  // namespace ferry
