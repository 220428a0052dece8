// Turns the lists that all sources have for one tile of tokens into this rank's tasks, ids and weights.
//
// A lane takes a task, and the lanes go through the tasks of one source after those of another. So they read
// adjacent entries, and in the rank layout they write adjacent rows. Only the tasks are stored out of order:
// by token, and for each token from the source after this rank on, so that not all ranks read one peer at
// once.
#pragma once

#include "kernels/plan/output_layout.hpp"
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
    TokenValues<Warp, Takers> takers;
    for (int32_t base = 0; base < shape_.ranks; base += kLanes) {
      const uint32_t mask = task_mask_at(base + warp_.lane());
      takers.update(warp_, [&](int32_t token, Takers sum) {
        return Takers{sum.first_task + count_bits(lanes_with(token, mask, base)), 0};
      });
    }
    takers.update(warp_, [&](int32_t /*token*/, Takers sum) {
      const Scanned<int32_t> sums = scan(warp_, sum.first_task);
      first_task += sums.total;
      return Takers{first_task - sums.total + sums.before, 0};
    });

    for (int32_t base = 0; base < shape_.ranks; base += kLanes) {
      const uint32_t mask = task_mask_at(base + warp_.lane());
      const ListRun run = mask != 0 ? run_from(source_at(base + warp_.lane())) : ListRun{};
      takers.update(warp_, [&](int32_t token, Takers earlier) {
        return Takers{earlier.first_task + count_bits(earlier.lanes), lanes_with(token, mask, base)};
      });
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
        const int32_t suspect = build_task(first + warp_.lane() < sums.total, index, source_at(base + lane),
                                           token, warp_.shuffle(run, lane));
        if (kAcross && !fail_if_any(ctx_, suspect)) return false;
      }
    }
    return true;
  }

 private:
  static constexpr int32_t kLanes = Warp::kLanes;

  /// Of the sources that the lanes stand for: those with a task for one token, and the index of the first.
  struct Takers {
    int32_t first_task;
    uint32_t lanes;
  };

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

  /// The sources in the order of a token's tasks.
  FERRY_WORK int32_t source_at(int32_t turn) const {
    const int32_t source = me_ + 1 + turn;
    return source < shape_.ranks ? source : source - shape_.ranks;
  }
  FERRY_WORK uint32_t task_mask_at(int32_t turn) const {
    return turn < shape_.ranks ? task_mask(source_at(turn)) : 0;
  }

  /// Collective: the lanes whose `mask` has the token. They stand for the turns from `base` on.
  FERRY_WORK uint32_t lanes_with(int32_t token, uint32_t mask, int32_t base) const {
    uint32_t lanes = 0;
    FERRY_UNROLL_BY(4)
    for (int32_t lane = 0; lane < min(int32_t{kLanes}, shape_.ranks - base); ++lane) {
      lanes |= (warp_.shuffle(mask, lane) >> token & 1) << lane;
    }
    return lanes;
  }

  /// The entries of a token of a source on this rank.
  struct Entries {
    ListEntry first;
    ListEntry second;  ///< It is fetched early, like each later one.
    const ListEntry* others;
    int32_t count;
  };

  FERRY_WORK Entries entries_of(int32_t source, ListRun run, int32_t token) const {
    const ListEntry* entries = entries_from(source);
    delay_loads(warp_, source != me_);
    const ListEntry first = warp_.load(entries + run.index_of(token));
    const ListLink link = ListLink::unpack(first.link, shape_);
    delay_loads(warp_, source != me_ && link.others > 0);
    return {first, link.others > 0 ? warp_.load(entries + link.next) : ListEntry{}, entries + link.next,
            link.others + 1};
  }

  /// Calls `visit(index, entry)` for each.
  template <class Visit>
  FERRY_WORK void for_each_of(const Entries& entries, Visit visit) const {
    ListEntry entry = entries.first;
    ListEntry next = entries.second;
    FERRY_ROLLED
    for (int32_t i = 0; i < entries.count; ++i) {
      const ListEntry later = i + 2 < entries.count ? warp_.load(entries.others - (i + 1)) : ListEntry{};
      visit(i, entry);
      entry = next;
      next = later;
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
      for_each_of(entries_of(source, run, token), [&](int32_t /*index*/, ListEntry entry) {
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
  FERRY_WORK int32_t build_task(bool valid, int32_t index, int32_t source, int32_t token, ListRun run) {
    Task task{first_token_ + token, static_cast<int16_t>(source), 0, 0, 0, 0, 0};
    const bool own = valid && source == me_;
    const int32_t chosen = own ? route_.chosen[task.token] : 0;
    const bool listed = valid && (run.mask >> token & 1) != 0;
    const Entries entries = listed ? entries_of(source, run, token) : Entries{};
    count_link(ctx_, listed && is_remote(source) ? ctx_.cluster().remote_ranks[source].relay : source,
               entries.count * int64_t{sizeof(ListEntry)});
    int32_t kept = entries.count;
    if (dropped_) {
      for_each_of(entries, [&](int32_t /*index*/, ListEntry entry) {
        kept -= exists(row_of(source, entry.topk_entry), entry.topk_entry) ? 0 : 1;
      });
    }
    task.count = static_cast<int16_t>(shape_.by_expert ? kept : min(kept, 1));
    task.peer_index =
        static_cast<uint8_t>(shape_.peer_index(me_, ListLink::unpack(entries.first.link, shape_).index));
    task.shared = entries.count < chosen;

    bool ok = true;
    if (!shape_.by_expert) {
      const int64_t row = listed ? row_of(source, entries.first.topk_entry) : limit_.rows;
      fill_rows(row < limit_.rows ? static_cast<int32_t>(row) : -1, entries.first);
    } else if (!call_.repeats()) {
      task.first = reserve_targets(task.count > 1 ? task.count : 0);
      ok = !kAcross || task.count <= 1 || task.first + task.count <= call_.room;
    }
    ok = ok && write_entries(task, entries);
    if (valid && !call_.repeats()) {
      warp_.store(route_.tasks + index, task);
      if (own) warp_.store(route_.own + task.token, task);
    }
    return ok ? kNobody : source;
  }

  /// In the rank layout: writes all cells of each lane's `row`, unless that is -1, as if it had only its
  /// `first` entry. Whole cache lines cost much less than clearing the rows and then scattering single cells.
  FERRY_WORK void fill_rows(int32_t row, ListEntry first) {
    struct Cell {
      int32_t row;
      int16_t expert;
      int16_t column;
      float weight;
    };
    const Cell mine{row, static_cast<int16_t>(shape_.local_expert(first.topk_entry.expert)),
                    static_cast<int16_t>(shape_.local_column(first.topk_entry)), first.weight};
    const int32_t columns = shape_.columns_on(ctx_.node.group_rank);
    FERRY_UNROLL_BY(2)
    for (int32_t step = 0; step < columns; ++step) {
      const int32_t i = step * kLanes + warp_.lane();
      const int32_t lane = kLanes == 1 ? 0 : small_quotient(i, columns);
      const int32_t column = i - lane * columns;
      const Cell theirs = warp_.shuffle(mine, lane);
      if (theirs.row < 0) continue;
      const int64_t cell = int64_t{theirs.row} * columns + column;
      if (call_.weighted) call_.out_weights[cell] = column == theirs.column ? theirs.weight : 0;
      if (!call_.repeats()) call_.write_id(cell, column == theirs.column ? theirs.expert : -1);
    }
    warp_.sync();
  }

  /// Writes what `fill_rows` has not, and the task's targets. Returns whether all rows were in range.
  FERRY_WORK bool write_entries(Task& task, const Entries& entries) {
    bool ok = true;
    int32_t targets = 0;
    for_each_of(entries, [&](int32_t index, ListEntry entry) {
      const TopkEntry topk_entry = entry.topk_entry;
      const int32_t expert = shape_.local_expert(topk_entry.expert);
      const int64_t row = row_of(task.source, topk_entry);
      const bool writes = shape_.by_expert || index > 0;
      if (!exists(row, topk_entry)) {
        ok = ok && (!kAcross || dropped_);
        return;
      }
      const Target target{static_cast<int32_t>(row), shape_.local_column(topk_entry)};
      const int64_t cell =
          shape_.by_expert ? row : row * shape_.columns_on(ctx_.node.group_rank) + target.column;
      if (writes && call_.weighted) call_.out_weights[cell] = entry.weight;
      if (call_.repeats()) return;
      call_.write_source(target, task.token);
      if (writes && !shape_.by_expert) call_.write_id(cell, expert);
      if (dropped_ && !shape_.by_expert) count_row(warp_, call_, expert);
      if (task.count > 1) {
        warp_.store(route_.targets + task.first + targets++, target);
      } else {
        task.first = target.row;
        task.column = static_cast<int16_t>(target.column);
      }
    });
    return ok;
  }

  /// Where a task's targets lie depends on timing, but no result does.
  FERRY_WORK int32_t reserve_targets(int32_t count) {
    const Scanned<int32_t> sums = scan(warp_, count);
    const int32_t first =
        warp_.lane() == 0 && sums.total != 0 ? warp_.add(&route_.totals->targets, sums.total) : 0;
    return warp_.shuffle(first, 0) + sums.before;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
  const int32_t tile_;
  const int32_t first_token_;
  const RowLimit limit_;
  const bool dropped_;
};

}  // namespace ferry
