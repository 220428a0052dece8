// Turns the lists that all sources have for one tile of tokens into this rank's tasks, ids and weights.
//
// A lane takes a task, and the lanes go through the tasks of one source after those of another. So they read
// adjacent entries, and in the rank layout they write adjacent rows. Only the tasks are stored out of order:
// by token, and for each token from the source after this rank on, so that not all ranks read one peer at
// once.
#pragma once

#include "kernels/plan/output_layout.hpp"
#include "kernels/plan/row_cells.hpp"
#include "kernels/plan/tile.hpp"

namespace ferry {

template <class Warp, bool kAcross>
class TileTasks {
 public:
  /// `tile` counts from `first_tile`, which begins the round.
  FERRY_WORK TileTasks(WarpContext<Warp>& ctx, const PlanCall& call, int32_t first_tile, int32_t tile)
      : ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        me_(ctx.node.rank),
        tile_(tile),
        first_token_((first_tile + tile) * kTileTokens),
        columns_(shape_.columns_on(ctx.node.group_rank)),
        limit_(route_.limit()),
        dropped_(route_.totals->dropped != 0) {}

  /// Finds the tokens that get a task: all of this rank's, and none that was dropped whole. Returns how many.
  FERRY_WORK int32_t count() {
    int32_t tasks = 0;
    for_each(warp_, shape_.ranks, [&](int32_t source) {
      const int32_t tokens = route_.source_tokens[source] - first_token_;
      const ListRun run = tokens > 0 ? run_from(source) : ListRun{};
      uint32_t bits = dropped_ ? kept_tokens(source, run) : run.mask;
      if (source == me_ && tokens > 0) bits = tokens < kTileTokens ? bits_below(tokens) : ~0U;
      task_mask(source) = bits;
      tasks += count_bits(bits);
    });
    return total(warp_, tasks);
  }

  /// After `count` and a barrier. Several warps may each take a `part`. Returns false if the call has failed.
  FERRY_WORK bool build(int32_t first_task, Part part) {
    return shape_.by_expert ? build_all<true>(first_task, part) : build_all<false>(first_task, part);
  }

  // The fast path shares the rest.

  /// Of the sources that the lanes stand for: those with a task for one token, and the index of the first.
  struct Takers {
    int32_t first_task;
    uint32_t lanes;
  };

  /// What a source sends here in this tile.
  struct Sent {
    const ListEntry* entries;
    ListRun run;
    int32_t source;
    int32_t first_row;  ///< In the rank layout.
  };

  FERRY_WORK Sent sent_by(int32_t source) const {
    return {entries_from(source), run_from(source), source, *route_.first_rows_of(source)};
  }

  /// The sources in the order of a token's tasks.
  FERRY_WORK int32_t source_at(int32_t turn) const {
    const int32_t source = me_ + 1 + turn;
    return source < shape_.ranks ? source : source - shape_.ranks;
  }
  /// Calls `visit(base, mask, takers)` for each group of sources, of which a lane stands for the one at
  /// `base` plus its index, and has the `mask` of its tasks. Stops if that returns false.
  template <class Visit>
  FERRY_WORK bool for_each_group(int32_t first_task, Visit visit) {
    TokenValues<Warp, Takers> takers;
    for (int32_t base = 0; base < shape_.ranks; base += kLanes) {
      const uint32_t mask = task_mask_at(base + warp_.lane());
      takers.update(warp_, [&](int32_t token, Takers sum) {
        return Takers{sum.first_task + count_bits(lanes_with(token, mask)), 0};
      });
    }
    takers.update(warp_, [&](int32_t /*token*/, Takers sum) {
      const Scanned<int32_t> sums = scan(warp_, sum.first_task);
      first_task += sums.total;
      return Takers{first_task - sums.total + sums.before, 0};
    });

    for (int32_t base = 0; base < shape_.ranks; base += kLanes) {
      const uint32_t mask = task_mask_at(base + warp_.lane());
      takers.update(warp_, [&](int32_t token, Takers earlier) {
        return Takers{earlier.first_task + count_bits(earlier.lanes), lanes_with(token, mask)};
      });
      if (!visit(base, mask, takers)) return false;
    }
    return true;
  }

  /// Where a task's targets lie depends on timing, but no result does.
  FERRY_WORK int32_t reserve_targets(int32_t count) {
    const Scanned<int32_t> sums = scan(warp_, count);
    const int32_t first =
        warp_.lane() == 0 && sums.total != 0 ? warp_.add(&route_.totals->targets, sums.total) : 0;
    return warp_.shuffle(first, 0) + sums.before;
  }

 private:
  static constexpr int32_t kLanes = Warp::kLanes;

  /// Instructions limit it, so each layout has a loop of its own.
  template <bool kByExpert>
  FERRY_WORK bool build_all(int32_t first_task, Part part) {
    return for_each_group(first_task, [&](int32_t base, uint32_t mask, const auto& takers) {
      const Sent sent = mask != 0 ? sent_by(source_at(base + warp_.lane())) : Sent{};
      const Scanned<int32_t> sums = scan(warp_, count_bits(mask));
      FERRY_ROLLED
      for (int32_t first = part.index * kLanes; first < sums.total; first += part.count * kLanes) {
        const int32_t item = min(first + warp_.lane(), sums.total - 1);
        int32_t lane = 0;
        for (int32_t step = kLanes / 2; step > 0; step /= 2) {
          lane += warp_.shuffle(sums.before, lane + step) <= item ? step : 0;
        }
        const int32_t token = nth_bit(warp_.shuffle(mask, lane), item - warp_.shuffle(sums.before, lane));
        const Takers of_token = takers.at(warp_, token);
        const int32_t index = of_token.first_task + count_bits(of_token.lanes & bits_below(lane));
        const int32_t suspect =
            build_task<kByExpert>(first + warp_.lane() < sums.total, index, warp_.shuffle(sent, lane), token);
        if (kAcross && !fail_if_any(ctx_, suspect)) return false;
      }
      return true;
    });
  }

  FERRY_WORK bool is_remote(int32_t source) const { return kAcross && source >= shape_.node_ranks; }
  FERRY_WORK Lists own_lists() const { return call_.lists.in(ctx_.slot(me_).data, shape_); }
  FERRY_WORK uint32_t& task_mask(int32_t source) const {
    return own_lists().task_masks[tile_ * shape_.ranks + source];
  }
  FERRY_WORK ListRun run_from(int32_t source) const {
    return warp_.load(own_lists().runs + tile_ * shape_.ranks + source);
  }
  FERRY_WORK const ListEntry* entries_from(int32_t source) const {
    std::byte* data = is_remote(source) ? ctx_.staging(source).data : ctx_.slot(source).data;
    return call_.lists.in(data, shape_).entries_of(tile_, shape_);
  }

  FERRY_WORK uint32_t task_mask_at(int32_t turn) const {
    return turn < shape_.ranks ? task_mask(source_at(turn)) : 0;
  }

  /// Collective, with a token in each lane: the lanes whose `mask` has that token.
  FERRY_WORK uint32_t lanes_with(int32_t token, uint32_t mask) const {
    if constexpr (kLanes == 1) return mask >> token & 1;
    return transpose_bits(warp_, mask);
  }

  /// The entries of a token of a source on this rank.
  struct Entries {
    ListEntry first;
    ListEntry second;  ///< It is fetched early, like each later one.
    const ListEntry* others;
    int32_t count;
  };

  FERRY_WORK ListLink link_of(ListEntry entry) const {
    return ListLink::unpack(entry.link, ListLink::width_for(shape_));
  }

  FERRY_WORK Entries entries_of(const Sent& sent, int32_t token) const {
    const ListEntry* entries = sent.entries;
    delay_loads(warp_, sent.source != me_);
    const ListEntry first = warp_.load(entries + sent.run.index_of(token));
    const ListLink link = link_of(first);
    delay_loads(warp_, sent.source != me_ && link.others > 0);
    return {first, link.others > 0 ? warp_.load(entries + link.next) : ListEntry{}, entries + link.next,
            link.others + 1};
  }

  template <class Visit>
  FERRY_WORK void for_each_of(const Entries& entries, Visit visit) const {
    if (entries.count > 0) visit(entries.first);
    for_each_later(entries, visit);
  }
  /// The same without the first.
  template <class Visit>
  FERRY_WORK void for_each_later(const Entries& entries, Visit visit) const {
    ListEntry next = entries.second;
    FERRY_ROLLED
    for (int32_t i = 1; i < entries.count; ++i) {
      const ListEntry entry = next;
      if (i + 1 < entries.count) next = warp_.load(entries.others - i);
      visit(entry);
    }
  }

  FERRY_WORK int64_t row_of(int32_t source, TopkEntry topk_entry) const {
    return int64_t{route_.first_rows_of(source)[shape_.local_bin_of(topk_entry.expert)]} +
           topk_entry.position;
  }
  FERRY_WORK bool exists(int64_t row, TopkEntry topk_entry) const {
    return row < limit_.of(shape_.local_expert(topk_entry.expert));
  }

  /// Returns the tokens of a run that keep a row, and notes the entries that were dropped.
  FERRY_WORK uint32_t kept_tokens(int32_t source, ListRun run) const {
    uint32_t kept = 0;
    FERRY_ROLLED
    for (uint32_t rest = run.mask; rest != 0; rest &= rest - 1) {
      const int32_t token = lowest_bit(rest);
      for_each_of(entries_of({entries_from(source), run, source, 0}, token), [&](ListEntry entry) {
        if (exists(row_of(source, entry.topk_entry), entry.topk_entry)) {
          kept |= 1U << token;
        } else if (call_.dropped.tokens > 0) {
          call_.mark_dropped(ctx_.node.group_rank, ctx_.group_rank(source), first_token_ + token,
                             shape_.local_expert(entry.topk_entry.expert));
        }
      });
    }
    return kept;
  }

  /// Finds a task's rows, and writes their ids and weights. Returns its source, if they are out of range.
  template <bool kByExpert>
  FERRY_WORK int32_t build_task(bool valid, int32_t index, const Sent& sent, int32_t token) {
    const int32_t source = sent.source;
    Task task{first_token_ + token, static_cast<int16_t>(source), 0, 0, 0, 0, 0};
    const bool own = valid && source == me_;
    const int32_t chosen = own ? route_.chosen[task.token] : 0;
    const bool listed = valid && (sent.run.mask >> token & 1) != 0;
    const Entries entries = listed ? entries_of(sent, token) : Entries{};
    count_link(ctx_, listed && is_remote(source) ? ctx_.cluster().remote_ranks[source].relay : source,
               entries.count * int64_t{sizeof(ListEntry)});
    task.peer_index = static_cast<uint8_t>(shape_.peer_index(me_, link_of(entries.first).index));
    task.shared = entries.count < chosen;
    const bool ok = kByExpert ? write_rows(task, entries) : write_row(task, entries, sent.first_row);
    if (valid && !call_.repeats()) {
      warp_.store(route_.tasks + index, task);
      if (own) warp_.store(route_.own + task.token, task);
    }
    return ok ? kNobody : source;
  }

  // These two are collective. They complete the task, and return whether all its rows were in range.

  /// In the rank layout.
  FERRY_WORK bool write_row(Task& task, const Entries& entries, int32_t first_row) {
    const uint32_t row = static_cast<uint32_t>(first_row) + entries.first.topk_entry.position;
    const bool kept = entries.count > 0 && row < static_cast<uint32_t>(limit_.rows);
    const auto cell_of = [&](ListEntry entry) {
      const int32_t expert = entry.topk_entry.expert - me_ * shape_.experts_per_rank;
      return RowCell{kept ? static_cast<int32_t>(row) : -1, expert,
                     shape_.is_map ? expert : entry.topk_entry.column, entry.weight};
    };
    const RowCells<Warp> cells(warp_, call_, columns_);
    RowCell cell = cell_of(entries.first);
    cells.fill_rows(cell);
    // Only this rank's own tokens have a task without a row.
    if (!kept) return !kAcross || entries.count == 0 || (dropped_ && task.source == me_);
    const bool counts = dropped_ && !call_.repeats();
    if (counts) count_row(warp_, call_, cell.expert);
    for_each_later(entries, [&](ListEntry entry) {
      cell = cell_of(entry);
      cells.write(cell);
      if (counts) count_row(warp_, call_, cell.expert);
    });
    if (!call_.repeats()) call_.write_source({cell.row, cell.column}, task.token);
    task.first = cell.row;
    task.count = 1;
    task.column = static_cast<int16_t>(cell.column);
    return true;
  }

  /// By expert.
  FERRY_WORK bool write_rows(Task& task, const Entries& entries) {
    int32_t kept = entries.count;
    if (dropped_) {
      for_each_of(entries, [&](ListEntry entry) {
        kept -= exists(row_of(task.source, entry.topk_entry), entry.topk_entry) ? 0 : 1;
      });
    }
    task.count = static_cast<int16_t>(kept);
    if (!call_.repeats()) {
      task.first = reserve_targets(kept > 1 ? kept : 0);
      if (kAcross && kept > 1 && task.first + kept > call_.room) return false;
    }
    bool ok = true;
    int32_t targets = 0;
    for_each_of(entries, [&](ListEntry entry) {
      const int64_t row = row_of(task.source, entry.topk_entry);
      if (!exists(row, entry.topk_entry)) {
        ok = ok && (!kAcross || dropped_);
        return;
      }
      const Target target{static_cast<int32_t>(row), shape_.local_column(entry.topk_entry)};
      if (call_.weighted) call_.out_weights[row] = entry.weight;
      if (call_.repeats()) return;
      call_.write_source(target, task.token);
      if (kept > 1) {
        warp_.store(route_.targets + task.first + targets++, target);
      } else {
        task.first = target.row;
        task.column = static_cast<int16_t>(target.column);
      }
    });
    return ok;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
  const int32_t tile_;
  const int32_t first_token_;
  const int32_t columns_;
  const RowLimit limit_;
  const bool dropped_;
};

}  // namespace ferry
