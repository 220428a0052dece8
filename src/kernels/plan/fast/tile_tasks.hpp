// The fast path of a receiver's planning, for a call that drops no rows. It gives the same tasks, ids and
// weights as ../tile_tasks.hpp, and takes them in the same order. Tables in scratch memory replace the search
// for each lane's task, and a step's entries are loaded during the step before. So its stores limit it.
#pragma once

#include "common/tile_scratch.hpp"
#include "kernels/plan/tile_tasks.hpp"

namespace ferry {

template <class Warp>
class FastTileTasks {
 public:
  FERRY_WORK FastTileTasks(WarpContext<Warp>& ctx, const PlanCall& call, int32_t first_tile, int32_t tile)
      : ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        tile_(ctx, call, first_tile, tile),
        scratch_(at_offset<TaskScratch>(warp_.scratch(), 0)[warp_.warp_in_block()]),
        me_(ctx.node.rank),
        first_token_((first_tile + tile) * kTileTokens) {}

  /// Once the output is laid out. The host gives the kernel scratch memory if the GPU has enough.
  static FERRY_WORK bool serves(const Warp& warp, const PlanCall& call) {
    return has_fast_tasks(call.route.shape) && !call.repeats() && call.route.totals->dropped == 0 &&
           warp.warps_per_block() * int32_t{sizeof(TaskScratch)} <= warp.scratch_bytes();
  }

  FERRY_WORK bool build(int32_t first_task, Part part) {
    const int32_t own_token = first_token_ + warp_.lane();
    const int32_t chosen = own_token < route_.tokens ? route_.chosen[own_token] : 0;
    return tile_.for_each_group(first_task, [&](int32_t base, uint32_t mask, const auto& takers) {
      const int32_t source = tile_.source_at(base + warp_.lane());
      const auto sent = mask != 0 ? tile_.sent_by(source) : typename Tile::Sent{};
      const auto own = takers.at(warp_, warp_.lane());
      const Scanned<int32_t> items = scan(warp_, count_bits(sent.run.mask));
      warp_.sync();
      scratch_.sources[warp_.lane()] = {sent.entries, source, sent.first_row};
      scratch_.tokens[warp_.lane()] = {own.first_task, own.lanes, chosen};
      list_items(sent.run, items.before);
      warp_.sync();
      // This rank is the last source.
      if (const int32_t lane = shape_.ranks - 1 - base; lane < Warp::kLanes && part.index == 0) {
        const uint32_t away = warp_.shuffle(mask & ~sent.run.mask, lane);
        if ((away >> warp_.lane() & 1) != 0) write_task({0, lane, warp_.lane()}, me_, 0, 0, {0, 0}, 0);
      }
      shape_.by_expert ? build_items<true>(items.total, part) : build_items<false>(items.total, part);
      return true;
    });
  }

 private:
  using Tile = TileTasks<Warp, false>;
  using Item = TaskScratch::Item;

  FERRY_WORK void list_items(ListRun run, int32_t before) const {
    FERRY_ROLLED
    for (; run.mask != 0; run.mask &= run.mask - 1) {
      scratch_.items[before++] = Item{run.first++, warp_.lane(), lowest_bit(run.mask)}.pack();
    }
  }

  template <bool kByExpert>
  FERRY_WORK void build_items(int32_t count, Part part) {
    const RowCells<Warp> cells(warp_, call_, shape_.num_topk);
    int32_t remote_entries = 0;
    uint32_t next_item = 0;
    // Entries on their way are bits, because nvcc would wait for them at once to take their fields apart.
    Vector next{};
    LinkTrip trip(warp_);
    const auto fetch = [&](int32_t index) {
      trip = LinkTrip(warp_);
      if (index >= count) return;
      next_item = scratch_.items[index];
      const Item item = Item::unpack(next_item);
      next = warp_.load_bits(scratch_.sources[item.lane].entries + item.entry);
    };
    fetch(part.index * Warp::kLanes + warp_.lane());
    FERRY_ROLLED
    for (int32_t base = part.index * Warp::kLanes; base < count; base += part.count * Warp::kLanes) {
      const bool valid = base + warp_.lane() < count;
      const Item item = Item::unpack(next_item);
      const TaskScratch::Source from = scratch_.sources[item.lane];
      trip.hold(warp_);
      const ListEntry first = bits_as<ListEntry>(next);
      const ListLink link = ListLink::unpack(first.link, ListLink::kNarrowWidth);
      const int32_t entries = valid ? link.others + 1 : 0;
      Vector later{};
      if (entries > 1) later = warp_.load_bits(from.entries + link.next);
      fetch(base + part.count * Warp::kLanes + warp_.lane());
      remote_entries += from.source != me_ ? entries : 0;

      const int32_t token = first_token_ + item.token;
      const int32_t first_row = kByExpert && valid ? first_row_of(from.source, first) : from.first_row;
      const int32_t first_target = kByExpert ? tile_.reserve_targets(entries > 1 ? entries : 0) : 0;
      Target target{first_row + first.topk_entry.position, first.topk_entry.column};
      if constexpr (kByExpert) {
        if (valid) write_row(target, token, first.weight, entries > 1 ? first_target : -1);
      } else {
        cells.fill_rows({valid ? target.row : -1, local_expert(first), target.column, first.weight});
      }
      trip.hold(warp_, entries > 1);
      FERRY_ROLLED
      for (int32_t i = 1; i < entries; ++i) {
        if (i > 1) later = warp_.load_bits(from.entries + link.next - (i - 1));
        const ListEntry entry = bits_as<ListEntry>(later);
        target.column = entry.topk_entry.column;
        if constexpr (kByExpert) {
          target.row = first_row_of(from.source, entry) + entry.topk_entry.position;
          write_row(target, token, entry.weight, first_target + i);
        } else {
          cells.write({target.row, local_expert(entry), target.column, entry.weight});
        }
      }
      if (!valid) continue;
      if (!kByExpert) call_.write_source(target, token);
      if (kByExpert && entries > 1) target = {first_target, 0};
      write_task(item, from.source, link.index, entries, target, kByExpert ? entries : 1);
    }
    count_link(ctx_, kNobody, remote_entries * int64_t{sizeof(ListEntry)});
  }

  FERRY_WORK int32_t local_expert(ListEntry entry) const {
    return entry.topk_entry.expert - me_ * shape_.experts_per_rank;
  }

  // These two are for the layouts by expert.

  FERRY_WORK int32_t first_row_of(int32_t source, ListEntry entry) const {
    return route_.first_rows[source * shape_.experts_per_rank + local_expert(entry)];
  }

  /// It is also the route's target with this `index`, unless that is negative.
  FERRY_WORK void write_row(Target target, int32_t token, float weight, int32_t index) const {
    if (call_.weighted) call_.out_weights[target.row] = weight;
    call_.write_source(target, token);
    if (index >= 0) warp_.store(route_.targets + index, target);
  }

  /// The token has this many `entries` here, of which the first has this `index` among all of its.
  FERRY_WORK void write_task(Item item, int32_t source, int32_t index, int32_t entries, Target first,
                             int32_t rows) const {
    const TaskScratch::Token token = scratch_.tokens[item.token];
    const Task task{first_token_ + item.token,
                    static_cast<int16_t>(source),
                    static_cast<uint8_t>(shape_.peer_index(me_, index)),
                    source == me_ && entries < token.chosen,
                    first.row,
                    static_cast<int16_t>(rows),
                    static_cast<int16_t>(first.column)};
    warp_.store(route_.tasks + (token.first_task + count_bits(token.lanes & bits_below(item.lane))), task);
    if (source == me_) warp_.store(route_.own + task.token, task);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  Tile tile_;
  TaskScratch& scratch_;
  const int32_t me_;
  const int32_t first_token_;
};

}  // namespace ferry
